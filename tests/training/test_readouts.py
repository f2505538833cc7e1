"""Wide embeddings, narrowed by cross-fitted regressions."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fusemoe_kernels.data import Samples
from fusemoe_kernels.training import Labelled, Predictor, Recipe, auroc, cross_fit
from fusemoe_kernels.training.readouts import COMPONENTS, Readouts

COUNT, WIDTH = 400, 96
FOLDS = list(torch.arange(COUNT).view(-1, 4).T)


def simulated_notes(shift, count=COUNT):
    """Labels [N], and 0 to 3 notes each, whose signal is far weaker than their nuisance factors."""
    torch.manual_seed(0)
    loadings, direction = torch.randn(8, WIDTH), F.normalize(torch.randn(WIDTH), dim=0)
    labels = (torch.rand(count) < 0.3).float()
    notes = torch.randn(count, 3, 8) @ loadings + 0.3 * torch.randn(count, 3, WIDTH)
    notes += shift * labels[:, None, None] * direction
    return labels, (notes, torch.rand(count, 3), torch.arange(3) < torch.randint(4, (count, 1)))


def narrowed(entry, targets):
    readouts, held_out = Readouts.cross_fit(Samples.from_batch({"notes": entry}), targets, FOLDS)
    return readouts, held_out.batch(torch.arange(COUNT))["notes"][0]


def test_a_weak_signal_is_found_and_noise_is_not_learned_by_heart():
    for shift, lowest, highest in [(0.6, 0.85, 1), (0, 0.4, 0.6)]:
        labels, entry = simulated_notes(shift)
        _, values = narrowed(entry, labels[:, None])
        present = entry[2].any(1)
        assert values.shape[2] == 1 + COMPONENTS
        assert lowest < auroc(values[present, :, 0].sum(1), labels[present]) < highest


def test_a_sample_is_narrowed_without_the_labels_of_its_fold(monkeypatch):
    monkeypatch.setattr("fusemoe_kernels.training.readouts.PENALTIES", [1.0])
    labels, entry = simulated_notes(0.6)
    shuffled, rows = labels.clone(), FOLDS[0][entry[2][FOLDS[0], 0]]
    shuffled[rows] = labels[rows.flip(0)]
    (_, before), (_, after) = (narrowed(entry, own[:, None]) for own in (labels, shuffled))
    assert_close(after[FOLDS[0]], before[FOLDS[0]])
    assert not torch.allclose(after[FOLDS[1]], before[FOLDS[1]], atol=1e-3)


def test_each_output_has_its_own_score_whatever_labels_are_missing():
    labels, (notes, _, _) = simulated_notes(1.2)
    targets = torch.stack([labels, 1 - labels, labels * torch.nan], 1)
    targets[::3, 1] = torch.nan
    _, values = narrowed((notes[:, 0], torch.ones(COUNT, dtype=torch.bool)), targets)
    assert auroc(values[:, 0], labels) > 0.9 and auroc(-values[:, 1], labels) > 0.9
    assert not values[:, 2].any()


def test_constant_vectors_and_vectors_of_one_fold_give_finite_scores():
    labels, (notes, times, mask) = simulated_notes(0)
    for entry in [
        (notes * 0, times, mask),
        (notes, times, mask & (torch.arange(COUNT) < 1)[:, None]),
    ]:
        assert narrowed(entry, labels[:, None])[1].isfinite().all()


def test_a_wide_panel_of_measurements_and_a_short_vector_are_left_alone():
    labels, (notes, times, mask) = simulated_notes(0)
    for entry in [(notes, times, torch.rand_like(notes) < 0.3), (notes[..., :64], times, mask)]:
        readouts, values = narrowed(entry, labels[:, None])
        assert not readouts.widths and values.shape[2] == entry[0].shape[2]


def test_a_run_learns_from_notes_and_keeps_its_readouts(tmp_path):
    labels, (notes, times, mask) = simulated_notes(0.6, 600)
    records = [
        {"notes": (when[written], own[written])} if written.any() else {}
        for own, when, written in zip(notes, times, mask, strict=True)
    ]
    recipe = Recipe(width=16, hidden=16, num_queries=2, folds=2, epochs=3, lr=1e-2)
    fit = cross_fit(Labelled(records[:400], labels[:400]), recipe, progress=False)
    fit.predictor.save(tmp_path / "weights.pt")
    loaded = Predictor.load(tmp_path / "weights.pt")
    risks = loaded.predict(records[400:])
    assert torch.equal(risks, fit.predictor.predict(records[400:]))
    assert auroc(risks, labels[400:]) > 0.8
    assert_close(loaded.predict([{}]), loaded.predict([{}, *records])[:1])
    with pytest.raises(ValueError, match=r"inputs\['notes'\] .* width 96 as in the fit, got 95"):
        loaded.predict([{"notes": (times[0], notes[0, :, 1:])}])
