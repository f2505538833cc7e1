"""What comes before and after a model's training on the labels: pretraining and recentering."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from fusemoe_kernels import demo
from fusemoe_kernels.data import Samples
from fusemoe_kernels.training import Recipe, build_model, cross_fit, fitting, with_magnitudes
from fusemoe_kernels.training.calibration import recenter
from fusemoe_kernels.training.pretraining import (
    EARLIEST_CUT,
    LATEST_CUT,
    WINDOW,
    forecast_loss,
    forecast_task,
    pretrain,
    pretraining_steps,
)
from fusemoe_kernels.training.tasks import Task

SMALL = Recipe(width=16, hidden=16, num_queries=2, folds=2, epochs=1, batch_size=16)


def series(batch, steps, channels, dtype=torch.float32):
    mask = torch.rand(batch, steps, channels) < 0.5
    times = torch.rand(batch, steps, dtype=dtype) * mask.any(2)
    return torch.randn(mask.shape) * mask, times, mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_targets_are_the_window_after_all_that_the_model_sees(dtype):
    inputs = {"a": series(20, 30, 3), "b": series(20, 4, 2, dtype)}
    age = torch.randn(20, 1), torch.ones(20, 1, dtype=torch.bool)
    earlier, targets = forecast_task(inputs | {"age": age})
    assert earlier["age"] is age
    for row in range(20):
        seen = torch.cat([times[row, mask[row].any(1)] for _, times, mask in inputs.values()])
        first, last = seen.min(), seen.max()
        cut = last - (earlier["a"][1] - inputs["a"][1])[row, 0]
        assert EARLIEST_CUT <= (cut - first) / (last - first) <= LATEST_CUT
        expected = []
        for name, (values, times, mask) in inputs.items():
            assert earlier[name][1].dtype == times.dtype
            assert torch.equal(earlier[name][2][row], mask[row] & (times[row, :, None] <= cut))
            window = (times[row] > cut) & (times[row] <= cut + WINDOW * (last - first))
            cells = values[row, window].where(mask[row, window], torch.nan)
            expected.append(torch.stack([cells.nanmean(0).nan_to_num(), mask[row, window].any(0)]))
        assert_close(targets[row], torch.cat(expected, 1))


@pytest.mark.parametrize("steps", [0, 1])
def test_series_without_a_future_have_a_finite_loss(steps):
    earlier, targets = forecast_task({"a": series(9, steps, 2)})
    assert earlier["a"][1].isfinite().all() and not targets.any()
    assert forecast_loss(torch.randn(9, 4), targets).isfinite()


def test_pretraining_teaches_the_features_and_leaves_the_head():
    # The first channel stays at a sample's level, which so tells its future. The others are noise.
    level, (values, times, mask) = torch.randn(128, 1), series(128, 12, 8)
    values[..., 0] = level * mask[..., 0]
    samples = Samples.from_batch({"a": (values, times, mask)}).map(with_magnitudes)
    recipe = dataclasses.replace(SMALL, width=4, dropout=0.0, lr=2e-2, average_decay=0.8)
    model = build_model({"a": 8}, [], recipe, starting_outputs=[0.5]).eval()
    batch = samples.batch(torch.arange(128))

    def unexplained(model):
        features = torch.nn.functional.pad(model.encode(batch)[0].detach(), (0, 1), value=1)
        return (features @ torch.linalg.lstsq(features, level).solution - level).var()

    before = unexplained(model)
    pretrained = pretrain(model, samples, recipe, 60)
    assert unexplained(pretrained) < before / 3
    assert torch.equal(pretrained(batch)[0], torch.full((128, 1), 0.5))


def test_every_fold_starts_from_the_pretrained_model(monkeypatch):
    pretrained, started, step = [], [], fitting.TrainingStep

    def spy_on_pretraining(*arguments):
        pretrained.append(pretrain(*arguments))
        return pretrained[-1]

    def spy_on_training(model, *rest):
        started.append({key: value.clone() for key, value in model.state_dict().items()})
        return step(model, *rest)

    monkeypatch.setattr(fitting, "pretrain", spy_on_pretraining)
    monkeypatch.setattr(fitting, "TrainingStep", spy_on_training)
    fit = cross_fit(demo.simulated_cohort(40, 0).train, SMALL, progress=False)
    assert repr(pretrained[0]) == repr(fit.predictor.new_member())  # its dropout, for one
    assert_close(started, [dict(model.state_dict()) for model in pretrained] * 2)


def test_static_modalities_alone_get_one_query_and_no_pretraining():
    samples = Samples.from_batch({"age": (torch.randn(5, 2), torch.ones(5, 2, dtype=torch.bool))})
    assert pretraining_steps(samples, SMALL, 100) == 0
    assert build_model({"age": 2}, ["age"], SMALL).num_queries == 1


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel", "regression"])
def test_recentering_makes_the_mean_prediction_the_mean_label(kind):
    labels = (torch.rand(2000, 2 if kind == "multilabel" else 1) < 0.3).float()
    labels[::2, 1:] = torch.nan
    task = Task.fit(labels, kind, "ab"[: labels.shape[1]], ["no", "yes", "never"])
    model = build_model({"a": 1}, [], SMALL, starting_outputs=[0.0] * len(task.means))
    outputs = torch.randn(2000, len(task.means)) - 2
    recenter(model, outputs, task.training_targets(labels), task.loss)
    errors = task.predictions(outputs + model.head.bias.detach()) - task.targets(labels)
    assert errors.nanmean(0).abs().max() < 0.005
