"""Batches drawn from a whole data set, which is collated once and kept on the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusemoe_kernels.data.batching import Batch, cell_mask
from fusemoe_kernels.runtime.checks import to_python


class Samples:
    """Cuts batches out of `inputs`, each padded only to its own longest series."""

    def __init__(self, inputs: Batch) -> None:
        self.inputs = inputs
        some_values = next(iter(inputs.values()))[0]
        self.count, self.device = len(some_values), some_values.device
        # On the host, so that cutting a batch never waits for the device.
        self._lengths = {
            name: _lengths(cell_mask(values, mask)).tolist()
            for name, (values, *times, mask) in inputs.items()
            if times
        }

    def batches(
        self, rows: Tensor, size: int, *, fixed_shapes: bool = False
    ) -> Iterator[tuple[Batch, Tensor]]:
        """The inputs of each `size` of these rows, and the rows on the device.

        `fixed_shapes` keeps all the padding, for CUDA graphs.
        """
        size = to_python(size)
        for on_host, chosen in zip(rows.split(size), rows.to(self.device).split(size), strict=True):
            numbers, batch = on_host.tolist(), {}
            for name, entry in self.inputs.items():
                if name in self._lengths and not fixed_shapes:
                    longest = max(map(self._lengths[name].__getitem__, numbers))
                    entry = tuple(part[:, :longest] for part in entry)
                batch[name] = tuple(part.index_select(0, chosen) for part in entry)
            yield batch, chosen


def remove_modalities(inputs: Batch, share: float, seed: int) -> Batch:
    """Hide each modality of each sample with probability `share`."""
    generator = torch.Generator().manual_seed(seed)
    removed = {}
    for name, (*given, mask) in sorted(inputs.items()):
        kept = torch.rand(len(mask), *[1] * (mask.ndim - 1), generator=generator) >= share
        removed[name] = (*given, mask & kept.to(mask.device))
    return removed


def _lengths(mask: Tensor) -> Tensor:
    """How far each series [B, L, C] reaches before only padding follows."""
    return (mask.any(2).flip(1).cumsum(1) > 0).sum(1)
