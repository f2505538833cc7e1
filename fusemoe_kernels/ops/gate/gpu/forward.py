"""Each pair's sum over the width: a dot product, or a squared or Manhattan distance.

`x_rows` [BT, 1] and `centroid_rows` [BE, 1] point at the rows' first columns. A stride leads from
row to row, and a step from column to column. A program takes the columns from `start` to `end`.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.gate.gpu.kinds import ABSOLUTE, PRODUCT, SQUARE
from fusemoe_kernels.ops.gate.gpu.select import (
    Selection,
    exact_pieces,
    load_float,
    store_choices,
    unmasked,
)
from fusemoe_kernels.runtime.triton_math import dot
from fusemoe_kernels.runtime.triton_products import product, transposed

_RUN = tl.constexpr(8)  # columns whose squares are added before threads meet


@triton.jit
def _terms(x: tl.tensor, centroid: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    if TERM == PRODUCT:
        terms = x * centroid
    elif TERM == ABSOLUTE:
        terms = tl.abs(x - centroid)
    else:
        tl.static_assert(TERM == SQUARE, "unknown term")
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
    TERM: tl.constexpr,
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
            runs = tl.reshape(_terms(x, centroid, TERM), (x.shape[0], BD // RUN, RUN))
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
    TERM: tl.constexpr,
    BD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """On tensor cores, as |x|^2 + |c|^2 - 2 x.c. Also which pairs lost digits that way."""
    products = tl.zeros((x_rows.shape[0], centroid_rows.shape[0]), tl.float32)
    x_squares = tl.zeros((x_rows.shape[0], BD // _RUN), tl.float32)
    centroid_squares = tl.zeros((centroid_rows.shape[0], BD // _RUN), tl.float32)
    for first in range(start, end, BD):
        columns = first + tl.arange(0, BD)[None, :]
        d, inside = columns.to(tl.int64), columns < end
        x = tl.load(x_rows + d * x_step, real & inside, other=0.0)
        centroids = tl.load(centroid_rows + d * centroid_step, known & inside, other=0.0)
        if x.dtype == centroids.dtype and x.dtype != tl.float32:
            products = dot(x, tl.trans(centroids), products, "ieee")
        else:  # added apart, since tensor cores truncate what they add to
            products += product(exact_pieces(x), transposed(exact_pieces(centroids)), None)
        x_squares += _squares_of_runs(x)
        centroid_squares += _squares_of_runs(centroids)

    if TERM == PRODUCT:
        sums, inexact = products, products != products  # splitting makes NaN of an infinity
    else:
        norms = tl.sum(x_squares, 1)[:, None] + tl.sum(centroid_squares, 1)[None, :]
        sums = norms - 2 * products
        # float32 tokens may lose one bit to the subtraction, and 16-bit ones three.
        least = norms * (0.5 if x_rows.dtype.element_ty == tl.float32 else 0.125)
        inexact = ~(sums > least)
    return sums, inexact & real & tl.trans(known)


@triton.jit
def _squares_of_runs(tile: tl.tensor) -> tl.tensor:
    runs = tl.reshape(tile.to(tl.float32), (tile.shape[0], tile.shape[1] // _RUN, _RUN))
    return tl.sum(runs * runs, 2)


@triton.jit
def _recompute(
    sums: tl.tensor,
    inexact: tl.tensor,
    x_rows: tl.tensor,
    first_centroid: tl.tensor,
    centroid_stride: tl.tensor,
    x_step: tl.tensor,
    centroid_step: tl.tensor,
    start: int,
    end: int,
    TERM: tl.constexpr,
) -> tl.tensor:
    """Redo the inexact pairs term by term. In each round, every token redoes one of its own."""
    BE: tl.constexpr = sums.shape[1]
    places = tl.arange(0, BE)[None, :]
    waiting = tl.where(inexact, places, BE)
    for _ in range(tl.max(tl.sum(inexact.to(tl.int32), 1))):
        place = tl.min(waiting, 1, keep_dims=True)
        centroid_rows = first_centroid + place.to(tl.int64) * centroid_stride
        terms = tl.zeros((sums.shape[0], 32), tl.float32)
        for first in range(start, end, 32):
            d = (first + tl.arange(0, 32)[None, :]).to(tl.int64)
            x = load_float(x_rows + d * x_step, (place < BE) & (d < end))
            centroid = load_float(centroid_rows + d * centroid_step, (place < BE) & (d < end))
            terms += _terms(x, centroid, TERM)
        sums = tl.where(places == place, tl.sum(terms, 1, keep_dims=True), sums)
        waiting = tl.where(places == place, BE, waiting)
    return sums


@triton.jit(do_not_specialize=["bias_tokens", "routers", "tokens", "splits"])
def gate_kernel(
    x: tl.tensor,  # [G, T, D], with the strides below
    centroids: tl.tensor,  # [G, E, D], with the strides below
    token_mask: tl.tensor,  # [G * T], or None
    noise: tl.tensor,  # [G * T, E], or None
    bias: tl.tensor,  # [G * T / bias_tokens, E], or None
    weights: tl.tensor,  # [G * T, K], out
    indices: tl.tensor,  # [G * T, K], out
    logits: tl.tensor,  # [G * T, E], out
    bias_tokens: tl.tensor,  # how many share a row of the bias
    experts: int,
    temperature: float,
    scale: float,
    partials: tl.tensor,  # [splits, G * T, E], out in place of the three above; or None
    x_router_stride: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    centroid_router_stride: tl.tensor,
    centroid_stride: tl.tensor,
    centroid_step: tl.tensor,
    routers: int,
    tokens: tl.tensor,  # of one router
    splits: int,  # programs that share out a row's columns
    split_width: int,
    width: int,
    TERM: tl.constexpr,  # with LOGIT, from kinds.py
    LOGIT: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # experts in a group, or None if no group is barred
    TOP_GROUPS: tl.constexpr,
    EXPANDED: tl.constexpr,  # use tensor cores
    BT: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    program, panels, blocks = tl.program_id(0), tl.cdiv(experts, BE), tl.cdiv(tokens, BT)
    if partials is None:  # known when compiling, which saves the divisions below
        panels, splits = 1, 1
    first_expert, split = program % panels * BE, program // panels % splits
    block = program // panels // splits
    router = (block // blocks).to(tl.int64)
    first, within = (block % blocks).to(tl.int64) * BT, tl.arange(0, BT)[:, None]
    t, live = first + within, within < tl.minimum(tokens - first, BT).to(tl.int32)
    rows = router * tokens + t
    real = unmasked(token_mask, rows, live)

    x_rows = x + router * x_router_stride + t * x_stride
    centroids += router * centroid_router_stride + first_expert.to(tl.int64) * centroid_stride
    start = split * split_width
    end = tl.minimum(start + split_width, width)
    if EXPANDED:
        places = tl.arange(0, BE)[:, None].to(tl.int64)
        centroid_rows, known = centroids + places * centroid_stride, first_expert + places < experts
        sums, inexact = _expanded_sums(
            x_rows, centroid_rows, real, known, x_step, centroid_step, start, end, TERM, BD
        )
        sums = _recompute(
            sums, inexact, x_rows, centroids, centroid_stride, x_step, centroid_step, start, end,
            TERM,
        )  # fmt: skip
    else:
        sums = _direct_sums(
            x_rows, real, centroids, centroid_stride, experts - first_expert, x_step, centroid_step,
            start, end, TERM, BE, BD,
        )  # fmt: skip

    e = first_expert + tl.arange(0, BE)[None, :]
    if partials is None:
        selection = Selection(
            noise, bias, weights, indices, logits, bias_tokens, experts, temperature, scale
        )
        store_choices(
            sums, selection, rows, live, real, e,
            LOGIT, K, SIGMOID, RENORMALIZE, GROUP_SIZE, TOP_GROUPS,
        )  # fmt: skip
    else:
        at = (split.to(tl.int64) * routers * tokens + rows) * experts + e
        tl.store(partials + at, sums, live & (e < experts))
