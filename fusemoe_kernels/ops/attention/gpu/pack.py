"""The first pass over the mask and the values, which fills `packed` and `summary`."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    CHUNK,
    VARYING,
    any_underflow,
    padded,
    rows_at,
    summary_of,
    unravel,
)
from fusemoe_kernels.ops.attention.gpu.masks import observed
from fusemoe_kernels.runtime.triton_math import store
from fusemoe_kernels.runtime.triton_products import split


@triton.jit(do_not_specialize=VARYING)
def pack_kernel(
    value: tl.tensor,  # [B, Lk, C]
    mask: tl.tensor,  # [B, Lk, C or 1], or None
    packed: tl.tensor,  # [B, Lk, planes * CP], or None if only the cell kernels will run
    summary: tl.tensor,  # [B, ...]
    value_batch_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_column_stride: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    MASK: tl.constexpr,
    PIECES: tl.constexpr,
    BC: tl.constexpr,  # a word, or less if that holds all channels
) -> None:
    """One program takes a chunk of one sample's keys, a word of channels at a time.

    If the channels share their mask, it takes only one word: wide embeddings have few keys.
    """
    width, chunks = padded(channels), tl.cdiv(keys, CHUNK)
    span = width if MASK == "cells" else CHUNK  # the channels of one program
    rest, channel_tile = unravel(tl.program_id(0), (width + span - 1) // span)
    b, chunk = unravel(rest, chunks)
    biases, ends, channel_bits, key_bits = summary_of(summary, b, keys, width)
    first_key, place = chunk * CHUNK, tl.arange(0, CHUNK)
    first_step, j = b.to(tl.int64) * keys + first_key, first_key + place
    value_rows = rows_at(value + b.to(tl.int64) * value_batch_stride, j, value_row_stride, 1)

    live = tl.zeros([CHUNK], tl.int1)
    for first in tl.range(channel_tile * span, (channel_tile + 1) * span, CHUNK, num_stages=1):
        c = first + tl.arange(0, BC)
        seen = observed(mask, first_step, place, keys - first_key, c, channels, MASK)
        if packed is not None:
            # The load does not wait for the mask, and can fetch whole vectors.
            at = rows_at(value_rows[:, None], c[None, :], value_column_stride, 1)
            x = tl.load(at, (j < keys)[:, None] & (c < channels)[None, :], 0.0)
            pieces = split(tl.where(seen, x.to(tl.float32), 0.0), PIECES)
            stride = (PIECES + (MASK == "cells")) * width
            to = packed + first_step * stride + (place[:, None] * stride + c[None, :])
            inside = (j < keys)[:, None] & (c < width)[None, :]
            for plane in tl.static_range(PIECES):
                tl.store(to + plane * width, pieces[plane], inside)
            if MASK == "cells":
                store(to + PIECES * width, seen.to(tl.float32), inside)

        by_key = key_bits + chunks.to(tl.int64) * first + first_key
        by_channel = rows_at(channel_bits, chunk, width, 1) + first
        if tl.max(seen.to(tl.int32)) > 0:
            live |= _store_bits(by_key, seen, place >= 0)
            _store_bits(by_channel, tl.trans(seen), c < width)
        else:  # most chunks of a padded batch
            tl.store(by_key + place, 0)
            tl.store(by_channel + tl.arange(0, BC), 0, c < width)

    if channel_tile == 0:
        tl.store(biases + j, tl.where(live, 0.0, -float("inf")))
        tl.store(ends + chunk, tl.max(tl.where(live, j + 1, 0)))
        tl.store(any_underflow(ends, keys), 0, chunk == 0)


@triton.jit
def _store_bits(words: tl.tensor, seen: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store each wanted row of seen [M, N <= 64] as one int64. Returns which rows have a bit."""
    M: tl.constexpr = seen.shape[0]
    N: tl.constexpr = seen.shape[1]
    if N == CHUNK:  # in halves, since 64-bit sums take twice the instructions
        ones = seen.reshape(M, 2, 32).to(tl.int32) << tl.arange(0, 32)[None, None, :]
        halves, half = tl.sum(ones, 2), 2 * tl.arange(0, M)[:, None] + tl.arange(0, 2)[None, :]
        tl.store(words.to(tl.pointer_type(tl.int32)) + half, halves, wanted[:, None])
        has_bits = tl.max((halves != 0).to(tl.int32), 1) > 0
    else:
        bits = tl.sum(seen.to(tl.uint32) << tl.arange(0, N)[None, :].to(tl.uint32), 1)
        tl.store(words + tl.arange(0, M), bits.to(tl.int64), wanted)
        has_bits = bits != 0
    return has_bits
