"""The values' gradient. One program serves a tile of keys and a tile of channels, for all heads."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.lone import is_lone, lone_inverse
from fusemoe_kernels.ops.attention.gpu.tiles import (
    VARYING,
    below,
    channel_cells,
    head_start,
    load_tile,
    notes_of,
    operand,
    peel,
    rows_at,
    score_tile,
    summary_of,
    undropped,
)
from fusemoe_kernels.runtime.triton_math import dot, store


@triton.jit(do_not_specialize=VARYING)
def value_grad_kernel(
    value_grad: tl.tensor,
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
    MEAN: tl.constexpr,
) -> None:
    INPUT: tl.constexpr = query.dtype.element_ty
    TILES: tl.constexpr = (C + BC - 1) // BC
    rest, tile = peel(tl.program_id(0), TILES)
    b, key_tile = peel(rest, tl.cdiv(keys, BK))
    j, c, d = key_tile * BK + tl.arange(0, BK), tile * BC + tl.arange(0, BC), tl.arange(0, BD)
    _, observed, live_keys, _ = summary_of(summary, b, keys, CP)
    live = tl.load(live_keys + j, j < keys, 0.0) != 0
    any_live = tl.max(live.to(tl.int32)) > 0
    packed_rows = packed + (b.to(tl.int64) * keys + j) * PACKED
    grad += b.to(tl.int64) * queries * H * C

    total = tl.zeros([BK, BC], tl.float32)
    any_lone = tl.zeros([BQ], tl.float32)
    if seed is None:
        for h in tl.range(0, tl.where(any_live, H, 0), num_stages=1):
            head = b.to(tl.int64) * H + h
            k_rows = rows_at(head_start(key, b, h, key_batch, key_head, UNIT), j, key_row, UNIT)
            k, q_start = (
                load_tile(k_rows, live, d, D),
                head_start(query, b, h, query_batch, query_head, UNIT),
            )
            peak_notes, other_notes = notes_of(notes, head, tile, queries, TILES, BC)[:2]
            for first in range(0, queries, BQ):
                i = first + tl.arange(0, BQ)
                asked, q_rows = i < queries, rows_at(q_start, i, query_row, UNIT)
                q = load_tile(q_rows, asked, d, D)
                scores = score_tile(k, k_rows, live, q, q_rows, asked, scale, D, PRECISION)
                weights = below(
                    scores, tl.load(peak_notes + i, asked, 0.0)[None, :], live[:, None], INPUT
                )
                top_grad = load_tile(sums_grad + (head * queries + i) * SUMS, asked, c, CP)
                total = dot(operand(weights, INPUT), top_grad, total, PRECISION)
                if PACKED > CP:
                    any_lone += tl.load(other_notes + i, asked, 0.0)
        seen = channel_cells(
            packed_rows[:, None], live[:, None] & (c < C)[None, :], c[None, :], CP, PACKED
        )
        total = tl.where(seen, total, 0.0)
        if MEAN:
            unobserved = tl.load(observed + c, c < C, 1.0) == 0
            total += _column_sums(grad, queries.to(tl.int64) * H, c, unobserved, C)[None, :] / keys

    if seed is not None or PACKED > CP:
        if seed is None:
            heads = tl.where(tl.max(any_lone) > 0, H, 0)
        else:
            heads = H if MEAN else tl.where(any_live, H, 0)
        for h in tl.range(0, heads, num_stages=1):
            head = b.to(tl.int64) * H + h
            k_rows = rows_at(head_start(key, b, h, key_batch, key_head, UNIT), j, key_row, UNIT)
            k, q_start = (
                load_tile(k_rows, live, d, D),
                head_start(query, b, h, query_batch, query_head, UNIT),
            )
            for first in tl.range(0, queries, BQ, num_stages=1):
                i = first + tl.arange(0, BQ)
                asked, q_rows = i < queries, rows_at(q_start, i, query_row, UNIT)
                q = load_tile(q_rows, asked, d, D)
                scores = score_tile(k, k_rows, live, q, q_rows, asked, scale, D, PRECISION)
                stats_rows = stats + (head * queries + i) * (3 * CP)
                grad_rows = grad + (i.to(tl.int64) * H + h) * C
                for channel in tl.range(tile * BC, tl.minimum(tile * BC + BC, C), num_stages=1):
                    inverse = lone_inverse(tl.load(stats_rows + CP + channel, asked, 0.0))
                    if is_lone(inverse, seed):
                        peak = tl.load(stats_rows + 2 * CP + channel, asked, 0.0)
                        cell_seen = channel_cells(packed_rows, live, channel, CP, PACKED)
                        own = below(scores, peak[None, :], cell_seen[:, None], INPUT)
                        if MEAN:
                            own = tl.where(tl.load(observed + channel) == 0, 1.0, own)
                        cells = (head * keys + j) * C + channel
                        kept = undropped(own, seed, cells[:, None], i[None, :], threshold)
                        shares = tl.load(grad_rows + channel, asked, 0.0).to(tl.float32) * inverse
                        column = tl.sum(kept * shares[None, :], 1)
                        total += tl.where((c == channel)[None, :], column[:, None], 0.0)

    to = value_grad + (b.to(tl.int64) * keys + j)[:, None] * C + c[None, :]
    store(to, total * kept_scale, (j < keys)[:, None] & (c < C)[None, :])


@triton.jit
def _column_sums(
    matrix: tl.tensor, rows: tl.tensor, c: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([16, c.shape[0]], tl.float32)
    for first in range(0, tl.where(tl.max(wanted.to(tl.int32)) > 0, rows, 0), 16):
        row = (first + tl.arange(0, 16)).to(tl.int64)[:, None]
        x = tl.load(matrix + row * C + c[None, :], (row < rows) & wanted[None, :], 0.0)
        total += x.to(tl.float32)
    return tl.sum(total, 0)
