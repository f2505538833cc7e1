"""The backward pass of the channels that the forward pass did on their own.

Where products would lose too many digits, the score gradients of `every` channel are formed here.

Arguments that run along queries and those that run along keys come in as a column and a row, or
the other way round, to match `scores`.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.tiles import (
    below,
    channel_cells,
    load_tile,
    rows_at,
    score_tile,
    undropped,
)

ROUNDING = tl.constexpr(2.0**-22)  # of an average that the products gave


@triton.jit
def lone_inverse(saved: tl.tensor) -> tl.tensor:
    """1 / a channel's sum of weights for the queries at which it was alone, and otherwise 0."""
    return tl.where(saved >= 0, 0.0, -saved)


@triton.jit
def is_lone(inverse: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Whether a channel is worth a visit. Under dropout all are, which saves the reduction."""
    return True if seed is not None else tl.max((inverse != 0).to(tl.int32)) > 0


@triton.jit
def find_remainders(
    remainders: tl.tensor,
    queries: tl.tensor,
    i: tl.tensor,
    q: tl.tensor,
    q_rows: tl.tensor,
    d: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    scale: tl.tensor,
    live_keys: tl.tensor,
    length: tl.tensor,
    stats_rows: tl.tensor,
    first_cell: tl.tensor,
    packed: tl.tensor,
    tile: tl.tensor,
    every: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    D: tl.constexpr,
    C: tl.constexpr,
    CP: tl.constexpr,
    PACKED: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Stores what rounding took from the averages of a tile of channels.

    Where one key has nearly all the weight, that is as large as its value's distance from the
    average. The programs that share these queries all store the same numbers.
    """
    asked = i < queries
    for c in tl.range(tile * BC, tl.minimum(tile * BC + BC, C), num_stages=1):
        saved = tl.load(stats_rows + CP + c, asked, 0.0)
        wanted = _has_remainder(saved, every, q.dtype)
        if tl.max(wanted.to(tl.int32)) > 0:
            top, bottom = tl.zeros(i.shape, tl.float32), tl.zeros(i.shape, tl.float32)
            for first in tl.range(0, length, BK, num_stages=1):
                j = first + tl.arange(0, BK)
                live = tl.load(live_keys + j, j < length, 0.0) != 0
                k_rows = rows_at(key, j, key_row, UNIT)
                k = load_tile(k_rows, live, d, D)
                weights, apart = _weights_and_distances(
                    score_tile(q, q_rows, asked, k, k_rows, live, scale, D, PRECISION),
                    c,
                    saved[:, None],
                    i[:, None],
                    asked[:, None],
                    stats_rows[:, None],
                    (first_cell + j.to(tl.int64) * C)[None, :],
                    live[None, :],
                    rows_at(packed, j, 1, PACKED)[None, :],
                    seed,
                    threshold,
                    q.dtype,
                    CP,
                    PACKED,
                )
                top += tl.sum(weights * apart, 1)
                bottom += tl.sum(weights, 1)
            remainder = top / tl.where(bottom == 0, 1.0, bottom)
            tl.store(remainders + tl.cast(c - tile * BC, tl.int64) * queries + i, remainder, wanted)


@triton.jit
def add_lone_score_grads(
    total: tl.tensor,
    scores: tl.tensor,
    remainders: tl.tensor,
    queries: tl.tensor,
    i: tl.tensor,
    stats_rows: tl.tensor,
    grad_rows: tl.tensor,
    cells: tl.tensor,
    live: tl.tensor,
    packed_rows: tl.tensor,
    tile: tl.tensor,
    every: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    INPUT: tl.constexpr,
    C: tl.constexpr,
    CP: tl.constexpr,
    PACKED: tl.constexpr,
    BC: tl.constexpr,
) -> tl.tensor:
    """total + the sum over a tile of channels of weight * grad * (value - the average)."""
    asked = i < queries
    for c in tl.range(tile * BC, tl.minimum(tile * BC + BC, C), num_stages=1):
        saved = tl.load(stats_rows + CP + c, asked, 0.0)
        inverse = tl.where(every, tl.abs(saved), lone_inverse(saved))
        if is_lone(inverse, seed):
            weights, apart = _weights_and_distances(
                scores,
                c,
                saved,
                i,
                asked,
                stats_rows,
                cells,
                live,
                packed_rows,
                seed,
                threshold,
                INPUT,
                CP,
                PACKED,
            )
            at = remainders + tl.cast(c - tile * BC, tl.int64) * queries + i
            remainder = tl.load(at, _has_remainder(saved, every, INPUT), 0.0)
            grad = tl.load(grad_rows + c, asked, 0.0).to(tl.float32) * inverse
            total += weights * grad * (apart - remainder)
    return total


@triton.jit
def _has_remainder(saved: tl.tensor, every: tl.tensor, INPUT: tl.constexpr) -> tl.tensor:
    """A shared channel has one if `every` is set, and a lone one if a key may lead it.

    A lone channel's inverse is its leading key's share. 16 bits can spare the digits below 99%.
    """
    LEAST_SHARE: tl.constexpr = 0.0 if INPUT.is_fp32() else 0.99
    return tl.where(saved > 0, tl.where(every, 1.0, 0.0), -saved) > LEAST_SHARE


@triton.jit
def _weights_and_distances(
    scores: tl.tensor,
    c: tl.tensor,
    saved: tl.tensor,
    i: tl.tensor,
    asked: tl.tensor,
    stats_rows: tl.tensor,
    cells: tl.tensor,
    live: tl.tensor,
    packed_rows: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    INPUT: tl.constexpr,
    CP: tl.constexpr,
    PACKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Channel c's weights, and its values less its average."""
    seen = channel_cells(packed_rows, live, c, CP, PACKED)
    weights = below(scores, tl.load(stats_rows + 2 * CP + c, asked, 0.0), seen, INPUT)
    x = tl.load(packed_rows + c, live, 0.0).to(tl.float32)
    average = tl.load(stats_rows + c, asked, 0.0)
    apart = undropped(x, seed, cells + c, i, threshold) - average
    if seed is None:  # a key that has all the weight is the average
        apart = tl.where((saved > 0) & (tl.abs(apart) < tl.abs(average) * ROUNDING), 0.0, apart)
    return weights, apart
