"""The queries' gradient. One program serves a tile of queries and `span` tiles of channels.

This kernel runs first. Without dropout it leaves, for the keys' and the values' kernels, the
gradient of [P @ values | P @ mask] in `sums_grad` [B, H, Lq, PACKED], and `notes`.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.lone import lone_score_grads
from fusemoe_kernels.ops.attention.gpu.tiles import (
    INFINITY,
    VARYING,
    below,
    centre_between,
    head_start,
    live_length,
    load_tile,
    notes_of,
    operand,
    peel,
    products,
    rows_at,
    summary_of,
)
from fusemoe_kernels.runtime.triton_math import dot, store


@triton.jit(do_not_specialize=VARYING)
def query_grad_kernel(
    parts: tl.tensor,
    grad_head: tl.tensor,
    grad_row: tl.tensor,
    batch: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    grad: tl.tensor,
    sums_grad: tl.tensor,
    notes: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    seed: tl.tensor,
    packed: tl.tensor,
    summary: tl.tensor,
    stats: tl.tensor,
    query_batch: tl.tensor,
    query_head: tl.tensor,
    query_row: tl.tensor,
    key_batch: tl.tensor,
    key_head: tl.tensor,
    key_row: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    C: tl.constexpr,
    CP: tl.constexpr,
    PACKED: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
    BD: tl.constexpr,
    BC: tl.constexpr,
    BQ: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """`parts` is [splits, B, one sample's gradient], or None if only the others need this run."""
    INPUT: tl.constexpr = query.dtype.element_ty
    TILES: tl.constexpr = (C + BC - 1) // BC
    rest, piece = peel(tl.program_id(0), (D - 1) // BD + 1 if D > BD else 1)
    rest, split = peel(rest, splits)
    head, query_tile = peel(rest, tl.cdiv(queries, BQ))
    b, h = peel(head, H)
    i, d = query_tile * BQ + tl.arange(0, BQ), piece * BD + tl.arange(0, BD)
    asked = i < queries
    first_tile, end_tile = split * span, tl.minimum(split * span + span, TILES)
    _, _, live_keys, ends = summary_of(summary, b, keys, CP)
    length = live_length(ends, keys)
    q_rows = rows_at(head_start(query, b, h, query_batch, query_head, UNIT), i, query_row, UNIT)
    q = load_tile(q_rows, asked, d, D)
    key = head_start(key, b, h, key_batch, key_head, UNIT)
    packed += b.to(tl.int64) * keys * PACKED
    grad_rows = grad + ((b.to(tl.int64) * queries + i) * H + h) * C
    stats_rows = stats + (head.to(tl.int64) * queries + i) * (3 * CP)

    total = tl.zeros([BQ, BD], tl.float32)
    any_lone, residue = tl.zeros([BQ], tl.float32), tl.zeros([BQ], tl.float32)
    if seed is None:
        for tile in tl.range(
            first_tile if TILES > 1 else 0, end_tile if TILES > 1 else 1, num_stages=1
        ):
            c = tile * BC + tl.arange(0, BC)
            # A lone channel's peak is the lower, and has no part here.
            peaks = load_tile(stats_rows + 2 * CP, asked, c, CP)
            peak = tl.max(tl.where((c < CP)[None, :], peaks, -INFINITY), 1)
            inverse = load_tile(stats_rows + CP, asked, c, CP)
            lone = tl.max(tl.where(inverse >= 0, 0.0, 1.0), 1)
            any_lone += lone
            top_grad = load_tile(grad_rows, asked, c, C).to(tl.float32)
            top_grad = operand(top_grad * tl.where(inverse < 0, 0.0, inverse), INPUT)
            bottom_grad = -top_grad.to(tl.float32) * load_tile(stats_rows, asked, c, CP)

            writes = i < tl.where(piece == 0, queries, 0)
            to = sums_grad + (head.to(tl.int64) * queries + i)[:, None] * PACKED + c[None, :]
            tl.store(to, top_grad, writes[:, None] & (c < CP)[None, :])
            peak_notes, other_notes = notes_of(notes, head, tile, queries, TILES)
            tl.store(peak_notes + i, peak, writes)
            if PACKED > CP:
                bottom_factors = operand(bottom_grad, INPUT)
                tl.store(to + CP, bottom_factors, writes[:, None] & (c < CP)[None, :])
                tl.store(other_notes + i, lone, writes)
            else:
                bottom_total = tl.sum(bottom_grad, 1)
                tl.store(other_notes + i, bottom_total, writes)

            if parts is not None:
                for first in range(0, length, BK):
                    j = first + tl.arange(0, BK)
                    inside, k_rows = j < length, rows_at(key, j, key_row, UNIT)
                    live = tl.load(live_keys + j, inside, 0.0) != 0
                    k, packed_rows = load_tile(k_rows, live, d, D), rows_at(packed, j, 1, PACKED)
                    scores = products(q, q_rows, asked, k, k_rows, live, D, PRECISION) * scale
                    x = load_tile(packed_rows, inside, c, CP)
                    grads = dot(top_grad, tl.trans(x), None, PRECISION)
                    if PACKED > CP:
                        seen = load_tile(packed_rows + CP, inside, c, CP)
                        grads = dot(bottom_factors, tl.trans(seen), grads, PRECISION)
                    else:
                        grads += bottom_total[:, None]
                    grads *= below(scores, peak[:, None], live[None, :])
                    factors = operand(grads, INPUT)
                    total = dot(factors, operand(k, INPUT), total, PRECISION)
                    residue += tl.sum(factors.to(tl.float32), 1)

    if parts is not None:
        if seed is not None or PACKED > CP:
            end = length if seed is not None else tl.where(tl.max(any_lone) > 0, length, 0)
            for first in tl.range(0, end, BK, num_stages=1):
                j = first + tl.arange(0, BK)
                live = tl.load(live_keys + j, j < length, 0.0) != 0
                k_rows = rows_at(key, j, key_row, UNIT)
                k = load_tile(k_rows, live, d, D)
                grads = lone_score_grads(
                    products(q, q_rows, asked, k, k_rows, live, D, PRECISION) * scale,
                    i[:, None],
                    asked[:, None],
                    stats_rows[:, None],
                    grad_rows[:, None],
                    ((head.to(tl.int64) * keys + j) * C)[None, :],
                    live[None, :],
                    rows_at(packed, j, 1, PACKED)[None, :],
                    first_tile * BC,
                    tl.minimum(end_tile * BC, C),
                    seed,
                    threshold,
                    CP,
                    PACKED,
                )
                factors = operand(grads, INPUT)
                total = dot(factors, operand(k, INPUT), total, PRECISION)
                residue += tl.sum(factors.to(tl.float32), 1)

        # A query's score gradients sum to 0 but for rounding, which the keys' offset magnifies.
        offset = _shared_offset(key, key_row, live_keys, length, d, D, UNIT)
        total -= residue[:, None] * offset[None, :]
        part = parts + (split.to(tl.int64) * batch + b) * queries * H * D
        rows = rows_at(part + h.to(tl.int64) * grad_head * D, i, grad_row, D)
        wanted = asked[:, None] & (d < D)[None, :]
        store(rows[:, None] + d[None, :], total * (scale * kept_scale), wanted)


@triton.jit
def _shared_offset(
    key: tl.tensor,
    key_row: tl.tensor,
    live_keys: tl.tensor,
    length: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """The live keys' centre in each dimension. Once all have both signs, the search ends."""
    low = tl.full(d.shape, INFINITY, tl.float32)
    high, first = -low, 0
    while (first < length) & (tl.max(((low > 0) | (high < 0)).to(tl.int32)) > 0):
        j = first + tl.arange(0, 16)
        live = tl.load(live_keys + j, j < length, 0.0) != 0
        k = load_tile(rows_at(key, j, key_row, UNIT), live, d, D).to(tl.float32)
        low = tl.minimum(low, tl.min(tl.where(live[:, None], k, INFINITY), 0))
        high = tl.maximum(high, tl.max(tl.where(live[:, None], k, -INFINITY), 0))
        first += 16
    return centre_between(low, high)
