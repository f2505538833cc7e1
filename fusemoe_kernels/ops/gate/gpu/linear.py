"""The gradients of a dot-product gate with many experts, as two matrix products.

x_grad = factors @ centroids, and centroids_grad = factors.T @ x. backward.py works out the factors
again for each tile of columns, which with many experts would take longer than the products. Here
they are stored once, as the bfloat16 pieces that tensor cores read.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.gate.gpu.select import Saved, has_choices, load_float, logit_gradient
from fusemoe_kernels.runtime.triton_math import store
from fusemoe_kernels.runtime.triton_products import add_product, split


@triton.jit(do_not_specialize=["tokens"])
def factors_kernel(
    weights: tl.tensor,  # [tokens, K]
    indices: tl.tensor,  # [tokens, K]
    logits: tl.tensor,  # [tokens, E]
    noise: tl.tensor,  # [tokens, E], or None
    weights_grad: tl.tensor,  # [tokens, K], or None
    logits_grad: tl.tensor,  # [tokens, E], or None
    experts: int,
    scale: float,
    factors: tl.tensor,  # [tokens, PIECES, PADDED], bfloat16, out
    tokens: tl.tensor,  # of all routers
    temperature: float,
    FACTOR: tl.constexpr,  # from kinds.py
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PIECES: tl.constexpr,
    PADDED: tl.constexpr,  # E, rounded up so that rows are aligned; the padding is 0
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    e, live = tl.arange(0, BE)[None, :], rows < tokens
    saved = Saved(weights, indices, logits, noise, weights_grad, logits_grad, experts, scale)
    grad = logit_gradient(saved, rows, live, e, K, SIGMOID, RENORMALIZE)
    counted = has_choices(indices, rows, live, K) & (e < experts)
    values = load_float(logits + rows * experts + e, counted) * temperature
    pieces = split(tl.where(counted, FACTOR(grad * (1 / temperature), values), 0.0), PIECES)
    for i in tl.static_range(PIECES):
        tl.store(factors + (rows * PIECES + i) * PADDED + e, pieces[i], live & (e < PADDED))


@triton.jit
def _add_block(
    total: tl.tensor,
    factors: tl.tensor,
    inside: tl.tensor,
    block: tl.tensor,
    PIECES: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """total + factors @ block, where `factors` points at the first pieces."""
    pieces = ()
    for i in tl.static_range(PIECES):
        pieces += (tl.load(factors + i * PADDED, inside, other=0.0),)  # type: ignore[assignment]
    return add_product(pieces, split(block, 1 if block.dtype == tl.bfloat16 else PIECES), total)


@triton.jit(do_not_specialize=["tokens"])
def x_grad_kernel(
    factors: tl.tensor,  # [G * T, PIECES, PADDED]
    indices: tl.tensor,  # [G * T, K], or None if no token is masked
    centroids: tl.tensor,  # [G, E, D], with the strides below
    x_grad: tl.tensor,  # [G * T, D], out
    centroid_router_stride: tl.tensor,
    centroid_stride: tl.tensor,
    centroid_step: tl.tensor,
    tokens: tl.tensor,  # of one router
    experts: int,
    width: int,
    K: tl.constexpr,
    PIECES: tl.constexpr,
    PADDED: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    program, column_tiles, blocks = tl.program_id(0), tl.cdiv(width, BD), tl.cdiv(tokens, BT)
    d = (program % column_tiles * BD + tl.arange(0, BD)[None, :]).to(tl.int64)
    t = (program // column_tiles % blocks).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    router = (program // column_tiles // blocks).to(tl.int64)
    rows, live = router * tokens + t, t < tokens
    factors += rows * (PIECES * PADDED)
    centroids += router * centroid_router_stride + d * centroid_step
    total = tl.zeros((BT, BD), tl.float32)
    for first in range(0, experts, BE):
        e = first + tl.arange(0, BE)
        pointers = centroids + e[:, None].to(tl.int64) * centroid_stride
        panel = tl.load(pointers, (e[:, None] < experts) & (d < width), other=0.0)
        inside = live & (e[None, :] < PADDED)
        total = _add_block(total, factors + e[None, :], inside, panel, PIECES, PADDED)
    if indices is not None:  # factors of 0 are not enough if a centroid is not finite
        total = tl.where(has_choices(indices, rows, live, K), total, 0.0)
    store(x_grad + rows * width + d, total, live & (d < width))


@triton.jit(do_not_specialize=["routers", "tokens", "part_tokens"])
def centroids_grad_kernel(
    factors: tl.tensor,  # [G * T, PIECES, PADDED]
    indices: tl.tensor,  # [G * T, K], or None if no token is masked
    x: tl.tensor,  # [G, T, D], with the strides below
    partials: tl.tensor,  # [parts, G, E, D], out, laid out like the centroids' gradient
    x_router_stride: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    partial_stride: tl.tensor,
    partial_step: tl.tensor,
    routers: int,
    tokens: tl.tensor,  # of one router
    part_tokens: int,
    experts: int,
    width: int,
    K: tl.constexpr,
    PIECES: tl.constexpr,
    PADDED: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    program, panels, column_tiles = tl.program_id(0), tl.cdiv(experts, BE), tl.cdiv(width, BD)
    e = program % panels * BE + tl.arange(0, BE)[:, None]
    d = (program // panels % column_tiles * BD + tl.arange(0, BD)[None, :]).to(tl.int64)
    router = (program // panels // column_tiles % routers).to(tl.int64)
    part = (program // panels // column_tiles // routers).to(tl.int64)
    before = part * part_tokens
    count = tl.minimum(tokens - before, part_tokens).to(tl.int32)
    first_row = router * tokens + before
    factors += first_row * (PIECES * PADDED) + e
    x += router * x_router_stride + before * x_stride + d * x_step
    total = tl.zeros((BE, BD), tl.float32)
    for done in range(0, count, BT):
        t = done + tl.arange(0, BT)
        real = t[:, None] < count
        if indices is not None:
            real = has_choices(indices, first_row + t[:, None], real, K)
        block = tl.load(x + t[:, None].to(tl.int64) * x_stride, real & (d < width), other=0.0)
        pointers, inside = factors + t[None, :] * (PIECES * PADDED), t[None, :] < count
        total = _add_block(total, pointers, inside & (e < PADDED), block, PIECES, PADDED)
    partials += (part * routers + router) * experts * width
    at = e.to(tl.int64) * partial_stride + d * partial_step
    store(partials + at, total, (e < experts) & (d < width))
