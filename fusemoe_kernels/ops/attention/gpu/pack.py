"""The first pass over the mask and the values, which fills `packed` and `summary`."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import (
    CHUNK,
    VARYING,
    any_faint,
    padded,
    rows_at,
    summary_of,
    unravel,
)
from fusemoe_kernels.ops.attention.gpu.masks import observed
from fusemoe_kernels.runtime.triton_math import store
from fusemoe_kernels.runtime.triton_products import split

BK = tl.constexpr(32)
BC = tl.constexpr(32)


@triton.jit(do_not_specialize=VARYING)
def pack_kernel(
    value: tl.tensor,  # [B, Lk, C]
    mask: tl.tensor,
    packed: tl.tensor,  # None if only the cell kernels will run
    summary: tl.tensor,
    value_batch: tl.tensor,
    value_row: tl.tensor,
    value_column: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    MASK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """One program takes a chunk of one sample's keys.

    If the channels share their mask, it takes one word of them: wide embeddings have few keys.
    """
    width, chunks = padded(channels), tl.cdiv(keys, CHUNK)
    span = width if MASK == "cells" else CHUNK
    rest, strip = unravel(tl.program_id(0), (width + span - 1) // span)
    b, chunk = unravel(rest, chunks)
    biases, ends, channel_bits, key_bits = summary_of(summary, b, keys, width)
    first_key, place = chunk * CHUNK, tl.arange(0, CHUNK)
    first_step = b.to(tl.int64) * keys + first_key

    live = tl.zeros([CHUNK], tl.int1)
    for first in tl.range(strip * span, (strip + 1) * span, CHUNK, num_stages=1):
        c = first + place
        seen = observed(mask, first_step, place, keys - first_key, c, channels, MASK)
        by_key = key_bits + chunks.to(tl.int64) * first + first_key
        by_channel = rows_at(channel_bits, chunk, width, 1) + first
        if tl.max(seen.to(tl.int32)) > 0:
            live |= _store_bits(by_key, seen, place >= 0)
            _store_bits(by_channel, tl.trans(seen), c < width)
        else:  # most chunks of a padded batch
            tl.store(by_key + place, 0)
            tl.store(by_channel + place, 0, c < width)

    count = tl.max(tl.where(live, place + 1, 0))
    if strip == 0:
        tl.store(biases + first_key + place, tl.where(live, 0.0, -float("inf")))
        tl.store(ends + chunk, tl.where(count > 0, first_key + count, 0))
        tl.store(any_faint(ends, keys), 0, chunk == 0)

    if packed is not None:  # only the rows of live keys are ever read
        stride = (PIECES + (MASK == "cells")) * width
        value += b.to(tl.int64) * value_batch + first_key.to(tl.int64) * value_row
        for first_row in tl.range(0, count, BK, num_stages=1):
            row = first_row + tl.arange(0, BK)
            for first in tl.range(strip * span, (strip + 1) * span, BC, num_stages=1):
                own = first + tl.arange(0, BC)
                cells = observed(mask, first_step, row, count, own, channels, MASK)
                at = rows_at(
                    rows_at(value, row[:, None], value_row, 1), own[None, :], value_column, 1
                )
                pieces = split(tl.load(at, cells, 0.0), PIECES)
                to = packed + first_step * stride + (row[:, None] * stride + own[None, :])
                inside = (row < count)[:, None] & (own < width)[None, :]
                for i in tl.static_range(PIECES):
                    tl.store(to + i * width, pieces[i], inside)
                if MASK == "cells":
                    store(to + PIECES * width, cells.to(tl.float32), inside)


@triton.jit
def _store_bits(words: tl.tensor, seen: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store each wanted row of seen [CHUNK, CHUNK] as one word. Returns which rows have a bit."""
    ones = seen.reshape(CHUNK, 2, 32).to(tl.int32) << tl.arange(0, 32)[None, None, :]
    halves, half = tl.sum(ones, 2), 2 * tl.arange(0, CHUNK)[:, None] + tl.arange(0, 2)[None, :]
    tl.store(words.to(tl.pointer_type(tl.int32)) + half, halves, wanted[:, None])
    return tl.max((halves != 0).to(tl.int32), 1) > 0
