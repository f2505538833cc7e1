import array
from collections import deque
from datetime import datetime, timedelta
from decimal import Decimal
from math import inf, nan

import numpy as np
import pandas as pd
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
        ((np.array([0, 1]) + 17 * 10**17, [[1, 2], [3, 4]]), ValueError, "from the record's start"),
        (([datetime(2020, 1, 1)], [[1, 2]]), TypeError, "subtract each record's start"),
        ((np.ma.masked_all(1), [[1, 2]]), ValueError, "time that is not finite"),
        (([0], np.array([[1j, 2]])), TypeError, "complex"),
        (([0], torch.ones(1, 2).to_sparse()), TypeError, "sparse"),
        (([0], np.array([["1", 2]], object)), TypeError, "got the str '1'"),
        ({"age": 61}, TypeError, "got the dict"),
        (pd.Series([72, 80], [0.5, 2.0]), ValueError, r"one array of shape \[2\] with times"),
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


def with_a_gap():
    """[61, unobserved, 7] in every form."""
    masked = np.ma.masked_equal([61, -999, 7], -999)
    yield from (masked, masked.astype(float), masked.astype(object), list(masked))
    yield from ([61, gap, Decimal(7)] for gap in (None, pd.NA, pd.NaT, np.float32(nan)))
    yield from (pd.Series([61, None, 7], [5, 0, 1], kind) for kind in ("Int64", "Float32", object))
    yield from (pd.Categorical([61, None, 7]), pd.array([61, None, 7]))
    yield from (
        array.array("d", [61, nan, 7]),
        list(torch.tensor([61, nan, 7])),
        deque([61, None, 7]),
    )
    yield torch.masked.masked_tensor(torch.tensor([61, -999, 7]), torch.tensor([1, 0, 1]).bool())


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_every_kind_of_gap_is_unobserved():
    for cells in with_a_gap():
        batch = collate([{"static": cells, "column": ([0, 1, 2], cells), "row": ([0], [cells])}])
        for values, *_, mask in batch.values():
            assert values.flatten().tolist() == [61, 0, 7], cells
            assert mask.flatten().tolist() == [True, False, True], cells


def test_a_table_with_nullable_columns_and_durations():
    table = pd.DataFrame({"HR": pd.array([72, None]), "awake": pd.array([None, True])})
    batch = collate([{"x": (pd.to_timedelta([30, 120], "min"), table)}, {"x": pd.NA}, {"x": nan}])
    found = [part[0] for part in as_lists(batch)["x"]]
    assert found == [[[72, 0], [0, 1]], [0.5, 2], [[1, 0], [0, 1]]]
    assert not batch["x"][2][1:].any()


def test_durations_are_hours_in_whatever_unit_they_are_stored():
    minutes = np.array([30, "NaT", 2880], "timedelta64[m]")
    series = pd.Series(minutes)
    python = [timedelta(minutes=30), None, timedelta(days=2)]
    for times in (minutes, minutes.astype("m8[ns]"), list(minutes), series, list(series), python):
        assert collate([{"x": (times, [1, None, 2])}])["x"][1].tolist() == [[0.5, 0, 48]]


@pytest.mark.parametrize("gap", [None, pd.NA, np.ma.masked])
def test_a_missing_label_is_nan(gap):
    for labels in ([1, gap], [gap, 1], [np.int64(1), gap]):
        found = collate([(RECORDS[0], label) for label in labels])[1]
        assert found.isnan().tolist() == [label is gap for label in labels]
    tasks = collate([(RECORDS[0], {"tasks": np.ma.masked_equal([1, -1], -1)})])[1]["tasks"]
    assert tasks.isnan().tolist() == [[False, True]]


@given(
    st.sampled_from([0, 47, 45000, 1.7e9]),
    st.sampled_from([1, 1 / 60, 1 / 1440, 1e-6]),
    st.sampled_from([[], [0]]),
)
def test_times_stay_distinct_or_are_refused(start, step, earlier):
    times = sorted({*earlier, *(start + i * step for i in range(6))})
    records = [{"x": (times, [1] * len(times))}]
    if start == 1.7e9 and step == 1 and not earlier:
        with pytest.raises(ValueError, match="from the record's start"):
            collate(records)
    else:
        found = collate(records)["x"][1][0].double()
        assert (found.diff() > 0).all()
        assert (found - torch.tensor(times, dtype=found.dtype)).abs().max() <= np.ptp(times) / 100


def test_times_are_float32_unless_it_blurs_them():
    def dtype(*times):
        return collate([{"x": (list(times), [1] * len(times))}])["x"][1].dtype

    assert dtype(47.1, 47.1, 47.1 + 1 / 60) == dtype(45000.1) == torch.float32
    assert dtype(45000.1, 45000.11) == torch.float64


@pytest.mark.parametrize("rows", [[(0.5, 72), (2.0, 80)], [(0.5, 72, 120), (2.0, 80, 130)]])
def test_two_rows_are_not_taken_for_columns(rows):
    for entry in (rows, tuple(rows), [list(row) for row in rows], list(np.array(rows))):
        with pytest.raises(ValueError, match="two rows of a table"):
            collate([{"x": entry}])


def test_a_pair_that_cannot_be_rows_may_be_a_list():
    for entry in ([[0.5, 2.0], [[72], [80]]], ((0.5, 2.0), ((72,), (80,))), ((0.5, 2.0), [72, 80])):
        assert as_lists(collate([{"x": entry}]))["x"][:2] == [[[[72], [80]]], [[0.5, 2]]]


def test_columns_in_another_order_are_refused():
    table = pd.DataFrame({"HR": [72], "Temp": [37]})
    swapped = table[["Temp", "HR"]]
    for first, second in ((([0], table), ([0], swapped)), (table.iloc[0], swapped.iloc[0])):
        with pytest.raises(ValueError, match=r"\['Temp', 'HR'\] in records\[1\]"):
            collate([{"x": first}, {"x": second}])
    with pytest.raises(ValueError, match=r"every row .* \['HR', 'Temp'\]"):
        collate([{"x": ([0, 1], [table.iloc[0], swapped.iloc[0]])}])
