"""The backward pass on tensor cores. One recomputation of the weights P serves all three gradients.

With top = P @ values and bottom = P @ mask, the gradient of P is
top_grad @ values.T + bottom_grad @ mask.T. Tiles of scores are [keys, queries] here.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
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
from fusemoe_kernels.ops.attention.gpu.parts import part_of, write_rows
from fusemoe_kernels.ops.attention.gpu.pieces import (
    LOG2_E,
    as_rounded,
    dot_heads,
    load_pieces,
    score_factor,
)
from fusemoe_kernels.runtime.triton_products import add_product, product, split, transposed

# An inverse sum lies between 2^-24 and 2^80. Dividing by this centres that range in float32's.
HEADROOM = tl.constexpr(2.0**28)


@triton.jit(do_not_specialize=VARYING)
def tensor_backward_kernel(
    packed: tl.tensor,
    summary: tl.tensor,
    grad: tl.tensor,  # [B, Lq, H, C]
    query_parts: tl.tensor,
    key_parts: tl.tensor,
    value_parts: tl.tensor,  # None if the values need no gradient
    batch: tl.tensor,
    query_splits: tl.tensor,
    key_splits: tl.tensor,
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
    BK: tl.constexpr,
    BC: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> None:
    width, channel_tiles = padded(channels), tl.cdiv(channels, BC)
    rest, head_tile = unravel(tl.program_id(0), (D + BD - 1) // BD if D else 1)
    rest, channel_tile = unravel(rest, channel_tiles)
    rest, query_split = unravel(rest, query_splits)
    key_split, head = unravel(rest, batch * heads)
    b, h = unravel(head, heads)
    c, d = channel_tile * BC + tl.arange(0, BC), head_tile * BD + tl.arange(0, BD)
    biases, ends, _, _ = summary_of(summary, b, keys, width)
    length = live_length(ends, keys)
    shared_peaks, _, _ = peaks_of(peaks, head, queries, width, PER_CHANNEL)
    query = head_start(query, b, h, query_batch, query_head, UNIT)
    key = head_start(key, b, h, key_batch, key_head, UNIT)
    packed_row = (PIECES + PER_CHANNEL) * width
    packed += b.to(tl.int64) * keys * packed_row
    part = key_split * channel_tiles + channel_tile
    query_parts = part_of(query_parts, part, head, batch * heads, queries, D)
    part = query_split * channel_tiles + channel_tile
    key_parts = part_of(key_parts, part, head, batch * heads, keys, D)

    for first_query in tl.range(query_split * BQ, queries, query_splits * BQ, num_stages=1):
        i = first_query + tl.arange(0, BQ)
        asked, q_rows = i < queries, rows_at(query, i, query_row, UNIT)
        q = load_tile(q_rows, asked, d, D)
        q_scored, q_pieces = score_factor(q, PIECES), split(q, PIECES)
        peak = tl.load(shared_peaks + i, i < padded(queries), 0.0)[None, :]
        grads = load_tile(output_rows(grad, b, h, i, heads, queries, channels), asked, c, channels)
        own_stats = stats_rows(stats, head, i, queries, width, PER_CHANNEL)
        top_grad, bottom_grad = _sum_grads(grads, own_stats, asked, c, width, PER_CHANNEL, PIECES)

        q_grad = tl.zeros([BQ, BD], tl.float32)
        for first_key in range(key_split * BK, length, key_splits * BK):
            j = first_key + tl.arange(0, BK)
            bias = tl.load(biases + j)
            live, k_rows = bias == 0, rows_at(key, j, key_row, UNIT)
            k = load_tile(k_rows, live, d, D)  # a key that is not live may hold NaN
            k_scored = score_factor(k, PIECES)
            scores = dot_heads(k_scored, k_rows, live, q_scored, q_rows, asked, D, MIRRORED=True)
            scores = tl.fma(scores, scale * LOG2_E, bias[:, None])
            # A recomputed score may exceed its saved peak by a rounding.
            weights = tl.exp2(tl.minimum(scores - peak, 0.0))

            rows = rows_at(packed, j, packed_row, 1)
            values = load_pieces(rows, live, c, width, PIECES)
            if PER_CHANNEL:
                seen = load_pieces(rows + PIECES * width, live, c, width, 1)
                weight_grads = product(seen, transposed(bottom_grad), None)
                weight_grads = add_product(values, transposed(top_grad), weight_grads)
            else:
                weight_grads = product(values, transposed(top_grad), None) + bottom_grad[None, :]
            score_grads = split(weights * weight_grads, PIECES)
            q_grad = add_product(transposed(score_grads), split(k, PIECES), q_grad)
            k_grad = product(score_grads, q_pieces, None) * (scale * HEADROOM)
            write_rows(key_parts, j, live, d, k_grad, first_query > query_split * BQ, D)

            if value_parts is not None:
                v_grad = product(split(weights, PIECES), top_grad, None) * HEADROOM
                if PER_CHANNEL:
                    v_grad = tl.where(seen[0].to(tl.float32) != 0, v_grad, 0.0)
                sample = ((query_split * heads + h).to(tl.int64) * batch + b) * keys
                own = live & (head_tile == 0)
                adds = first_query > query_split * BQ
                write_rows(value_parts + sample * channels, j, own, c, v_grad, adds, channels)

        write_rows(query_parts, i, asked, d, q_grad * (scale * HEADROOM), False, D)
        tl.debug_barrier()  # the next queries add to what other threads have just stored


@triton.jit
def _sum_grads(
    grads: tl.tensor,  # [BQ, BC]
    own_stats: tl.tensor,  # [BQ], pointers
    asked: tl.tensor,
    c: tl.tensor,
    width: tl.tensor,
    PER_CHANNEL: tl.constexpr,
    PIECES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of top and bottom over HEADROOM, in pieces. A shared bottom's is one [BQ]."""
    average = load_tile(own_stats, asked, c, width).to(tl.float32)
    if PER_CHANNEL:
        inverse = load_tile(own_stats + width, asked, c, width).to(tl.float32)
        # The cell kernel's channels have negative inverses.
        top = grads.to(tl.float32) * tl.maximum(inverse * (1 / HEADROOM), 0.0)
        bottom = split(-as_rounded(top, PIECES) * average, PIECES)
    else:
        inverse = tl.load(own_stats + width, asked, 0.0).to(tl.float32)[:, None]
        top = grads.to(tl.float32) * (inverse * (1 / HEADROOM))
        bottom = -tl.sum(as_rounded(top, PIECES) * average, 1)
    return split(top, PIECES), bottom
