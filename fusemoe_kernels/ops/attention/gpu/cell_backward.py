"""The backward pass over the observed cells, for dropout and for faint channels.

Each row of a tile is a key that walks through its own cells, and the columns are queries. A step
gathers, for each row, its channel's peaks and the gradients of its two sums, from a slab of scratch
that the program wrote for one word of channels. So a key is scored once, and the gradient of its
scores is whole before the products carry it on.
"""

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
from fusemoe_kernels.ops.attention.gpu.cell_forward import is_taken
from fusemoe_kernels.ops.attention.gpu.masks import most_bits, take_lowest, undropped
from fusemoe_kernels.ops.attention.gpu.parts import part_of, write_rows
from fusemoe_kernels.ops.attention.gpu.pieces import LOG2_E, dot_heads, score_factor
from fusemoe_kernels.runtime.triton_products import add_product, product, split, transposed


@triton.jit(do_not_specialize=[*VARYING, "part_words"])
def cell_backward_kernel(
    slabs: tl.tensor,  # scratch: for each program, one slab for each word of its channels
    part_words: tl.tensor,  # the words of channels that make one part
    value: tl.tensor,  # [B, Lk, C]
    summary: tl.tensor,
    seed: tl.tensor,  # [1], or None to add the faint channels to the tensor cores' parts
    value_batch: tl.tensor,
    value_row: tl.tensor,
    value_column: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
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
    WALKERS: tl.constexpr,
) -> None:
    """A tile has WALKERS rows for each of BK keys, so that very few keys still fill it."""
    SLAB: tl.constexpr = 3 * CHUNK * BQ
    ADDS: tl.constexpr = seed is None  # to what the tensor cores have left in the parts
    width, channel_tiles = padded(channels), tl.cdiv(channels, part_words * CHUNK)
    rest, b = unravel(tl.program_id(0), batch)
    biases, ends, _, key_bits = summary_of(summary, b, keys, width)
    if ADDS and tl.load(any_faint(ends, keys)) == 0:
        return

    rest, h = unravel(rest, heads)
    rest, head_tile = unravel(rest, (D + BD - 1) // BD if D else 1)
    rest, channel_tile = unravel(rest, channel_tiles)
    key_split, query_split = unravel(rest, query_splits)
    head, length = b * heads + h, live_length(ends, keys)
    d = head_tile * BD + tl.arange(0, BD)
    _, faint_flags, own_peaks = peaks_of(peaks, head, queries, width, True)
    query = head_start(query, b, h, query_batch, query_head, UNIT)
    key = head_start(key, b, h, key_batch, key_head, UNIT)
    value += b.to(tl.int64) * value_batch
    slabs += tl.program_id(0).to(tl.int64) * tl.minimum(part_words, tl.cdiv(channels, CHUNK)) * SLAB
    part = key_split * channel_tiles + channel_tile
    query_parts = part_of(query_parts, part, head, batch * heads, queries, D)
    part = query_split * channel_tiles + channel_tile
    key_parts = part_of(key_parts, part, head, batch * heads, keys, D)

    if value_parts is not None:
        value_parts += ((query_split * heads + h).to(tl.int64) * batch + b) * keys * channels
    start = channel_tile * part_words * CHUNK
    end = tl.minimum(start + part_words * CHUNK, channels)
    row = tl.arange(0, BK * WALKERS)
    # A key's walkers take every WALKERS-th channel.
    spaced_ones = tl.full([], (2**64 - 1) // (2**WALKERS - 1), tl.uint64)
    own_bits = spaced_ones << (row % WALKERS).to(tl.uint64)

    for first_query in tl.range(query_split * BQ, queries, query_splits * BQ, num_stages=1):
        i = first_query + tl.arange(0, BQ)
        asked, q_rows = i < queries, rows_at(query, i, query_row, UNIT)
        flags = faint_flags + tl.cast(first_query // QUERY_GROUP, tl.int64) * width
        tl.debug_barrier()  # after the last queries' slabs were read, and their parts stored
        any_taken = tl.zeros([CHUNK], tl.int1)
        for first in tl.range(start, end, CHUNK, num_stages=1):
            word = first + tl.arange(0, CHUNK)
            taken = is_taken(flags, word, channels, seed)
            any_taken |= taken
            _write_slab(
                slabs + (first - start) // CHUNK * SLAB,
                output_rows(grad, b, h, i, heads, queries, channels),
                stats_rows(stats, head, i, queries, width, True),
                rows_at(own_peaks, i, width, 1),
                *(asked, word, taken, kept_scale, width),
            )
        tl.debug_barrier()  # other threads read them
        q = load_tile(q_rows, asked, d, D)
        q_scored, q_pieces = score_factor(q, PIECES), split(q, PIECES)

        q_grad = tl.zeros([BQ, BD], tl.float32)
        last_key = tl.where(tl.max(any_taken.to(tl.int32)) > 0, length, 0)
        for first_key in tl.range(key_split * BK, last_key, key_splits * BK, num_stages=1):
            j = first_key + row // WALKERS
            bias = tl.load(biases + j, j < length, -float("inf"))
            live, k_rows = bias == 0, rows_at(key, j, key_row, UNIT)
            k = load_tile(k_rows, live, d, D)  # a key that is not live may hold NaN
            k_scored = score_factor(k, PIECES)
            scores = dot_heads(k_scored, k_rows, live, q_scored, q_rows, asked, D, MIRRORED=True)
            scores = tl.fma(scores, scale * LOG2_E, bias[:, None])
            # [BQ / 4, rows, 4], so that one thread has one row and reads vectors of queries.
            scores = scores.reshape(BK * WALKERS, BQ // 4, 4).permute(1, 0, 2)
            score_grads = tl.zeros_like(scores)
            for first in tl.range(start, end, CHUNK, num_stages=1):
                bits = tl.load(rows_at(key_bits, first, tl.cdiv(keys, CHUNK), 1) + j, j < length, 0)
                bits = bits.to(tl.uint64) & own_bits
                if ADDS:
                    place = tl.arange(0, CHUNK)
                    taken_bits = is_taken(flags, first + place, channels, seed).to(tl.uint64)
                    bits &= tl.sum(taken_bits << place.to(tl.uint64))
                score_grads = _walk_word(
                    score_grads,
                    scores,
                    bits,
                    slabs + (first - start) // CHUNK * SLAB,
                    rows_at(rows_at(value, j, value_row, 1), first, value_column, 1),
                    value_column,
                    None if value_parts is None else rows_at(value_parts, j, channels, 1) + first,
                    head_tile == 0,
                    seed,
                    (head.to(tl.int64) * keys + j) * channels + first,
                    first_query,
                    threshold,
                )
            pieces = split(score_grads.permute(1, 0, 2).reshape(BK * WALKERS, BQ), PIECES)
            q_grad = add_product(transposed(pieces), split(k, PIECES), q_grad)
            k_grad = product(pieces, q_pieces, None) * scale
            if WALKERS > 1:
                k_grad = tl.sum(k_grad.reshape(BK, WALKERS, BD), 1)
            own, adds = first_key + tl.arange(0, BK), first_query + ADDS > query_split * BQ
            write_rows(key_parts, own, own < length, d, k_grad, adds, D)
        write_rows(query_parts, i, asked, d, q_grad * scale, ADDS, D)


@triton.jit
def _walk_word(
    score_grads: tl.tensor,  # [BQ / 4, rows, 4], as are the scores
    scores: tl.tensor,
    bits: tl.tensor,  # [rows], the cells to visit in this word of channels
    slab: tl.tensor,
    values: tl.tensor,  # [rows], pointers to the word's first channel
    value_column: tl.tensor,
    value_grads: tl.tensor,  # the same in a part of the values' gradient, or None
    writes_value_grads: tl.tensor,
    seed: tl.tensor,
    first_cells: tl.tensor,  # [rows], the flat index that dropout hashes
    first_query: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Add weight * (top_grad * value + bottom_grad) of each cell to the scores' gradient."""
    quad, lane = tl.arange(0, scores.shape[0])[:, None, None], tl.arange(0, 4)[None, None, :]
    for _step in tl.range(most_bits(bits), num_stages=1):
        real, place, bits = take_lowest(bits)
        at = slab + 4 * place[None, :, None] + (quad * (3 * 4 * CHUNK) + lane)
        x = tl.load(rows_at(values, place, value_column, 1), real, 0.0).to(tl.float32)
        # A recomputed score may exceed its saved peak by a rounding.
        ceiling = tl.where(real, 0.0, -float("inf"))[None, :, None]
        weights = tl.exp2(tl.minimum(scores - tl.load(at), ceiling))
        cells, i = (first_cells + place)[None, :, None], first_query + 4 * quad + lane
        top_grad = undropped(tl.load(at + 4 * CHUNK), seed, cells, i, threshold)
        score_grads += weights * (top_grad * x[None, :, None] + tl.load(at + 8 * CHUNK))
        if value_grads is not None:
            to, own = value_grads + place, real & writes_value_grads
            tl.store(to, tl.load(to, own, 0.0) + tl.sum(tl.sum(weights * top_grad, 2), 0), own)
    return score_grads


@triton.jit
def _write_slab(
    slab: tl.tensor,  # [BQ / 4, 3, CHUNK, 4]
    grad_rows: tl.tensor,  # [BQ], pointers, as are the next two
    own_stats: tl.tensor,
    own_peaks: tl.tensor,
    asked: tl.tensor,  # [BQ]
    word: tl.tensor,  # [CHUNK], the channels
    taken: tl.tensor,  # [CHUNK]
    kept_scale: tl.tensor,
    width: tl.tensor,
) -> None:
    """Each channel's peak and the gradients of its two sums, for the steps to gather."""
    wanted, c = asked[:, None] & taken[None, :], word[None, :]
    inverse = -tl.load(own_stats[:, None] + width + c, wanted, 0.0).to(tl.float32)
    top = tl.load(grad_rows[:, None] + c, wanted, 0.0).to(tl.float32) * inverse * kept_scale
    bottom = -top * tl.load(own_stats[:, None] + c, wanted, 0.0).to(tl.float32)
    row = tl.arange(0, asked.shape[0])[:, None]
    to = slab + row // 4 * (3 * 4 * CHUNK) + row % 4 + 4 * tl.arange(0, CHUNK)[None, :]
    tl.store(to, tl.load(own_peaks[:, None] + c, wanted, 0.0))
    tl.store(to + 4 * CHUNK, top)
    tl.store(to + 8 * CHUNK, bottom)
