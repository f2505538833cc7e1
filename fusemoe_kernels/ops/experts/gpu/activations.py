"""The hidden layer's activations and dropout, with their slopes, on float32 tiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.groups import block
from fusemoe_kernels.runtime.triton_math import dropout_keep, dropout_row_keys


class Activation(NamedTuple):
    name: str | None
    seed: Tensor | None = None  # None: no dropout
    threshold: int = 0
    scale: float = 1.0

    @property
    def halves(self) -> int:
        """Pre-activations for each hidden unit."""
        return 2 if self.name == "swiglu" else 1


NO_ACTIVATION = Activation(None)


@triton.jit
def unit_columns(
    start: tl.tensor, UNITS: tl.constexpr, BU: tl.constexpr, HALVES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The pre-activations of BU hidden units from `start`, and which of them exist.

    With two halves, each gate is followed by its value: one product then makes both, and leaves
    them in the same thread.
    """
    if HALVES == 2:
        place = tl.arange(0, 2 * BU)
        units = start + place // 2
        columns, exist = units + place % 2 * UNITS, units < UNITS
    else:
        columns, exist = block(start, UNITS, BU)
    return columns, exist


@triton.jit
def split_halves(z: tl.tensor, HALVES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The gates and the values of a tile in the order of unit_columns; with one half, z twice."""
    if HALVES == 2:
        gates, values = tl.split(tl.reshape(z, [z.shape[0], z.shape[1] // 2, 2]))
    else:
        gates, values = z, z
    return gates, values


@triton.jit
def activate(
    z: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The activation, and its slopes in z and in swiglu's values. Unused results cost nothing."""
    if ACTIVATION == "relu":
        hidden, slope = tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    elif ACTIVATION == "gelu":
        hidden, below = _gelu(z, DTYPE)
        slope = below + z * 0.3989422804014327 * tl.exp2(-0.7213475204444817 * z * z)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        share = tl.sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * (z * z)))
        hidden = z * share
        slope = share + hidden * (1 - share) * (1.5957691216057308 + 0.21406444881780073 * (z * z))
    else:
        tl.static_assert(ACTIVATION == "silu" or ACTIVATION == "swiglu", "unknown activation")
        share = tl.sigmoid(z)
        hidden = z * share
        slope = share + hidden * (1 - share)
    value_slope = hidden
    if ACTIVATION == "swiglu":
        hidden, slope = hidden * values, slope * values
    return hidden, slope, value_slope


@triton.jit
def _gelu(z: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """GELU, and the normal distribution's mass below z."""
    if tl.float32 == DTYPE:
        below = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        hidden = z * below
    else:
        # A fit of log2 of the mass beyond |z|, which falls without bound. Its error is relative,
        # at most 5e-4 up to 4 and 2e-3 up to 6, so units that are nearly off keep their digits.
        a = tl.abs(z)
        fit = -0.046015725 + a * (0.0051470966 - 0.0002515676 * a)
        tail = tl.exp2(-1.0 + a * (-1.1483963 + a * (-0.46678793 + a * fit)))
        below = tl.where(z < 0, tail, 1 - tail)
        hidden = tl.maximum(z, 0.0) - a * tail
    return hidden, below


@triton.jit
def dropout_factors(
    seed: tl.tensor, rows: tl.tensor, units: tl.tensor, threshold: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """`scale` where a hidden unit is kept, or 0. `seed` is loaded; rows and units broadcast."""
    keys = dropout_row_keys(seed, rows)
    return tl.where(dropout_keep(keys, units, threshold), scale, 0.0)
