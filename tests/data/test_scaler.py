import pickle
from math import log, nan

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fusemoe_kernels.data import Scaler, collate


def series(values, times=None):
    values = torch.as_tensor(values)
    return collate([{"x": (torch.arange(len(values)) if times is None else times, values)}])


def scaled(scaler, values):
    return scaler(series(values))["x"][0][0]


def test_a_skewed_channel_becomes_the_normal_behind_it():
    normal = torch.special.ndtri((torch.arange(4000) + 0.5) / 4000)
    found = scaled(Scaler.fit(series(normal.exp())), normal.exp())[:, 0]
    inner = normal.abs() < 2.9
    assert_close(found[inner], normal[inner], atol=0.02, rtol=0)
    assert found.abs().max() == 3


def test_outliers_move_nothing_else():
    values, times = 7.4 + 0.05 * torch.randn(500), 48 * torch.rand(500)
    values[0], values[1], times[2:4] = 7.9, 6.9, torch.tensor([0.0, 48.0])
    clean = series(values, times)
    values[0], values[1], times[0] = 3e38, -3e38, 4800
    dirty = series(values, times)
    found, found_times, _ = Scaler.fit(dirty)(dirty)["x"]
    assert_close(found, Scaler.fit(clean)(clean)["x"][0])
    assert_close(found_times[0], (times / 48).clamp(max=1 + log(100)))


def test_constant_and_unobserved_channels_and_one_time():
    scaler = Scaler.fit(series([[1.0, nan]] * 5, [2.0] * 5))
    values, times, _ = scaler(series([[1.0, 4.0], [-9.0, 0.0], [9.0, nan]], [2.0, 1.0, 9.0]))["x"]
    assert not values.any()
    assert_close(times, torch.tensor([[0, -log(2), 1 + log(7)]]))


def test_ties_share_their_middle_rank_and_a_rare_flag_shows():
    flags = torch.zeros(4000, 2)
    flags[:1000, 0] = flags[0, 1] = 1
    found = scaled(Scaler.fit(series(flags)), [[0.0, 0.0], [1.0, 1.0]])
    assert_close(found[:, 0], torch.special.ndtri(torch.tensor([0.375, 0.875])))
    assert_close(found[:, 1], torch.tensor([0.0, 3.0]), atol=1e-3, rtol=0)


NUMBERS = st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1)


@given(NUMBERS, NUMBERS)
def test_keeps_order_and_bounds(fitted, asked):
    found = scaled(Scaler.fit(series(fitted)), sorted(asked + fitted))[:, 0]
    assert (found.diff() >= -1e-6).all()
    assert (found.abs() <= 3).all()


def test_what_is_masked_does_not_exist():
    values, times, mask = torch.randn(4, 6, 3), torch.rand(4, 6), torch.rand(4, 6) < 0.7
    inputs = {"x": (values, times, mask[..., None].expand(4, 6, 3))}
    poisoned = {"x": (values.where(mask[..., None], nan), times.where(mask, nan), mask.float())}
    assert_close(Scaler.fit(poisoned)(poisoned)["x"][:2], Scaler.fit(inputs)(inputs)["x"][:2])


def test_saved_and_loaded_as_plain_weights(tmp_path):
    inputs = collate([{"x": ([0, 5], [1.0, 3.0]), "age": [a, nan]} for a in (30, 50, 90)])
    scaler = Scaler.fit(inputs)
    torch.save(scaler.state_dict(), tmp_path / "scaler.pt")
    loaded = Scaler(torch.load(tmp_path / "scaler.pt", weights_only=True))
    assert_close(loaded(inputs), scaler(inputs), atol=0, rtol=0)
    assert loaded(inputs)["age"][0].sign().tolist() == [[-1, 0], [0, 0], [1, 0]]
    assert (loaded.channels, loaded.static) == ({"x": 1, "age": 2}, ["age"])


@pytest.mark.parametrize(
    ("inputs", "error", "complaint"),
    [
        ([{"x": ([0], [1])}], TypeError, "a dict from collate"),
        ({"x": ([0], [1])}, ValueError, r"inputs\['x'\] must be \(values"),
        ({"x": (torch.ones(1, 2), torch.ones(1, 2, 1), torch.ones(1, 2))}, ValueError, "must be"),
        (collate([{"y": [1]}]), ValueError, r"has 'y', but the scaler knows \['x'\]"),
        (collate([{"x": [1]}]), ValueError, r"shape \[B, L, 1\] as in the fit, got \[1, 1\]"),
        (series([[1.0, 2.0]]), ValueError, r"got \[1, 1, 2\]"),
    ],
)
def test_bad_inputs(inputs, error, complaint):
    with pytest.raises(error, match=complaint):
        Scaler.fit(series([1.0, 2.0]))(inputs)


def test_a_foreign_or_newer_state_is_named():
    inputs = series([1.0, 2.0])
    for foreign in (inputs, torch.nn.Linear(1, 1).state_dict()):
        with pytest.raises(ValueError, match=r"call Scaler\.fit"):
            Scaler(foreign)
    state = Scaler.fit(inputs).state_dict()
    state["x"]["format"] = torch.tensor(3)
    with pytest.raises(ValueError, match="format 3"):
        Scaler(state)


def test_the_order_of_the_records_and_their_keys_means_nothing():
    records = [{"v": ([0], [[1, 2]]), "b": [1]}, {"l": ([0], [3]), "a": [1]}]
    for inputs in (collate(records), collate(records[::-1])):
        assert list(inputs) == ["a", "b", "l", "v"]
        scaler = Scaler.fit(dict(reversed(inputs.items())))
        assert list(scaler.channels.items()) == [("a", 1), ("b", 1), ("l", 1), ("v", 2)]
        assert scaler.static == ["a", "b"]


def test_columns_are_saved_by_name(tmp_path):
    table = pd.DataFrame({"HR": [72, 80], "Temp": [37, 39]})
    inputs = collate([{np.str_("x"): ([0, 1], table)}])
    torch.save(Scaler.fit(inputs).state_dict(), tmp_path / "scaler.pt")
    scaler = Scaler(torch.load(tmp_path / "scaler.pt", weights_only=True))
    assert_close(scaler(inputs), scaler(series(table.to_numpy().copy())))
    swapped = collate([{"x": ([0, 1], table[["Temp", "HR"]])}])
    with pytest.raises(ValueError, match=r"columns \['HR', 'Temp'\] in this order"):
        scaler(pickle.loads(pickle.dumps(swapped)))  # as from a DataLoader's worker


@pytest.mark.parametrize("sign", [1, -1])
def test_a_few_long_stays_among_many_short_ones_are_in_the_range(sign):
    short, long = sign * torch.linspace(0, 2, 48), sign * torch.arange(1.0, 49)
    inputs = collate([{"x": (times, times)} for times in [short] * 100 + [long] * 8])
    assert_close(Scaler.fit(inputs)(inputs)["x"][1][-1], (sign < 0) + long / 48)


@given(*[st.lists(st.integers(-(10**6), 10**6), min_size=1, unique=True).map(sorted)] * 2)
def test_times_keep_their_order_in_and_beyond_the_range(fitted, asked):
    found = Scaler.fit(series(fitted, fitted))(series(asked, asked))["x"][1]
    assert (found.diff() > 0).all()
    assert found.abs().max() < 16


@pytest.mark.parametrize(
    "times", [45000 + torch.arange(6).double() / 1440, 1_700_000_000 + torch.arange(6)]
)
def test_wide_times_keep_their_digits(times):
    inputs = {"x": (torch.ones(1, 6, 1), times[None], torch.ones(1, 6))}
    assert_close(Scaler.fit(inputs)(inputs)["x"][1][0], torch.arange(6) / 5)
