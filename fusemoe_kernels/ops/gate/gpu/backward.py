"""The gradients of x and the centroids.

A pair (t, e) adds factors[t, e] * (x[t] - centroids[e]) to the token's gradient, and takes it from
the centroid's; laplace_l1 has the difference's sign there. A program takes BD columns of a part of
the tokens, and keeps its centroids' gradient in registers. The parts are then added up in order.

Multiplied out, the sums over pairs are two matrix products. laplace_l1 goes pair by pair instead,
and a program starts again that way if it finds that its products lose their digits.
"""

from typing import NamedTuple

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
from fusemoe_kernels.runtime.triton_math import INTERPRETED, dot, narrow, round_to_tf32, store


class Choice(NamedTuple):
    """The gate's outputs, and their gradients or None, as `logit_gradient` takes them."""

    weights: tl.tensor
    indices: tl.tensor
    logits: tl.tensor
    noise: tl.tensor
    weights_grad: tl.tensor
    logits_grad: tl.tensor


class Share(NamedTuple):
    """One program's work. Its tokens are numbered through all groups, like the gate's outputs."""

    x: tl.tensor  # [1, BD]: the program's columns of token 0
    x_stride: tl.tensor
    centroids: tl.tensor  # [1, BD]: those of the group's first centroid
    centroid_stride: tl.tensor
    d: tl.tensor  # [1, BD]: the columns
    width: int
    start: tl.tensor
    end: tl.tensor
    first_expert: tl.tensor
    experts: int
    temperature: float


@triton.jit
def _factors(
    grad: tl.tensor, logits: tl.tensor, temperature: float, GATE: tl.constexpr
) -> tl.tensor:
    factors = grad * (1 / temperature)
    if GATE == LAPLACE:
        apart = logits != 0
        factors = tl.where(apart, factors, 0.0) / tl.where(apart, logits * temperature, 1.0)
    elif GATE == LAPLACE_L1:
        factors *= -1
    elif GATE == GAUSSIAN:
        factors *= -2
    else:
        tl.static_assert(GATE == SOFTMAX, "unknown gate")
    return factors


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
def _split(factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The factors [BT, BE], for a product with a tile of `dtype`.

    A token's factors nearly cancel, so they cannot be rounded to 16 bits. For a 16-bit tile, each
    becomes two adjacent columns: its rounded value and the rest. float16 lacks the range for them.
    """
    if dtype == tl.float32:
        pieces = factors
    else:
        high = narrow(factors, dtype) if dtype == tl.bfloat16 else round_to_tf32(factors)
        low = narrow(factors - high.to(tl.float32), high.dtype)
        pieces = tl.reshape(tl.join(high, low), (factors.shape[0], 2 * factors.shape[1]))
    return pieces


@triton.jit
def _pushed(
    tile: tl.tensor, factors: tl.tensor, total: tl.tensor, NARROW: tl.constexpr
) -> tl.tensor:
    """total + tile.T @ factors, in the columns of `_split`. NARROW is for 16-bit tokens."""
    pieces = _split(factors, tile.dtype)
    if NARROW:
        total = dot(tl.trans(tile.to(pieces.dtype)), pieces, total, "tf32")
    else:  # tensor cores truncate, which a long sum would show in float32
        total += dot(tl.trans(tile), pieces, None, "tf32x3")
    return total


@triton.jit
def _by_expert(total: tl.tensor, BE: tl.constexpr) -> tl.tensor:
    """The sums of `_pushed`, as [BE, BD]."""
    if total.shape[1] != BE:
        total = tl.sum(tl.reshape(total, (total.shape[0], BE, 2)), 2)
    return tl.trans(total)


@triton.jit
def _load_centroids(share: Share, e: tl.tensor) -> tl.tensor:
    pointers = share.centroids + e.to(tl.int64) * share.centroid_stride
    known = e.to(tl.uint32) < share.experts  # -1 is not
    return tl.load(pointers, known & (share.d < share.width), other=0.0)


@triton.jit
def _load_panel(share: Share, first: tl.tensor, BE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """BE centroids, with a row for each column of `_split`, and their norms [1, BE].

    The norms are squared, and estimated from the program's columns.
    """
    panel = _load_centroids(share, first + tl.arange(0, BE)[:, None])
    wide = panel.to(tl.float32)
    norms = tl.sum(wide * wide, 1)[None, :] * tl.cdiv(share.width, panel.shape[1])
    if panel.dtype != tl.float32:
        panel = _load_centroids(share, first + tl.arange(0, 2 * BE)[:, None] // 2)
    return panel, norms


@triton.jit
def _by_products(
    share: Share,
    choice: Choice,
    x_grad: tl.tensor,
    PUSH: tl.constexpr,
    GATE: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    PANELS: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store the tokens' gradient. Returns the centroids', and whether digits were lost.

    They are when a pair is close, for its distance from the origin. float32 tokens may lose one
    bit that way, and 16-bit ones four.
    """
    BD: tl.constexpr = share.d.shape[1]
    NARROW: tl.constexpr = share.x.dtype.element_ty != tl.float32
    experts, inside, within = share.experts, share.d < share.width, tl.arange(0, BT)[:, None]
    panel, norms = _load_panel(share, share.first_expert, BE)
    pushed = tl.zeros((BD, 2 * BE if NARROW else BE), tl.float32)
    totals, lost = tl.zeros((BT, BE), tl.float32), tl.full((), False, tl.int1)
    x_tile = share.x + within.to(tl.int64) * share.x_stride
    grad_offsets = within.to(tl.int64) * share.width + share.d
    start = share.start
    while (start < share.end) & ~lost:
        rows, live = start + within, within < (share.end - start).to(tl.int32)
        real = has_choices(choice.indices, rows, live, K)
        block = tl.load(x_tile + start * share.x_stride, real & inside, other=0.0)
        pulled, own = tl.zeros((BT, BD), tl.float32), tl.zeros((BT, 1), tl.float32)
        for step in range(PANELS):
            if PANELS > 1:
                panel, norms = _load_panel(share, step * BE, BE)
            e = share.first_expert + step * BE + tl.arange(0, BE)[None, :]
            grad = logit_gradient(*choice, rows, live, e, experts, K, OVER_ALL)
            values = load_float(choice.logits + rows * experts + e, live & (e < experts))
            factors = _factors(grad, values, share.temperature, GATE)
            if GATE != SOFTMAX:
                distances = -values * share.temperature
                squares = distances * distances if GATE == LAPLACE else distances
                near = (factors != 0) & (squares < norms / (256 if NARROW else 4))
                lost |= tl.max(near.to(tl.int32)) > 0
                own += tl.sum(factors, 1, keep_dims=True)
                totals += factors
                factors = -factors
            if x_grad is not None:
                pieces = _split(factors, panel.dtype)
                precision: tl.constexpr = "tf32x3" if panel.dtype == tl.float32 else "tf32"
                pulled = dot(pieces, panel.to(pieces.dtype), pulled, precision)
            if PUSH:
                pushed = _pushed(block, factors, pushed, NARROW)
        if x_grad is not None:
            if GATE != SOFTMAX:
                pulled += own * block.to(tl.float32)
            pointers = x_grad + start * share.width + grad_offsets
            store(pointers, pulled, real & inside)
            store(pointers, tl.zeros((BT, BD), tl.float32), live & ~real & inside)
        start += BT

    panel_grad = _by_expert(pushed, BE)
    if PUSH and GATE != SOFTMAX:
        centroids = _load_centroids(share, share.first_expert + tl.arange(0, BE)[:, None])
        panel_grad += tl.sum(totals, 0)[:, None] * centroids.to(tl.float32)
    return panel_grad, lost


@triton.jit
def _by_pairs(
    share: Share,
    choice: Choice,
    x_grad: tl.tensor,
    PUSH: tl.constexpr,
    GATE: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    PANELS: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> tl.tensor:
    """Store the tokens' gradient, and return the centroids'. Each round takes a pair a token."""
    BD: tl.constexpr = share.d.shape[1]
    NARROW: tl.constexpr = share.x.dtype.element_ty != tl.float32
    SIGNS: tl.constexpr = GATE == LAPLACE_L1 and NARROW
    # With only the chosen logits in play, a token has K pairs and not a panel's worth.
    SPARSE: tl.constexpr = choice.logits_grad is None and not OVER_ALL and K < BE
    experts, inside, within = share.experts, share.d < share.width, tl.arange(0, BT)[:, None]
    pushed = tl.zeros((BD, 2 * BE if SIGNS else BE), tl.float32)
    x_tile = share.x + within.to(tl.int64) * share.x_stride
    grad_offsets = within.to(tl.int64) * share.width + share.d
    for start in range(share.start, share.end, BT):
        rows, live = start + within, within < (share.end - start).to(tl.int32)
        # A sign is finite whatever a masked token holds, so its factor of 0 is enough.
        real = live if GATE == LAPLACE_L1 else has_choices(choice.indices, rows, live, K)
        block = load_float(x_tile + start * share.x_stride, real & inside)
        block_grad = tl.zeros((BT, BD), tl.float32)
        for step in range(PANELS):
            first = share.first_expert + step * BE
            e = first + tl.arange(0, BE)[None, :]
            grad = logit_gradient(*choice, rows, live, e, experts, K, OVER_ALL)
            values = load_float(choice.logits + rows * experts + e, live & (e < experts))
            factors = _factors(grad, values, share.temperature, GATE)
            for j in range(K if SPARSE else tl.minimum(BE, experts - first)):
                if SPARSE:
                    other = tl.load(choice.indices + rows * K + j, live, other=-1).to(tl.int32)
                else:
                    other = first + j + tl.zeros((1, 1), tl.int32)
                centroid = _load_centroids(share, other).to(tl.float32)
                terms = _sign(block - centroid) if GATE == LAPLACE_L1 else block - centroid
                only = tl.where(e == other, factors, 0.0)
                block_grad += tl.sum(only, 1, keep_dims=True) * terms
                if PUSH:
                    packed = narrow(terms, tl.bfloat16) if SIGNS else terms
                    pushed = _pushed(packed, -only, pushed, NARROW)
        if x_grad is not None:
            pointers = x_grad + start * share.width + grad_offsets
            store(pointers, block_grad, real & inside)
            if GATE != LAPLACE_L1:
                store(pointers, tl.zeros((BT, BD), tl.float32), live & ~real & inside)
    return _by_expert(pushed, BE)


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
    PANELS: tl.constexpr,  # how many tiles of experts one program walks: 1, if it fills `partials`
    BT: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(width, BD)
    teams = tl.cdiv(experts, BE) if x_grad is None else 1
    d = program % tiles * BD + tl.arange(0, BD)[None, :]
    first_expert = program // tiles % teams * BE
    group = (program // tiles // teams % groups).to(tl.int64)
    part = (program // tiles // teams // groups).to(tl.int64)
    start, wide = group * tokens + part * part_tokens, d.to(tl.int64)
    share = Share(
        x + group * (x_group_stride - tokens.to(tl.int64) * x_stride) + wide * x_step, x_stride,
        centroids + group * centroid_group_stride + wide * centroid_step, centroid_stride, d, width,
        start, tl.minimum(start + part_tokens, (group + 1) * tokens), first_expert, experts,
        temperature,
    )  # fmt: skip
    choice = Choice(weights, indices, logits, noise, weights_grad, logits_grad)
    PUSH: tl.constexpr = partials is not None
    if GATE == LAPLACE_L1:
        panel_grad = _by_pairs(share, choice, x_grad, PUSH, GATE, K, OVER_ALL, PANELS, BT, BE)
    else:
        panel_grad, lost = _by_products(
            share, choice, x_grad, PUSH, GATE, K, OVER_ALL, PANELS, BT, BE
        )
        if GATE != SOFTMAX and lost:
            tl.debug_barrier()  # other threads are about to overwrite the tokens' gradient
            panel_grad = _by_pairs(share, choice, x_grad, PUSH, GATE, K, OVER_ALL, PANELS, 16, BE)

    if partials is not None:
        own_rows = (first_expert + tl.arange(0, BE)[:, None]).to(tl.int64)
        partials += (part * groups + group) * experts * width
        pointers = partials + own_rows * partial_stride + wide * partial_step
        store(pointers, panel_grad, (own_rows < experts) & (d < width))
