"""The forward pass over the observed cells, for dropout and for channels that underflow.

The rows of a tile are queries, and each column is a channel with its own running maximum. A chunk
of keys is scored once. In each step, every column then takes the next set bit of its channel_bits,
and gathers that key's scores. So a chunk takes as many steps as its fullest channel has cells.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    CHUNK,
    QUERY_GROUP,
    VARYING,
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
from fusemoe_kernels.ops.attention.gpu.key_splits import merge_splits, store_split
from fusemoe_kernels.ops.attention.gpu.masks import most_bits, pop_lowest_bit, undropped
from fusemoe_kernels.ops.attention.gpu.scores import LOG2_E, LOWEST, dot_heads, score_factor
from fusemoe_kernels.runtime.triton_math import reciprocal, store

HALF = tl.constexpr(CHUNK.value // 2)


@triton.jit(do_not_specialize=VARYING)
def cell_forward_kernel(
    query: tl.tensor,  # [B or 1, H, Lq, D]
    key: tl.tensor,  # [B or 1, H, Lk, D]
    value: tl.tensor,  # [B, Lk, C]
    seed: tl.tensor,  # [1], or None to redo only the channels that underflow
    summary: tl.tensor,  # [B, ...]
    out: tl.tensor,  # [B, Lq, H, C]
    stats: tl.tensor,  # [B, H, Lq, 2 * CP]
    maxima: tl.tensor,  # [B, H, ...]
    split_sums: tl.tensor,  # [B * H, Lq, key splits, 3, CP], or None if the keys are not split
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    value_batch_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_column_stride: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    key_splits: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,  # keep_threshold(dropout_p)
    kept_scale: tl.tensor,  # 1 / (1 - dropout_p)
    D: tl.constexpr,
    UNIT: tl.constexpr,  # of the strides of query and key
    PIECES: tl.constexpr,
    BQ: tl.constexpr,  # divides QUERY_GROUP
    BC: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """One program takes BQ of one head's queries, BC channels, and one split of the keys."""
    width, splits = padded(channels), 1 if split_sums is None else key_splits
    rest, key_split = unravel(tl.program_id(0), splits)
    rest, channel_tile = unravel(rest, tl.cdiv(channels, BC))
    head, query_tile = unravel(rest, tl.cdiv(queries, BQ))
    b, h = unravel(head, heads)
    _, ends, channel_bits, _ = summary_of(summary, b, keys, width)
    _, underflow_flags, _ = maxima_of(maxima, head, queries, width, True)
    flags = rows_at(underflow_flags, query_tile * BQ // QUERY_GROUP, width, 1)
    c = channel_tile * BC + tl.arange(0, BC)
    selected = select_channels(flags, c, channels, seed)
    if tl.max(selected.to(tl.int32)) == 0:
        return

    i, d = query_tile * BQ + tl.arange(0, BQ), tl.arange(0, BD)
    query = head_start(query, b, h, query_batch_stride, query_head_stride, UNIT)
    valid, q_rows = i < queries, rows_at(query, i, query_row_stride, UNIT)
    q = score_factor(load_tile(q_rows, valid, d, D), PIECES)
    key = head_start(key, b, h, key_batch_stride, key_head_stride, UNIT)
    columns = rows_at(value + b.to(tl.int64) * value_batch_stride, c, value_column_stride, 1)
    first_cells = head.to(tl.int64) * keys * channels + c  # the flat index that dropout hashes
    length = live_length(ends, keys)

    channel_max = tl.full([BQ, BC], LOWEST, tl.float32)
    numerator, denominator = tl.zeros_like(channel_max), tl.zeros_like(channel_max)
    for chunk in tl.range(key_split, tl.cdiv(length, CHUNK), splits, num_stages=1):
        bits = tl.load(rows_at(channel_bits, chunk, width, 1) + c, selected, 0).to(tl.uint64)
        # In halves as wide as a warp, so that each gather is one shuffle.
        first = chunk * CHUNK
        early = _scores(q, q_rows, valid, key, key_row_stride, first, length, scale, D, UNIT)
        late = _scores(q, q_rows, valid, key, key_row_stride, first + HALF, length, scale, D, UNIT)
        for _step in tl.range(most_bits(bits), num_stages=1):
            has_cell, place, bits = pop_lowest_bit(bits)
            j = first + place  # each column's own key
            x = tl.load(rows_at(columns, j, value_row_stride, 1), has_cell, 0.0).to(tl.float32)
            at = tl.broadcast_to((place % HALF)[None, :], BQ, BC)
            scores = tl.where(has_cell[None, :], tl.gather(early, at, 1), -float("inf"))
            scores = tl.where((place >= HALF)[None, :], tl.gather(late, at, 1), scores)
            new_max = tl.maximum(channel_max, scores)
            weights, rescale = tl.exp2(scores - new_max), tl.exp2(channel_max - new_max)
            cells = rows_at(first_cells, j, channels, 1)[None, :]
            kept = undropped(x[None, :], seed, cells, i[:, None], threshold)
            numerator = numerator * rescale + weights * kept
            channel_max, denominator = new_max, denominator * rescale + weights

    sums = channel_max, numerator, denominator
    if split_sums is None:
        _write_results(
            sums, out, stats, maxima, head, i, c, selected, heads, queries, channels, kept_scale
        )
    else:
        rows = head.to(tl.int64) * queries + i
        store_split(split_sums, rows, valid, c, sums, key_split, splits, width)


@triton.jit(do_not_specialize=VARYING)
def cell_merge_kernel(
    split_sums: tl.tensor,  # [B * H, Lq, key splits, 3, CP]
    seed: tl.tensor,  # [1], or None
    out: tl.tensor,  # [B, Lq, H, C]
    stats: tl.tensor,  # [B, H, Lq, 2 * CP]
    maxima: tl.tensor,  # [B, H, ...]
    heads: tl.tensor,
    queries: tl.tensor,
    channels: tl.tensor,
    key_splits: tl.tensor,
    kept_scale: tl.tensor,  # 1 / (1 - dropout_p)
    BQ: tl.constexpr,  # as in cell_forward_kernel, and so is BC
    BC: tl.constexpr,
) -> None:
    """One program finishes BQ of one head's queries, and BC channels, from the keys' splits."""
    width = padded(channels)
    rest, channel_tile = unravel(tl.program_id(0), tl.cdiv(channels, BC))
    head, query_tile = unravel(rest, tl.cdiv(queries, BQ))
    _, underflow_flags, _ = maxima_of(maxima, head, queries, width, True)
    flags = rows_at(underflow_flags, query_tile * BQ // QUERY_GROUP, width, 1)
    i, c = query_tile * BQ + tl.arange(0, BQ), channel_tile * BC + tl.arange(0, BC)
    selected = select_channels(flags, c, channels, seed)
    if tl.max(selected.to(tl.int32)) > 0:
        rows = head.to(tl.int64) * queries + i
        sums = merge_splits(split_sums, rows, i < queries, c, key_splits, width)
        _write_results(
            sums, out, stats, maxima, head, i, c, selected, heads, queries, channels, kept_scale
        )


@triton.jit
def _write_results(
    sums: tl.tuple,  # maxima, numerators and denominators, each [BQ, BC]
    out: tl.tensor,  # [B, Lq, H, C]
    stats: tl.tensor,  # [B, H, Lq, 2 * CP]
    maxima: tl.tensor,  # [B, H, ...]
    head: tl.tensor,  # b * H + h
    i: tl.tensor,  # [BQ]
    c: tl.tensor,  # [BC]
    selected: tl.tensor,  # [BC]
    heads: tl.tensor,
    queries: tl.tensor,
    channels: tl.tensor,
    kept_scale: tl.tensor,
) -> None:
    """Store the selected channels of a tile of the output, and what the backward pass needs."""
    channel_max, numerator, denominator = sums
    width = padded(channels)
    b, h = unravel(head, heads)
    _, _, channel_maxima = maxima_of(maxima, head, queries, width, True)
    inverse = tl.where(denominator == 0, 0.0, reciprocal(denominator))
    average, done = numerator * inverse, (i < queries)[:, None] & selected[None, :]
    to = output_rows(out, b, h, i, heads, queries, channels)[:, None] + c[None, :]
    store(to, average * kept_scale, done)
    to = stats_rows(stats, head, i, queries, width, True)[:, None] + c[None, :]
    store(to, average, done)
    store(to + width, -inverse, done)  # the sign tells the tensor-core backward to skip it
    tl.store(rows_at(channel_maxima, i, width, 1)[:, None] + c[None, :], channel_max, done)


@triton.jit
def select_channels(
    flags: tl.tensor,  # [CP], one group's row of underflow_flags
    c: tl.tensor,
    channels: tl.tensor,
    seed: tl.tensor,
) -> tl.tensor:
    """Which of the channels c are the cell kernels': all under dropout, else those flagged."""
    return tl.load(flags + c, c < channels, 0.0) != 0 if seed is None else c < channels


@triton.jit
def _scores(
    q: tl.tuple,  # score_factor of [BQ, BD]
    q_rows: tl.tensor,  # [BQ], pointers
    valid: tl.tensor,  # [BQ]
    key: tl.tensor,  # [Lk, D]
    key_row_stride: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """The scores [BQ, HALF] of the keys from `first` on, as exponents of 2."""
    j = first + tl.arange(0, HALF)
    k_rows = rows_at(key, j, key_row_stride, UNIT)
    k = score_factor(load_tile(k_rows, j < length, tl.arange(0, q[0].shape[1]), D), len(q))
    return dot_heads(q, q_rows, valid, k, k_rows, j < length, D) * (scale * LOG2_E)
