"""The forward kernel. One program serves a tile of one head's queries and a tile of channels.

With one set of weights P for all channels, the result is (P @ values) / (P @ mask), on tensor
cores. A channel whose weights have all but vanished under the shared peak is then done again on its
own, as is every channel under dropout.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.tiles import (
    INFINITY,
    VARYING,
    channel_cells,
    head_start,
    live_length,
    load_tile,
    operand,
    peel,
    power,
    rows_at,
    score_tile,
    summary_of,
    undropped,
)
from fusemoe_kernels.runtime.triton_math import dot, store

FAINTEST = tl.constexpr(2.0**-44)  # the least sum of shared weights that keeps its digits
LOWEST = tl.constexpr(-3.4e38)  # a peak before any score; -inf would give -inf - -inf


@triton.jit(do_not_specialize=VARYING)
def forward_kernel(
    out: tl.tensor,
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
    MEAN: tl.constexpr,
    BD: tl.constexpr,
    BC: tl.constexpr,
    BQ: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    INPUT: tl.constexpr = query.dtype.element_ty
    rest, channel_tile = peel(tl.program_id(0), (C + BC - 1) // BC)
    head, query_tile = peel(rest, tl.cdiv(queries, BQ))
    b, h = peel(head, H)
    i, d = query_tile * BQ + tl.arange(0, BQ), tl.arange(0, BD)
    c = channel_tile * BC + tl.arange(0, BC)
    asked = i < queries
    centres, observed, live_keys, ends = summary_of(summary, b, keys, CP)
    length = live_length(ends, keys)
    q_rows = rows_at(head_start(query, b, h, query_batch, query_head, UNIT), i, query_row, UNIT)
    q = load_tile(q_rows, asked, d, D)
    key = head_start(key, b, h, key_batch, key_head, UNIT)
    packed += b.to(tl.int64) * keys * PACKED
    out_rows = out + ((b.to(tl.int64) * queries + i) * H + h) * C
    stats_rows = stats + (head.to(tl.int64) * queries + i) * (3 * CP)

    alone = c < CP
    if seed is None:
        peak = tl.full([BQ], LOWEST, tl.float32)
        top = tl.zeros([BQ, BC], tl.float32)
        bottom = tl.zeros([BQ, BC if PACKED > CP else 1], tl.float32)
        for first in range(0, length, BK):
            j = first + tl.arange(0, BK)
            inside, k_rows = j < length, rows_at(key, j, key_row, UNIT)
            k = load_tile(k_rows, inside, d, D)
            scores = score_tile(q, q_rows, asked, k, k_rows, inside, scale, D, PRECISION)
            live = tl.load(live_keys + j, inside, 0.0) != 0
            scores = tl.where(live[None, :], scores, -INFINITY)
            weights, decay, peak = _weigh(scores, peak, INPUT, not INPUT.is_fp32())
            factors, packed_rows = operand(weights, INPUT), rows_at(packed, j, 1, PACKED)
            top = dot(
                factors, load_tile(packed_rows, inside, c, CP), top * decay[:, None], PRECISION
            )
            bottom *= decay[:, None]
            if PACKED > CP:
                bottom = dot(factors, load_tile(packed_rows + CP, inside, c, CP), bottom, PRECISION)
            else:
                bottom += tl.sum(factors.to(tl.float32), 1)[:, None]

        present = (tl.load(observed + c, c < CP, 0.0) != 0)[None, :]
        if PACKED > CP:
            faint = asked[:, None] & present & ~(bottom >= FAINTEST)
            alone = tl.max(faint.to(tl.int32), 0) > 0
        else:
            alone = c < 0
        inverse = tl.where(present, 1 / tl.where(bottom == 0, 1.0, bottom), 0.0)
        average = tl.where(present, top * inverse, 0.0)
        done = asked[:, None] & ((c < CP) & ~alone)[None, :]
        result = average + tl.load(centres + c, c < CP, 0.0)[None, :]
        store(out_rows[:, None] + c[None, :], result, done & (c < C)[None, :])
        # One mask for whole rows lets these be vector stores; lone channels overwrite theirs.
        to, whole = stats_rows[:, None] + c[None, :], asked[:, None] & (c < CP)[None, :]
        tl.store(to, average, whole)
        tl.store(to + CP, inverse, whole)
        tl.store(to + 2 * CP, tl.broadcast_to(peak[:, None], [BQ, BC]), whole)

    if seed is not None or PACKED > CP:
        # Each turn takes the first channel that is left.
        channel = tl.min(tl.where(alone, c, CP))
        while channel < CP:
            # An unobserved channel's mean weighs the keys up to here evenly.
            even_end = tl.where(tl.load(observed + channel) == 0, keys, 0) if MEAN else 0
            end = tl.maximum(length, even_end)
            own_peak = tl.full([BQ], LOWEST, tl.float32)
            own_top, own_bottom = tl.zeros([BQ], tl.float32), tl.zeros([BQ], tl.float32)
            for first in tl.range(0, end, BK, num_stages=1):
                j = first + tl.arange(0, BK)
                k_rows, packed_rows = rows_at(key, j, key_row, UNIT), rows_at(packed, j, 1, PACKED)
                inside = j < length
                k = load_tile(k_rows, inside, d, D)
                scores = score_tile(q, q_rows, asked, k, k_rows, inside, scale, D, PRECISION)
                live = tl.load(live_keys + j, inside, 0.0) != 0
                seen = channel_cells(packed_rows, live, channel, CP, PACKED)
                others = tl.where(j < even_end, 0.0, -INFINITY)
                scores = tl.where(seen[None, :], scores, others[None, :])
                weights, decay, own_peak = _weigh(scores, own_peak, INPUT, False)
                x = tl.load(packed_rows + channel, j < end, 0.0).to(tl.float32)
                cells = (head.to(tl.int64) * keys + j) * C + channel
                kept = undropped(weights, seed, cells[None, :], i[:, None], threshold)
                own_top = own_top * decay + tl.sum(kept * x[None, :], 1)
                own_bottom = own_bottom * decay + tl.sum(weights, 1)

            own_inverse = 1 / tl.where(own_bottom == 0, 1.0, own_bottom)
            own_average = own_top * own_inverse
            own_result = own_average * kept_scale + tl.load(centres + channel)
            store(out_rows + channel, own_result, asked)
            tl.debug_barrier()  # after the stores above, which other threads made
            tl.store(stats_rows + channel, own_average, asked)
            tl.store(stats_rows + CP + channel, -own_inverse, asked)
            tl.store(stats_rows + 2 * CP + channel, own_peak, asked)
            channel = tl.min(tl.where(alone & (c > channel), c, CP))


@triton.jit
def _weigh(
    scores: tl.tensor, peak: tl.tensor, INPUT: tl.constexpr, WHOLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of a running softmax: the weights, the earlier sums' factor, and the new peak."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    if WHOLE:  # weights under two whole peaks differ by a power of 2, and so round alike
        higher = tl.ceil(higher)
    return power(scores - higher[:, None], INPUT), power(peak - higher, INPUT), higher
