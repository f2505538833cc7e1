"""The queries' gradient. One program serves a tile of queries and `span` tiles of channels.

This kernel runs first. Without dropout it leaves, for the keys' and the values' kernels, the
gradient of [P @ values | P @ mask] in `sums_grad` [B, H, Lq, SUMS], and `notes`. For 16-bit inputs
the mask's half comes in two pieces. digits.py says why. For channels that are taken one by one, it
leaves the remainders of their averages.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.digits import (
    dot_in_pieces,
    key_range,
    queries_lose_digits,
    query_squares,
    row_squares,
    too_little,
)
from fusemoe_kernels.ops.attention.gpu.lone import add_lone_score_grads, find_remainders
from fusemoe_kernels.ops.attention.gpu.tiles import (
    INFINITY,
    VARYING,
    below,
    head_start,
    live_length,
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
    SUMS: tl.constexpr,
    SCORES: tl.constexpr,  # whether the queries or the keys get a gradient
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
    terms = 0.0  # the squares of all that is rounded on the way to `total`
    doubts = 0.0  # the tiles of channels that the keys' kernel must take one by one
    if seed is None:
        sizes = query_squares(q_rows, asked, D, BD)  # scale their shares of the keys' gradient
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
            inverse = tl.where(inverse < 0, 0.0, inverse)
            out_grad = load_tile(grad_rows, asked, c, C).to(tl.float32)
            average = load_tile(stats_rows, asked, c, CP)
            top_grad = operand(out_grad * inverse, INPUT)
            bottom_grad = -top_grad.to(tl.float32) * average
            # The pieces' rounding is the same for all keys, and adds up over a whole channel.
            # Other roundings go by a key's share of it, which is at most `inverse`.
            share = tl.where(inverse > 0, 1.0, 0.0) if SUMS > PACKED else tl.minimum(inverse, 1.0)
            cancelled = row_squares(out_grad * average * share)
            terms += tl.sum(cancelled)
            key_terms = tl.sum(sizes * cancelled)

            writes = i < tl.where(piece == 0, queries, 0)
            written = writes[:, None] & (c < CP)[None, :]
            to = sums_grad + (head.to(tl.int64) * queries + i)[:, None] * SUMS + c[None, :]
            tl.store(to, top_grad, written)
            tile_notes = notes_of(notes, head, tile, queries, TILES, BC)
            peak_notes, other_notes, doubt_notes = tile_notes[:3]
            tl.store(peak_notes + i, peak, writes)
            if PACKED > CP:
                bottom_factors = operand(bottom_grad, INPUT)
                tl.store(to + CP, bottom_factors, written)
                if SUMS > PACKED:
                    bottom_rest = operand(bottom_grad - bottom_factors.to(tl.float32), INPUT)
                    tl.store(to + 2 * CP, bottom_rest, written)
                tl.store(other_notes + i, lone, writes)
            else:
                bottom_total = tl.sum(bottom_grad, 1)
                tl.store(other_notes + i, bottom_total, writes)

            if SCORES:
                squares = tl.zeros([BQ], tl.float32)
                for first in range(0, length, BK):
                    j = first + tl.arange(0, BK)
                    inside, k_rows = j < length, rows_at(key, j, key_row, UNIT)
                    live = tl.load(live_keys + j, inside, 0.0) != 0
                    k, packed_rows = load_tile(k_rows, live, d, D), rows_at(packed, j, 1, PACKED)
                    scores = score_tile(q, q_rows, asked, k, k_rows, live, scale, D, PRECISION)
                    x = load_tile(packed_rows, inside, c, CP)
                    grads = dot(top_grad, tl.trans(x), None, PRECISION)
                    if PACKED > CP:
                        seen = tl.trans(load_tile(packed_rows + CP, inside, c, CP))
                        grads = dot(bottom_factors, seen, grads, PRECISION)
                        if SUMS > PACKED:
                            grads = dot(bottom_rest, seen, grads, PRECISION)
                    else:
                        grads += bottom_total[:, None]
                    weights = below(scores, peak[:, None], live[None, :], INPUT)
                    grads *= operand(weights, INPUT).to(tl.float32)  # as the averages had them
                    squares += row_squares(grads)
                    if parts is not None:
                        total = dot_in_pieces(grads, k, total, 2, PRECISION)
                        residue += tl.sum(grads, 1)
                terms += tl.sum(squares)
                doubt = tl.where(too_little(tl.sum(sizes * squares), key_terms, INPUT), 1.0, 0.0)
                tl.store(doubt_notes + i, doubt, writes)
                doubts += doubt

    every = doubts > 0  # whether this gradient must take every channel alone
    if parts is not None:
        if seed is None or INPUT.is_fp32():
            offset, reach = key_range(key, key_row, live_keys, length, d, D, UNIT)
        if seed is None:
            if INPUT.is_fp32():
                total -= residue[:, None] * offset[None, :]
            every |= queries_lose_digits(terms, reach, total, INPUT)

    first_cell = head.to(tl.int64) * keys * C
    redo = True if seed is not None else every | (tl.max(any_lone) > 0)
    if SCORES and redo:
        for tile in tl.range(first_tile, end_tile, num_stages=1):
            find_remainders(
                notes_of(notes, head, tile, queries, TILES, BC)[3],
                queries,
                i,
                q,
                q_rows,
                d,
                key,
                key_row,
                scale,
                live_keys,
                length,
                stats_rows,
                first_cell,
                packed,
                tile,
                every,
                seed,
                threshold,
                D,
                C,
                CP,
                PACKED,
                UNIT,
                PRECISION,
                BC,
                BK,
            )
        tl.debug_barrier()  # other threads read them below

    if parts is not None:
        if redo:
            total, residue = tl.where(every, 0.0, total), tl.zeros([BQ], tl.float32)
            for first in tl.range(0, length, BK, num_stages=1):
                j = first + tl.arange(0, BK)
                live = tl.load(live_keys + j, j < length, 0.0) != 0
                k_rows = rows_at(key, j, key_row, UNIT)
                k = load_tile(k_rows, live, d, D)
                scores = score_tile(q, q_rows, asked, k, k_rows, live, scale, D, PRECISION)
                grads = tl.zeros([BQ, BK], tl.float32)
                for tile in tl.range(first_tile, end_tile, num_stages=1):
                    grads = add_lone_score_grads(
                        grads,
                        scores,
                        notes_of(notes, head, tile, queries, TILES, BC)[3],
                        queries,
                        i[:, None],
                        stats_rows[:, None],
                        grad_rows[:, None],
                        (first_cell + j.to(tl.int64) * C)[None, :],
                        live[None, :],
                        rows_at(packed, j, 1, PACKED)[None, :],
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
                total = dot_in_pieces(grads, k, total, 3 if INPUT.is_bf16() else 2, PRECISION)
                residue += tl.sum(grads, 1)
            if INPUT.is_fp32():
                total -= residue[:, None] * offset[None, :]

        part = parts + (split.to(tl.int64) * batch + b) * queries * H * D
        rows = rows_at(part + h.to(tl.int64) * grad_head * D, i, grad_row, D)
        wanted = asked[:, None] & (d < D)[None, :]
        store(rows[:, None] + d[None, :], total * (scale * kept_scale), wanted)
