"""Training by cross-validation: each fold gives a validation score and a member of the ensemble."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from fusemoe_kernels.data.batching import Batch, collate
from fusemoe_kernels.data.scaler import Scaler
from fusemoe_kernels.runtime.checks import to_python
from fusemoe_kernels.training.metrics import auroc, binary_labels
from fusemoe_kernels.training.predictor import Predictor, mean_logits
from fusemoe_kernels.training.recipe import Recipe
from fusemoe_kernels.training.samples import Samples
from fusemoe_kernels.training.step import GraphedStep, TrainingStep


class Labelled(NamedTuple):
    """Records for `fk.data.collate`, and their labels [N] of 0 and 1."""

    records: list[dict[str, Any]]
    labels: Tensor


class Fit(NamedTuple):
    """The result of `cross_fit`."""

    predictor: Predictor
    validation_auroc: float  # of each record's score from the one member that did not train on it
    samples: Samples  # the records, prepared
    folds: list[Tensor]  # the rows that each member did not train on


def cross_fit(
    data: Labelled,
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    cuda_graph: bool = False,
    progress: bool = True,
) -> Fit:
    """Train one model for each fold, on all the other folds. Seeds torch's generators."""
    labels, seed = binary_labels(data.labels, len(data.records)), to_python(seed)
    if len(labels) < recipe.folds:
        raise ValueError(f"{recipe.folds} folds need as many records, got {len(labels)}")
    inputs = collate(data.records)
    predictor = Predictor(Scaler.fit(inputs), recipe, device)
    samples = Samples(predictor.prepare(inputs))
    torch.manual_seed(seed)
    order = torch.Generator().manual_seed(seed)  # apart from the weights' and dropout's draws
    folds = _stratified_folds(labels, recipe.folds, order)
    trained_rows = [torch.cat(folds[:n] + folds[n + 1 :]) for n in range(recipe.folds)]
    steps = sum(_epoch_steps(len(rows), recipe.batch_size) for rows in trained_rows)

    held_out = torch.empty_like(labels)
    with tqdm(
        total=recipe.epochs * steps, unit="step", mininterval=0.5, disable=not progress
    ) as bar:
        for number, (fold, rows) in enumerate(zip(folds, trained_rows, strict=True), 1):
            bar.set_description(f"fold {number}/{recipe.folds}", refresh=False)
            step = (GraphedStep if cuda_graph else TrainingStep)(predictor.new_member(), recipe)
            for epoch in range(1, recipe.epochs + 1):
                losses = []
                for batch in shuffled_batches(samples, labels, rows, recipe, order, cuda_graph):
                    losses.append(step(*batch))
                    bar.update()
                loss = torch.stack(losses).mean()
                if not loss.isfinite():
                    raise FloatingPointError(
                        f"the loss is {loss} in epoch {epoch} of fold {number}"
                    )
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            predictor.members.append(step.averaged_model())
            held_out[fold] = mean_logits(predictor.members[-1:], samples, fold)
    return Fit(predictor, auroc(held_out, labels), samples, folds)


def shuffled_batches(
    samples: Samples,
    labels: Tensor,
    rows: Tensor,
    recipe: Recipe,
    order: torch.Generator,
    fixed_shapes: bool = False,
) -> Iterator[tuple[Batch, Tensor]]:
    """One epoch of (inputs, labels), all of one batch size; the rows left over sit it out."""
    used = _epoch_steps(len(rows), recipe.batch_size) * recipe.batch_size
    rows = rows[torch.randperm(len(rows), generator=order)[:used]]
    labels = labels.to(samples.device)
    for inputs, chosen in samples.batches(rows, recipe.batch_size, fixed_shapes=fixed_shapes):
        yield inputs, labels[chosen]


def _epoch_steps(rows: int, batch_size: int) -> int:
    return max(1, rows // batch_size)


def _stratified_folds(labels: Tensor, count: int, order: torch.Generator) -> list[Tensor]:
    rows = torch.randperm(len(labels), generator=order)
    rows = rows[labels[rows].argsort(stable=True)]
    return [rows[start::count] for start in range(count)]
