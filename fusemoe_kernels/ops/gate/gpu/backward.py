"""The gradients of x and the centroids.

A pair (t, e) adds factors[t, e] * (x[t] - centroids[e]) to the token's gradient, and takes it from
the centroid's; kinds.py has the other terms' directions. A program takes BD columns of a part of
the tokens, and keeps its centroids' gradient in registers. The parts are then added up in order.

Multiplied out, the sums over pairs are two matrix products. Absolute differences go pair by pair
instead, and a program starts again that way if it finds that its products lose their digits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusemoe_kernels.ops.gate.gpu.kinds import ABSOLUTE, PRODUCT, SQUARE
from fusemoe_kernels.ops.gate.gpu.select import (
    Saved,
    exact_pieces,
    has_choices,
    load_float,
    logit_gradient,
)
from fusemoe_kernels.runtime.triton_math import INTERPRETED, dot, narrow, store
from fusemoe_kernels.runtime.triton_products import add_product, product, split, transposed


class Part(NamedTuple):
    """One program's work. Its tokens are numbered through all routers, like the gate's outputs."""

    x: tl.tensor  # [1, BD]: the program's columns of token 0
    x_stride: tl.tensor
    centroids: tl.tensor  # [1, BD]: those of the router's first centroid
    centroid_stride: tl.tensor
    d: tl.tensor  # [1, BD]: the columns
    width: int
    first_token: tl.tensor
    tokens: tl.tensor  # int32
    first_expert: tl.tensor
    experts: int
    temperature: float


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    """-1, 0 or 1; 0 for NaN."""
    if INTERPRETED:
        signs = (x > 0).to(tl.float32) - (x < 0).to(tl.float32)
    else:
        # Two instructions in place of five. If pure, it would be redone in the product's layout.
        signs = tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .f32 s; setp.ne.f32 p, $1, 0f00000000;"
            " selp.f32 s, 0f3F800000, 0f00000000, p; copysign.f32 $0, $1, s; }",
            "=f,f", [x], tl.float32, is_pure=False, pack=1,
        )  # fmt: skip
    return signs


@triton.jit
def _interleaved(factors: tl.tensor) -> tl.tensor:
    """The factors [BT, BE] in bfloat16, each as two adjacent columns: rounded, and the rest.

    A token's factors nearly cancel, so one piece would not do. Side by side, the two take a single
    product, which is wide enough for tensor cores even with 8 experts.
    """
    high = narrow(factors, tl.bfloat16)
    low = narrow(factors - high.to(tl.float32), tl.bfloat16)
    return tl.reshape(tl.join(high, low), (factors.shape[0], 2 * factors.shape[1]))


@triton.jit
def _add_by_expert(
    tile: tl.tensor, factors: tl.tensor, total: tl.tensor, NARROW: tl.constexpr
) -> tl.tensor:
    """total + tile.T @ factors, interleaved for a 16-bit tile. NARROW is for 16-bit tokens."""
    if tile.dtype != tl.float32:
        total = product(transposed(exact_pieces(tile)), (_interleaved(factors),), total)
    elif NARROW:
        total = dot(tl.trans(tile), factors, total, "tf32")
    else:
        total = add_product(transposed(split(tile, 3)), split(factors, 3), total)
    return total


@triton.jit
def _by_expert(total: tl.tensor, BE: tl.constexpr) -> tl.tensor:
    """The sums of `_add_by_expert`, as [BE, BD]."""
    if total.shape[1] != BE:
        total = tl.sum(tl.reshape(total, (total.shape[0], BE, 2)), 2)
    return tl.trans(total)


@triton.jit
def _load_centroids(part: Part, e: tl.tensor) -> tl.tensor:
    pointers = part.centroids + e.to(tl.int64) * part.centroid_stride
    known = e.to(tl.uint32) < part.experts  # -1 is not
    return tl.load(pointers, known & (part.d < part.width), other=0.0)


@triton.jit
def _load_panel(part: Part, first: tl.tensor, BE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """BE centroids, and their squared norms [1, BE], as estimated from the program's columns.

    If they and the tokens are bfloat16, each centroid comes twice, to meet interleaved factors.
    """
    panel = _load_centroids(part, first + tl.arange(0, BE)[:, None])
    wide = panel.to(tl.float32)
    norms = tl.sum(wide * wide, 1)[None, :] * tl.cdiv(part.width, panel.shape[1])
    if panel.dtype == tl.bfloat16 and part.x.dtype.element_ty == tl.bfloat16:
        panel = _load_centroids(part, first + tl.arange(0, 2 * BE)[:, None] // 2)
    return panel, norms


@triton.jit
def _pair_factors(
    part: Part,
    saved: Saved,
    rows: tl.tensor,
    live: tl.tensor,
    real: tl.tensor,
    e: tl.tensor,
    FACTOR: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The factors [BT, BE], and the logits as they were before the temperature."""
    grad = tl.where(real, logit_gradient(saved, rows, live, e, K, SIGMOID, RENORMALIZE), 0.0)
    logits = load_float(saved.logits + rows * part.experts + e, live & (e < part.experts))
    logits *= part.temperature
    return FACTOR(grad * (1 / part.temperature), logits), logits


@triton.jit
def _by_products(
    part: Part,
    saved: Saved,
    x_grad: tl.tensor,
    WANTS_CENTROIDS: tl.constexpr,
    TERM: tl.constexpr,
    FACTOR: tl.constexpr,
    INVERSE: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    MASKED: tl.constexpr,
    PANELS: tl.constexpr,
    STAGES: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store the tokens' gradient. Returns the centroids', and whether digits were lost.

    They are when a pair is close, for its distance from the origin. float32 tokens may lose one
    bit that way, and 16-bit ones four.
    """
    BD: tl.constexpr = part.d.shape[1]
    NARROW: tl.constexpr = part.x.dtype.element_ty != tl.float32
    PIECES: tl.constexpr = 2 if NARROW else 3
    inside, within = part.d < part.width, tl.arange(0, BT)[:, None]
    panel, norms = _load_panel(part, part.first_expert, BE)
    centroid_sums = tl.zeros((BD, 2 * BE if NARROW else BE), tl.float32)
    factor_sums, close = tl.zeros((BT, BE), tl.float32), tl.zeros((BT, BE), tl.int1)
    x_tile = part.x + within.to(tl.int64) * part.x_stride
    grad_offsets = within.to(tl.int64) * part.width + part.d
    for done in tl.range(0, part.tokens, BT, num_stages=STAGES):
        start = part.first_token + done
        rows, live = start + within, within < part.tokens - done
        real = has_choices(saved.indices, rows, live, K) if MASKED else live
        block = tl.load(x_tile + start * part.x_stride, real & inside, other=0.0)
        block_grad, row_sums = tl.zeros((BT, BD), tl.float32), tl.zeros((BT, 1), tl.float32)
        for step in range(PANELS):
            if PANELS > 1:
                panel, norms = _load_panel(part, step * BE, BE)
            e = part.first_expert + step * BE + tl.arange(0, BE)[None, :]
            factors, logits = _pair_factors(
                part, saved, rows, live, real, e, FACTOR, K, SIGMOID, RENORMALIZE
            )
            if TERM == SQUARE:
                close |= (factors != 0) & (INVERSE(logits) < norms / (256 if NARROW else 4))
                row_sums += tl.sum(factors, 1, keep_dims=True)
                factor_sums += factors
                factors = -factors
            if x_grad is not None and panel.shape[0] > BE:
                block_grad = dot(_interleaved(factors), panel, block_grad, "ieee")
            elif x_grad is not None:
                block_grad = add_product(split(factors, PIECES), split(panel, PIECES), block_grad)
            if WANTS_CENTROIDS:
                centroid_sums = _add_by_expert(block, factors, centroid_sums, NARROW)
        if x_grad is not None:
            if TERM == SQUARE:
                block_grad += row_sums * block.to(tl.float32)
            if MASKED:
                block_grad = tl.where(real, block_grad, 0.0)
            store(x_grad + start * part.width + grad_offsets, block_grad, live & inside)

    panel_grad = _by_expert(centroid_sums, BE)
    if WANTS_CENTROIDS and TERM == SQUARE:
        centroids = _load_centroids(part, part.first_expert + tl.arange(0, BE)[:, None])
        panel_grad += tl.sum(factor_sums, 0)[:, None] * centroids.to(tl.float32)
    return panel_grad, tl.max(close.to(tl.int32)) > 0


@triton.jit
def _by_pairs(
    part: Part,
    saved: Saved,
    x_grad: tl.tensor,
    WANTS_CENTROIDS: tl.constexpr,
    TERM: tl.constexpr,
    FACTOR: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    MASKED: tl.constexpr,
    SPARSE: tl.constexpr,
    PANELS: tl.constexpr,
    STAGES: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> tl.tensor:
    """Store the tokens' gradient, and return the centroids'. Each round takes a pair a token."""
    BD: tl.constexpr = part.d.shape[1]
    NARROW: tl.constexpr = part.x.dtype.element_ty != tl.float32
    SIGNS: tl.constexpr = TERM == ABSOLUTE and NARROW
    UNROLL: tl.constexpr = K if TERM == ABSOLUTE and SPARSE and K <= 4 else 1
    inside, within = part.d < part.width, tl.arange(0, BT)[:, None]
    centroid_sums = tl.zeros((BD, 2 * BE if SIGNS else BE), tl.float32)
    x_tile = part.x + within.to(tl.int64) * part.x_stride
    grad_offsets = within.to(tl.int64) * part.width + part.d
    for done in tl.range(0, part.tokens, BT, num_stages=STAGES):
        start = part.first_token + done
        rows, live = start + within, within < part.tokens - done
        real = has_choices(saved.indices, rows, live, K) if MASKED else live
        # A sign is finite whatever a masked token holds, so its factor of 0 is enough.
        read = live if TERM == ABSOLUTE else real
        block = load_float(x_tile + start * part.x_stride, read & inside)
        block_grad = tl.zeros((BT, BD), tl.float32)
        for step in range(PANELS):
            first = part.first_expert + step * BE
            e = first + tl.arange(0, BE)[None, :]
            factors, _ = _pair_factors(
                part, saved, rows, live, real, e, FACTOR, K, SIGMOID, RENORMALIZE
            )
            rounds = K if SPARSE else tl.minimum(BE, part.experts - first)
            for j in tl.range(rounds, loop_unroll_factor=UNROLL):
                if SPARSE:
                    other = tl.load(saved.indices + rows * K + j, live, other=-1).to(tl.int32)
                else:
                    other = first + j + tl.zeros((1, 1), tl.int32)
                centroid = _load_centroids(part, other).to(tl.float32)
                directions = _sign(block - centroid) if TERM == ABSOLUTE else block - centroid
                only = tl.where(e == other, factors, 0.0)
                block_grad += tl.sum(only, 1, keep_dims=True) * directions
                if WANTS_CENTROIDS:
                    packed = narrow(directions, tl.bfloat16) if SIGNS else directions
                    centroid_sums = _add_by_expert(packed, -only, centroid_sums, NARROW)
        if x_grad is not None:
            if MASKED and TERM != ABSOLUTE:
                block_grad = tl.where(real, block_grad, 0.0)
            store(x_grad + start * part.width + grad_offsets, block_grad, live & inside)
    return _by_expert(centroid_sums, BE)


@triton.jit(do_not_specialize=["routers", "tokens", "part_tokens"])
def gradients_kernel(
    x: tl.tensor,  # [G, T, D], with the strides below
    centroids: tl.tensor,  # [G, E, D], with the strides below
    weights: tl.tensor,  # [G * T, K]
    indices: tl.tensor,  # [G * T, K]
    logits: tl.tensor,  # [G * T, E]
    noise: tl.tensor,  # [G * T, E], or None
    weights_grad: tl.tensor,  # [G * T, K], or None. It needs BE to cover the experts
    logits_grad: tl.tensor,  # [G * T, E], or None
    experts: int,
    scale: float,
    x_grad: tl.tensor,  # [G * T, D], out; or None. It needs PANELS to cover the experts
    partials: tl.tensor,  # [parts, G, E, D], out, laid out like the centroids' gradient; or None
    x_router_stride: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    centroid_router_stride: tl.tensor,
    centroid_stride: tl.tensor,
    centroid_step: tl.tensor,
    partial_stride: tl.tensor,
    partial_step: tl.tensor,
    routers: int,
    tokens: tl.tensor,  # of one router
    part_tokens: int,
    width: int,
    temperature: float,
    TERM: tl.constexpr,  # with FACTOR and INVERSE, from kinds.py
    FACTOR: tl.constexpr,
    INVERSE: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    MASKED: tl.constexpr,  # some indices may be -1
    SPARSE: tl.constexpr,  # only the chosen logits have a gradient
    PANELS: tl.constexpr,  # how many tiles of experts one program walks: 1, if it fills `partials`
    STAGES: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(width, BD)
    panels = tl.cdiv(experts, BE) if x_grad is None else 1  # that have programs of their own
    d = program % tiles * BD + tl.arange(0, BD)[None, :]
    first_expert = program // tiles % panels * BE
    router = (program // tiles // panels % routers).to(tl.int64)
    number = (program // tiles // panels // routers).to(tl.int64)
    before, wide = number * part_tokens, d.to(tl.int64)
    part = Part(
        x + router * (x_router_stride - tokens.to(tl.int64) * x_stride) + wide * x_step, x_stride,
        centroids + router * centroid_router_stride + wide * centroid_step, centroid_stride,
        d, width, router * tokens + before, tl.minimum(tokens - before, part_tokens).to(tl.int32),
        first_expert, experts, temperature,
    )  # fmt: skip
    saved = Saved(weights, indices, logits, noise, weights_grad, logits_grad, experts, scale)
    WANTS_CENTROIDS: tl.constexpr = partials is not None
    if TERM == ABSOLUTE:
        panel_grad = _by_pairs(
            part, saved, x_grad, WANTS_CENTROIDS, TERM, FACTOR, K, SIGMOID, RENORMALIZE, MASKED,
            SPARSE, PANELS, STAGES, BT, BE,
        )  # fmt: skip
    else:
        tl.static_assert(TERM == PRODUCT or TERM == SQUARE, "unknown term")  # noqa: SIM109
        panel_grad, inexact = _by_products(
            part, saved, x_grad, WANTS_CENTROIDS, TERM, FACTOR, INVERSE, K, SIGMOID, RENORMALIZE,
            MASKED, PANELS, STAGES, BT, BE,
        )  # fmt: skip
        if TERM == SQUARE and inexact:
            tl.debug_barrier()  # other threads are about to overwrite the tokens' gradient
            panel_grad = _by_pairs(
                part, saved, x_grad, WANTS_CENTROIDS, TERM, FACTOR, K, SIGMOID, RENORMALIZE, MASKED,
                SPARSE, PANELS, 1, 16, BE,
            )  # fmt: skip

    if partials is not None:
        own_rows = (first_expert + tl.arange(0, BE)[:, None]).to(tl.int64)
        partials += (number * routers + router) * experts * width
        pointers = partials + own_rows * partial_stride + wide * partial_step
        store(pointers, panel_grad, (own_rows < experts) & (d < width))
