"""The first pass over the values and the mask, which fills `packed` and `summary`."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.tiles import (
    INFINITY,
    SEGMENT,
    centre_between,
    operand,
    peel,
    summary_of,
)

CHANNELS = tl.constexpr(16)  # that one program packs


@triton.jit
def observed_tile(
    mask: tl.tensor,
    steps: tl.tensor,
    inside: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    MASK: tl.constexpr,
) -> tl.tensor:
    """[steps, channels] of a mask of width MASK: C, 1, or 0 for none."""
    seen = inside[:, None] & (c < C)[None, :]
    if MASK == 1:
        seen &= (tl.load(mask + steps, inside, 0) != 0)[:, None]
    elif MASK > 1:
        seen = tl.load(mask + steps[:, None] * C + c[None, :], seen, 0) != 0
    return seen


@triton.jit
def live_steps(
    mask: tl.tensor, steps: tl.tensor, inside: tl.tensor, C: tl.constexpr, MASK: tl.constexpr
) -> tl.tensor:
    """Which of these steps observe some channel."""
    seen = tl.zeros([steps.shape[0], CHANNELS], tl.int32)
    for first in range(0, MASK if MASK > 1 else 1, CHANNELS):
        c = first + tl.arange(0, CHANNELS)
        seen |= observed_tile(mask, steps, inside, c, C, MASK).to(tl.int32)
    return tl.max(seen, 1) > 0


@triton.jit(do_not_specialize=["value_batch", "value_row", "keys"])
def pack_kernel(
    value: tl.tensor,
    mask: tl.tensor,
    packed: tl.tensor,
    summary: tl.tensor,
    value_batch: tl.tensor,
    value_row: tl.tensor,
    value_column: tl.tensor,
    keys: tl.tensor,
    C: tl.constexpr,
    CP: tl.constexpr,
    PACKED: tl.constexpr,
    MASK: tl.constexpr,
    MEAN: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> None:
    """Each sample has a program for each strip of channels, then one for each segment of keys."""
    STRIPS: tl.constexpr = (C + CHANNELS - 1) // CHANNELS
    b, job = peel(tl.program_id(0), STRIPS + tl.cdiv(keys, SEGMENT))
    centres, observed, live_keys, ends = summary_of(summary, b, keys, CP)
    first_step = b.to(tl.int64) * keys
    if job < STRIPS:
        c = job * CHANNELS + tl.arange(0, CHANNELS)
        columns = value + b.to(tl.int64) * value_batch + c.to(tl.int64) * value_column
        centre, present = _centres(columns, value_row, mask, first_step, keys, c, C, MASK)
        if DROPOUT:  # the kept weights do not sum to 1
            centre = tl.zeros_like(centre)
        elif MEAN:
            centre += _means(columns, value_row, keys, ~present & (c < C))
        tl.store(centres + c, centre, c < CP)
        tl.store(observed + c, present.to(tl.float32), c < CP)

        for first in range(0, keys, 128):
            j = first + tl.arange(0, 128)
            inside = (j < keys)[:, None] & (c < CP)[None, :]
            seen = observed_tile(mask, first_step + j, j < keys, c, C, MASK)
            read = seen | (inside & ~present[None, :]) if MEAN and DROPOUT else seen
            x = tl.load(columns[None, :] + j[:, None].to(tl.int64) * value_row, read, 0.0)
            centred = tl.where(read, x.to(tl.float32) - centre[None, :], 0.0)
            to = packed + (first_step + j)[:, None] * PACKED + c[None, :]
            tl.store(to, operand(centred, value.dtype.element_ty), inside)
            if PACKED > CP:
                tl.store(to + CP, operand(seen.to(tl.float32), value.dtype.element_ty), inside)
    else:
        step = (job - STRIPS) * SEGMENT + tl.arange(0, SEGMENT)
        live = live_steps(mask, first_step + step, step < keys, C, MASK)
        tl.store(live_keys + step, live.to(tl.float32), step < keys)
        tl.store(ends + job - STRIPS, tl.max(tl.where(live, step + 1, 0)).to(tl.float32))


@triton.jit
def _centres(
    columns: tl.tensor,
    value_row: tl.tensor,
    mask: tl.tensor,
    first_step: tl.tensor,
    keys: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    MASK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each channel's centre, and whether it was observed.

    Values of one sign are measured from the one nearest to 0. That makes none of them larger, and
    keeps the digits of the gradients, which depend on their differences alone.
    """
    lowest = tl.full([128, CHANNELS], INFINITY, tl.float32)
    highest, present = -lowest, tl.zeros([128, CHANNELS], tl.int32)
    for first in range(0, keys, 128):
        j = first + tl.arange(0, 128)
        seen = observed_tile(mask, first_step + j, j < keys, c, C, MASK)
        x = tl.load(columns[None, :] + j[:, None].to(tl.int64) * value_row, seen, 0.0)
        lowest = tl.minimum(lowest, tl.where(seen, x.to(tl.float32), INFINITY))
        highest = tl.maximum(highest, tl.where(seen, x.to(tl.float32), -INFINITY))
        present |= seen.to(tl.int32)
    low, high = tl.min(lowest, 0), tl.max(highest, 0)
    centre = centre_between(low, high)
    if not columns.dtype.element_ty.is_fp32():
        centre = _on_grid(centre, tl.maximum(high, -low), columns.dtype.element_ty)
    return centre, tl.max(present, 0) > 0


@triton.jit
def _on_grid(centre: tl.tensor, largest: tl.tensor, INPUT: tl.constexpr) -> tl.tensor:
    """The centre without the bits below the largest value's last, so that differences are exact."""
    bits = centre.to(tl.int32, bitcast=True)
    lower = (largest.to(tl.int32, bitcast=True) >> 23 & 0xFF) - (bits >> 23 & 0xFF)
    cut = tl.minimum(lower + (16 if INPUT.is_bf16() else 13), 24)
    return tl.where(cut < 24, (bits >> cut << cut).to(tl.float32, bitcast=True), 0.0)


@triton.jit
def _means(
    columns: tl.tensor, value_row: tl.tensor, keys: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    total = tl.zeros([128, CHANNELS], tl.float32)
    for first in range(0, tl.where(tl.max(wanted.to(tl.int32)) > 0, keys, 0), 128):
        j = first + tl.arange(0, 128)[:, None]
        x = tl.load(
            columns[None, :] + j.to(tl.int64) * value_row, (j < keys) & wanted[None, :], 0.0
        )
        total += x.to(tl.float32)
    return tl.sum(total, 0) / tl.maximum(keys, 1)
