"""Time features: feature 0 is an angle, time * frequency + phase, and the others are sines.

E counts the features. ../embedding.py describes the operation.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.attention.gpu.masks import mask_kind, observed
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import store
from fusemoe_kernels.runtime.triton_parts import add_parts

ROWS = tl.constexpr(64)  # times in one program
FEATURES = tl.constexpr(16)  # in one step
CHANNELS = tl.constexpr(16)  # in one step


def embed_series(
    times: Tensor,
    query_times: Tensor,
    frequencies: Tensor,
    phases: Tensor,
    value: Tensor,
    mask: Tensor | None,
    counts: bool,
    key_features: Tensor,
    query_features: Tensor,
    count_features: Tensor,
    live: Tensor,
) -> None:
    batch, keys, channels = value.shape
    count_jobs = batch * ceil_div(channels, CHANNELS.value) if counts else 0
    launch(
        embed_kernel,
        _row_tiles(times, query_times) + count_jobs,
        *(times, query_times, frequencies, phases, mask),
        *(key_features, query_features, count_features if counts else None, live),
        *(times.numel(), query_times.numel(), keys, channels),
        E=len(phases),
        MASK=mask_kind(mask),
    )


def embed_series_backward(
    key_grad: Tensor,
    query_grad: Tensor,
    times: Tensor,
    query_times: Tensor,
    frequencies: Tensor,
    phases: Tensor,
    live: Tensor,
    parameter_grads: Tensor,
) -> None:
    parts = parameter_grads.new_empty(_row_tiles(times, query_times), parameter_grads.numel())
    launch(
        embed_backward_kernel,
        len(parts),
        *(key_grad, query_grad, times, query_times, frequencies, phases, live, parts),
        *(times.numel(), query_times.numel()),
        E=len(phases),
    )
    add_parts(parts, parameter_grads)


def _row_tiles(times: Tensor, query_times: Tensor) -> int:
    return ceil_div(times.numel(), ROWS.value) + ceil_div(query_times.numel(), ROWS.value)


@triton.jit(do_not_specialize=["key_rows", "query_rows", "keys", "channels"])
def embed_kernel(
    times: tl.tensor,  # [B, Lk]
    query_times: tl.tensor,  # [B or 1, Lq]
    frequencies: tl.tensor,  # [E]
    phases: tl.tensor,  # [E]
    mask: tl.tensor,  # [B, Lk, C or 1], or None
    key_features: tl.tensor,  # [B, Lk, E]
    query_features: tl.tensor,  # [B or 1, Lq, E]
    count_features: tl.tensor,  # [B, 1, 2 * C], or None
    live: tl.tensor,  # [B, Lk]
    key_rows: tl.tensor,  # B * Lk
    query_rows: tl.tensor,  # (B or 1) * Lq
    keys: tl.tensor,
    channels: tl.tensor,
    E: tl.constexpr,
    MASK: tl.constexpr,
) -> None:
    """The first programs take the keys' times, the next the queries', and the rest count."""
    job = tl.program_id(0).to(tl.int64)
    key_jobs, query_jobs = (
        tl.cdiv(key_rows.to(tl.int64), ROWS),
        tl.cdiv(query_rows.to(tl.int64), ROWS),
    )
    if job < key_jobs:
        step = job * ROWS + tl.arange(0, ROWS)
        alive = _live_steps(mask, job * ROWS, key_rows - job * ROWS, channels, MASK)
        tl.store(live + step, alive, step < key_rows)
        _embed(times, step, step < key_rows, alive, frequencies, phases, key_features, E)
    elif job < key_jobs + query_jobs:
        row = (job - key_jobs) * ROWS + tl.arange(0, ROWS)
        valid = row < query_rows
        _embed(query_times, row, valid, valid, frequencies, phases, query_features, E)
    elif count_features is not None:
        count_job, channel_tiles = job - key_jobs - query_jobs, tl.cdiv(channels, CHANNELS)
        b, c = (
            count_job // channel_tiles,
            count_job % channel_tiles * CHANNELS + tl.arange(0, CHANNELS),
        )
        seen = tl.zeros([128, CHANNELS], tl.float32)
        for first in range(0, keys, 128):
            cells = observed(
                mask, b * keys + first, tl.arange(0, 128), keys - first, c, channels, MASK
            )
            seen += cells.to(tl.float32)
        count, to = tl.sum(seen, 0), count_features + b * 2 * channels + c
        store(to, tl.minimum(count, 1.0), c < channels)
        store(to + channels, tl.log(1 + count), c < channels)


@triton.jit
def _live_steps(
    mask: tl.tensor,  # [B, Lk, C or 1], or None
    first_step: tl.tensor,  # b * Lk + a key
    count: tl.tensor,  # the steps from here on are outside
    channels: tl.tensor,
    MASK: tl.constexpr,
) -> tl.tensor:
    """Which of the next ROWS steps observe some channel."""
    seen = tl.zeros([ROWS, CHANNELS], tl.int32)
    for first in range(0, channels if MASK == "cells" else 1, CHANNELS):
        c = first + tl.arange(0, CHANNELS)
        seen |= observed(mask, first_step, tl.arange(0, ROWS), count, c, channels, MASK).to(
            tl.int32
        )
    return tl.max(seen, 1) > 0


@triton.jit
def _angles(
    time: tl.tensor, frequencies: tl.tensor, phases: tl.tensor, e: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    slopes = tl.load(frequencies + e, e < E, 0.0)
    return time[:, None] * slopes[None, :] + tl.load(phases + e, e < E, 0.0)[None, :]


@triton.jit
def _embed(
    times: tl.tensor,  # [all rows]
    row: tl.tensor,  # [ROWS]
    inside: tl.tensor,  # [ROWS]
    alive: tl.tensor,  # [ROWS]; the other rows inside get 0
    frequencies: tl.tensor,  # [E]
    phases: tl.tensor,  # [E]
    features: tl.tensor,  # [all rows, E]
    E: tl.constexpr,
) -> None:
    time = tl.load(times + row, alive, 0.0)
    for first in range(0, E, FEATURES):
        e = first + tl.arange(0, FEATURES)
        angles = _angles(time, frequencies, phases, e, E)
        found = tl.where(alive[:, None], tl.where((e == 0)[None, :], angles, tl.sin(angles)), 0.0)
        store(features + row[:, None] * E + e[None, :], found, inside[:, None] & (e < E)[None, :])


@triton.jit(do_not_specialize=["key_rows", "query_rows"])
def embed_backward_kernel(
    key_grad: tl.tensor,  # [B, Lk, E]
    query_grad: tl.tensor,  # [B or 1, Lq, E]
    times: tl.tensor,  # [B, Lk]
    query_times: tl.tensor,  # [B or 1, Lq]
    frequencies: tl.tensor,  # [E]
    phases: tl.tensor,  # [E]
    live: tl.tensor,  # [B, Lk]
    parts: tl.tensor,  # [programs, 2, E]
    key_rows: tl.tensor,  # B * Lk
    query_rows: tl.tensor,  # (B or 1) * Lq
    E: tl.constexpr,
) -> None:
    """Each program leaves its share of the frequencies' and the phases' gradients, [2, E]."""
    job, key_jobs = tl.program_id(0).to(tl.int64), tl.cdiv(key_rows.to(tl.int64), ROWS)
    part = parts + job * 2 * E
    if job < key_jobs:
        step = job * ROWS + tl.arange(0, ROWS)
        alive = tl.load(live + step, step < key_rows, 0) != 0
        _differentiate(key_grad, times, step, alive, frequencies, phases, part, E)
    else:
        row = (job - key_jobs) * ROWS + tl.arange(0, ROWS)
        _differentiate(query_grad, query_times, row, row < query_rows, frequencies, phases, part, E)


@triton.jit
def _differentiate(
    grad: tl.tensor,  # [all rows, E]
    times: tl.tensor,  # [all rows]
    row: tl.tensor,  # [ROWS]
    alive: tl.tensor,  # [ROWS]
    frequencies: tl.tensor,  # [E]
    phases: tl.tensor,  # [E]
    part: tl.tensor,  # [2, E]
    E: tl.constexpr,
) -> None:
    time = tl.load(times + row, alive, 0.0)
    for first in range(0, E, FEATURES):
        e = first + tl.arange(0, FEATURES)
        slope = tl.where((e == 0)[None, :], 1.0, tl.cos(_angles(time, frequencies, phases, e, E)))
        found = tl.load(
            grad + row[:, None] * E + e[None, :], alive[:, None] & (e < E)[None, :], 0.0
        )
        for_angles = found.to(tl.float32) * slope
        tl.store(part + e, tl.sum(for_angles * time[:, None], 0), e < E)
        tl.store(part + E + e, tl.sum(for_angles, 0), e < E)
