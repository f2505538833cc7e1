"""Device functions that the attention kernels share. layout.py describes their buffers.

H, D and C count heads, head dimensions and channels; CP is C padded, and PACKED the width of
`packed`. A tile holds BQ queries, BK keys, BD head dimensions and BC channels.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention import layout
from fusemoe_kernels.runtime.triton_math import (
    dot_rows,
    dropout_keep,
    dropout_row_keys,
    narrow,
    round_to_tf32,
)

SEGMENT = tl.constexpr(layout.SEGMENT)
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)

# Lengths and strides change from call to call, and must not cause a compile.
VARYING = (
    *("query_batch", "query_head", "query_row", "key_batch", "key_head", "key_row"),
    *("queries", "keys", "threshold", "span", "splits", "batch", "grad_head", "grad_row"),
)


@triton.jit
def peel(index: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Take the fastest axis off a flat index: the rest, and the place along that axis."""
    return index // count, index % count


@triton.jit
def head_start(
    tensor: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """Strides come in units of UNIT elements, which tells the compiler how rows are aligned."""
    return tensor + (b.to(tl.int64) * batch_stride + h * head_stride.to(tl.int64)) * UNIT


@triton.jit
def rows_at(start: tl.tensor, rows: tl.tensor, stride: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return start + rows.to(tl.int64) * stride * UNIT


@triton.jit
def load_tile(
    rows: tl.tensor, wanted: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """These columns of the wanted rows, which are given as pointers; 0 elsewhere."""
    inside = wanted[:, None] & (columns < WIDTH)[None, :]
    return tl.load(rows[:, None] + columns[None, :], inside, 0.0)


@triton.jit
def summary_of(
    summary: tl.tensor, b: tl.tensor, keys: tl.tensor, CP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to one sample's centres, observed channels, live keys and segment ends."""
    centres = summary + b.to(tl.int64) * (2 * CP + keys + tl.cdiv(keys, SEGMENT))
    return centres, centres + CP, centres + 2 * CP, centres + 2 * CP + keys


@triton.jit
def notes_of(
    notes: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    queries: tl.tensor,
    TILES: tl.constexpr,
    BC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Pointers into `notes` [B, H, channel tiles, 3 + BC, Lq], which the backward kernels pass on.

    The first is each query's shared peak. If the mask has channels, the second is whether any of
    them was done alone; if not, it is the gradient of the one sum of weights. The third is whether
    the keys' gradient must take every channel alone. The last is to lone.py's remainders [BC, Lq],
    which are all that dropout uses.
    """
    peaks = notes + (head.to(tl.int64) * TILES + tile) * (3 + BC) * queries
    return peaks, peaks + queries, peaks + 2 * queries, peaks + 3 * queries


@triton.jit
def live_length(ends: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The number of keys up to the last live one. The padding after it is skipped."""
    segments, found = tl.cdiv(keys, SEGMENT), tl.zeros([32], tl.float32)
    for first in range(0, segments, 32):
        segment = first + tl.arange(0, 32)
        found = tl.maximum(found, tl.load(ends + segment, segment < segments, 0.0))
    return tl.max(found).to(tl.int32)


@triton.jit
def operand(x: tl.tensor, INPUT: tl.constexpr) -> tl.tensor:
    """x as a factor of a product. float16 is too narrow for weights, so it takes tf32."""
    if INPUT.is_bf16():
        result = narrow(x, tl.bfloat16)
    elif INPUT.is_fp16() and x.dtype == tl.float32:
        result = round_to_tf32(x)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def score_tile(
    left: tl.tensor,
    left_rows: tl.tensor,
    left_wanted: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    right_wanted: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The scores of left @ right.T, read piece by piece if the tiles do not span the head.

    16-bit inputs round their weights, which must come out the same in every kernel and under any
    running peak. So their scores are exponents of 2, from which a whole peak is taken exactly: the
    192, which no softmax sees, leaves them no bits below 2^-16.
    """
    if left.shape[1] >= D:
        total = dot_rows(left, right, None, PRECISION)
    else:
        total = tl.zeros([left.shape[0], right.shape[0]], tl.float32)
        for first in tl.range(0, D, 32, num_stages=1):
            d = first + tl.arange(0, 32)
            piece = load_tile(right_rows, right_wanted, d, D)
            total = dot_rows(load_tile(left_rows, left_wanted, d, D), piece, total, PRECISION)
    return total * scale if left.dtype.is_fp32() else tl.fma(total, scale * LOG2_E, 192.0)


@triton.jit
def power(x: tl.tensor, INPUT: tl.constexpr) -> tl.tensor:
    """The weight of a difference of scores."""
    return tl.exp(x) if INPUT.is_fp32() else tl.exp2(x)


@triton.jit
def channel_cells(
    packed_rows: tl.tensor, live: tl.tensor, c: tl.tensor, CP: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """Which of these keys observed channel c."""
    return tl.load(packed_rows + CP + c, live, 0.0).to(tl.float32) != 0 if PACKED > CP else live


@triton.jit
def undropped(
    x: tl.tensor, seed: tl.tensor, cells: tl.tensor, query: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """x where dropout keeps it. `cells` is the flat index of (sample, head, key, channel)."""
    if seed is not None:
        keep = dropout_keep(dropout_row_keys(tl.load(seed), cells), query, threshold)
        result = tl.where(keep, x, 0.0)
    else:
        result = x
    return result


@triton.jit
def below(scores: tl.tensor, peak: tl.tensor, wanted: tl.tensor, INPUT: tl.constexpr) -> tl.tensor:
    """Weights from recomputed scores, which may exceed their saved peak by a rounding."""
    return power(tl.minimum(tl.where(wanted, scores, -INFINITY) - peak, 0.0), INPUT)


@triton.jit
def centre_between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The point of [low, high] nearest to 0, or 0 if that is not finite."""
    nearest = tl.where(low > 0, low, tl.where(high < 0, high, 0.0))
    return tl.where(tl.abs(nearest) < INFINITY, nearest, 0.0)
