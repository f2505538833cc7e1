"""Keeping the digits of the queries' and the keys' gradients, which are sums that cancel.

A score's gradient is weight * (grad * value - grad * average), which cancels where one key has
nearly all the weight. Over one channel's keys these sum to 0, so the queries' gradient cancels
wherever those keys lie far from the origin. Both magnify every rounding. So:

- the products of the backward pass round their weights as the averages had them (tiles.score_tile);
- for 16-bit inputs, grad * average and the scores' gradient enter their products in two pieces;
- each tile of queries compares what cancelled with what was left. If too little was, the gradient
  is formed again a channel at a time, from value - average in float32, less what rounding took
  from that average (lone.py).
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.tiles import (
    INFINITY,
    centre_between,
    load_tile,
    operand,
    rows_at,
)
from fusemoe_kernels.runtime.triton_math import dot


@triton.jit
def dot_in_pieces(
    x: tl.tensor, k: tl.tensor, total: tl.tensor, PIECES: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + x @ k. If k has 16 bits, each piece of x is what the earlier ones rounded off."""
    INPUT: tl.constexpr = k.dtype
    right = operand(k, INPUT)
    for _ in tl.static_range(1 if INPUT.is_fp32() else PIECES):
        piece = operand(x, INPUT)
        total = dot(piece, right, total, PRECISION)
        x -= piece.to(tl.float32)
    return total


@triton.jit
def row_squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(x * x, 1)


@triton.jit
def too_little(left: tl.tensor, terms: tl.tensor, INPUT: tl.constexpr) -> tl.tensor:
    """Both are sums of squares. At these ratios the roundings are still within the tolerance."""
    RATIO: tl.constexpr = 16.0 if INPUT.is_fp32() else 512.0 if INPUT.is_bf16() else 1024.0
    return terms > left * (RATIO * RATIO)


@triton.jit
def query_squares(
    q_rows: tl.tensor, asked: tl.tensor, D: tl.constexpr, BD: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(asked.shape, tl.float32)
    for first in tl.range(0, D, BD, num_stages=1):
        total += row_squares(load_tile(q_rows, asked, first + tl.arange(0, BD), D).to(tl.float32))
    return total


@triton.jit
def queries_lose_digits(
    terms: tl.tensor, reach: tl.tensor, total: tl.tensor, INPUT: tl.constexpr
) -> tl.tensor:
    """A typical key is taken to lie a quarter as far out as the farthest."""
    return too_little(tl.sum(row_squares(total)), terms * tl.sum(reach * reach) / 16, INPUT)


@triton.jit
def key_range(
    key: tl.tensor,
    key_row: tl.tensor,
    live_keys: tl.tensor,
    length: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each dimension, an offset that the live keys share, and their farthest from it.

    float32 has no digits to spare, so it takes the offset, times the sum of a query's score
    gradients, off that query's gradient. For 16-bit inputs the offset is 0.
    """
    CENTRED: tl.constexpr = key.dtype.element_ty.is_fp32()
    ROWS: tl.constexpr = (2048 if CENTRED else 4096) // d.shape[0]
    lowest = tl.full([ROWS, d.shape[0]], INFINITY, tl.float32)
    highest = -lowest
    for first in tl.range(0, length, ROWS, num_stages=1):
        j = first + tl.arange(0, ROWS)
        live = tl.load(live_keys + j, j < length, 0.0) != 0
        k = load_tile(rows_at(key, j, key_row, UNIT), live, d, D).to(tl.float32)
        if CENTRED:
            lowest = tl.minimum(lowest, tl.where(live[:, None], k, INFINITY))
        highest = tl.maximum(
            highest, tl.where(live[:, None], k, -INFINITY) if CENTRED else tl.abs(k)
        )
    offset, reach = tl.zeros(d.shape, tl.float32), tl.max(highest, 0)
    if CENTRED:
        low = tl.min(lowest, 0)
        offset = centre_between(low, reach)
        reach = tl.maximum(reach - offset, offset - low)
    return offset, tl.maximum(reach, 0.0)
