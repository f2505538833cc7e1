"""Which samples each model trains on, and in which batches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusemoe_kernels.data.batching import Batch
from fusemoe_kernels.data.samples import MAX_STEPS, Samples

# Small cohorts get smaller batches, since a few steps would teach the model nothing.
FEWEST_EPOCH_STEPS = 16
SMALLEST_BATCH = 16


def subject_folds(
    labels: Tensor, subjects: Tensor, count: int, order: torch.Generator
) -> list[Tensor]:
    """The rows of each fold. A subject stays whole, and each fold gets like labels [N, K].

    A sample with no label at all is in no fold.
    """
    rows = (~labels.isnan()).any(1).nonzero()[:, 0]
    _, subject_of, sizes = subjects[rows].unique(return_inverse=True, return_counts=True)
    if len(sizes) < count:
        raise ValueError(f"{count} folds need as many subjects with a label, got {len(sizes)}")
    levels = torch.bincount(subject_of, labels[rows].double().nanmean(1)) / sizes
    shuffled = torch.randperm(len(sizes), generator=order)
    # Subjects are lined up by their mean label, and dealt out in turn.
    places = shuffled[levels[shuffled].argsort(stable=True)].argsort()
    return [rows[places[subject_of] % count == number] for number in range(count)]


def other_folds(folds: list[Tensor], number: int) -> Tensor:
    """The rows that the model of one fold trains on."""
    return torch.cat(folds[:number] + folds[number + 1 :])


class Epochs:
    """Iterating gives one shuffled epoch of batches of one size; the rows left over sit it out.

    A batch is a list of (inputs, targets). It has several parts only where a long sample would
    otherwise pad the rest. With `fixed_shapes`, all batches of one part have the same shapes.
    """

    def __init__(
        self,
        samples: Samples,
        targets: Tensor,
        rows: Tensor,
        batch_size: int,
        order: torch.Generator,
        fixed_shapes: bool = False,
    ) -> None:
        self.samples, self.targets, self.rows = samples, targets.to(samples.device), rows
        small = max(SMALLEST_BATCH, len(rows) // FEWEST_EPOCH_STEPS)
        self.size, self.order = min(batch_size, small, len(rows)), order
        self.fixed_shapes, self._short = fixed_shapes, samples
        if fixed_shapes and self.size > 1:
            # The fixed length ignores the long samples: the shortest one stands in their rows.
            fits = samples.lengths * self.size <= MAX_STEPS
            self._short = samples.select(
                torch.arange(samples.count).where(fits, samples.lengths.argmin())
            )

    def __len__(self) -> int:
        return len(self.rows) // self.size

    def __iter__(self) -> Iterator[list[tuple[Batch, Tensor]]]:
        shuffled = torch.randperm(len(self.rows), generator=self.order)
        batches = self.rows[shuffled[: len(self) * self.size]].view(-1, self.size)
        on_device = self.targets[batches.to(self.targets.device)]
        for rows, targets in zip(batches, on_device, strict=True):
            if len(parts := self.samples.split(rows)) == 1:
                yield [(self._short.batch(rows, fixed_shapes=self.fixed_shapes), targets)]
            else:
                yield [(self.samples.batch(part), self.targets[part]) for part in parts]
