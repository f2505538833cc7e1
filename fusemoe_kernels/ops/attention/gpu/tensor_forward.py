"""The forward pass on tensor cores: (P @ values) / (P @ mask), with one P for all channels."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    CHUNK,
    QUERY_GROUP,
    VARYING,
    any_faint,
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
from fusemoe_kernels.ops.attention.gpu.pieces import (
    LOG2_E,
    as_rounded,
    dot_heads,
    load_pieces,
    score_factor,
)
from fusemoe_kernels.runtime.triton_math import reciprocal, store
from fusemoe_kernels.runtime.triton_products import add_product, split

FAINTEST = tl.constexpr(2.0**-80)  # the least sum of shared weights that keeps its digits
LOWEST = tl.constexpr(-3.4e38)  # a peak before any score; -inf would give -inf - -inf


@triton.jit(do_not_specialize=VARYING)
def tensor_forward_kernel(
    out: tl.tensor,  # [B, Lq, H, C]
    packed: tl.tensor,
    summary: tl.tensor,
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
    BK: tl.constexpr,
    BC: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> None:
    """One program takes a group of one head's queries, and a tile of channels."""
    width = padded(channels)
    rest, channel_tile = unravel(tl.program_id(0), tl.cdiv(channels, BC))
    head, group = unravel(rest, tl.cdiv(queries, QUERY_GROUP))
    b, h = unravel(head, heads)
    i, d = group * QUERY_GROUP + tl.arange(0, QUERY_GROUP), tl.arange(0, BD)
    c, asked = channel_tile * BC + tl.arange(0, BC), i < queries
    biases, ends, channel_bits, _ = summary_of(summary, b, keys, width)
    length = live_length(ends, keys)
    q_rows = rows_at(head_start(query, b, h, query_batch, query_head, UNIT), i, query_row, UNIT)
    q = score_factor(load_tile(q_rows, asked, d, D), PIECES)
    key = head_start(key, b, h, key_batch, key_head, UNIT)
    packed_row = (PIECES + PER_CHANNEL) * width
    packed += b.to(tl.int64) * keys * packed_row

    peak = tl.full([QUERY_GROUP], LOWEST, tl.float32)
    top = tl.zeros([QUERY_GROUP, BC], tl.float32)
    bottom = tl.zeros([QUERY_GROUP, BC if PER_CHANNEL else 1], tl.float32)
    for first in range(0, length, BK):
        j = first + tl.arange(0, BK)
        bias = tl.load(biases + j)
        live, k_rows = bias == 0, rows_at(key, j, key_row, UNIT)
        k = score_factor(load_tile(k_rows, live, d, D), PIECES)  # other keys may hold NaN
        scores = dot_heads(q, q_rows, asked, k, k_rows, live, D)
        scores = tl.fma(scores, scale * LOG2_E, bias[None, :])
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)[:, None]
        peak, p, rows = higher, split(weights, PIECES), rows_at(packed, j, packed_row, 1)
        top = add_product(p, load_pieces(rows, live, c, width, PIECES), top * decay)
        if PER_CHANNEL:
            seen = load_pieces(rows + PIECES * width, live, c, width, 1)
            bottom = add_product(p, seen, bottom * decay)
        else:
            bottom = bottom * decay + tl.sum(as_rounded(weights, PIECES), 1)[:, None]

    # A NaN in another channel's key fails this test too, and so is kept out of this channel.
    sound = bottom >= FAINTEST if PER_CHANNEL else bottom != 0
    inverse = tl.where(sound, reciprocal(bottom), 0.0)
    average = tl.where(sound, top * inverse, 0.0)
    to = output_rows(out, b, h, i, heads, queries, channels)[:, None] + c[None, :]
    store(to, average, asked[:, None] & (c < channels)[None, :])

    own_stats = stats_rows(stats, head, i, queries, width, PER_CHANNEL)[:, None]
    whole = asked[:, None] & (c < width)[None, :]
    store(own_stats + c[None, :], average, whole)
    shared_peaks, faint_flags, _ = peaks_of(peaks, head, queries, width, PER_CHANNEL)
    if channel_tile == 0:
        tl.store(shared_peaks + i, peak, i < padded(queries))
    if PER_CHANNEL:
        store(own_stats + width + c[None, :], inverse, whole)
        faint = tl.where(
            tl.min(inverse, 0) == 0, _ever_observed(channel_bits, length, c, width), 0.0
        )
        tl.store(faint_flags + group.to(tl.int64) * width + c, faint, c < width)
        tl.store(any_faint(ends, keys) + 0 * c, 1, faint != 0)
    elif channel_tile == 0:
        store(own_stats + width, inverse, asked[:, None])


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
