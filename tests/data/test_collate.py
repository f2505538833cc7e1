from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusemoe_kernels.data import collate

RECORDS = [
    {"vitals": ([0.5, 2.0], [[70, nan], [nan, 37]]), "age": [61, nan], "notes": None},
    {"vitals": ([1.0], [[80, 36]]), "labs": ([3.0], [7.4])},
    {"vitals": ([], []), "age": (40, 1)},
]


def as_lists(batch):
    return {name: [part.tolist() for part in entry] for name, entry in batch.items()}


def test_padding_gaps_and_absent_modalities():
    batch = collate(RECORDS)
    assert as_lists(batch) == {
        "vitals": [
            [[[70, 0], [0, 37]], [[80, 36], [0, 0]], [[0, 0], [0, 0]]],
            [[0.5, 2], [1, 0], [0, 0]],
            [[[1, 0], [0, 1]], [[1, 1], [0, 0]], [[0, 0], [0, 0]]],
        ],
        "age": [[[61, 0], [0, 0], [40, 1]], [[1, 0], [0, 0], [1, 1]]],
        "labs": [[[[0]], [[np.float32(7.4)]], [[0]]], [[0], [3], [0]], [[[0]], [[1]], [[0]]]],
    }
    assert [part.dtype for part in batch["vitals"]] == [torch.float32, torch.float32, torch.bool]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5).filter(any), st.integers(1, 4))
def test_every_observation_arrives_and_nothing_else(lengths, channels):
    series = [
        (torch.randn(n), torch.randn(n, channels).where(torch.rand(n, channels) < 0.6, nan))
        for n in lengths
    ]
    values, times, mask = collate([{"x": entry} for entry in series])["x"]
    assert not values[~mask].any()
    for index, (own_times, own_values) in enumerate(series):
        seen = ~own_values.isnan()
        assert torch.equal(mask[index].nonzero(), seen.nonzero())
        assert torch.equal(values[index][mask[index]], own_values[seen])
        assert torch.equal(times[index][mask[index].any(1)], own_times[seen.any(1)])


@pytest.mark.filterwarnings("error")
def test_arrays_of_any_kind_are_read_and_left_alone():
    times, values = np.arange(3)[::-1], np.array([[1.0], [nan], [3.0]], np.float32)
    values.flags.writeable = False
    tensor = torch.tensor([nan, 2.0])
    batch = collate([{"x": (times, values), "static": tensor, "one": 5}])
    assert as_lists(batch)["x"][:2] == [[[[1], [0], [3]]], [[2, 0, 0]]]
    assert as_lists(batch)["one"] == [[[5]], [[True]]]
    assert tensor[0].isnan()


def test_as_a_loaders_collate_fn():
    pairs = list(zip(RECORDS, [1, 0, 1], strict=True))
    inputs, labels = next(iter(torch.utils.data.DataLoader(pairs, 3, collate_fn=collate)))
    assert as_lists(inputs) == as_lists(collate(RECORDS))
    assert labels.tolist() == [1, 0, 1]


def test_the_time_of_an_empty_step_may_be_anything():
    _, times, _ = collate([{"x": ([nan, 1.0, inf], [nan, 5.0, nan])}])["x"]
    assert times.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    ("entry", "error", "complaint"),
    [
        (([0, 1], [[1, 2]]), ValueError, r"records\[1\]\['x'\] must be .* \[2\] and \[1, 2\]"),
        (([[1, 2]], [0]), ValueError, r"must be \(times \[L\], values"),
        (([0], [[1, 2, 3]]), ValueError, r"2 over time in records\[0\] and 3 over time"),
        ([1, 2], ValueError, r"2 static in records\[1\]"),
        (torch.ones(3, 2), ValueError, "one array of shape"),
        (([0, 1], [[1, 2], [1]]), TypeError, r"values of records\[1\]\['x'\]"),
        (([0], [["1", "high"]]), TypeError, "must be numbers"),
        ((np.array(["2020"], "datetime64[s]"), [[1, 2]]), TypeError, "the times of"),
        (([0], [[1, inf]]), ValueError, r"records\[1\]\['x'\] has a value that is infinite"),
        (([nan], [[1, 2]]), ValueError, "time that is not finite"),
        (([1.7e9, 1.7e9 + 30], [[1, 2], [3, 4]]), ValueError, "from the record's start"),
    ],
)
def test_a_bad_entry_is_named(entry, error, complaint):
    with pytest.raises(error, match=complaint):
        collate([{"x": ([0], [[1, 2]])}, {"x": entry}])


def test_bad_lists_of_records():
    with pytest.raises(ValueError, match="at least one"):
        collate([])
    with pytest.raises(TypeError, match="a single one"):
        collate(RECORDS[0])
    with pytest.raises(TypeError, match=r"records\[1\] must be a dict"):
        collate([{}, 3])
