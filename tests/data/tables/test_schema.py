"""Choosing modalities, and reading later tables by the names that a schema stores."""

import json

import numpy as np
import polars as pl
import pytest

from fusemoe_kernels.data import Schema, read_tables
from tests.data.tables.support import contents, events_frame, reported, write

CODES = ["LAB//k", "LAB//na", "VITAL//hr", "VITAL//map", "rare"]
EVENTS = events_frame(
    *[(subject, 0, code, 1) for place, code in enumerate(CODES) for subject in range(5 - place)],
    (0, None, "age", 70),
)


def hourly(hours=48):
    subjects, times = np.divmod(np.arange(12 * hours), hours)
    return pl.DataFrame({"subject_id": subjects, "time": times, "hr": times + 60, "map": subjects})


def test_prefixes_are_modalities_and_rare_codes_are_reported():
    data = read_tables(EVENTS, max_codes=4)
    assert data.schema.channels == {"LAB": CODES[:2], "VITAL": CODES[2:4]}
    assert reported(data, "Codes left out").endswith("2 with 2 events: age, rare.")
    assert reported(data, "Modality VITAL").endswith("60% of samples): VITAL//hr, VITAL//map.")


def test_codes_that_are_measured_together_are_a_modality():
    # On an hourly grid, every laboratory panel coincides with vital signs.
    generator, events = np.random.default_rng(0), hourly().select("subject_id", "time")
    groups = {"v": 1.0, "l": 0.04, "g": 0.05}
    for letter, share in groups.items():
        taken = generator.random(events.height) < share
        for number in range(5):
            measured = taken & (generator.random(events.height) < 0.85)
            events = events.with_columns(
                pl.Series(f"{letter}{number}", np.where(measured, 1, np.nan))
            )
    found = sorted(map(sorted, read_tables(events).schema.channels.values()))
    assert found == [[f"{letter}{number}" for number in range(5)] for letter in sorted(groups)]


def test_a_file_of_modalities(tmp_path):
    groups = {"labs": ["LAB//*", "lactate"], "bedside": ["VITAL//hr", "LAB//k", "age"]}
    data = read_tables(EVENTS, modalities=write(tmp_path, json.dumps(groups), "groups.json"))
    assert data.schema.channels == {
        "bedside": ["LAB//k", "VITAL//hr"],
        "bedside_static": ["age"],
        "labs": ["LAB//na"],
    }
    assert reported(data, "Codes left out, in no modality").endswith("VITAL//map, rare.")
    assert reported(data, "In the modalities, but not").endswith("lactate.")


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": ["rare"], "b": ["rare"]}, "'rare' is in both 'a' and 'b'"),
        ({"a": ["absent"]}, "names none of the events' codes"),
        ({"a.b": ["rare"]}, "'a.b' cannot name"),
        (["rare"], "must map each modality's name to its codes"),
    ],
)
def test_bad_modalities(groups, message):
    with pytest.raises(ValueError, match=message):
        read_tables(EVENTS, modalities=groups)


def test_columns_are_matched_by_name_through_json():
    events = hourly(3).rename({"subject_id": "stay"})
    trained = read_tables(events, columns={"subject": "stay"})
    schema = Schema.from_dict(json.loads(json.dumps(trained.schema.to_dict())))
    assert schema == trained.schema
    later = read_tables(events[events.columns[::-1]].rename(str.upper), schema=schema)
    assert contents(later) == contents(trained)
    with pytest.raises(ValueError, match="upgrade fusemoe-kernels"):
        Schema.from_dict(schema.to_dict() | {"format": 99})


def test_what_the_model_does_not_know_is_reported():
    trained = pl.DataFrame({"subject_id": [1, 2], "unit": [3, 4], "age": 70, "height": 170})
    schema = read_tables(None, static=trained, categorical=["unit"]).schema
    later = pl.DataFrame({"subject_id": [1, 2], "unit": [4, 5], "age": 60, "shoes": 42})
    data = read_tables(None, static=later, schema=schema)
    assert [[own["unit=3", None], own["unit=4", None]] for own in contents(data)] == [
        [0, 1],
        [0, 0],
    ]
    assert "shoes (2 events)" in reported(data, "Codes that the model does not know")
    assert "unit=5" in reported(data, "Categories that the model does not know")
    assert reported(data, "Codes of the model that these events lack").endswith("height.")
    with pytest.raises(ValueError, match="row 0, column 'age': expected a number"):
        read_tables(None, static=later.with_columns(age=pl.lit("old")), schema=schema)
    with pytest.raises(ValueError, match="none of the model's codes"):
        read_tables(None, static=later.select("subject_id", "shoes"), schema=schema)


def test_times_on_another_scale_are_refused():
    labels = pl.DataFrame({"subject_id": range(12), "prediction_time": 48, "label": [0, 1] * 6})
    schema = read_tables(hourly(), labels).schema

    def stretched(factor, subjects=12):
        return hourly().head(48 * subjects).with_columns(pl.col("time") * factor)

    for events in (stretched(60), stretched(1 / 24), stretched(3600, subjects=1)):
        with pytest.raises(ValueError, match="times are on another scale than in training"):
            read_tables(events, schema=schema)
    with pytest.raises(ValueError, match="prediction times are on another scale"):
        read_tables(hourly(), labels.with_columns(prediction_time=2880), schema=schema)
    with pytest.raises(ValueError, match="has no column 'prediction_time'"):
        read_tables(hourly(), labels.drop("prediction_time"), schema=schema)
    assert "0.0417 apart" in reported(
        read_tables(stretched(1 / 24), labels, schema=schema), "Check"
    )
    # A short history is no change of scale, and nor are durations for hours.
    durations = hourly().with_columns(time=pl.duration(hours="time"))
    assert read_tables(hourly(2), schema=schema).samples.lengths.tolist() == [2] * 12
    assert contents(read_tables(durations, schema=schema)) == contents(read_tables(hourly()))
