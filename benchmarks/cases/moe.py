"""The gate, routing and the experts. A shape is (tokens, width, hidden, experts, k[, skew])."""

import functools
import importlib.util

import torch

import fusemoe_kernels as fk
from benchmarks import baselines
from benchmarks.case import Case, Contender, eager_and_compiled, leaf, size_of


def gate(shape, dtype, device, kind="laplace"):
    tokens, width, _, experts, k = shape[:5]
    leaves = x, centroids = [leaf(n, width, dtype=dtype, device=device) for n in (tokens, experts)]

    def weights_of(formulation, *options):
        return lambda x, centroids: formulation(x, centroids, k, *options)[0]

    published = weights_of(baselines.gate_as_published, 2 if kind == "laplace" else 1)
    rivals = [Contender("published", lambda: published(*leaves), leaves)]
    if kind == "laplace":
        # In 16 bits its rounded products choose other experts.
        matmul, exact = weights_of(baselines.gate_matmul), dtype == torch.float32
        rivals += eager_and_compiled("matmul", matmul, *leaves, leaves=leaves, exact=exact)
    else:
        broadcast = weights_of(baselines.gate_l1_broadcast)
        rivals += eager_and_compiled("broadcast", broadcast, *leaves, leaves=leaves, eager=False)

    def ours():
        return fk.topk_gate(x, centroids, k, kind=kind, normalize="topk").weights

    flops = 2 * tokens * width * experts
    work = (flops, flops + 4 * tokens * width * k), (size_of(*leaves), 3 * size_of(*leaves))
    return Case(Contender("fused", ours, leaves), rivals, *work, tolerance=0.05)  # near ties


gate_l1 = functools.partial(gate, kind="laplace_l1")


def routing(shape, dtype, device):
    """route, dispatch and combine, with nothing in between."""
    x, weights, indices = _routed_tokens(shape, dtype, device)
    experts, leaves = shape[3], (x, weights)
    capacity = _largest_count(indices)

    def ours():
        plan = fk.route(indices, experts)
        return fk.combine(fk.dispatch(x, plan), weights, plan)

    def packed(dispatch, combine):
        rows, order, back = dispatch(x, indices)
        return combine(rows, weights, order, back)

    def padded(slots, dispatch, combine):
        rows = slots(indices, experts, capacity)
        return combine(dispatch(x, rows, experts, capacity), weights, rows)

    rivals = []
    for chain, *stages in [
        (packed, baselines.dispatch_packed, baselines.combine_packed),
        (padded, baselines.capacity_slots, baselines.dispatch_padded, baselines.combine_padded),
    ]:
        # Compiled apart, or the compiler removes the buffer between them.
        compiled = [torch.compile(stage, dynamic=False) for stage in stages]
        for suffix, parts in [("", stages), (", compiled", compiled)]:
            rivals.append(
                Contender(chain.__name__ + suffix, functools.partial(chain, *parts), leaves)
            )
    k = indices.shape[1]
    traffic = size_of(x) * (2 + 2 * k), size_of(x) * (4 + 5 * k)
    return Case(Contender("fused", ours, leaves), rivals, traffic=traffic)


def experts(shape, dtype, device):
    """route and expert_ffn."""
    tokens, width, hidden, count, k = shape[:5]
    x, weights, indices = _routed_tokens(shape, dtype, device)
    like = {"dtype": dtype, "device": device}
    w1, b1 = leaf(count, hidden, width, **like, scale=width**-0.5), leaf(count, hidden, **like)
    w2, b2 = leaf(count, width, hidden, **like, scale=hidden**-0.5), leaf(count, width, **like)
    leaves = (x, weights, w1, b1, w2, b2)

    def ours():
        return fk.expert_ffn(x, weights, fk.route(indices, count), w1, b1, w2, b2)

    rivals = expert_rivals(x, weights, indices, w1, b1, w2, b2)
    flops = 4 * tokens * k * width * hidden
    active = size_of(w1, w2) * len(indices.unique()) / count
    traffic = active + 2 * size_of(x), 2 * active + size_of(w1, w2) + 5 * size_of(x)
    return Case(Contender("fused", ours, leaves), rivals, (flops, 3 * flops), traffic)


def expert_rivals(x, weights, indices, w1, b1, w2, b2):
    inputs, leaves = (x, weights, indices, w1, b1, w2, b2), (x, weights, w1, b1, w2, b2)
    capacity = _largest_count(indices)
    rivals = [Contender("published", lambda: baselines.experts_as_published(*inputs), leaves)]
    rivals += eager_and_compiled(
        "padded", baselines.experts_padded, *inputs, capacity, leaves=leaves
    )
    if x.is_cuda and x.dtype == torch.bfloat16 and w1.shape[1] % 8 == w1.shape[2] % 8 == 0:
        unbiased = {"leaves": (x, weights, w1, w2), "exact": False}
        grouped = baselines.experts_grouped
        rivals += eager_and_compiled("grouped", grouped, x, weights, indices, w1, w2, **unbiased)
    return rivals


def swiglu_experts(shape, dtype, device):
    """SwiGLU without biases, the only experts that Liger-Kernel's fused MoE has."""
    tokens, width, hidden, count, k = shape[:5]
    x, weights, indices = _routed_tokens(shape, dtype, device)
    w1 = leaf(count, 2 * hidden, width, dtype=dtype, device=device, scale=width**-0.5)
    w2 = leaf(count, width, hidden, dtype=dtype, device=device, scale=hidden**-0.5)
    leaves = (x, weights, w1, w2)

    def ours():
        plan = fk.route(indices, count)
        return fk.expert_ffn(x, weights, plan, w1, None, w2, None, activation="swiglu")

    def liger():
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        return LigerFusedMoEFunction.apply(x, w1, w2, indices.int(), weights)

    flops = 6 * tokens * k * width * hidden
    rivals = [Contender("Liger-Kernel", liger, leaves)]
    return Case(Contender("fused", ours, leaves), rivals, (flops, 3 * flops))


HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None


def grouped_linear(shape, dtype, device):
    tokens, width, hidden, count, k = shape[:5]
    plan = fk.route(_routed_tokens(shape, dtype, device)[2], count)
    like = {"dtype": dtype, "device": device}
    leaves = rows, weight, bias = (
        leaf(tokens * k, width, **like),
        leaf(count, hidden, width, **like, scale=width**-0.5),
        leaf(count, hidden, **like),
    )

    def loop():
        groups = zip(rows.split(plan.counts.tolist()), weight, bias, strict=True)
        return torch.cat([torch.nn.functional.linear(*group) for group in groups])

    ours = Contender("fused", lambda: fk.grouped_linear(*leaves, plan), leaves)
    flops = 2 * tokens * k * width * hidden
    return Case(ours, [Contender("published", loop, leaves)], (flops, 3 * flops))


def log_mixture(shape, dtype, device):
    _, weights, indices = _routed_tokens(shape, dtype, device)
    plan = fk.route(indices, shape[3])
    leaves = y, _ = leaf(plan.num_rows, shape[1], dtype=dtype, device=device), weights

    def plain(y, weights):
        return (y[plan.slots].float().softmax(-1) * weights[..., None]).sum(1).log()

    ours = Contender("fused", lambda: fk.combine_log_mixture(y, weights, plan), leaves)
    rivals = eager_and_compiled("published", plain, *leaves, leaves=leaves)
    return Case(ours, rivals, traffic=(size_of(y), 3 * size_of(y)))


def _routed_tokens(shape, dtype, device):
    tokens, width, _, experts, k, skew = (*shape, 0)[:6]
    logits = torch.randn(tokens, experts, device=device) + skew * torch.randn(
        experts, device=device
    )
    top, indices = logits.topk(k)
    return (
        leaf(tokens, width, dtype=dtype, device=device),
        top.softmax(-1).requires_grad_(),
        indices,
    )


def _largest_count(indices):
    """The padded rivals get, for free, the smallest capacity that drops nothing."""
    return indices.flatten().bincount().max().item()
