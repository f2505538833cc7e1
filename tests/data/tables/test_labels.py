"""Tasks, and the labels' times."""

from math import nan

import pandas as pd
import pytest
import torch

from fusemoe_kernels.data import Target, read_tables
from tests.data.tables.support import events_frame, reported, write

EVENTS = events_frame((1, 0, "a", 1), (2, 0, "a", 2), (3, 0, "a", 3))


@pytest.mark.parametrize(
    ("given", "options", "target", "expected"),
    [
        (
            {"boolean_value": [True, None, False], "float_value": nan},
            {},
            Target("binary", ("boolean_value",)),
            [1, nan, 0],
        ),
        (
            {"label": ["Yes", "NA", "no"], "remark": "ok"},
            {},
            Target("binary", ("label",)),
            [1, nan, 0],
        ),
        (
            {"integer_value": [10, 2, None]},
            {},
            Target("multiclass", ("integer_value",), ("2", "10")),
            [1, 0, nan],
        ),
        (
            {"categorical_value": ["ward", "", "home"]},
            {},
            Target("multiclass", ("categorical_value",), ("home", "ward")),
            [1, nan, 0],
        ),
        ({"float_value": [1, 0, None]}, {}, Target("regression", ("float_value",)), [1, 0, nan]),
        ({"days": [3, 5, 9]}, {"task": "regression"}, Target("regression", ("days",)), [3, 5, 9]),
        (
            {"x": [0, 1, None], "y": [1, 1, 0]},
            {"columns": {"label": ["y", "x"]}},
            Target("multilabel", ("y", "x")),
            [[1, 0], [1, 1], [0, nan]],
        ),
        (
            {"y": [[0, 1], [1, None], None]},
            {},
            Target("multilabel", ("y_0", "y_1")),
            [[0, 1], [1, nan], [nan, nan]],
        ),
    ],
)
def test_tasks(given, options, target, expected):
    labels = pd.DataFrame({"subject_id": [1, 2, 3], **given})
    data = read_tables(EVENTS, labels, **options)
    assert data.schema.target == target
    expected = torch.tensor(expected, dtype=torch.float32).view(3, -1)
    torch.testing.assert_close(data.labels, expected, equal_nan=True)
    again = read_tables(EVENTS, labels[::-1], schema=data.schema)
    torch.testing.assert_close(again.labels, expected.flip(0), equal_nan=True)
    assert read_tables(EVENTS, labels[["subject_id"]], schema=data.schema).labels is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject_id,boolean_value / 1,1 / 2,2", "line 3, column 'boolean_value': expected true"),
        ("subject_id,label / 1,1 / 2,0 / 3,maybe", "line 4, column 'label': expected true"),
        ("subject_id,label / 1,1 / 2,1 / Total,2", "line 4, column 'subject_id'"),
        ("subject_id,x,y / 1,0,1", "must have one label column"),
        ("subject_id,label / 1,", "has no label in label"),
        ("subject_id,prediction_time,label / 1,5,0 / 2,,1", "line 3, column 'prediction_time'"),
        ("subject_id,cutoff_time,label / 1,5,0", "has no column 'prediction_time'"),
    ],
)
def test_bad_labels(text, message, tmp_path):
    with pytest.raises(ValueError, match=rf"labels\.csv,? {message}"):
        read_tables(EVENTS, write(tmp_path, text, "labels.csv"))


@pytest.mark.parametrize(
    ("subject", "time", "message"),
    [
        ("p1", 5, r"subjects \(1, 2, 3\) are not those of the labels \(p1\)"),
        (1, -5, "every event is later"),
        (1, "2024-01-01", r"column 'time': expected a date-time .*\(as in labels, row 0"),
    ],
)
def test_labels_that_do_not_fit_the_events(subject, time, message):
    labels = pd.DataFrame({"subject_id": [subject], "prediction_time": time, "label": 1})
    with pytest.raises(ValueError, match=message):
        read_tables(EVENTS, labels)


def test_unmatched_subjects_are_reported():
    data = read_tables(EVENTS, pd.DataFrame({"subject_id": [1.0, 4.0], "label": [0, 1]}))
    assert reported(data, "Subjects left out").endswith(": 2.")
    assert reported(data, "Samples with no events").endswith("1, of 4.")
    assert data.ids["subject_id"].to_list() == [1, 4]
