"""Tokens of several modalities, laid end to end, and the same as one padded stack."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.runtime.backend import exporting
from fusemoe_kernels.runtime.sizes import largest


class Tokens(NamedTuple):
    """A layer's input, with one segment for each modality."""

    x: Tensor  # [T, width], or [T, *token shape]
    mask: Tensor | None  # [T]
    shapes: Mapping[str, Sequence[int]]  # each segment's token axes, as they came
    sizes: tuple[int, ...]  # each segment's number of tokens


def even(sizes: Sequence[int]) -> bool:
    """Whether all segments are equally long. An exported graph must not depend on a chance."""
    if exporting():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return all([statically_known_true(size == sizes[0]) for size in sizes])
    return all([size == sizes[0] for size in sizes])


def stack(flat: Tensor, sizes: Sequence[int], fill: int = 0) -> Tensor:
    """[sum(sizes), ...] -> [G, max(sizes), ...]."""
    if even(sizes):
        return flat.unflatten(0, (len(sizes), sizes[0]))
    longest = largest(sizes)
    inner = (0, 0) * (flat.ndim - 1)
    parts = flat.split(list(sizes))
    return torch.stack(
        [F.pad(part, (*inner, 0, longest - part.shape[0]), value=fill) for part in parts]
    )


def unstack(stacked: Tensor, sizes: Sequence[int]) -> Tensor:
    """The inverse of `stack`."""
    if even(sizes):
        return stacked.flatten(0, 1)
    parts = zip(stacked.unbind(), sizes, strict=True)
    return torch.cat([part.narrow(0, 0, size) for part, size in parts])


def stack_mask(mask: Tensor | None, sizes: Sequence[int], like: Tensor) -> Tensor | None:
    """The token mask of `stack(like, sizes)`, which hides the padding too."""
    if mask is None and not even(sizes):
        mask = like.new_ones(like.shape[0], dtype=torch.bool)
    return None if mask is None else stack(mask, sizes)


def owners(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Each token's segment, as [sum(sizes), 1]."""
    return torch.cat([torch.full((size, 1), g, device=device) for g, size in enumerate(sizes)])
