"""The forward pass on tensor cores: (P @ values) / (P @ mask), with one P for all channels.

The softmax is online, as in FlashAttention: both sums are rescaled when the row maximum rises.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    CHUNK,
    VARYING,
    any_underflow,
    head_start,
    live_length,
    load_biases,
    load_planes,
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
from fusemoe_kernels.ops.attention.gpu.scores import LOG2_E, LOWEST, dot_heads, score_factor
from fusemoe_kernels.runtime.triton_math import narrow, reciprocal, store
from fusemoe_kernels.runtime.triton_products import add_product, split

LEAST_DENOMINATOR = tl.constexpr(2.0**-80)  # a channel with a smaller one underflows


@triton.jit(do_not_specialize=VARYING)
def tensor_forward_kernel(
    query: tl.tensor,  # [B or 1, H, Lq, D]
    key: tl.tensor,  # [B or 1, H, Lk, D]
    packed: tl.tensor,  # [B, Lk, planes * CP]
    summary: tl.tensor,  # [B, ...]
    out: tl.tensor,  # [B, Lq, H, C]
    stats: tl.tensor,  # [B, H, Lq, CP + (CP or 16)]
    maxima: tl.tensor,  # [B, H, ...]
    split_sums: tl.tensor,  # [B * H, Lq, key splits, 3, CP], or None if the keys are not split
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    key_splits: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,  # of the strides
    PIECES: tl.constexpr,
    PER_CHANNEL: tl.constexpr,  # whether each channel has its own mask, and so its own denominator
    BQ: tl.constexpr,  # QUERY_GROUP, since a program writes one row of underflow_flags
    BK: tl.constexpr,
    BC: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """One program takes BQ of one head's queries, BC channels, and one split of the keys."""
    width, splits = padded(channels), 1 if split_sums is None else key_splits
    rest, key_split = unravel(tl.program_id(0), splits)
    rest, channel_tile = unravel(rest, tl.cdiv(channels, BC))
    head, query_tile = unravel(rest, tl.cdiv(queries, BQ))
    b, h = unravel(head, heads)
    i, d = query_tile * BQ + tl.arange(0, BQ), tl.arange(0, BD)
    c, valid = channel_tile * BC + tl.arange(0, BC), i < queries
    query = head_start(query, b, h, query_batch_stride, query_head_stride, UNIT)
    q_rows = rows_at(query, i, query_row_stride, UNIT)
    q = load_tile(q_rows, valid, d, D)
    biases, ends, _, _ = summary_of(summary, b, keys, width)
    length = live_length(ends, keys)
    q = score_factor(q, PIECES)
    key = head_start(key, b, h, key_batch_stride, key_head_stride, UNIT)
    packed_stride = (PIECES + PER_CHANNEL) * width
    packed += b.to(tl.int64) * keys * packed_stride

    row_max = tl.full([BQ], LOWEST, tl.float32)
    numerator = tl.zeros([BQ, BC], tl.float32)
    denominator = tl.zeros([BQ, BC if PER_CHANNEL else 1], tl.float32)
    for first in range(key_split * BK, length, splits * BK):
        # No load depends on another, so Triton can fetch the next tiles during the products.
        j = first + tl.arange(0, BK)
        inside, k_rows = j < length, rows_at(key, j, key_row_stride, UNIT)
        live = load_biases(biases, j, length) == 0
        k = score_factor(load_tile(k_rows, inside, d, D), PIECES)
        scores = dot_heads(q, q_rows, valid, k, k_rows, inside, D)
        scores = tl.where(live[None, :], scores * (scale * LOG2_E), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)[:, None]
        row_max, p, rows = new_max, split(weights, PIECES), rows_at(packed, j, packed_stride, 1)
        numerator = add_product(p, load_planes(rows, inside, c, width, PIECES), numerator * rescale)
        if PER_CHANNEL:
            seen = load_planes(rows + PIECES * width, inside, c, width, 1)
            denominator = add_product(p, seen, denominator * rescale)
        else:
            denominator = denominator * rescale + tl.sum(as_rounded(weights, PIECES), 1)[:, None]

    if split_sums is None:
        _write_results(
            row_max, numerator, denominator, summary, out, stats, maxima, head, query_tile,
            channel_tile, length, heads, queries, keys, channels, PER_CHANNEL,
        )  # fmt: skip
    else:
        sums = row_max[:, None], numerator, denominator
        own_rows = head.to(tl.int64) * queries + i
        store_split(split_sums, own_rows, valid, c, sums, key_split, splits, width)


@triton.jit(do_not_specialize=VARYING)
def tensor_merge_kernel(
    split_sums: tl.tensor,  # [B * H, Lq, key splits, 3, CP]
    summary: tl.tensor,  # [B, ...]
    out: tl.tensor,  # [B, Lq, H, C]
    stats: tl.tensor,  # [B, H, Lq, CP + (CP or 16)]
    maxima: tl.tensor,  # [B, H, ...]
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    key_splits: tl.tensor,
    PER_CHANNEL: tl.constexpr,
    BQ: tl.constexpr,  # QUERY_GROUP
    BC: tl.constexpr,  # divides CP
) -> None:
    """One program finishes BQ of one head's queries, and BC channels, from the keys' splits."""
    width = padded(channels)
    rest, channel_tile = unravel(tl.program_id(0), tl.cdiv(channels, BC))
    head, query_tile = unravel(rest, tl.cdiv(queries, BQ))
    # Rows past the last query repeat it, since zeros would look like an underflow.
    i = tl.minimum(query_tile * BQ + tl.arange(0, BQ), queries - 1)
    c, rows = channel_tile * BC + tl.arange(0, BC), head.to(tl.int64) * queries + i
    highest, numerator, denominator = merge_splits(split_sums, rows, i >= 0, c, key_splits, width)
    # What the channels share was stored in every column.
    row_max = tl.max(highest, 1)
    if not PER_CHANNEL:
        denominator = tl.max(denominator, 1)[:, None]
    _, ends, _, _ = summary_of(summary, head // heads, keys, width)
    _write_results(
        row_max, numerator, denominator, summary, out, stats, maxima, head, query_tile,
        channel_tile, live_length(ends, keys), heads, queries, keys, channels, PER_CHANNEL,
    )  # fmt: skip


@triton.jit
def _write_results(
    row_max: tl.tensor,  # [BQ]
    numerator: tl.tensor,  # [BQ, BC]
    denominator: tl.tensor,  # [BQ, BC or 1]
    summary: tl.tensor,  # [B, ...]
    out: tl.tensor,  # [B, Lq, H, C]
    stats: tl.tensor,  # [B, H, Lq, CP + (CP or 16)]
    maxima: tl.tensor,  # [B, H, ...]
    head: tl.tensor,  # b * H + h
    query_tile: tl.tensor,
    channel_tile: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    PER_CHANNEL: tl.constexpr,
) -> None:
    """Store one tile of the output, what the backward pass needs of it, and its underflows."""
    BQ: tl.constexpr = numerator.shape[0]
    BC: tl.constexpr = numerator.shape[1]
    i, c = query_tile * BQ + tl.arange(0, BQ), channel_tile * BC + tl.arange(0, BC)
    valid, width = i < queries, padded(channels)
    b, h = unravel(head, heads)
    _, ends, channel_bits, _ = summary_of(summary, b, keys, width)
    # A NaN in another channel's key fails this test too, and so is kept out of this channel.
    usable = denominator >= LEAST_DENOMINATOR if PER_CHANNEL else denominator != 0
    inverse = tl.where(usable, reciprocal(denominator), 0.0)
    average = tl.where(usable, numerator * inverse, 0.0)
    to = output_rows(out, b, h, i, heads, queries, channels)[:, None] + c[None, :]
    store(to, average, valid[:, None] & (c < channels)[None, :])

    own_stats = stats_rows(stats, head, i, queries, width, PER_CHANNEL)[:, None]
    whole = valid[:, None] & (c < width)[None, :]
    store(own_stats + c[None, :], average, whole)
    row_maxima, underflow_flags, _ = maxima_of(maxima, head, queries, width, PER_CHANNEL)
    if channel_tile == 0:
        tl.store(row_maxima + i, row_max, i < padded(queries))
    if PER_CHANNEL:
        store(own_stats + width + c[None, :], inverse, whole)
        underflows = ((tl.min(inverse, 0) == 0) & (c < channels)).to(tl.float32)
        if tl.max(underflows) > 0:  # or is the channel just empty?
            underflows *= _ever_observed(channel_bits, length, c, width)
            tl.store(any_underflow(ends, keys) + 0 * c, 1, underflows != 0)
        tl.store(rows_at(underflow_flags, query_tile, width, 1) + c, underflows, c < width)
    elif channel_tile == 0:
        store(own_stats + width, inverse, valid[:, None])


@triton.jit
def as_rounded(x: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    """x as a product sees it. Only a single piece rounds off enough to matter."""
    return narrow(x, tl.bfloat16).to(tl.float32) if PIECES == 1 else x


@triton.jit
def _ever_observed(
    channel_bits: tl.tensor, length: tl.tensor, c: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """1 for the channels that some key observes, and 0 for the empty ones."""
    AT_ONCE: tl.constexpr = 256 // c.shape[0]
    chunks, found = tl.cdiv(length, CHUNK), tl.zeros([AT_ONCE, c.shape[0]], tl.int64)
    for first in tl.range(0, chunks, AT_ONCE, num_stages=1):
        chunk = first + tl.arange(0, AT_ONCE)
        found |= load_tile(rows_at(channel_bits, chunk, width, 1), chunk < chunks, c, width)
    return tl.max((found != 0).to(tl.float32), 0)
