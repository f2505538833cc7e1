"""The top-k choice and its gradient, on tiles of BT tokens and BE experts.

Throughout, `rows` [BT, 1] numbers the tokens through all routers, in int64, and `e` [1, BE] numbers
the experts. A `live` token exists, and a `real` one is also not masked.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusemoe_kernels.runtime.triton_products import split

_TAKEN = tl.constexpr(-(2**31))  # the key below all others
_NAN = tl.constexpr(2**31 - 1)  # and that above them


class Selection(NamedTuple):
    """What the choice reads and writes, as `select_kernel` describes it."""

    noise: tl.tensor
    bias: tl.tensor
    weights: tl.tensor
    indices: tl.tensor
    logits: tl.tensor
    bias_tokens: tl.tensor
    experts: int
    temperature: float
    scale: float


class Saved(NamedTuple):
    """The choice and its gradients, as `select_backward_kernel` describes them."""

    weights: tl.tensor
    indices: tl.tensor
    logits: tl.tensor
    noise: tl.tensor
    weights_grad: tl.tensor
    logits_grad: tl.tensor
    experts: int
    scale: float


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def exact_pieces(tile: tl.tensor) -> tl.tuple:
    """The fewest bfloat16 tiles that add up to this one."""
    return split(tile, 1 if tile.dtype == tl.bfloat16 else 2 if tile.dtype == tl.float16 else 3)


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
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & _NAN)


@triton.jit
def _keys(values: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Integers in the order of the choice: NaN is highest, and -0 ties with 0."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    return tl.where(allowed, tl.where(values == values, _flip_negatives(bits), _NAN), _TAKEN)


@triton.jit
def rank_columns(values: tl.tensor, allowed: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """Each allowed value's place in its row, or PLACES if it is lower. Ties go by column."""
    keys, columns = _keys(values, allowed), tl.arange(0, values.shape[1])[None, :]
    ranks = tl.full(values.shape, PLACES, tl.int32)
    for place in range(PLACES):
        # Two plain reductions cost less than argmax, which moves and compares pairs.
        highest = keys == tl.max(keys, 1, keep_dims=True)
        wins = columns == tl.min(tl.where(highest, columns, values.shape[1]), 1, keep_dims=True)
        ranks = tl.where(wins, place, ranks)
        keys = tl.where(wins, _TAKEN, keys)
    return ranks


@triton.jit
def softmax(values: tl.tensor, included: tl.tensor) -> tl.tensor:
    values = tl.where(included, values, float("-inf"))
    shares = tl.exp(values - tl.max(values, 1, keep_dims=True))
    return shares / tl.sum(shares, 1, keep_dims=True)


@triton.jit
def _sigmoid(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """sigmoid(x) / exp(shift), which keeps its digits where sigmoid(x) itself would underflow."""
    return tl.exp(tl.minimum(x, 0.0) - shift) / (1 + tl.exp(-tl.abs(x)))


@triton.jit
def _in_best_groups(
    scores: tl.tensor, known: tl.tensor, GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Which columns lie in the groups whose two best scores have the highest sums.

    Each group starts a run of columns whose length is a power of two.
    """
    RUN: tl.constexpr = triton.next_power_of_2(GROUP_SIZE)
    BT: tl.constexpr = scores.shape[0]
    RUNS: tl.constexpr = scores.shape[1] // RUN
    keys = tl.reshape(_keys(scores, known), (BT, RUNS, RUN))
    best = tl.max(keys, 2)
    ratings = _flip_negatives(best).to(tl.float32, bitcast=True)
    if GROUP_SIZE > 1:
        highest = keys == best[:, :, None]
        below = tl.max(tl.where(highest, _TAKEN, keys), 2)
        second = tl.where(tl.sum(highest.to(tl.int32), 2) > 1, best, below)
        ratings += _flip_negatives(second).to(tl.float32, bitcast=True)
    admitted = rank_columns(ratings, best != _TAKEN, TOP_GROUPS) < TOP_GROUPS
    return tl.reshape(tl.broadcast_to(admitted[:, :, None], (BT, RUNS, RUN)), (BT, RUNS * RUN))


@triton.jit
def store_choices(
    sums: tl.tensor,
    selection: Selection,
    rows: tl.tensor,
    live: tl.tensor,
    real: tl.tensor,
    e: tl.tensor,
    LOGIT: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """Store the three outputs, given each pair's sum over the width. The tile has all experts."""
    values, known = LOGIT(sums), e < selection.experts
    if selection.temperature != 1:
        values = tl.div_rn(values, tl.full(values.shape, selection.temperature, tl.float32))
    values = tl.where(real, values, 0.0)
    at = rows * selection.experts + e
    tl.store(selection.logits + at, values, live & known)
    if selection.noise is not None:
        values += load_float(selection.noise + at, real & known)

    # The compiler drops the scores if nothing below reads them.
    scores = _sigmoid(values, 0.0) if SIGMOID else softmax(values, known)
    biased, ranked, allowed = scores, values, known
    if selection.bias is not None:
        own_bias = selection.bias + rows // selection.bias_tokens * selection.experts
        biased = scores + load_float(own_bias + e, live & known)
        ranked = biased
    if GROUP_SIZE is not None:
        allowed = known & _in_best_groups(biased, known, GROUP_SIZE, TOP_GROUPS)
    ranks = rank_columns(ranked, allowed, K)

    if RENORMALIZE and SIGMOID:
        chosen_values = tl.where(ranks < K, values, float("-inf"))
        peak = tl.max(chosen_values, 1, keep_dims=True)
        scores = _sigmoid(chosen_values, tl.minimum(peak, 0.0))
        scores /= tl.sum(scores, 1, keep_dims=True)
    elif RENORMALIZE:
        scores = softmax(values, ranks < K)
    chosen, places = live & (ranks < K), rows * K + ranks
    tl.store(selection.weights + places, tl.where(real, scores * selection.scale, 0.0), chosen)
    tl.store(selection.indices + places, tl.where(real, e, -1).to(tl.int64), chosen)


@triton.jit
def logit_gradient(
    saved: Saved,
    rows: tl.tensor,
    live: tl.tensor,
    e: tl.tensor,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> tl.tensor:
    """The whole gradient of the logits of unmasked tokens.

    If the weights have a gradient, the tile must have all experts.
    """
    UNROLL: tl.constexpr = K if K <= 8 else 1
    at, known = rows * saved.experts + e, e < saved.experts
    grad = tl.zeros(at.shape, tl.float32)
    if saved.weights_grad is not None:
        shift = tl.zeros(rows.shape, tl.float32)
        if RENORMALIZE:
            # Weights with a fixed sum are blind to a constant added to their gradients. Subtracting
            # the heaviest weight's gradient avoids a cancellation when it is nearly the whole sum.
            heaviest = shift
            for j in tl.range(K, loop_unroll_factor=UNROLL):
                weight = load_float(saved.weights + rows * K + j, live)
                weight_grad = load_float(saved.weights_grad + rows * K + j, live)
                shift = tl.where(weight > heaviest, weight_grad, shift)
                heaviest = tl.maximum(weight, heaviest)
        mean = tl.zeros(rows.shape, tl.float32)
        weights = tl.zeros(at.shape, tl.float32)
        for j in tl.range(K, loop_unroll_factor=UNROLL):
            chosen = e == tl.load(saved.indices + rows * K + j, live, other=-1).to(tl.int32)
            weight = load_float(saved.weights + rows * K + j, live)
            log_grad = weight * (load_float(saved.weights_grad + rows * K + j, live) - shift)
            mean += log_grad
            grad = tl.where(chosen, log_grad, grad)
            weights = tl.where(chosen, weight, weights)
        if RENORMALIZE:
            grad -= weights * (mean / saved.scale)
        if SIGMOID or not RENORMALIZE:
            noisy = load_float(saved.logits + at, live & known)
            if saved.noise is not None:
                noisy += load_float(saved.noise + at, live & known)
            if SIGMOID:  # so far it is the gradient of the sigmoid's log
                grad = tl.where(weights == 0, grad, grad * _sigmoid(-noisy, 0.0))
            else:
                grad -= softmax(noisy, known) * mean
    if saved.logits_grad is not None:
        grad += load_float(saved.logits_grad + at, live & known)
    return tl.where(known, grad, 0.0)


@triton.jit(do_not_specialize=["bias_tokens", "tokens", "splits"])
def select_kernel(
    sums: tl.tensor,  # [splits, tokens, E]: a gate's partial sums, or the caller's logits
    token_mask: tl.tensor,  # [tokens], or None
    noise: tl.tensor,  # [tokens, E], or None
    bias: tl.tensor,  # [tokens / bias_tokens, E], or None
    weights: tl.tensor,  # [tokens, K], out
    indices: tl.tensor,  # [tokens, K], out
    logits: tl.tensor,  # [tokens, E], out
    bias_tokens: tl.tensor,  # how many share a row of the bias
    experts: int,
    temperature: float,
    scale: float,
    tokens: tl.tensor,  # of all routers
    splits: int,
    LOGIT: tl.constexpr,  # from kinds.py
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # experts in a group, or None if no group is barred
    TOP_GROUPS: tl.constexpr,
    BS: tl.constexpr,  # splits added at a time, or 0 if there is one
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    e = tl.arange(0, BE)[None, :]
    if GROUP_SIZE is not None:
        RUN: tl.constexpr = triton.next_power_of_2(GROUP_SIZE)
        if RUN > GROUP_SIZE:  # the columns that pad a group hold no expert
            e = tl.where(e % RUN < GROUP_SIZE, e // RUN * GROUP_SIZE + e % RUN, experts)
    live = rows < tokens
    if BS == 0:
        total = load_float(sums + rows * experts + e, live & (e < experts))
    else:
        wide = tl.zeros((BS, BT, BE), tl.float64)
        for first in range(0, splits, BS):
            own = first + tl.arange(0, BS)[:, None, None].to(tl.int64)
            at = (own * tokens + rows[None, :, :]) * experts + e[None, :, :]
            inside = (own < splits) & (live & (e < experts))[None, :, :]
            wide += load_float(sums + at, inside).to(tl.float64)
        total = tl.sum(wide, 0).to(tl.float32)
    selection = Selection(
        noise, bias, weights, indices, logits, bias_tokens, experts, temperature, scale
    )
    store_choices(
        total, selection, rows, live, unmasked(token_mask, rows, live), e,
        LOGIT, K, SIGMOID, RENORMALIZE, GROUP_SIZE, TOP_GROUPS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def select_backward_kernel(
    weights: tl.tensor,  # [tokens, K]
    indices: tl.tensor,  # [tokens, K]
    logits: tl.tensor,  # [tokens, E]
    noise: tl.tensor,  # [tokens, E], or None
    weights_grad: tl.tensor,  # [tokens, K], or None
    logits_grad: tl.tensor,  # [tokens, E], or None
    experts: int,
    scale: float,
    grad: tl.tensor,  # [tokens, E], out
    tokens: tl.tensor,  # of all routers
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    e = tl.arange(0, BE)[None, :]
    live = rows < tokens
    saved = Saved(weights, indices, logits, noise, weights_grad, logits_grad, experts, scale)
    found = logit_gradient(saved, rows, live, e, K, SIGMOID, RENORMALIZE)
    found = tl.where(has_choices(indices, rows, live, K), found, 0.0)
    tl.store(grad + rows * experts + e, found, live & (e < experts))
