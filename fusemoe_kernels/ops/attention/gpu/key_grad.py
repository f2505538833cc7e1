"""The keys' gradient. One program serves a tile of keys and `span` tiles of channels."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.lone import add_lone_score_grads
from fusemoe_kernels.ops.attention.gpu.tiles import (
    INFINITY,
    VARYING,
    below,
    head_start,
    load_tile,
    notes_of,
    operand,
    peel,
    rows_at,
    score_tile,
    summary_of,
)
from fusemoe_kernels.runtime.triton_math import dot, store


@triton.jit(do_not_specialize=VARYING)
def key_grad_kernel(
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
    SUMS: tl.constexpr,
) -> None:
    """`parts` is [splits, B, one sample's gradient]."""
    INPUT: tl.constexpr = query.dtype.element_ty
    TILES: tl.constexpr = (C + BC - 1) // BC
    rest, piece = peel(tl.program_id(0), (D + BD - 1) // BD)
    rest, split = peel(rest, splits)
    head, key_tile = peel(rest, tl.cdiv(keys, BK))
    b, h = peel(head, H)
    j, d = key_tile * BK + tl.arange(0, BK), piece * BD + tl.arange(0, BD)
    first_tile, end_tile = split * span, tl.minimum(split * span + span, TILES)
    _, _, live_keys, _ = summary_of(summary, b, keys, CP)
    live = tl.load(live_keys + j, j < keys, 0.0) != 0

    total = tl.zeros([BK, BD], tl.float32)
    if tl.max(live.to(tl.int32)) > 0:
        query = head_start(query, b, h, query_batch, query_head, UNIT)
        k_rows = rows_at(head_start(key, b, h, key_batch, key_head, UNIT), j, key_row, UNIT)
        k = load_tile(k_rows, live, d, D)
        packed_rows = packed + (b.to(tl.int64) * keys + j) * PACKED
        first_row = head.to(tl.int64) * queries
        any_lone = tl.zeros([BQ], tl.float32)  # channels done alone, or in doubt
        if seed is None:
            for tile in tl.range(
                first_tile if TILES > 1 else 0, end_tile if TILES > 1 else 1, num_stages=1
            ):
                c = tile * BC + tl.arange(0, BC)
                tile_notes = notes_of(notes, head, tile, queries, TILES, BC)
                peak_notes, other_notes, doubt_notes = tile_notes[:3]
                x = load_tile(packed_rows, live, c, CP)
                if PACKED > CP:
                    seen = load_tile(packed_rows + CP, live, c, CP)
                for first in range(0, queries, BQ):
                    i = first + tl.arange(0, BQ)
                    asked, q_rows = i < queries, rows_at(query, i, query_row, UNIT)
                    q, sums_rows = (
                        load_tile(q_rows, asked, d, D),
                        sums_grad + (first_row + i) * SUMS,
                    )
                    scores = score_tile(k, k_rows, live, q, q_rows, asked, scale, D, PRECISION)
                    grads = dot(x, tl.trans(load_tile(sums_rows, asked, c, CP)), None, PRECISION)
                    other = tl.load(other_notes + i, asked, 0.0)
                    if PACKED > CP:
                        for column in tl.static_range(CP, SUMS, CP):
                            bottom_grad = load_tile(sums_rows + column, asked, c, CP)
                            grads = dot(seen, tl.trans(bottom_grad), grads, PRECISION)
                        any_lone += other
                    else:
                        grads += other[None, :]
                    doubt = tl.load(doubt_notes + i, asked, 0.0)
                    any_lone += doubt
                    # Queries in doubt get no weight here, and all of it below.
                    peak = tl.where(doubt > 0, INFINITY, tl.load(peak_notes + i, asked, 0.0))
                    grads *= below(scores, peak[None, :], live[:, None], INPUT)
                    total = dot(operand(grads, INPUT), operand(q, INPUT), total, PRECISION)

        if True if seed is not None else tl.max(any_lone) > 0:
            for first in tl.range(0, queries, BQ, num_stages=1):
                i = first + tl.arange(0, BQ)
                asked, q_rows = i < queries, rows_at(query, i, query_row, UNIT)
                q = load_tile(q_rows, asked, d, D)
                scores = score_tile(k, k_rows, live, q, q_rows, asked, scale, D, PRECISION)
                grads = tl.zeros([BK, BQ], tl.float32)
                for tile in tl.range(first_tile, end_tile, num_stages=1):
                    doubt_notes, remainders = notes_of(notes, head, tile, queries, TILES, BC)[2:]
                    every = False
                    if seed is None:
                        every = (tl.load(doubt_notes + i, asked, 0.0) > 0)[None, :]
                    grads = add_lone_score_grads(
                        grads,
                        scores,
                        remainders,
                        queries,
                        i[None, :],
                        (stats + (first_row + i) * (3 * CP))[None, :],
                        (grad + ((b.to(tl.int64) * queries + i) * H + h) * C)[None, :],
                        ((head.to(tl.int64) * keys + j) * C)[:, None],
                        live[:, None],
                        packed_rows[:, None],
                        tile,
                        every,
                        seed,
                        threshold,
                        INPUT,
                        C,
                        CP,
                        PACKED,
                        BC,
                    )
                total = dot(operand(grads, INPUT), operand(q, INPUT), total, PRECISION)

    part = parts + (split.to(tl.int64) * batch + b) * keys * H * D
    rows = rows_at(part + h.to(tl.int64) * grad_head * D, j, grad_row, D)
    total = tl.where(live[:, None], total * (scale * kept_scale), 0.0)
    store(rows[:, None] + d[None, :], total, (j < keys)[:, None] & (d < D)[None, :])
