"""The backward pass over the observed cells, for dropout and for channels that underflow.

The rows of a tile are keys, and the columns are queries. In each step, every row takes the next set
bit of its key_bits. It looks up that channel's maxima and the gradients of its numerator and
denominator in a table, which the program has written for its queries. So a key is scored once, and
the gradient of its scores is whole before the products carry it on to the queries and keys.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    CHUNK,
    QUERY_GROUP,
    VARYING,
    any_underflow,
    head_start,
    live_length,
    load_tile,
    maxima_of,
    output_rows,
    padded,
    rows_at,
    stats_rows,
    summary_of,
    unravel,
)
from fusemoe_kernels.ops.attention.gpu.cell_forward import select_channels
from fusemoe_kernels.ops.attention.gpu.masks import most_bits, pop_lowest_bit, undropped
from fusemoe_kernels.ops.attention.gpu.parts import part_of, write_rows
from fusemoe_kernels.ops.attention.gpu.scores import LOG2_E, dot_heads, score_factor
from fusemoe_kernels.runtime.triton_products import add_product, product, split, transposed


@triton.jit(do_not_specialize=[*VARYING, "part_channels"])
def cell_backward_kernel(
    grad: tl.tensor,  # [B, Lq, H, C]
    query: tl.tensor,  # [B or 1, H, Lq, D]
    key: tl.tensor,  # [B or 1, H, Lk, D]
    value: tl.tensor,  # [B, Lk, C]
    seed: tl.tensor,  # [1], or None to add the channels that underflow to the tensor cores' parts
    summary: tl.tensor,  # [B, ...]
    stats: tl.tensor,  # [B, H, Lq, 2 * CP]
    maxima: tl.tensor,  # [B, H, ...]
    tables: tl.tensor,  # [programs, words of one part, 3 * CHUNK * BQ], scratch
    query_parts: tl.tensor,  # [key splits * channel tiles, B, H, Lq, D]
    key_parts: tl.tensor,  # [query splits * channel tiles, B, H, Lk, D]
    value_parts: tl.tensor,  # [query splits * H, B, Lk, C], or None
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    value_batch_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_column_stride: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    part_channels: tl.tensor,  # of one channel tile: whole words, unless it is the only tile
    query_splits: tl.tensor,
    key_splits: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,  # keep_threshold(dropout_p)
    kept_scale: tl.tensor,  # 1 / (1 - dropout_p)
    D: tl.constexpr,
    UNIT: tl.constexpr,  # of the strides of query and key
    PIECES: tl.constexpr,
    BQ: tl.constexpr,  # divides QUERY_GROUP
    BK: tl.constexpr,
    BD: tl.constexpr,
    ROWS_PER_KEY: tl.constexpr,  # several rows share a key's channels, so that few keys fill a tile
) -> None:
    """One program takes a split of a head's queries, one of its keys, and a tile of channels."""
    TABLE: tl.constexpr = 3 * CHUNK * BQ
    ADDS: tl.constexpr = seed is None  # to what the tensor cores have left in the parts
    width, part_words = padded(channels), tl.cdiv(part_channels, CHUNK)
    rest, b = unravel(tl.program_id(0), batch)
    biases, ends, _, key_bits = summary_of(summary, b, keys, width)
    if ADDS and tl.load(any_underflow(ends, keys)) == 0:
        return

    channel_tiles = tl.cdiv(channels, part_words * CHUNK)
    rest, h = unravel(rest, heads)
    rest, head_tile = unravel(rest, (D + BD - 1) // BD if D else 1)
    rest, channel_tile = unravel(rest, channel_tiles)
    key_split, query_split = unravel(rest, query_splits)
    head, length = b * heads + h, live_length(ends, keys)
    d = head_tile * BD + tl.arange(0, BD)
    _, underflow_flags, channel_maxima = maxima_of(maxima, head, queries, width, True)
    query = head_start(query, b, h, query_batch_stride, query_head_stride, UNIT)
    key = head_start(key, b, h, key_batch_stride, key_head_stride, UNIT)
    value += b.to(tl.int64) * value_batch_stride
    tables += tl.program_id(0).to(tl.int64) * part_words * TABLE
    part = key_split * channel_tiles + channel_tile
    query_parts = part_of(query_parts, part, head, batch * heads, queries, D)
    part = query_split * channel_tiles + channel_tile
    key_parts = part_of(key_parts, part, head, batch * heads, keys, D)

    if value_parts is not None:
        value_parts += ((query_split * heads + h).to(tl.int64) * batch + b) * keys * channels
    start = channel_tile * part_words * CHUNK
    end = tl.minimum(start + part_words * CHUNK, channels)
    row = tl.arange(0, BK * ROWS_PER_KEY)
    # Each of a key's rows takes every ROWS_PER_KEY-th channel.
    spaced_ones = tl.full([], (2**64 - 1) // (2**ROWS_PER_KEY - 1), tl.uint64)
    own_bits = spaced_ones << (row % ROWS_PER_KEY).to(tl.uint64)

    for first_query in tl.range(query_split * BQ, queries, query_splits * BQ, num_stages=1):
        i = first_query + tl.arange(0, BQ)
        valid, q_rows = i < queries, rows_at(query, i, query_row_stride, UNIT)
        flags = rows_at(underflow_flags, first_query // QUERY_GROUP, width, 1)
        tl.debug_barrier()  # after the last queries' tables were read, and their parts stored
        any_selected = tl.zeros([CHUNK], tl.int1)
        for first in tl.range(start, end, CHUNK, num_stages=1):
            word = first + tl.arange(0, CHUNK)
            selected = select_channels(flags, word, channels, seed)
            any_selected |= selected
            _write_table(
                tables + (first - start) // CHUNK * TABLE,
                output_rows(grad, b, h, i, heads, queries, channels),
                stats_rows(stats, head, i, queries, width, True),
                rows_at(channel_maxima, i, width, 1),
                valid[:, None] & selected[None, :],
                word[None, :],
                kept_scale,
                width,
            )
        tl.debug_barrier()  # other threads read them
        q = load_tile(q_rows, valid, d, D)
        q_scored, q_pieces = score_factor(q, PIECES), split(q, PIECES)

        q_grad = tl.zeros([BQ, BD], tl.float32)
        last_key = tl.where(tl.max(any_selected.to(tl.int32)) > 0, length, 0)
        for first_key in tl.range(key_split * BK, last_key, key_splits * BK, num_stages=1):
            j = first_key + row // ROWS_PER_KEY
            bias = tl.load(biases + j, j < length, -float("inf"))
            live, k_rows = bias == 0, rows_at(key, j, key_row_stride, UNIT)
            k = load_tile(k_rows, live, d, D)  # a key that is not live may hold NaN
            k_scored = score_factor(k, PIECES)
            scores = dot_heads(k_scored, k_rows, live, q_scored, q_rows, valid, D, MIRRORED=True)
            scores = tl.fma(scores, scale * LOG2_E, bias[:, None])
            # [BQ / 4, rows, 4], so that one thread has one row and reads vectors of queries.
            scores = scores.reshape(BK * ROWS_PER_KEY, BQ // 4, 4).permute(1, 0, 2)
            score_grads = tl.zeros_like(scores)
            for first in tl.range(start, end, CHUNK, num_stages=1):
                bits = tl.load(rows_at(key_bits, first, tl.cdiv(keys, CHUNK), 1) + j, j < length, 0)
                bits = bits.to(tl.uint64) & own_bits
                if ADDS:
                    place = tl.arange(0, CHUNK)
                    flagged = select_channels(flags, first + place, channels, seed).to(tl.uint64)
                    bits &= tl.sum(flagged << place.to(tl.uint64))
                score_grads = _add_cells(
                    score_grads,
                    scores,
                    bits,
                    tables + (first - start) // CHUNK * TABLE,
                    rows_at(rows_at(value, j, value_row_stride, 1), first, value_column_stride, 1),
                    value_column_stride,
                    None if value_parts is None else rows_at(value_parts, j, channels, 1) + first,
                    head_tile == 0,
                    seed,
                    (head.to(tl.int64) * keys + j) * channels + first,
                    first_query,
                    threshold,
                )
            pieces = split(score_grads.permute(1, 0, 2).reshape(BK * ROWS_PER_KEY, BQ), PIECES)
            q_grad = add_product(transposed(pieces), split(k, PIECES), q_grad)
            k_grad = product(pieces, q_pieces, None) * scale
            own, adds = first_key + tl.arange(0, BK), first_query + ADDS > query_split * BQ
            if ROWS_PER_KEY > 1:
                k_grad = tl.sum(k_grad.reshape(BK, ROWS_PER_KEY, BD), 1)
            wanted = own < length if ROWS_PER_KEY > 1 else live
            write_rows(key_parts, own, wanted, d, k_grad, adds, D)
        write_rows(query_parts, i, valid, d, q_grad * scale, ADDS, D)


@triton.jit
def _add_cells(
    score_grads: tl.tensor,  # [BQ / 4, rows, 4], as are the scores
    scores: tl.tensor,
    bits: tl.tensor,  # [rows], the cells to visit in this word of channels
    table: tl.tensor,  # [BQ / 4, 3, CHUNK, 4]
    values: tl.tensor,  # [rows], pointers to the word's first channel
    value_column_stride: tl.tensor,
    value_grads: tl.tensor,  # the same in a part of the values' gradient, or None
    writes_value_grads: tl.tensor,
    seed: tl.tensor,  # [1], or None
    first_cells: tl.tensor,  # [rows], the flat index that dropout hashes
    first_query: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Add weight * (numerator_grad * value + denominator_grad) of each cell to score_grads."""
    quad, lane = tl.arange(0, scores.shape[0])[:, None, None], tl.arange(0, 4)[None, None, :]
    for _step in tl.range(most_bits(bits), num_stages=1):
        has_cell, place, bits = pop_lowest_bit(bits)
        at = table + 4 * place[None, :, None] + (quad * (3 * 4 * CHUNK) + lane)
        x = tl.load(rows_at(values, place, value_column_stride, 1), has_cell, 0.0).to(tl.float32)
        # A recomputed score may exceed its saved maximum by a rounding.
        ceiling = tl.where(has_cell, 0.0, -float("inf"))[None, :, None]
        weights = tl.exp2(tl.minimum(scores - tl.load(at), ceiling))
        cells, i = (first_cells + place)[None, :, None], first_query + 4 * quad + lane
        numerator_grad = undropped(tl.load(at + 4 * CHUNK), seed, cells, i, threshold)
        score_grads += weights * (numerator_grad * x[None, :, None] + tl.load(at + 8 * CHUNK))
        if value_grads is not None:
            to, own = value_grads + place, tl.where(writes_value_grads, has_cell, False)
            value_grad = tl.sum(tl.sum(weights * numerator_grad, 2), 0)
            tl.store(to, tl.load(to, own, 0.0) + value_grad, own)
    return score_grads


@triton.jit
def _write_table(
    table: tl.tensor,  # [BQ / 4, 3, CHUNK, 4]
    grad_rows: tl.tensor,  # [BQ], pointers, as are the next two
    own_stats: tl.tensor,
    own_maxima: tl.tensor,
    wanted: tl.tensor,  # [BQ, CHUNK]
    c: tl.tensor,  # [1, CHUNK], a word of channels
    kept_scale: tl.tensor,
    width: tl.tensor,
) -> None:
    """For each query and channel: its maximum, numerator_grad and denominator_grad."""
    inverse = -tl.load(own_stats[:, None] + width + c, wanted, 0.0).to(tl.float32)
    grads = tl.load(grad_rows[:, None] + c, wanted, 0.0).to(tl.float32)
    numerator_grad = grads * inverse * kept_scale
    denominator_grad = -numerator_grad * tl.load(own_stats[:, None] + c, wanted, 0.0).to(tl.float32)
    row = tl.arange(0, wanted.shape[0])[:, None]
    to = table + row // 4 * (3 * 4 * CHUNK) + row % 4 + 4 * tl.arange(0, CHUNK)[None, :]
    tl.store(to, tl.load(own_maxima[:, None] + c, wanted, 0.0))
    tl.store(to + 4 * CHUNK, numerator_grad)
    tl.store(to + 8 * CHUNK, denominator_grad)
