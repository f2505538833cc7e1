"""What each sample sees of the events."""

import collections
import datetime
import random
import statistics

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from fusemoe_kernels.data import Scaler, read_tables
from fusemoe_kernels.data.tables import sources
from tests.data.tables.support import contents, events_frame, reported, write


def random_rows(generator):
    """Events with repeats and ties. Some subjects have only static ones, or none."""
    events = []
    for subject in range(40):
        for _ in range(generator.choice([0, 1, 1, 5, 20])):
            time = None if generator.random() < 0.3 else float(generator.randrange(-3, 6))
            code = generator.choice(["a", "b", "c", "flag"])
            number = None if code == "flag" else float(generator.randrange(9))
            events.append((f"s{subject}", time, code, number))
    generator.shuffle(events)
    return events


def expected_sample(events, subject, origin):
    own = [event for event in events if event[0] == subject]
    if origin is None:
        origin = max((time for _, time, *_ in own if time is not None), default=0)
    cells = collections.defaultdict(list)
    for _, time, code, number in own:
        if time is None or time <= origin:
            cells[code, time if time is None else time - origin].append(
                1 if number is None else number
            )
    return {key: round(statistics.mean(numbers), 5) for key, numbers in cells.items()}


@pytest.mark.parametrize("seed", range(4))
def test_a_sample_has_its_subjects_events_up_to_its_time_and_no_others(seed, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_CELLS", 400)
    generator = random.Random(seed)
    events = random_rows(generator)
    subjects = [f"s{generator.randrange(42)}" for _ in range(80)]
    times = [float(generator.randrange(-4, 7)) if seed % 2 else None for _ in subjects]
    labels = pl.DataFrame({"subject_id": subjects, "prediction_time": times, "label": [0, 1] * 40})
    data = read_tables(events_frame(*events), labels)
    assert contents(data) == [
        expected_sample(events, *row) for row in zip(subjects, times, strict=True)
    ]
    assert data.ids["subject_id"].to_list() == subjects
    assert data.subjects.tolist() == [sorted(set(subjects)).index(own) for own in subjects]
    Scaler.fit(data.samples)(data.samples).batch(range(80))

    reordered = read_tables(events_frame(*reversed(events)), labels)
    assert reordered.schema == data.schema and reordered.report == data.report


def test_later_events_change_no_code_and_no_statistic():
    early = [(1, 0, "a", 1), (1, 2, "a", 2), (2, 1, "a", 3), (2, 1, "b", 4)]
    late = [(1, 9, "b", 50), (2, 9, "b", 60), (1, 9, "c", 1), (2, 6, "a", 70)]
    labels = pl.DataFrame({"subject_id": [1, 2], "prediction_time": [2, 5], "label": [0, 1]})
    clean, whole = (read_tables(events_frame(*rows), labels) for rows in (early, early + late))
    assert whole.schema == clean.schema
    assert reported(whole, "Events left out").endswith(": 4.")

    # Another sample of subject 2 sees its later events, and a fit without that sample does not.
    more = read_tables(
        events_frame(*early, (2, 6, "a", 70)),
        pl.concat([labels, labels[1].with_columns(prediction_time=pl.lit(7, int))]),
    )
    fits = [
        Scaler.fit(own).state_dict()["series"]
        for own in (clean.samples, more.samples.select([0, 1]))
    ]
    assert fits[0].pop("columns") == fits[1].pop("columns")
    torch.testing.assert_close(*fits, rtol=0, atol=0)


def test_the_samples_of_a_subject_share_its_steps():
    events = pl.DataFrame({"subject_id": 1, "time": np.arange(2000), "hr": 1.0})
    labels = events.select("subject_id", prediction_time="time", label=pl.col("time") % 2)
    samples = read_tables(events, labels).samples
    assert samples.lengths.tolist() == list(range(1, 2001))
    assert len(samples.modalities["series"].values) == 2001


def test_without_labels_each_subject_is_predicted_at_its_last_event():
    data = read_tables(events_frame((10, 3, "a", 1), (9, 1, "a", 2), (10, 5, "a", 3)))
    assert data.ids["subject_id"].to_list() == [9, 10] and data.labels is None
    assert contents(data) == [{("a", 0): 2}, {("a", -2): 1, ("a", 0): 3}]


def test_wide_and_static_tables(tmp_path):
    events = write(tmp_path, "stay,hour,hr,rhythm / 007,0,80,sinus / 007,2,,AF / 7,1,60,")
    static = write(tmp_path, "stay,age,sex,died / 007,70,F,1 / 7,NA,m,0 / 8,5,f,0", "static.csv")
    columns = {"subject": "stay", "time": "hour", "label": "died"}
    data = read_tables(events, static, static=static, columns=columns)
    first = {("hr", -2): 80, ("age", None): 70, ("sex=f", None): 1, ("sex=m", None): 0}
    first |= {("rhythm=sinus", -2): 1, ("rhythm=af", -2): 0}
    first |= {("rhythm=sinus", 0): 0, ("rhythm=af", 0): 1}
    assert contents(data) == [
        first,
        {("hr", 0): 60, ("sex=f", None): 0, ("sex=m", None): 1},
        {("age", None): 5, ("sex=f", None): 1, ("sex=m", None): 0},
    ]
    assert data.ids["subject_id"].to_list() == ["007", "7", "8"]
    only_static = read_tables(
        None, static, static=static, columns={"subject": "stay", "label": "died"}
    )
    assert only_static.schema.channels == {"static": ["sex=f", "sex=m", "age"]}


def test_two_static_rows_of_a_subject_are_refused_across_shards(tmp_path):
    write(tmp_path, "subject_id,age / 1,70 / 1,70 / 2,50", "0.csv")
    assert contents(read_tables(None, static=tmp_path))[0] == {("age", None): 70}
    write(tmp_path, "age,subject_id / 70,1 / 55,2", "1.csv")
    with pytest.raises(ValueError, match=r"1\.csv, line 3, column 'subject_id': expected one row"):
        read_tables(None, static=tmp_path)


def test_numbers_as_categories_and_events_without_their_value():
    rows = [(1, None, "unit", 3), (2, None, "unit", 4), (1, 0, "hr", 80), (1, 1, "hr", None)]
    data = read_tables(events_frame(*rows, (2, None, "hr", 60)), categorical=["unit", "uint"])
    assert contents(data)[0] == {("unit=3", None): 1, ("unit=4", None): 0, ("hr", 0): 80}
    assert reported(data, "Events left out, without").endswith("hr (1 events).")
    assert reported(data, "Listed as categorical").endswith(": uint.")
    assert reported(data, "Codes that are static").endswith(": hr.")


def test_only_the_commonest_texts_are_categories():
    texts = [f"text {number:02}" for number in range(20)]
    events = pl.DataFrame(
        {"subject_id": range(37), "time": 0, "code": "a", "text_value": texts + texts[:17]}
    )
    data = read_tables(events)
    assert data.schema.channels == {"series": [f"a={text}" for text in texts[:16]]}
    values, _, mask = data.samples.batch(range(20))["series"]
    assert values[:, 0].equal(torch.eye(20, 16)) and mask.all()
    assert reported(data, "Only texts that recur").endswith(": a.")


def test_a_birth_is_the_age_at_each_prediction():
    born, year = datetime.datetime(1950, 1, 1), datetime.timedelta(days=365.25)
    events = events_frame((1, born, "MEDS_BIRTH", None), (1, born + 60 * year, "hr", 80))
    times = [born + 60 * year, born + 70 * year]
    labels = pl.DataFrame({"subject_id": 1, "prediction_time": times, "label": [0, 1]})
    assert [own["MEDS_BIRTH", None] for own in contents(read_tables(events, labels))] == [60, 70]


@pytest.mark.parametrize("form", ["polars", "pandas", "parquet", "csv"])
def test_vectors_form_a_modality_of_their_own(form, tmp_path):
    rows = [
        (1, 0, "NOTE//a", None),
        (1, 2, "hr", 80),
        (2, 0, "NOTE//a", None),
        (2, 0, "NOTE//b", None),
    ]
    vectors = [[0.5, -2.0, 1e-3], None, [1.0, 2.0, 3.0], [3.0, 2.0, 1.0]]
    events = events_frame(*rows).with_columns(embedding=pl.Series(vectors))
    if form == "parquet":
        events.cast({"embedding": pl.Array(pl.Float32, 3)}).write_parquet(
            events := tmp_path / "e.parquet"
        )
    elif form != "polars":
        events = pd.DataFrame(events.to_dict(as_series=False))
        events["embedding"] = [own and np.array(own) for own in vectors]
        if form == "csv":
            events.to_csv(events := tmp_path / "e.csv")
    data = read_tables(events, max_codes=1)
    assert data.schema.vectors == ["NOTE"] and data.samples.channels == {"NOTE": 3, "series": 1}
    values, times, mask = data.samples.batch([0, 1])["NOTE"]
    assert values.equal(torch.tensor([[vectors[0]], [[2.0, 2.0, 2.0]]]))
    assert times.tolist() == [[-2], [0]] and mask.all()


def test_other_lists_are_not_taken_for_vectors():
    events = events_frame((1, 0, "hr", 80)).with_columns(tags=["monitor"])
    assert contents(read_tables(events)) == [{("hr", 0): 80}]
    events = events.with_columns(orders=[17, 18])
    with pytest.raises(ValueError, match="has no column 'embedding'"):
        read_tables(events)
    assert contents(read_tables(events, columns={"vector": ""})) == [{("hr", 0): 80}]
    assert read_tables(events, columns={"vector": "orders"}).schema.vectors == ["hr"]


def test_a_wide_table_may_have_several_vectors_with_or_without_times():
    events = pl.DataFrame({"subject_id": 1, "time": [0, 1], "ecg": [[1.0, 2.0], None], "hr": 80})
    static = pl.DataFrame({"subject_id": [1], "xray": [[3.0, 4.0, 5.0]]})
    batch = read_tables(events, static=static).samples.batch([0])
    assert batch["ecg"][0].tolist() == [[[1, 2]]] and batch["xray"][0].tolist() == [[3, 4, 5]]
