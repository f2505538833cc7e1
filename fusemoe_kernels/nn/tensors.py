"""Reshapes, casts and masks that work on every device, and under export."""

import torch
from torch import Tensor

from fusemoe_kernels.runtime.backend import exporting


def widest(x: Tensor) -> Tensor:
    """x in float64, on the CPU if its device is Apple's, which has none."""
    return (x.cpu() if x.is_mps else x).double()


def regroup(x: Tensor, *shape: int) -> Tensor:
    """`reshape`. Merging some of many axes gives torch 2.11 strides that it cannot export."""
    return x.flatten().view(shape) if exporting() else x.reshape(*shape)


def zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """x with zeros, whatever it held, where `mask`, which has its leading axes, is 0."""
    if mask is None:
        return x
    return torch.where(mask.bool()[(...,) + (None,) * (x.ndim - mask.ndim)], x, 0)
