"""The gradients of x and the centroids.

A pair (t, e) adds factors[t, e] * (x[t] - centroids[e]) to the token's gradient, and takes it from
the centroid's; laplace_l1 has the difference's sign there. A program takes BD columns of a part of
the tokens, and keeps its centroids' gradient in registers. The parts are then added up in order.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.gate.gpu.select import (
    GAUSSIAN,
    LAPLACE,
    LAPLACE_L1,
    SOFTMAX,
    has_choices,
    load_float,
    logit_gradient,
)
from fusemoe_kernels.runtime.triton_math import dot, round_to_tf32, store


@triton.jit
def _factors(
    grad: tl.tensor, logits: tl.tensor, temperature: float, GATE: tl.constexpr, TF32: tl.constexpr
) -> tl.tensor:
    factors = grad / temperature
    if GATE == LAPLACE:
        apart = logits != 0
        factors = tl.where(apart, factors, 0.0) / tl.where(apart, logits * temperature, 1.0)
    elif GATE == LAPLACE_L1:
        factors *= -1
    elif GATE == GAUSSIAN:
        factors *= -2
    else:
        tl.static_assert(GATE == SOFTMAX, "unknown gate")
    if TF32:  # rounded here, so that the products and the plain sums see the same values
        factors = round_to_tf32(factors)
    return factors


@triton.jit
def _any_near(
    factors: tl.tensor, distances: tl.tensor, centroids: tl.tensor, tiles: int, GATE: tl.constexpr
) -> tl.tensor:
    """Whether a pair is so close, for its distance from the origin, that products lose digits."""
    squares = distances * distances if GATE == LAPLACE else distances
    norms = tl.sum(centroids * centroids, 1)[None, :] * tiles
    return tl.max(((factors != 0) & (4 * squares < norms)).to(tl.int32)) > 0


@triton.jit(do_not_specialize=["groups", "tokens", "part_tokens"])
def gradients_kernel(
    x: tl.tensor,
    centroids: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    logits: tl.tensor,
    noise: tl.tensor,
    weights_grad: tl.tensor,
    logits_grad: tl.tensor,
    x_grad: tl.tensor,  # or None. It needs PANELS to cover the experts
    partials: tl.tensor,  # [parts, G, E, D], laid out like the centroids' gradient; or None
    x_group_stride: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    centroid_group_stride: tl.tensor,
    centroid_stride: tl.tensor,
    centroid_step: tl.tensor,
    partial_stride: tl.tensor,
    partial_step: tl.tensor,
    groups: int,
    tokens: tl.tensor,
    part_tokens: int,
    width: int,
    experts: int,
    temperature: float,
    GATE: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    PRECISION: tl.constexpr,
    PANELS: tl.constexpr,  # how many tiles of experts one program walks: 1, if it fills `partials`
    BT: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    program, tiles, teams = tl.program_id(0), tl.cdiv(width, BD), tl.cdiv(experts, PANELS * BE)
    d = (program % tiles * BD + tl.arange(0, BD)[None, :]).to(tl.int64)
    first_expert = program // tiles % teams * BE
    group = (program // tiles // teams % groups).to(tl.int64)
    part = (program // tiles // teams // groups).to(tl.int64)
    x += group * x_group_stride
    centroids += group * centroid_group_stride
    # With only the chosen logits in play, a token has K pairs and not a panel's worth.
    SPARSE: tl.constexpr = logits_grad is None and not OVER_ALL and K < BE

    panel_grad = tl.zeros((BE, BD), tl.float32)
    end = tl.minimum((part + 1) * part_tokens, tokens)
    # Hoisted out of the loop, the centroids would hold registers in three layouts.
    for start in tl.range(part * part_tokens, end, BT, disable_licm=True):
        t = start + tl.arange(0, BT)[:, None].to(tl.int64)
        rows, live = group * tokens + t, t < tokens
        real = has_choices(indices, rows, live, K)
        block = tl.where(real, load_float(x + t * x_stride + d * x_step, live & (d < width)), 0.0)
        block_grad = tl.zeros((BT, BD), tl.float32)
        for step in range(PANELS):
            first = first_expert + step * BE
            e = first + tl.arange(0, BE)[None, :]
            own = (first + tl.arange(0, BE)[:, None]).to(tl.int64)
            grad = logit_gradient(
                weights, indices, logits, noise, weights_grad, logits_grad, rows, live, e, experts,
                K, OVER_ALL,
            )  # fmt: skip
            values = load_float(logits + rows * experts + e, live & (e < experts))
            factors = _factors(grad, values, temperature, GATE, PRECISION == "tf32")
            at = own * centroid_stride + d * centroid_step
            panel = load_float(centroids + at, (own < experts) & (d < width))

            if GATE == SOFTMAX or GATE == LAPLACE_L1:  # noqa: SIM109
                by_pairs: tl.constexpr = GATE == LAPLACE_L1
            else:
                by_pairs = _any_near(factors, -values * temperature, panel, tiles, GATE)
            if by_pairs:
                for j in range(K if SPARSE else tl.minimum(BE, experts - first)):
                    if SPARSE:
                        other = tl.load(indices + rows * K + j, live, other=-1)
                    else:
                        other = (first + j).to(tl.int64) + tl.zeros((1, 1), tl.int64)
                    inside = (other >= first) & (other < tl.minimum(first + BE, experts))
                    pair = centroids + other * centroid_stride + d * centroid_step
                    terms = block - load_float(pair, inside & (d < width))
                    if GATE == LAPLACE_L1:
                        terms = tl.where(terms > 0, 1.0, tl.where(terms < 0, -1.0, 0.0))
                    only = tl.where(e == other, factors, 0.0)
                    block_grad += tl.sum(only, 1, keep_dims=True) * terms
                    if partials is not None:
                        panel_grad -= dot(tl.trans(only), terms, None, PRECISION)
            else:
                if x_grad is not None:
                    pulled = dot(factors, panel, None, PRECISION)
                    if GATE != SOFTMAX:
                        pulled = tl.sum(factors, 1, keep_dims=True) * block - pulled
                    block_grad += pulled
                if partials is not None:
                    pushed = dot(tl.trans(factors), block, None, PRECISION)
                    if GATE != SOFTMAX:
                        pushed = tl.sum(factors, 0)[:, None] * panel - pushed
                    panel_grad += pushed
        if x_grad is not None:
            store(x_grad + rows * width + d, tl.where(real, block_grad, 0.0), live & (d < width))

    if partials is not None:
        own_rows = (first_expert + tl.arange(0, BE)[:, None]).to(tl.int64)
        partials += (part * groups + group) * experts * width
        pointers = partials + own_rows * partial_stride + d * partial_step
        store(pointers, panel_grad, (own_rows < experts) & (d < width))
