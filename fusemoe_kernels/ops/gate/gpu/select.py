"""The top-k choice and its gradient, on tiles of BT tokens and BE experts.

Throughout, `rows` [BT, 1] numbers the tokens through all groups, in int64, and `e` [1, BE] numbers
the experts. A `live` token exists, and a `real` one is also not masked.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.gate.gating import GATES

LAPLACE = tl.constexpr(GATES.index("laplace"))
LAPLACE_L1 = tl.constexpr(GATES.index("laplace_l1"))
GAUSSIAN = tl.constexpr(GATES.index("gaussian"))
SOFTMAX = tl.constexpr(GATES.index("softmax"))
_TAKEN = tl.constexpr(-(2**31))
_NAN = tl.constexpr(2**31 - 1)


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def unmasked(token_mask: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    real = live
    if token_mask is not None:
        real = live & (tl.load(token_mask + rows, live, other=0) != 0)
    return real


@triton.jit
def has_choices(indices: tl.tensor, rows: tl.tensor, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(indices + rows * K, live, other=-1) >= 0


@triton.jit
def rank_experts(values: tl.tensor, e: tl.tensor, experts: int, PLACES: tl.constexpr) -> tl.tensor:
    """Each value's place in its row, or PLACES if it is lower. NaN is first; ties go by index."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    keys = tl.where(values == values, bits ^ ((bits >> 31) & _NAN), _NAN)  # in the floats' order
    keys = tl.where(e < experts, keys, _TAKEN)
    ranks = tl.full(values.shape, PLACES, tl.int32)
    for place in range(PLACES):
        # Two plain reductions cost less than argmax, which moves and compares pairs.
        highest = keys == tl.max(keys, 1, keep_dims=True)
        wins = e == tl.min(tl.where(highest, e, experts), 1, keep_dims=True)
        ranks = tl.where(wins, place, ranks)
        keys = tl.where(wins, _TAKEN, keys)
    return ranks


@triton.jit
def softmax(values: tl.tensor, included: tl.tensor) -> tl.tensor:
    values = tl.where(included, values, float("-inf"))
    shares = tl.exp(values - tl.max(values, 1, keep_dims=True))
    return shares / tl.sum(shares, 1, keep_dims=True)


@triton.jit
def store_choices(
    sums: tl.tensor,
    noise: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    real: tl.tensor,
    e: tl.tensor,
    experts: int,
    temperature: float,
    GATE: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
) -> None:
    """Store the three outputs, given each pair's sum over the width. The tile has all experts."""
    if GATE == LAPLACE:
        sums = -tl.sqrt_rn(sums)
    elif GATE == LAPLACE_L1 or GATE == GAUSSIAN:  # noqa: SIM109
        sums = -sums
    else:
        tl.static_assert(GATE == SOFTMAX, "unknown gate")
    if temperature != 1:
        sums = tl.div_rn(sums, tl.full(sums.shape, temperature, tl.float32))
    values = tl.where(real, sums, 0.0)
    at = rows * experts + e
    tl.store(logits + at, values, live & (e < experts))
    if noise is not None:
        values += load_float(noise + at, real & (e < experts))
    ranks = rank_experts(values, e, experts, K)
    shares = softmax(values, e < experts) if OVER_ALL else softmax(values, ranks < K)
    chosen = live & (ranks < K)
    tl.store(weights + rows * K + ranks, tl.where(real, shares, 0.0), chosen)
    tl.store(indices + rows * K + ranks, tl.where(real, e, -1).to(tl.int64), chosen)


@triton.jit
def logit_gradient(
    weights: tl.tensor,
    indices: tl.tensor,
    logits: tl.tensor,
    noise: tl.tensor,
    weights_grad: tl.tensor,
    logits_grad: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    e: tl.tensor,
    experts: int,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
) -> tl.tensor:
    """The whole gradient of the logits, for any tile of experts. It is 0 for masked tokens."""
    at, inside = rows * experts + e, live & (e < experts)
    best = tl.load(indices + rows * K, live, other=-1)
    grad = tl.zeros(at.shape, tl.float32)
    if weights_grad is not None:
        # Weights that sum to 1 ignore a shift of their gradient; this one saves the best's digits.
        shift = 0.0 if OVER_ALL else load_float(weights_grad + rows * K, live)
        mean = tl.zeros(rows.shape, tl.float32)
        shares = tl.zeros(at.shape, tl.float32)
        for j in range(K):
            chosen = e == tl.load(indices + rows * K + j, live, other=-1).to(tl.int32)
            weight = load_float(weights + rows * K + j, live)
            pull = weight * (load_float(weights_grad + rows * K + j, live) - shift)
            mean += pull
            grad = tl.where(chosen, pull, grad)
            shares = tl.where(chosen, weight, shares)
        if OVER_ALL:
            at_best, known = rows * experts + best, (best >= 0) & (best < experts)
            values, peak = load_float(logits + at, inside), load_float(logits + at_best, known)
            if noise is not None:
                values += load_float(noise + at, inside)
                peak += load_float(noise + at_best, known)
            shares = load_float(weights + rows * K, live) * tl.exp(values - peak)
        grad -= shares * mean
    if logits_grad is not None:
        grad += load_float(logits_grad + at, inside)
    return tl.where((best >= 0) & (e < experts), grad, 0.0)


@triton.jit(do_not_specialize=["tokens", "splits"])
def select_kernel(
    sums: tl.tensor,  # [splits, tokens, E]: a gate's partial sums, or the caller's logits
    noise: tl.tensor,
    token_mask: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    splits: int,
    experts: int,
    temperature: float,
    GATE: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    BS: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    e = tl.arange(0, BE)[None, :]
    live = rows < tokens
    if BS == 0:
        total = load_float(sums + rows * experts + e, live & (e < experts))
    else:
        wide = tl.zeros((BS, BT, BE), tl.float64)
        for first in range(0, splits, BS):
            split = first + tl.arange(0, BS)[:, None, None].to(tl.int64)
            at = (split * tokens + rows[None, :, :]) * experts + e[None, :, :]
            inside = (split < splits) & (live & (e < experts))[None, :, :]
            wide += load_float(sums + at, inside).to(tl.float64)
        total = tl.sum(wide, 0).to(tl.float32)
    real = unmasked(token_mask, rows, live)
    store_choices(
        total, noise, weights, indices, logits, rows, live, real, e, experts, temperature,
        GATE, K, OVER_ALL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def select_backward_kernel(
    weights: tl.tensor,
    indices: tl.tensor,
    logits: tl.tensor,
    noise: tl.tensor,
    weights_grad: tl.tensor,
    logits_grad: tl.tensor,
    grad: tl.tensor,
    tokens: tl.tensor,
    experts: int,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    e = tl.arange(0, BE)[None, :]
    live = rows < tokens
    found = logit_gradient(
        weights, indices, logits, noise, weights_grad, logits_grad, rows, live, e, experts,
        K, OVER_ALL,
    )  # fmt: skip
    tl.store(grad + rows * experts + e, found, live & (e < experts))
