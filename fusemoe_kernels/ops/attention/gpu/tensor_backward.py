"""The backward pass on tensor cores. One recomputation of the weights P serves all three gradients.

With numerator = P @ values and denominator = P @ mask, the gradient of P is
numerator_grad @ values.T + denominator_grad @ mask.T. Tiles of scores are [keys, queries] here.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    VARYING,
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
from fusemoe_kernels.ops.attention.gpu.parts import part_of, write_rows
from fusemoe_kernels.ops.attention.gpu.scores import LOG2_E, dot_heads, score_factor
from fusemoe_kernels.ops.attention.gpu.tensor_forward import as_rounded
from fusemoe_kernels.runtime.triton_math import narrow
from fusemoe_kernels.runtime.triton_products import add_product, product, split, transposed

# An inverse denominator lies between 2^-24 and 2^80. Dividing it by this centres that range in
# float32's, so that neither tiny nor huge gradients leave it. The results are multiplied back.
HEADROOM = tl.constexpr(2.0**28)


@triton.jit(do_not_specialize=VARYING)
def tensor_backward_kernel(
    grad: tl.tensor,  # [B, Lq, H, C]
    query: tl.tensor,  # [B or 1, H, Lq, D]
    key: tl.tensor,  # [B or 1, H, Lk, D]
    packed: tl.tensor,  # [B, Lk, planes * CP]
    summary: tl.tensor,  # [B, ...]
    stats: tl.tensor,  # [B, H, Lq, CP + (CP or 16)]
    maxima: tl.tensor,  # [B, H, ...]
    query_parts: tl.tensor,  # [key splits * channel tiles, B, H, Lq, D]
    key_parts: tl.tensor,  # [query splits * channel tiles, B, H, Lk, D]
    value_parts: tl.tensor,  # [query splits * H, B, Lk, C], or None
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    query_splits: tl.tensor,
    key_splits: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,  # of the strides
    PIECES: tl.constexpr,
    PER_CHANNEL: tl.constexpr,  # whether each channel has its own mask, and so its own denominator
    WHOLE_KEY_GRAD: tl.constexpr,  # whether key_parts is the gradient itself, with no sum to follow
    BQ: tl.constexpr,
    BK: tl.constexpr,
    BC: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """One program takes a split of a head's queries, one of its keys, BC channels and BD of D."""
    width, channel_tiles = padded(channels), tl.cdiv(channels, BC)
    rest, head_tile = unravel(tl.program_id(0), (D + BD - 1) // BD if D else 1)
    rest, channel_tile = unravel(rest, channel_tiles)
    rest, query_split = unravel(rest, query_splits)
    key_split, head = unravel(rest, batch * heads)
    b, h = unravel(head, heads)
    c, d = channel_tile * BC + tl.arange(0, BC), head_tile * BD + tl.arange(0, BD)
    biases, ends, _, _ = summary_of(summary, b, keys, width)
    length = live_length(ends, keys)
    row_maxima, _, _ = maxima_of(maxima, head, queries, width, PER_CHANNEL)
    query = head_start(query, b, h, query_batch_stride, query_head_stride, UNIT)
    key = head_start(key, b, h, key_batch_stride, key_head_stride, UNIT)
    packed_stride = (PIECES + PER_CHANNEL) * width
    packed += b.to(tl.int64) * keys * packed_stride
    part = key_split * channel_tiles + channel_tile
    query_parts = part_of(query_parts, part, head, batch * heads, queries, D)
    part = query_split * channel_tiles + channel_tile
    key_parts = part_of(key_parts, part, head, batch * heads, keys, D)
    # The launcher chooses 16-bit parts only where a program has one tile of queries.
    MAY_ADD: tl.constexpr = key_parts.dtype.element_ty == tl.float32 and not WHOLE_KEY_GRAD

    for first_query in tl.range(query_split * BQ, queries, query_splits * BQ, num_stages=1):
        i = first_query + tl.arange(0, BQ)
        valid, q_rows = i < queries, rows_at(query, i, query_row_stride, UNIT)
        adds = first_query > query_split * BQ if MAY_ADD else False  # to the earlier tiles' sums
        q = load_tile(q_rows, valid, d, D)
        row_max = tl.load(row_maxima + i, i < padded(queries), 0.0)[None, :]
        grads = load_tile(output_rows(grad, b, h, i, heads, queries, channels), valid, c, channels)
        own_stats = stats_rows(stats, head, i, queries, width, PER_CHANNEL)
        numerator_grad, denominator_grad = _through_ratio(
            grads, own_stats, valid, c, width, PER_CHANNEL, PIECES
        )
        q_scored, q_pieces = score_factor(q, PIECES), split(q, PIECES)

        q_grad = tl.zeros([BQ, BD], tl.float32)
        for first_key in range(key_split * BK, length, key_splits * BK):
            # No load depends on another, so Triton can fetch the next tiles during the products.
            j = first_key + tl.arange(0, BK)
            inside, k_rows = j < length, rows_at(key, j, key_row_stride, UNIT)
            bias = load_biases(biases, j, length)
            live = bias == 0
            k = load_tile(k_rows, inside, d, D)
            k = tl.where(live[:, None], k, narrow(tl.zeros([1, 1], tl.float32), k.dtype))
            k_scored = score_factor(k, PIECES)
            scores = dot_heads(k_scored, k_rows, live, q_scored, q_rows, valid, D, MIRRORED=True)
            scores = tl.fma(scores, scale * LOG2_E, bias[:, None])
            # A recomputed score may exceed its saved maximum by a rounding.
            weights = tl.exp2(tl.minimum(scores - row_max, 0.0))

            rows = rows_at(packed, j, packed_stride, 1)
            values = load_planes(rows, inside, c, width, PIECES)
            if PER_CHANNEL:
                seen = load_planes(rows + PIECES * width, inside, c, width, 1)
                weight_grads = product(seen, transposed(denominator_grad), None)
                weight_grads = add_product(values, transposed(numerator_grad), weight_grads)
            else:
                weight_grads = product(values, transposed(numerator_grad), None)
                weight_grads += denominator_grad[None, :]
            score_grads = split(weights * weight_grads, PIECES)
            q_grad = add_product(transposed(score_grads), split(k, PIECES), q_grad)
            k_grad = product(score_grads, q_pieces, None) * (scale * HEADROOM)
            if WHOLE_KEY_GRAD:
                k_grad = tl.where(live[:, None], k_grad, 0.0)
            write_rows(key_parts, j, j < keys if WHOLE_KEY_GRAD else inside, d, k_grad, adds, D)

            if value_parts is not None:
                v_grad = product(split(weights, PIECES), numerator_grad, None) * HEADROOM
                if PER_CHANNEL:
                    v_grad = tl.where(seen[0].to(tl.float32) != 0, v_grad, 0.0)
                sample = ((query_split * heads + h).to(tl.int64) * batch + b) * keys
                # Not `&`: Triton 3.9's interpreter broadcasts a scalar comparison as integers.
                own = tl.where(head_tile == 0, live, False)
                write_rows(value_parts + sample * channels, j, own, c, v_grad, adds, channels)

        write_rows(query_parts, i, valid, d, q_grad * (scale * HEADROOM), False, D)
        if MAY_ADD:
            tl.debug_barrier()  # the next queries add to what other threads have just stored

    if WHOLE_KEY_GRAD:  # the padding that the loop above skipped
        padding = (tl.cdiv(length, BK) + key_split) * BK
        for first_key in tl.range(padding, keys, key_splits * BK, num_stages=1):
            j = first_key + tl.arange(0, BK)
            write_rows(key_parts, j, j < keys, d, tl.zeros([BK, BD], tl.float32), False, D)


@triton.jit
def _through_ratio(
    grads: tl.tensor,  # [BQ, BC], of the output
    own_stats: tl.tensor,  # [BQ], pointers
    valid: tl.tensor,  # [BQ]
    c: tl.tensor,  # [BC]
    width: tl.tensor,
    PER_CHANNEL: tl.constexpr,
    PIECES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of numerator and denominator, divided by HEADROOM, as pieces [BQ, BC].

    That of a denominator which all channels share is a plain [BQ].
    """
    average = load_tile(own_stats, valid, c, width).to(tl.float32)
    if PER_CHANNEL:
        inverse = load_tile(own_stats + width, valid, c, width).to(tl.float32)
        # The cell kernel's channels have negative inverses.
        numerator_grad = grads.to(tl.float32) * tl.maximum(inverse * (1 / HEADROOM), 0.0)
        denominator_grad = split(-as_rounded(numerator_grad, PIECES) * average, PIECES)
    else:
        inverse = tl.load(own_stats + width, valid, 0.0).to(tl.float32)[:, None]
        numerator_grad = grads.to(tl.float32) * (inverse * (1 / HEADROOM))
        denominator_grad = -tl.sum(as_rounded(numerator_grad, PIECES) * average, 1)
    return split(numerator_grad, PIECES), denominator_grad
