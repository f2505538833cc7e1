"""The forward pass over the observed cells, for dropout and for faint channels.

Each column of a tile is a channel that walks through its own cells, with its own running peak. The
rows are queries. A chunk of keys is scored once, and a step gathers one of them for each column.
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
    output_rows,
    padded,
    peaks_of,
    rows_at,
    stats_rows,
    summary_of,
    unravel,
)
from fusemoe_kernels.ops.attention.gpu.masks import most_bits, take_lowest, undropped
from fusemoe_kernels.ops.attention.gpu.pieces import LOG2_E, dot_heads, score_factor
from fusemoe_kernels.ops.attention.gpu.tensor_forward import LOWEST
from fusemoe_kernels.runtime.triton_math import reciprocal, store

HALF = tl.constexpr(CHUNK.value // 2)


@triton.jit(do_not_specialize=VARYING)
def cell_forward_kernel(
    out: tl.tensor,  # [B, Lq, H, C]
    value: tl.tensor,  # [B, Lk, C]
    summary: tl.tensor,
    seed: tl.tensor,  # [1], or None to take only the channels that are flagged as faint
    value_batch: tl.tensor,
    value_row: tl.tensor,
    value_column: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    query: tl.tensor,  # [B or 1, H, Lq, D]
    key: tl.tensor,  # [B or 1, H, Lk, D]
    stats: tl.tensor,
    peaks: tl.tensor,
    query_batch: tl.tensor,
    query_head: tl.tensor,
    query_row: tl.tensor,
    key_batch: tl.tensor,
    key_head: tl.tensor,
    key_row: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    PIECES: tl.constexpr,
    BD: tl.constexpr,
    BQ: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """One program takes BQ queries and BC channels."""
    width = padded(channels)
    rest, channel_tile = unravel(tl.program_id(0), tl.cdiv(channels, BC))
    head, query_tile = unravel(rest, tl.cdiv(queries, BQ))
    b, h = unravel(head, heads)
    _, ends, channel_bits, _ = summary_of(summary, b, keys, width)
    _, faint_flags, own_peaks = peaks_of(peaks, head, queries, width, True)
    faint_flags += (query_tile * BQ // QUERY_GROUP).to(tl.int64) * width
    c = channel_tile * BC + tl.arange(0, BC)
    taken = is_taken(faint_flags, c, channels, seed)
    if tl.max(taken.to(tl.int32)) == 0:
        return

    i, d = query_tile * BQ + tl.arange(0, BQ), tl.arange(0, BD)
    asked = i < queries
    q_rows = rows_at(head_start(query, b, h, query_batch, query_head, UNIT), i, query_row, UNIT)
    q = score_factor(load_tile(q_rows, asked, d, D), PIECES)
    key = head_start(key, b, h, key_batch, key_head, UNIT)
    columns = value + b.to(tl.int64) * value_batch + c.to(tl.int64) * value_column
    first_cells = head.to(tl.int64) * keys * channels + c
    length = live_length(ends, keys)

    peak = tl.full([BQ, BC], LOWEST, tl.float32)
    top, bottom = tl.zeros_like(peak), tl.zeros_like(peak)
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=1):
        bits = tl.load(rows_at(channel_bits, chunk, width, 1) + c, taken, 0).to(tl.uint64)
        # In halves as wide as a warp, so that each gather is one shuffle.
        early = _score_half(q, q_rows, asked, key, key_row, chunk * CHUNK, length, scale, D, UNIT)
        late = _score_half(
            q, q_rows, asked, key, key_row, chunk * CHUNK + HALF, length, scale, D, UNIT
        )
        for _step in tl.range(most_bits(bits), num_stages=1):
            real, place, bits = take_lowest(bits)
            own_key = chunk * CHUNK + place
            x = tl.load(rows_at(columns, own_key, value_row, 1), real, 0.0).to(tl.float32)
            at = tl.broadcast_to((place % HALF)[None, :], BQ, BC)
            scores = tl.where(real[None, :], tl.gather(early, at, 1), -float("inf"))
            scores = tl.where((place >= HALF)[None, :], tl.gather(late, at, 1), scores)
            higher = tl.maximum(peak, scores)
            weights, decay, peak = tl.exp2(scores - higher), tl.exp2(peak - higher), higher
            cells = rows_at(first_cells, own_key, channels, 1)[None, :]
            top = top * decay + weights * undropped(x[None, :], seed, cells, i[:, None], threshold)
            bottom = bottom * decay + weights

    inverse = tl.where(bottom == 0, 0.0, reciprocal(bottom))
    average, done = top * inverse, asked[:, None] & taken[None, :]
    to = output_rows(out, b, h, i, heads, queries, channels)[:, None] + c[None, :]
    store(to, average * kept_scale, done)
    to = stats_rows(stats, head, i, queries, width, True)[:, None] + c[None, :]
    store(to, average, done)
    store(to + width, -inverse, done)
    tl.store(rows_at(own_peaks, i, width, 1)[:, None] + c[None, :], peak, done)


@triton.jit
def is_taken(
    faint_flags: tl.tensor, c: tl.tensor, channels: tl.tensor, seed: tl.tensor
) -> tl.tensor:
    """Which of these channels are the cell kernels': all under dropout, and else the faint ones."""
    return tl.load(faint_flags + c, c < channels, 0.0) != 0 if seed is None else c < channels


@triton.jit
def _score_half(
    q: tl.tuple,
    q_rows: tl.tensor,
    asked: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """The scores [BQ, HALF] of the keys from `first` on, as exponents of 2."""
    j = first + tl.arange(0, HALF)
    k_rows = rows_at(key, j, key_row, UNIT)
    k = score_factor(load_tile(k_rows, j < length, tl.arange(0, q[0].shape[1]), D), len(q))
    return dot_heads(q, q_rows, asked, k, k_rows, j < length, D) * (scale * LOG2_E)
