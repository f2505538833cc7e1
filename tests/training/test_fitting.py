import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fusemoe_kernels as fk
from fusemoe_kernels import demo
from fusemoe_kernels.demo.gate_table import remove_modalities
from fusemoe_kernels.training import fitting

QUICK = demo.Recipe(folds=2, epochs=1, batch_size=16)


@pytest.fixture(scope="module")
def cohort():
    return demo.simulated_cohort(100, 20)


@pytest.fixture(scope="module")
def predictor(cohort):
    return demo.cross_fit(cohort.train, QUICK, progress=False).predictor


def test_the_simulated_cohort_is_learned_on_the_kernels(launches):
    cohort = demo.simulated_cohort(1000, 500)
    for name in ("vitals", "labs", "notes"):
        assert sum(name not in record for record in cohort.train.records) == pytest.approx(
            300, abs=45
        )
    fit = demo.cross_fit(
        cohort.train,
        demo.Recipe(folds=2, epochs=4, batch_size=50, lr=4e-3, pretraining=0.2),
        progress=False,
    )
    assert fit.validation_auroc > 0.75
    assert demo.auroc(fit.predictor.predict(cohort.test.records), cohort.test.labels) > 0.75
    assert {backend for _, backend in launches} == {"native"}
    for operator in ("encode", "gate", "plan_routes", "ffn"):
        assert any(operator in name for name, _ in launches)


def test_no_member_trains_on_its_own_fold(cohort, monkeypatch):
    trained, epochs = [], fitting.Epochs

    def spy(samples, labels, rows, *rest):
        trained.append(rows)
        return epochs(samples, labels, rows, *rest)

    monkeypatch.setattr(fitting, "Epochs", spy)
    fit = demo.cross_fit(cohort.train, dataclasses.replace(QUICK, folds=3), progress=False)
    for rows, fold in zip(trained, fit.folds, strict=True):
        assert sorted(rows.tolist() + fold.tolist()) == list(range(100))
    assert sorted(torch.cat(fit.folds).tolist()) == list(range(100))
    deaths = [cohort.train.labels[fold].sum() for fold in fit.folds]
    assert max(deaths) - min(deaths) <= 1


def test_the_seed_decides_the_result(cohort, predictor):
    def predictions(seed):
        fit = demo.cross_fit(cohort.train, QUICK, seed=seed, progress=False)
        return fit.predictor.predict(cohort.test.records)

    assert torch.equal(predictions(0), predictor.predict(cohort.test.records))
    assert not torch.equal(predictions(1), predictor.predict(cohort.test.records))


def test_saved_weights_predict_the_same(cohort, predictor, tmp_path):
    predictor.save(tmp_path / "weights.pt")
    random_state = torch.get_rng_state()
    loaded = demo.Predictor.load(tmp_path / "weights.pt")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(loaded.predict(cohort.test.records), predictor.predict(cohort.test.records))


def test_pandas_labels_and_numpy_settings_give_the_same_run(cohort, predictor, tmp_path):
    records, labels = cohort.train
    shuffled_index = pd.Series(labels.numpy(), torch.randperm(100).numpy(), "Int64")
    recipe = demo.Recipe(
        np.str_("laplace"), folds=np.int64(2), epochs=1, batch_size=np.int8(16), lr=np.float32(2e-3)
    )
    data = demo.Labelled(records, shuffled_index)
    demo.cross_fit(data, recipe, seed=np.int64(0), progress=False).predictor.save(tmp_path / "w")
    loaded = demo.Predictor.load(tmp_path / "w")
    assert torch.equal(loaded.predict(records), predictor.predict(records))


def test_a_mask_may_cover_whole_steps(predictor):
    values, times, steps = torch.rand(4, 5, 6), torch.rand(4, 5), torch.rand(4, 5) < 0.5
    masks = (steps[..., None].expand(4, 5, 6), steps[..., None], steps.float())
    first, *others = (
        predictor.logits(predictor.prepare({"vitals": (values, times, m)})) for m in masks
    )
    assert_close(others, [first] * 2)


def test_a_prediction_ignores_the_other_records(cohort, predictor):
    records = [*cohort.test.records[:5], {}]
    alone = torch.cat([predictor.predict([record]) for record in records])
    assert_close(alone, predictor.predict(records))


def test_a_removed_modality_is_as_if_never_recorded(cohort, predictor):
    whole = predictor.prepare(fk.data.collate(cohort.train.records))
    removed = remove_modalities(whole, 0.3, seed=0)
    records = [
        {name: entry for name, entry in record.items() if removed.present[name][row]}
        for row, record in enumerate(cohort.train.records)
    ]
    assert 0.6 < sum(map(len, records)) / sum(map(len, cohort.train.records)) < 0.8
    assert_close(predictor.logits(removed).sigmoid(), predictor.predict(records))


@given(*[st.lists(st.integers(0, 4), min_size=1)] * 2)
def test_auroc_counts_pairs(positives, negatives):
    wins = [(p > n) + (p == n) / 2 for p in positives for n in negatives]
    labels = torch.tensor([1] * len(positives) + [0] * len(negatives))
    found = demo.auroc(torch.tensor(positives + negatives).float(), labels)
    assert found == pytest.approx(sum(wins) / len(wins))


def test_bad_arguments(cohort):
    records, labels = cohort.train
    for wrong in (labels[1:], labels * 2, labels * 0, np.ma.array(labels, mask=[1] + [0] * 99)):
        with pytest.raises(ValueError, match="labels must"):
            demo.cross_fit(demo.Labelled(records, wrong))
        with pytest.raises(ValueError, match="labels must"):
            demo.auroc(labels, wrong)
    with pytest.raises(ValueError, match="folds must be at least 2"):
        demo.Recipe(folds=1)
    with pytest.raises(ValueError, match="both outcomes"):
        demo.auroc(torch.ones(2), torch.ones(2))
    with pytest.raises(FloatingPointError, match="epoch 1 of fold 1"):
        demo.cross_fit(cohort.train, dataclasses.replace(QUICK, lr=1e30), progress=False)
