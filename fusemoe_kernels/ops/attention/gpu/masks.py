"""Reading the mask. MASK says what it is: "cells" [B, Lk, C], "steps" [B, Lk, 1] or "none"."""

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.runtime.triton_math import dropout_keep, dropout_row_keys


def mask_kind(mask: Tensor | None) -> str:
    return "none" if mask is None else "cells" if mask.shape[2] > 1 else "steps"


@triton.jit
def observed(
    mask: tl.tensor,  # [B, Lk, C or 1], or None
    first_step: tl.tensor,  # b * Lk + a key
    rows: tl.tensor,  # steps from there
    count: tl.tensor,  # the rows from here on are outside
    c: tl.tensor,  # the tile's channels
    channels: tl.tensor,
    MASK: tl.constexpr,
) -> tl.tensor:
    """Which cells of a tile [rows, c] are observed."""
    seen = (rows < count)[:, None] & (c < channels)[None, :]
    if MASK == "cells":
        at = rows[:, None] * channels + c[None, :]
        seen = tl.load(mask + first_step * channels + at, seen, 0) != 0
    elif MASK == "steps":
        seen &= (tl.load(mask + first_step + rows, rows < count, 0) != 0)[:, None]
    return seen


@triton.jit
def most_bits(bits: tl.tensor) -> tl.tensor:
    """The number of set bits in the fullest of these uint64 numbers."""
    pairs = bits - (bits >> 1 & 0x5555555555555555)
    fours = (pairs & 0x3333333333333333) + (pairs >> 2 & 0x3333333333333333)
    eights = (fours + (fours >> 4)) & 0x0F0F0F0F0F0F0F0F
    return tl.max((eights * 0x0101010101010101 >> 56).to(tl.int32))


@triton.jit
def pop_lowest_bit(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each integer: whether it has a bit set, the lowest one's place or 0, and the rest."""
    rest = bits & (bits - 1)
    # A power of 2 shows its place in its float's exponent.
    place = ((bits ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return place >= 0, tl.maximum(place, 0), rest


@triton.jit
def undropped(
    x: tl.tensor,
    seed: tl.tensor,  # [1], or None
    cells: tl.tensor,  # the flat index of (sample, head, key, channel)
    i: tl.tensor,  # the queries
    threshold: tl.tensor,
) -> tl.tensor:
    """x where dropout keeps it, and 0 elsewhere. x, `cells` and i broadcast together."""
    if seed is not None:
        x = tl.where(dropout_keep(dropout_row_keys(tl.load(seed), cells), i, threshold), x, 0.0)
    return x
