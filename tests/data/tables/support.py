"""Small tables, and a sample's contents in a form that a test can spell out."""

import polars as pl


def events_frame(*rows):
    """From rows of (subject, time, code, number)."""
    schema = ["subject_id", "time", "code", "numeric_value"]
    return pl.DataFrame(list(rows), schema, orient="row", infer_schema_length=None)


def write(folder, text, name="events.csv"):
    """A file whose lines `text` separates by " / "."""
    path = folder / name
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes((text.replace(" / ", "\n") + "\n").encode())
    return path


def contents(data):
    """For each sample, {(channel, time): value}. A static channel has the time None."""
    samples = [{} for _ in range(len(data.samples))]
    for name, (values, *times, mask) in data.samples.batch(range(len(samples))).items():
        channels = data.schema.channels[name]
        for *step, channel in mask.nonzero().tolist():
            time = round(times[0][tuple(step)].item(), 5) if times else None
            assert (channels[channel], time) not in samples[step[0]]
            samples[step[0]][channels[channel], time] = round(values[(*step, channel)].item(), 5)
    return samples


def reported(data, start):
    """The one line of the report that starts so."""
    (line,) = (line for line in data.report if line.startswith(start))
    return line
