"""`train --compare`: FuseMoE beside simpler models, on the same folds."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusemoe_kernels.data.batching import Batch
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.training.baselines import Boosting, EarlyFusion, LateFusion, summaries
from fusemoe_kernels.training.fitting import Fit, Trainer
from fusemoe_kernels.training.folds import other_folds
from fusemoe_kernels.training.metrics import main_score
from fusemoe_kernels.training.predictor import INFERENCE_BATCH, ensemble_outputs, over_batches
from fusemoe_kernels.training.problem import Problem
from fusemoe_kernels.training.ranks import gather, own_share
from fusemoe_kernels.training.recipe import build_model
from fusemoe_kernels.training.text import printable

TIMED_CALLS = 9


class Contender(NamedTuple):
    """An ensemble of one model for each fold."""

    name: str
    held_out: Tensor  # [N, O], as in `Fit`
    parameters: int  # of one fold's model
    outputs: Callable[[Batch], Tensor]  # the ensemble's raw outputs [B, O]
    scaled: bool = True  # whether that takes the members' inputs, or the values as they came


def compare(
    trainer: Trainer, problem: Problem, fit: Fit, test: Problem | None = None
) -> list[dict[str, Any]]:
    """Train the other models, and give a row of scores, size and latency for each and for `fit`."""
    from sklearn import ensemble  # noqa: F401 (loads the OpenMP whose threads are limited below)
    from threadpoolctl import threadpool_limits

    def score(outputs: Tensor, labels: Tensor) -> float | None:
        return main_score(problem.task, problem.task.predictions(outputs), labels)

    rows, prepared_test = [], None if test is None else fit.predictor.prepare(test.samples)
    with threadpool_limits(torch.get_num_threads()):
        for contender in _contenders(trainer, problem, fit):
            row = {"model": contender.name, "validation": score(contender.held_out, fit.labels)}
            if test is not None and prepared_test is not None:
                tested = prepared_test if contender.scaled else test.samples
                row["test"] = score(over_batches(contender.outputs, tested), test.labels)
            samples = fit.samples if contender.scaled else problem.samples
            row["parameters"] = contender.parameters
            row["one_sample_ms"] = _milliseconds(contender.outputs, samples, 1)
            row["batch_ms"] = _milliseconds(contender.outputs, samples, INFERENCE_BATCH)
            rows.append(row)
    return rows


def comparison_table(rows: Sequence[dict[str, Any]], score: str) -> str:
    """The rows of `compare` in Markdown. `score` is the title of their score."""
    sets = [name for name in ("validation", "test") if name in rows[0]]
    titles = ["Model", *(f"{name.title()} {score}" for name in sets), "Parameters"]
    lines = [[*titles, "1 sample, ms", f"{INFERENCE_BATCH} samples, ms"]]
    for row in rows:
        scores = ["undefined" if row[name] is None else f"{row[name]:.4f}" for name in sets]
        costs = [f"{row['parameters']:,}", f"{row['one_sample_ms']:.1f}", f"{row['batch_ms']:.0f}"]
        lines.append([printable(row["model"]).replace("|", "\\|"), *scores, *costs])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )


def _contenders(trainer: Trainer, problem: Problem, fit: Fit) -> Iterator[Contender]:
    recipe, scaler, task = trainer.recipe, fit.predictor.scaler, problem.task
    build = functools.partial(build_model, recipe=recipe, starting_outputs=task.starting_outputs)

    def trained(name: str, new: Callable[[], nn.Module], names: Sequence[str]) -> Contender:
        own = fit._replace(samples=fit.samples.only(names))
        title = f"{printable(name)}: "
        members, held_out = trainer.train_members(lambda: new().to(trainer.device), own, title)
        return _ensemble(name, members, held_out, names)

    names = list(scaler.channels)
    yield _ensemble("FuseMoE", fit.predictor.members, fit.held_out, names)
    if len(names) > 1:
        singles = []
        for name, count in scaler.channels.items():
            new = functools.partial(build, {name: count}, [name] * (name in scaler.static))
            singles.append(trained(f"Only {name}", new, [name]))
        yield from singles
        joined, channels = {"all": sum(scaler.channels.values())}, fit.samples.channels
        yield trained("Early fusion", lambda: EarlyFusion(build(joined, []), channels), names)
        yield _late_fusion(singles, fit)
    # Each token then passes through as many hidden units as its top_k experts have together.
    dense = dataclasses.replace(recipe, num_experts=1, top_k=1, hidden=recipe.top_k * recipe.hidden)
    yield trained(
        "One dense expert", lambda: build(scaler.channels, scaler.static, recipe=dense), names
    )
    yield _boosting(trainer, problem, fit)


def _ensemble(
    name: str, members: list[nn.Module], held_out: Tensor, modalities: Sequence[str]
) -> Contender:
    def outputs(inputs: Batch) -> Tensor:
        return ensemble_outputs(members, {own: inputs[own] for own in modalities})

    return Contender(name, held_out, _size(members[0]), outputs)


def _late_fusion(singles: Sequence[Contender], fit: Fit) -> Contender:
    task, stacked = fit.predictor.task, torch.stack([own.held_out for own in singles], -1)
    targets, fusions, held_out = task.training_targets(fit.labels), [], fit.held_out.clone()
    for number, fold in enumerate(fit.folds):
        rows = other_folds(fit.folds, number)
        fusions.append(LateFusion(stacked[rows], targets[rows], task))
        held_out[fold] = fusions[-1](stacked[fold]).detach()

    def outputs(inputs: Batch) -> Tensor:
        each = torch.stack([own.outputs(inputs) for own in singles], -1).cpu()
        return torch.stack([fusion(each) for fusion in fusions]).mean(0)

    parameters = sum(own.parameters for own in singles) + _size(fusions[0])
    return Contender("Late fusion", held_out, parameters, outputs)


def _boosting(trainer: Trainer, problem: Problem, fit: Fit) -> Contender:
    task, vectors = problem.task, () if problem.schema is None else problem.schema.vectors
    summarise = functools.partial(summaries, vectors=vectors)
    features, targets = over_batches(summarise, problem.samples), task.training_targets(fit.labels)
    own = {}
    for number in own_share(len(fit.folds), trainer.group):
        rows = other_folds(fit.folds, number)
        own[number] = Boosting(features[rows], targets[rows], task, trainer.seed)
    models = {n: model for part in gather(own, trainer.group) for n, model in part.items()}
    held_out = fit.held_out.clone()
    for number, fold in enumerate(fit.folds):
        held_out[fold] = models[number](features[fold])

    def outputs(inputs: Batch) -> Tensor:
        summary = summarise(inputs)
        return torch.stack([models[number](summary) for number in sorted(models)]).mean(0)

    return Contender("Gradient boosting", held_out, models[0].size, outputs, scaled=False)


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def _milliseconds(outputs: Callable[[Batch], Tensor], samples: Samples, size: int) -> float:
    """The median time to predict `size` samples. On a CPU it is processor time, of all threads."""
    clock = time.process_time if samples.device.type == "cpu" else time.perf_counter
    seconds = []
    for call in range(TIMED_CALLS):
        rows = torch.arange(call * size, (call + 1) * size) % samples.count
        batches = [samples.batch(part) for part in samples.split(rows)]
        start = clock()
        for inputs in batches:
            outputs(inputs).cpu()  # waits for the device
        seconds.append(clock() - start)
    return 1000 * statistics.median(seconds)
