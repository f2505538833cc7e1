"""The ragged store gives what `collate` and the scaler give for padded batches."""

import pytest
import torch

from fusemoe_kernels.data import Samples, Scaler, collate, samples
from fusemoe_kernels.training.recipe import with_magnitudes


def random_records(seed, count=30):
    generator = torch.Generator().manual_seed(seed)
    records = []
    for number in range(count):
        record = {}
        for name, channels in (("vitals", 3), ("labs", 2)):
            length = int(torch.randint(int(number == 0), 9, (), generator=generator))
            values = torch.randn(length, channels, generator=generator)
            values[:, 1:][torch.rand(length, channels - 1, generator=generator) < 0.5] = torch.nan
            record[name] = (48 * torch.rand(length, generator=generator), values)
        if number % 3 == 0:
            record["patient"] = torch.randn(2, generator=generator)
        records.append(record)
    return records


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(3))
def test_batches_equal_collated_and_scaled_records(seed, monkeypatch):
    monkeypatch.setattr(samples, "MAX_STEPS", 20)
    monkeypatch.setattr(samples, "CELLS_AT_ONCE", 50)
    records, rows = random_records(seed), [7, 0, 29, 7, 4]
    stored, chosen = Samples.from_records(records), collate([records[row] for row in rows])
    assert_same(stored.batch(rows), chosen)
    assert_same(Samples.from_batch(collate(records)).batch(rows), chosen)
    assert_same(stored.batch(range(30)), collate(records))

    scaler = Scaler.fit(stored.select(range(10)))
    assert_same(scaler.state_dict(), Scaler.fit(collate(records[:10])).state_dict())
    prepared = scaler(stored).map(with_magnitudes).select(rows)
    assert_same(prepared.batch(range(5)), with_magnitudes(scaler(chosen)))


def test_missing_modalities_and_fixed_shapes():
    stored = Samples.from_records([{"a": ([1, 2, 3], [4, 5, 6]), "s": [1]}, {}, {"a": ([1], [2])}])
    assert stored.lengths.tolist() == [3, 0, 1]
    assert stored.present["s"].tolist() == [True, False, False]
    assert (stored.channels, stored.static) == ({"a": 1, "s": 1}, ["s"])
    assert stored.batch([1])["a"][0].shape == (1, 0, 1)
    assert stored.batch([1])["s"][1].tolist() == [[False]]
    assert stored.batch([2], fixed_shapes=True)["a"][2].flatten().tolist() == [True, False, False]
    assert list(stored.only(["s"]).batch([0])) == ["s"]
    assert [rows.tolist() for _, rows in stored.batches([2, 0, 1], 2)] == [[2, 0], [1]]


def test_a_long_sample_pads_no_other():
    long = {"vitals": (torch.arange(50_000.0), torch.ones(50_000, 3))}
    stored = Samples.from_records([long, *random_records(0, 99)])
    assert len(stored.modalities["vitals"].values) < 51_000
    assert [len(part) for part in stored.split(range(100), 64)] == [64, 35, 1]
    assert sorted(torch.cat(stored.split(range(100), 64)).tolist()) == list(range(100))
    assert [part.tolist() for part in stored.split([9, 3, 5])] == [[9, 3, 5]]


def test_times_that_need_float64_have_it_in_every_batch():
    stored = Samples.from_records([{"a": ([0, 1, 1 + 1e-9], [1, 2, 3])}, {"a": ([0.5], [1])}])
    assert Scaler.fit(stored)(stored).batch([1])["a"][1].dtype == torch.float64


def test_thinned_times_keep_the_range(monkeypatch):
    stored = Samples.from_records(random_records(0))
    ordered = Samples.from_records(
        [{"a": (torch.arange(n + 1.0), [1] * (n + 1))} for n in range(48)]
    )
    monkeypatch.setattr(samples, "MOST_FITTED_TIMES", 100)
    assert len(stored.modalities["vitals"].seen_times()) < stored.modalities["vitals"].lengths.sum()
    assert Scaler.fit(ordered).state_dict()["a"]["time_range"].tolist() == [0, 47]


def test_mistakes_are_named(monkeypatch):
    monkeypatch.setattr(samples, "MAX_STEPS", 20)
    records = random_records(0)
    stored = Samples.from_records(records)
    scaler = Scaler.fit(stored)
    with pytest.raises(ValueError, match=r"records\[30\]\['patient'\] has a value that is inf"):
        Samples.from_records([*records, {"patient": [1, torch.inf]}])
    with pytest.raises(ValueError, match="no scaler has scaled yet"):
        scaler(scaler(stored))
    with pytest.raises(TypeError, match="rows must be whole numbers"):
        stored.batch(torch.ones(30, dtype=torch.bool))
