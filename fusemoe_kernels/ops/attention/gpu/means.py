"""empty="mean": a channel with no observation weighs all Lk values evenly.

These kernels run after the others, which leave such a channel's output and gradient at 0.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    VARYING,
    load_tile,
    output_rows,
    padded,
    rows_at,
    stats_rows,
    unravel,
)
from fusemoe_kernels.ops.attention.gpu.masks import undropped
from fusemoe_kernels.runtime.triton_math import store

BC = tl.constexpr(16)
BK = tl.constexpr(64)
BQ = tl.constexpr(64)


@triton.jit(do_not_specialize=VARYING)
def mean_forward_kernel(
    out: tl.tensor,  # [B, Lq, H, C]
    value: tl.tensor,  # [B, Lk, C]
    value_batch_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_column_stride: tl.tensor,
    stats: tl.tensor,  # [B, H, Lq, CP + (CP or 16)]
    seed: tl.tensor,  # [1], or None
    threshold: tl.tensor,  # keep_threshold(dropout_p)
    kept_scale: tl.tensor,  # 1 / (1 - dropout_p)
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    PER_CHANNEL: tl.constexpr,
) -> None:
    """One program takes BC of a sample's channels, for all its heads and queries.

    Under dropout each query has its own mean, and a program takes only BQ queries of one head.
    """
    query_tiles = tl.cdiv(queries, BQ)
    tiles = heads * query_tiles if seed is None else 1
    rest, channel_tile = unravel(tl.program_id(0), tl.cdiv(channels, BC))
    head, query_tile = unravel(rest * tiles, query_tiles)
    b, c = head // heads, channel_tile * BC + tl.arange(0, BC)
    empty = _is_empty(stats, head, c, queries, channels, PER_CHANNEL)
    if tl.max(empty.to(tl.int32)) == 0:
        return

    columns = rows_at(value + b.to(tl.int64) * value_batch_stride, c, value_column_stride, 1)
    total = tl.zeros([BC, BK if seed is None else BQ], tl.float32)
    for first in tl.range(0, keys, BK, num_stages=1):
        j = first + tl.arange(0, BK)[None, :]
        at = rows_at(columns[:, None], j, value_row_stride, 1)
        x = tl.load(at, empty[:, None] & (j < keys), 0.0)
        if seed is None:
            total += x.to(tl.float32)
        else:
            # Unobserved values are 0 as a rule, and what is dropped of those does not matter.
            end = tl.max(tl.where(x.to(tl.float32) != 0, j + 1, 0))
            part = tl.zeros_like(total)
            for step in tl.range(first, end, num_stages=1):
                column = tl.load(rows_at(columns, step, value_row_stride, 1), empty, 0.0)
                cell = (head.to(tl.int64) * keys + step) * channels + c
                i = query_tile * BQ + tl.arange(0, BQ)
                terms = column.to(tl.float32)[:, None]
                part += undropped(terms, seed, cell[:, None], i[None, :], threshold)
            total += part
    mean = (tl.sum(total, 1)[:, None] if seed is None else total) * (kept_scale / keys)
    for tile in tl.range(rest * tiles, (rest + 1) * tiles, num_stages=1):
        own = tile % query_tiles * BQ + tl.arange(0, BQ)
        to = output_rows(out, b, tile // query_tiles % heads, own, heads, queries, channels)
        store(to[None, :] + c[:, None], mean, empty[:, None] & (own < queries)[None, :])


@triton.jit(do_not_specialize=VARYING)
def mean_backward_kernel(
    grad: tl.tensor,  # [B, Lq, H, C]
    value_grad: tl.tensor,  # [B, Lk, C]
    stats: tl.tensor,  # [B, H, Lq, CP + (CP or 16)]
    seed: tl.tensor,  # [1], or None
    threshold: tl.tensor,  # keep_threshold(dropout_p)
    kept_scale: tl.tensor,  # 1 / (1 - dropout_p)
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    PER_CHANNEL: tl.constexpr,
) -> None:
    """One program takes BK of one sample's keys, and BC channels."""
    rest, channel_tile = unravel(tl.program_id(0), tl.cdiv(channels, BC))
    b, key_tile = unravel(rest, tl.cdiv(keys, BK))
    c, j = channel_tile * BC + tl.arange(0, BC), key_tile * BK + tl.arange(0, BK)
    empty = _is_empty(stats, b * heads, c, queries, channels, PER_CHANNEL)
    if tl.max(empty.to(tl.int32)) == 0:
        return

    # Each row is a cell under dropout, and otherwise a channel, whose keys all get the same.
    row = tl.arange(0, BC if seed is None else BK * BC)
    own_key, own_channel = key_tile * BK + row // BC, channel_tile * BC + row % BC
    AT_ONCE: tl.constexpr = BQ if seed is None else 4
    total = tl.zeros(row.shape, tl.float32)
    for h in tl.range(heads, num_stages=1):
        cell = ((b.to(tl.int64) * heads + h) * keys + own_key) * channels + own_channel
        for first in tl.range(0, queries, AT_ONCE, num_stages=1):
            i = first + tl.arange(0, AT_ONCE)
            rows = output_rows(grad, b, h, i, heads, queries, channels)
            grads = load_tile(rows, i < queries, own_channel, channels).to(tl.float32)
            total += tl.sum(
                undropped(tl.trans(grads), seed, cell[:, None], i[None, :], threshold), 1
            )
    total = total[None, :] if seed is None else total.reshape(BK, BC)
    to = value_grad + (b.to(tl.int64) * keys + j[:, None]) * channels + c[None, :]
    store(to, total * (kept_scale / keys), (j < keys)[:, None] & empty[None, :])


@triton.jit
def _is_empty(
    stats: tl.tensor,  # [B, H, Lq, CP + (CP or 16)]
    head: tl.tensor,
    c: tl.tensor,
    queries: tl.tensor,
    channels: tl.tensor,
    PER_CHANNEL: tl.constexpr,
) -> tl.tensor:
    """Read from the inverse denominators of the head's first query."""
    width = padded(channels)
    inverses = stats_rows(stats, head, 0 * head, queries, width, PER_CHANNEL) + width
    return tl.load(inverses + (c if PER_CHANNEL else 0 * c), c < channels, 1.0).to(tl.float32) == 0
