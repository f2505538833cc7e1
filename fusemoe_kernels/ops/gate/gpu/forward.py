"""Each pair's sum over the width: a dot product, or a squared or Manhattan distance.

`x_rows` [BT, 1] and `centroid_rows` [BE, 1] point at the rows' first columns, and the steps are
the strides from column to column.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.gate.gpu.select import (
    GAUSSIAN,
    LAPLACE,
    LAPLACE_L1,
    SOFTMAX,
    load_float,
    store_choices,
    unmasked,
)
from fusemoe_kernels.runtime.triton_math import dot

_RUN = tl.constexpr(8)  # columns whose squares are added before threads meet


@triton.jit
def _terms(x: tl.tensor, centroid: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE == SOFTMAX:
        terms = x * centroid
    elif GATE == LAPLACE_L1:
        terms = tl.abs(x - centroid)
    else:
        tl.static_assert(GATE == LAPLACE or GATE == GAUSSIAN, "unknown gate")  # noqa: SIM109
        terms = (x - centroid) * (x - centroid)
    return terms


@triton.jit
def _direct_sums(
    x_rows: tl.tensor,
    real: tl.tensor,
    first_centroid: tl.tensor,
    centroid_stride: tl.tensor,
    experts: int,
    x_step: tl.tensor,
    centroid_step: tl.tensor,
    start: int,
    end: int,
    GATE: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tensor:
    """Term by term. A thread adds up the run of columns that it loaded, with a sum for each expert.

    Threads meet only after the loop. One tile over tokens, experts and columns would not do: Triton
    spreads its columns over threads, which then shuffle in every step.
    """
    RUN: tl.constexpr = 128 // x_rows.dtype.element_ty.primitive_bitwidth
    totals = (tl.zeros((x_rows.shape[0], BD // RUN), tl.float32),) * BE
    for first in range(start, end, BD):
        columns = first + tl.arange(0, BD)[None, :]
        d, inside = columns.to(tl.int64), columns < end
        x = load_float(x_rows + d * x_step, real & inside)
        updated = ()
        for j in tl.static_range(BE):
            row = first_centroid + tl.minimum(j, experts - 1).to(tl.int64) * centroid_stride
            centroid = load_float(row + d * centroid_step, inside)
            runs = tl.reshape(_terms(x, centroid, GATE), (x.shape[0], BD // RUN, RUN))
            total = totals[j] + tl.sum(runs, 2)
            updated += (total,)  # type: ignore[assignment]
        totals = updated
    places = tl.arange(0, BE)[None, :]
    sums = tl.zeros((x_rows.shape[0], BE), tl.float32)
    for j in tl.static_range(BE):
        sums = tl.where(places == j, tl.sum(totals[j], 1, keep_dims=True), sums)
    return sums


@triton.jit
def _expanded_sums(
    x_rows: tl.tensor,
    centroid_rows: tl.tensor,
    real: tl.tensor,
    known: tl.tensor,
    x_step: tl.tensor,
    centroid_step: tl.tensor,
    start: int,
    end: int,
    GATE: tl.constexpr,
    BD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """On tensor cores, as |x|^2 + |c|^2 - 2 x.c. Also which pairs lost their digits that way."""
    products = tl.zeros((x_rows.shape[0], centroid_rows.shape[0]), tl.float32)
    x_squares = tl.zeros((x_rows.shape[0], BD // _RUN), tl.float32)
    centroid_squares = tl.zeros((centroid_rows.shape[0], BD // _RUN), tl.float32)
    for first in range(start, end, BD):
        columns = first + tl.arange(0, BD)[None, :]
        d, inside = columns.to(tl.int64), columns < end
        x = tl.load(x_rows + d * x_step, real & inside, other=0.0)
        centroids = tl.load(centroid_rows + d * centroid_step, known & inside, other=0.0)
        if x.dtype == centroids.dtype:
            products = dot(x, tl.trans(centroids), products, "tf32x3")
        else:
            products = dot(x.to(tl.float32), tl.trans(centroids.to(tl.float32)), products, "tf32x3")
        x_squares += _squares_of_runs(x)
        centroid_squares += _squares_of_runs(centroids)

    if GATE == SOFTMAX:
        sums, lost = products, products != products
    else:
        norms = tl.sum(x_squares, 1)[:, None] + tl.sum(centroid_squares, 1)[None, :]
        sums = norms - 2 * products
        # float32 tokens may lose one bit to the subtraction, and 16-bit ones three.
        least = norms * (0.5 if x_rows.dtype.element_ty == tl.float32 else 0.125)
        lost = ~(sums > least)
    return sums, lost & real & tl.trans(known)


@triton.jit
def _squares_of_runs(tile: tl.tensor) -> tl.tensor:
    runs = tl.reshape(tile.to(tl.float32), (tile.shape[0], tile.shape[1] // _RUN, _RUN))
    return tl.sum(runs * runs, 2)


@triton.jit
def _recompute(
    sums: tl.tensor,
    lost: tl.tensor,
    x_rows: tl.tensor,
    first_centroid: tl.tensor,
    centroid_stride: tl.tensor,
    x_step: tl.tensor,
    centroid_step: tl.tensor,
    start: int,
    end: int,
    GATE: tl.constexpr,
) -> tl.tensor:
    """Redo the lost pairs term by term. In each round, every token redoes one of its own."""
    BE: tl.constexpr = sums.shape[1]
    places = tl.arange(0, BE)[None, :]
    waiting = tl.where(lost, places, BE)
    for _ in range(tl.max(tl.sum(lost.to(tl.int32), 1))):
        place = tl.min(waiting, 1, keep_dims=True)
        centroid_rows = first_centroid + place.to(tl.int64) * centroid_stride
        terms = tl.zeros((sums.shape[0], 32), tl.float32)
        for first in range(start, end, 32):
            d = (first + tl.arange(0, 32)[None, :]).to(tl.int64)
            x = load_float(x_rows + d * x_step, (place < BE) & (d < end))
            centroid = load_float(centroid_rows + d * centroid_step, (place < BE) & (d < end))
            terms += _terms(x, centroid, GATE)
        sums = tl.where(places == place, tl.sum(terms, 1, keep_dims=True), sums)
        waiting = tl.where(places == place, BE, waiting)
    return sums


@triton.jit(do_not_specialize=["groups", "tokens", "splits"])
def gate_kernel(
    x: tl.tensor,
    centroids: tl.tensor,
    noise: tl.tensor,
    token_mask: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    logits: tl.tensor,
    partials: tl.tensor,  # [splits, G * T, E], or None if one program has all of a token's sums
    x_group_stride: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    centroid_group_stride: tl.tensor,
    centroid_stride: tl.tensor,
    centroid_step: tl.tensor,
    groups: int,
    tokens: tl.tensor,
    splits: int,
    split_width: int,
    width: int,
    experts: int,
    temperature: float,
    GATE: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    EXPANDED: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    program, panels, blocks = tl.program_id(0), tl.cdiv(experts, BE), tl.cdiv(tokens, BT)
    if partials is None:  # known when compiling, which saves the divisions below
        panels, splits = 1, 1
    first_expert, split = program % panels * BE, program // panels % splits
    block = program // panels // splits
    group = (block // blocks).to(tl.int64)
    first, within = (block % blocks).to(tl.int64) * BT, tl.arange(0, BT)[:, None]
    t, live = first + within, within < tl.minimum(tokens - first, BT).to(tl.int32)
    rows = group * tokens + t
    real = unmasked(token_mask, rows, live)

    x_rows = x + group * x_group_stride + t * x_stride
    centroids += group * centroid_group_stride + first_expert.to(tl.int64) * centroid_stride
    start = split * split_width
    end = tl.minimum(start + split_width, width)
    if EXPANDED:
        places = tl.arange(0, BE)[:, None].to(tl.int64)
        centroid_rows, known = centroids + places * centroid_stride, first_expert + places < experts
        sums, lost = _expanded_sums(
            x_rows, centroid_rows, real, known, x_step, centroid_step, start, end, GATE, BD
        )
        sums = _recompute(
            sums, lost, x_rows, centroids, centroid_stride, x_step, centroid_step, start, end, GATE
        )
    else:
        sums = _direct_sums(
            x_rows, real, centroids, centroid_stride, experts - first_expert, x_step, centroid_step,
            start, end, GATE, BE, BD,
        )  # fmt: skip

    e = first_expert + tl.arange(0, BE)[None, :]
    if partials is None:
        store_choices(
            sums, noise, weights, indices, logits, rows, live, real, e, experts, temperature,
            GATE, K, OVER_ALL,
        )  # fmt: skip
    else:
        at = (split.to(tl.int64) * groups * tokens + rows) * experts + e
        tl.store(partials + at, sums, live & (e < experts))
