"""Pretraining without labels: from the start of each sample, forecast what is measured next.

A sample has one label but hundreds of observations, so this teaches the encoders and the experts
much that the labels alone could not.
"""

import dataclasses
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.data.batching import Batch
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.nn.dropout import Dropout
from fusemoe_kernels.nn.moe.experts import Experts
from fusemoe_kernels.training.folds import Epochs
from fusemoe_kernels.training.recipe import Recipe, fusemoe_in
from fusemoe_kernels.training.step import GraphedStep, TrainingStep

# As shares of the time from a sample's first observation to its last
EARLIEST_CUT, LATEST_CUT, WINDOW = 0.3, 0.875, 0.25
# Every cut is a new task, so pretraining can go faster, and needs less dropout, than the recipe.
LR_FACTOR, DROPOUT_FACTOR = 2, 1 / 3


def pretraining_steps(samples: Samples, recipe: Recipe, training_steps: int) -> int:
    """The steps that go before `training_steps` on the labels. Static values have no future."""
    has_series = len(samples.static) < len(samples.channels)
    return round(recipe.pretraining * training_steps) if has_series else 0


def pretrain(
    model: nn.Module,
    samples: Samples,
    recipe: Recipe,
    steps: int,
    cuda_graph: bool = False,
    after_step: Callable[[], object] = lambda: None,
) -> nn.Module:
    """A pretrained copy of a new model that is or holds a FuseMoE. Its head stays untrained.

    The batches and the cuts follow torch's generators. `model` is of no use afterwards.
    """
    core = fusemoe_in(model)
    channels = sum(count for name, count in samples.channels.items() if name not in samples.static)
    task_head, core.head = core.head, nn.Linear(core.num_features, 2 * channels).to(samples.device)
    nn.init.zeros_(core.head.weight)
    nn.init.zeros_(core.head.bias)
    _set_dropout(model, DROPOUT_FACTOR * recipe.dropout)
    faster = dataclasses.replace(recipe, lr=LR_FACTOR * recipe.lr)
    step = (GraphedStep if cuda_graph else TrainingStep)(model, faster, forecast_loss)

    rows, no_targets = torch.arange(samples.count), torch.empty(samples.count, 0)
    epoch = Epochs(
        samples, no_targets, rows, recipe.batch_size, torch.default_generator, cuda_graph
    )
    for parts in itertools.islice(itertools.chain.from_iterable(itertools.repeat(epoch)), steps):
        step.in_parts([forecast_task(inputs) for inputs, _ in parts])
        after_step()
    pretrained = step.averaged_model()
    fusemoe_in(pretrained).head = task_head
    _set_dropout(pretrained, recipe.dropout)
    return pretrained


def forecast_task(inputs: Batch) -> tuple[Batch, Tensor]:
    """Cut each sample at a random time, and describe the window that follows.

    Args:
        inputs: With masks of the values' shapes, and 0 under them.

    Returns:
        What lies before the cut, moved in time so that the cut is where the sample ended. And the
            targets [B, 2, C] for the C channels of all series: each one's mean in the window, and
            whether it was observed there.
    """
    series = {name: entry for name, entry in inputs.items() if len(entry) == 3}
    # A CPU sums floats much faster than it reduces bools.
    observed = {name: mask.to(values.dtype) for name, (values, _, mask) in series.items()}
    first, last = _first_and_last(
        torch.cat([times for _, times, _ in series.values()], 1),
        torch.cat([cells.sum(2) for cells in observed.values()], 1) > 0,
    )
    cut = first.lerp(last, torch.empty_like(first).uniform_(EARLIEST_CUT, LATEST_CUT))  # [B, 1]
    end = cut + WINDOW * (last - first)

    earlier, sums, counts = dict(inputs), [], []
    for name, (values, times, mask) in series.items():
        hidden = times > cut
        window = (hidden & (times <= end)).to(values.dtype)[:, None]  # [B, 1, Lk]
        sums.append(window @ values)
        counts.append(window @ observed[name])
        earlier[name] = values, times + (last - cut).to(times.dtype), mask & ~hidden[..., None]
    total, count = torch.cat(sums, 2), torch.cat(counts, 2)
    return earlier, torch.cat([total / count.clamp_min(1), count.clamp_max(1)], 1)


def forecast_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Of outputs [B, 2 * C]: the observed means' squared error, plus the cross-entropy of which."""
    (forecasts, logits), (means, observed) = outputs.chunk(2, 1), targets.unbind(1)
    error = ((forecasts - means).square() * observed).sum() / observed.sum().clamp_min(1)
    return error + F.binary_cross_entropy_with_logits(logits, observed)


def _first_and_last(times: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The earliest and the latest of each row's observed times, [B, 1] each, or 0 with none."""
    times, observed = F.pad(times, (0, 1)), F.pad(observed, (0, 1))  # a batch may have no steps
    first = times.where(observed, torch.inf).amin(1, keepdim=True)
    last = times.where(observed, -torch.inf).amax(1, keepdim=True)
    return first.nan_to_num(posinf=0), last.nan_to_num(neginf=0)


def _set_dropout(model: nn.Module, probability: float) -> None:
    for module in model.modules():
        if isinstance(module, Dropout):
            module.p = probability
        elif isinstance(module, Experts):
            module.dropout = probability
