"""The balance losses. Each is a function of two sums over a group's tokens, for every expert.

The mass is its weights (cv2) or its probabilities (the others). The load is the tokens that chose
it or, with noise, the chance that each would under new noise. The forward pass also finds the
loss's slope in both, which leaves the backward no sum over tokens to take.

`partials` is [G, parts, 2 E + 1]: the mass, the load and the number of real tokens.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.gate.gating import LOSSES
from fusemoe_kernels.ops.gate.gpu.select import has_choices, load_float, rank_columns, softmax
from fusemoe_kernels.runtime.triton_math import store

CV2 = tl.constexpr(LOSSES.index("cv2"))
SWITCH = tl.constexpr(LOSSES.index("switch"))
USAGE = tl.constexpr(LOSSES.index("usage"))
CV = tl.constexpr(LOSSES.index("cv"))
ENTROPY = tl.constexpr(LOSSES.index("entropy"))


@triton.jit
def _margins(
    logits: tl.tensor,
    noise: tl.tensor,
    noise_scale: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    e: tl.tensor,
    experts: int,
    K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each logit's lead over the noisy logit that it has to beat, in deviations of the noise.

    Also those deviations, the noisy logits' ranks, and which of them are above the cut.
    """
    values = load_float(logits + at, inside)
    noisy = values + load_float(noise + at, inside)
    scales = tl.where(inside, load_float(noise_scale + at, inside), 1.0)
    ranks = rank_columns(noisy, e < experts, K + 1)
    last_in = tl.sum(tl.where(ranks == K - 1, noisy, 0.0), 1, keep_dims=True)
    first_out = tl.sum(tl.where(ranks == K, noisy, 0.0), 1, keep_dims=True)
    is_in = noisy > first_out
    return (values - tl.where(is_in, first_out, last_in)) / scales, scales, ranks, is_in


@triton.jit
def _group_sums(
    partials: tl.tensor, parts: int, experts: int, BP: tl.constexpr, BE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One group's mass [BE], load [BE] and number of tokens, in float64."""
    e = tl.arange(0, BE)[None, :]
    mass, load = tl.zeros((BP, BE), tl.float64), tl.zeros((BP, BE), tl.float64)
    count = tl.zeros((BP, 1), tl.float64)
    for first in range(0, parts, BP):
        part = first + tl.arange(0, BP)[:, None]
        row, inside = partials + part * (2 * experts + 1), (part < parts) & (e < experts)
        mass += tl.load(row + e, inside, other=0.0)
        load += tl.load(row + experts + e, inside, other=0.0)
        count += tl.load(row + 2 * experts, part < parts, other=0.0)
    return tl.sum(mass, 0), tl.sum(load, 0), tl.sum(count)


@triton.jit
def _squared_variation(v: tl.tensor, known: tl.tensor, size: int) -> tuple[tl.tensor, tl.tensor]:
    """The unbiased variance of v over its squared mean, and the slope of that in each of v."""
    mean = tl.sum(v) / size
    deviations = tl.where(known, v - mean, 0.0)
    below, freedom = mean * mean + 1e-10, tl.maximum(size - 1, 1)
    ratio = tl.sum(deviations * deviations) / freedom / below
    return ratio, 2 * (deviations / freedom - ratio * mean / size) / below


@triton.jit
def _log_or_zero(p: tl.tensor) -> tl.tensor:
    return tl.log(tl.where(p > 0, p, 1.0))


@triton.jit(do_not_specialize=["groups", "parts"])
def finish_kernel(
    partials: tl.tensor,  # [G, parts, 2 E + 1], float64
    total: tl.tensor,  # [], out
    slopes: tl.tensor,  # [G, 2, E], out: of the loss, in each expert's mass and load
    groups: int,
    parts: int,
    experts: int,
    coef: float,
    LOSS: tl.constexpr,
    K: tl.constexpr,
    BP: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    """One program turns all the sums into the loss and its slopes."""
    e = tl.arange(0, BE)
    known = e < experts
    size = tl.cast(parts, tl.int64) * (2 * experts + 1)
    overall, present = tl.zeros((BE,), tl.float64), tl.zeros((), tl.float64)
    if LOSS == ENTROPY:
        for group in range(groups):
            sums, _, count = _group_sums(partials + group * size, parts, experts, BP, BE)
            overall += sums / tl.maximum(count, 1.0)
            present += (count > 0).to(tl.float64)
        present = tl.maximum(present, 1.0)

    loss = tl.zeros((), tl.float64)
    for group in range(groups):
        mass, load, tokens = _group_sums(partials + group * size, parts, experts, BP, BE)
        if LOSS == CV2:
            of_mass, slope = _squared_variation(mass, known, experts)
            of_load, load_slope = _squared_variation(load, known, experts)
            loss += of_mass + of_load
        else:
            tokens = tl.maximum(tokens, 1.0)
            usage, load_slope = mass / tokens, tl.zeros((BE,), tl.float64)
            if LOSS == CV:
                ratio, slope = _squared_variation(usage, known, experts)
                root = tl.sqrt(ratio)
                slope = tl.where(root == 0, 0.0, slope / (2 * root))
                loss += root
            elif LOSS == USAGE:
                slope = 2 * usage
                loss += tl.sum(usage * usage)
            else:
                if LOSS == SWITCH:
                    slope = experts * load / (K * tokens)
                else:
                    tl.static_assert(LOSS == ENTROPY, "unknown loss")
                    slope = (_log_or_zero(overall / present) - _log_or_zero(usage)) / present
                loss += tl.sum(usage * slope)
            # A softmax ignores what its slopes have in common, and that would only cost digits.
            slope = (slope - tl.sum(usage * slope)) / tokens
        tl.store(slopes + e, (coef * slope).to(tl.float32), known)
        tl.store(slopes + experts + e, (coef * load_slope).to(tl.float32), known)
        slopes += 2 * experts
    tl.store(total, (coef * loss).to(tl.float32))


@triton.jit(do_not_specialize=["groups", "tokens", "parts", "part_tokens"], debug=True)
def sums_kernel(
    weights: tl.tensor,  # [G * T, K]
    indices: tl.tensor,  # [G * T, K]
    logits: tl.tensor,  # [G * T, E]
    noise: tl.tensor,  # [G * T, E], or None
    noise_scale: tl.tensor,  # [G * T, E], or None with the noise
    partials: tl.tensor,  # [G, parts, 2 E + 1], float64, out
    total: tl.tensor,  # [], out; None unless there is a single program, which then finishes too
    slopes: tl.tensor,  # [G, 2, E], out; or None with the total
    groups: int,
    tokens: tl.tensor,  # of one group
    parts: int,
    part_tokens: int,
    experts: int,
    coef: float,
    LOSS: tl.constexpr,
    K: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    e, known = tl.arange(0, BE)[None, :], tl.arange(0, BE) < experts
    for task in range(tl.program_id(0), groups * parts, tl.num_programs(0)):
        group, part = tl.cast(task // parts, tl.int64), tl.cast(task % parts, tl.int64)
        mass, load = tl.zeros((BT, BE), tl.float32), tl.zeros((BT, BE), tl.float32)
        count, strays = tl.zeros((BT, 1), tl.int32), tl.zeros((BT, 1), tl.int32)
        for start in range(part * part_tokens, tl.minimum((part + 1) * part_tokens, tokens), BT):
            t = start + tl.arange(0, BT)[:, None].to(tl.int64)
            rows, live = group * tokens + t, t < tokens
            real = has_choices(indices, rows, live, K)
            at, inside = rows * experts + e, real & (e < experts)
            count += real.to(tl.int32)
            for j in range(K):
                index = tl.load(indices + rows * K + j, live, other=-1)
                strays |= ((index < -1) | (index >= experts)).to(tl.int32)
                chosen = e == index.to(tl.int32)
                if LOSS == CV2:
                    mass += tl.where(chosen, load_float(weights + rows * K + j, live), 0.0)
                if noise is None:
                    load += chosen.to(tl.float32)
            if LOSS != CV2:
                mass += tl.where(inside, softmax(load_float(logits + at, inside), e < experts), 0.0)
            if noise is not None:
                margins = _margins(logits, noise, noise_scale, at, inside, e, experts, K)[0]
                load += tl.where(inside, 0.5 + 0.5 * tl.erf(margins * 0.7071067811865476), 0.0)
        tl.device_assert(tl.max(strays) == 0, "gating.indices must lie in [-1, experts)")
        row = partials + (group * parts + part) * (2 * experts + 1)
        tl.store(row + tl.arange(0, BE), tl.sum(mass.to(tl.float64), 0), known)
        tl.store(row + experts + tl.arange(0, BE), tl.sum(load.to(tl.float64), 0), known)
        tl.store(row + 2 * experts, tl.sum(count).to(tl.float64))
    if total is not None:
        tl.debug_barrier()  # the threads read one another's sums
        finish_kernel(partials, total, slopes, groups, parts, experts, coef, LOSS, K, 1, BE)


@triton.jit(do_not_specialize=["tokens"])
def balance_backward_kernel(
    total_grad: tl.tensor,  # []
    slopes: tl.tensor,  # [G, 2, E]
    indices: tl.tensor,  # [G * T, K]
    logits: tl.tensor,  # [G * T, E]
    noise: tl.tensor,  # [G * T, E], or None
    noise_scale: tl.tensor,  # [G * T, E], or None with the noise
    weights_grad: tl.tensor,  # [G * T, K], out for CV2
    logits_grad: tl.tensor,  # [G * T, E], out unless it is CV2 without noise
    noise_grad: tl.tensor,  # [G * T, E], out with noise
    scale_grad: tl.tensor,  # [G * T, E], out with noise
    tokens: tl.tensor,  # of one group
    experts: int,
    LOSS: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    blocks = tl.cdiv(tokens, BT)
    group = (tl.program_id(0) // blocks).to(tl.int64)
    t = (tl.program_id(0) % blocks).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    rows, live, e = group * tokens + t, t < tokens, tl.arange(0, BE)[None, :]
    at, written = rows * experts + e, live & (e < experts)
    inside = has_choices(indices, rows, live, K) & (e < experts)
    grad = tl.load(total_grad)
    slopes += group * 2 * experts

    if LOSS == CV2:
        j = tl.arange(0, BK)[None, :]
        index = tl.load(indices + rows * K + j, live & (j < K), other=-1)
        named = (index >= 0) & (index < experts)
        of_weights = tl.where(named, grad * load_float(slopes + index, named), 0.0)
        tl.store(weights_grad + rows * K + j, of_weights, live & (j < K))
    else:
        slope = load_float(slopes + e, e < experts)
        shares = softmax(load_float(logits + at, inside), e < experts)
        found = grad * shares * (slope - tl.sum(shares * slope, 1, keep_dims=True))
        store(logits_grad + at, tl.where(inside, found, 0.0), written)

    if noise is not None:
        margins, scales, ranks, is_in = _margins(
            logits, noise, noise_scale, at, inside, e, experts, K
        )
        density = 0.3989422804014327 * tl.exp(-0.5 * margins * margins)
        load_slope = load_float(slopes + experts + e, e < experts)
        pulls = tl.where(inside, grad * load_slope * density / scales, 0.0)
        of_first_out = -tl.sum(tl.where(is_in, pulls, 0.0), 1, keep_dims=True)
        of_last_in = -tl.sum(tl.where(is_in, 0.0, pulls), 1, keep_dims=True)
        of_noise = tl.where(ranks == K - 1, of_last_in, tl.where(ranks == K, of_first_out, 0.0))
        store(logits_grad + at, pulls + of_noise, written)
        store(noise_grad + at, of_noise, written)
        store(scale_grad + at, tl.where(pulls == 0, 0.0, -pulls * margins), written)
