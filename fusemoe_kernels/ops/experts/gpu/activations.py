"""The hidden layer's activations and dropout, with their slopes, on float32 tiles.

To add an activation to this backend, write its function and list it in ACTIVATIONS.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.groups import block
from fusemoe_kernels.runtime.dropout import keep_scale, keep_threshold
from fusemoe_kernels.runtime.triton_math import (
    INTERPRETED,
    dropout_keep,
    dropout_row_keys,
    reciprocal,
)


class Activation(NamedTuple):
    """An activation and the dropout after it."""

    function: triton.JITFunction | None = None
    gated: bool = False  # the function's result is multiplied by a second pre-activation
    seed: Tensor | None = None  # None: no dropout
    threshold: int = 0
    scale: float = 1.0

    @classmethod
    def of(cls, name: str, seed: Tensor | None, dropout_p: float) -> Activation:
        if name not in ACTIVATIONS:
            raise ValueError(f"unknown activation {name!r}: the GPU kernels have {[*ACTIVATIONS]}")
        return cls(*ACTIVATIONS[name][:2], seed, keep_threshold(dropout_p), keep_scale(dropout_p))

    @property
    def halves(self) -> int:
        """Pre-activations for each hidden unit."""
        return 2 if self.gated else 1

    @property
    def dropout(self) -> tuple[Tensor | None, int, float]:
        return self.seed, self.threshold, self.scale


# Each function gives the activation of z and its slope. DTYPE is what the results will be rounded
# to. With BACKWARD the slope is used, so the two may share work; otherwise it costs nothing.


@triton.jit
def _relu(z: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)


@triton.jit
def _gelu(z: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr) -> tuple[tl.tensor, ...]:
    tail = _normal_tail(tl.abs(z), DTYPE)
    below = _mass_below(z, tail)
    density = tl.exp2(-0.7213475204444817 * (z * z) - 1.3257480647361595)
    return z * below if BACKWARD else tl.maximum(z, 0.0) - tl.abs(z) * tail, below + z * density


@triton.jit
def _gelu_tanh(z: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """(1 + tanh(u)) / 2 is sigmoid(2 u)."""
    share = _sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * (z * z)))
    hidden, inner_slope = z * share, 1.5957691216057308 + 0.21406444881780073 * (z * z)
    return hidden, share + hidden * (1 - share) * inner_slope


@triton.jit
def _silu(z: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr) -> tuple[tl.tensor, ...]:
    share = _sigmoid(z)
    hidden = z * share
    return hidden, share + hidden * (1 - share)


ACTIVATIONS = {
    "gelu": Activation(_gelu),
    "gelu_tanh": Activation(_gelu_tanh),
    "relu": Activation(_relu),
    "silu": Activation(_silu),
    "swiglu": Activation(_silu, gated=True),
}
NO_ACTIVATION = Activation()


@triton.jit
def unit_columns(
    start: tl.tensor, UNITS: tl.constexpr, BU: tl.constexpr, HALVES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The pre-activations of BU hidden units from `start`, and their mask.

    With two halves, the gates are followed by their values: one product then makes both, and
    leaves a gate in the same thread as its value.
    """
    if HALVES == 2:
        place = tl.arange(0, 2 * BU)
        units = start + place % BU
        columns, column_mask = units + place // BU * UNITS, units < UNITS
    else:
        columns, column_mask = block(start, UNITS, BU)
    return columns, column_mask


@triton.jit
def split_halves(z: tl.tensor, HALVES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The gates and the values of a tile in the order of unit_columns; with one half, z twice."""
    if HALVES == 2:
        halves = tl.reshape(z, [z.shape[0], 2, z.shape[1] // 2])
        gates, values = tl.split(tl.permute(halves, 0, 2, 1))
    else:
        gates, values = z, z
    return gates, values


@triton.jit
def activate(
    z: tl.tensor,  # [rows, units]
    values: tl.tensor,  # [rows, units], read only with two halves
    ACTIVATION: tl.constexpr,  # Activation.function
    HALVES: tl.constexpr,
    DTYPE: tl.constexpr,
    BACKWARD: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """The hidden layer, and its slopes in z and in the values."""
    value_slope, slope = ACTIVATION(z, DTYPE, BACKWARD)
    hidden = value_slope
    if HALVES == 2:
        hidden, slope = hidden * values, slope * values
    return hidden, slope, value_slope


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return reciprocal(1 + tl.exp2(-1.4426950408889634 * z))


@triton.jit
def _normal_tail(a: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The normal distribution's mass beyond a >= 0, from a fit of its log2.

    Both fits fall without bound. Their error is relative, so units that are nearly off keep their
    digits: in float32 at most 3e-6 up to 5 (and 6e-8 of the whole mass anywhere), and in 16 bits
    5e-4 up to 4 and 2e-3 up to 6.
    """
    if tl.float32 == DTYPE:
        fit = 6.52203671e-5 + a * (-9.18510614e-6 + a * (7.06321089e-7 - 2.34177993e-8 * a))
        fit = 0.00706636161 + a * (-9.21524552e-5 + a * (-2.38070439e-4 + a * fit))
        fit = -1.15110743 + a * (-0.459192276 + a * (-0.0525260456 + a * fit))
    else:
        fit = -0.046015725 + a * (0.0051470966 - 0.0002515676 * a)
        fit = -1.1483963 + a * (-0.46678793 + a * fit)
    return tl.exp2(a * fit - 1.0)


@triton.jit
def _mass_below(z: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """`tail` where z is negative, or else 1 - tail. tl.where would take one more instruction."""
    if INTERPRETED:
        below = tl.where(z < 0, tail, 1 - tail)
    else:
        below = tl.inline_asm_elementwise(
            """{
            .reg .pred p;
            setp.ge.f32 p, $1, 0f00000000;
            mov.b32 $0, $2;
            @p sub.f32 $0, 0f3F800000, $0;
            }""",
            "=r,r,r", [z, tail], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    return below


@triton.jit
def dropout_factors(
    seed: tl.tensor, rows: tl.tensor, units: tl.tensor, threshold: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """`scale` where a hidden unit is kept, or 0. `seed` is loaded; rows and units broadcast."""
    keys = dropout_row_keys(seed, rows)
    return tl.where(dropout_keep(keys, units, threshold), scale, 0.0)
