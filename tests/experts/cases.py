"""Inputs for the expert operations."""

import torch

import fusemoe_kernels as fk

PARAMETERS = ("w1", "b1", "w2", "b2")


def random_plan(device, tokens, experts, k, **options):
    indices = torch.rand(tokens, experts).argsort(1)[:, :k]
    return fk.route(indices.to(device), experts, **options)


def plan_with_counts(device, counts, **options):
    """One choice for each token, in a random order."""
    indices = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return fk.route(indices[torch.randperm(len(indices)), None].to(device), len(counts), **options)


def leaf(plan, dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(plan.slots.device, dtype).requires_grad_()


def linear_inputs(plan, width, out, dtype=torch.float32, bias=True):
    """The keyword arguments of grouped_linear."""
    experts = len(plan.counts)
    return {
        "rows": leaf(plan, dtype, plan.num_rows, width),
        "weight": leaf(plan, dtype, experts, out, width, scale=max(width, 1) ** -0.5),
        "bias": leaf(plan, dtype, experts, out) if bias else None,
        "plan": plan,
    }


def ffn_inputs(plan, width, hidden, out, dtype=torch.float32, activation="gelu", bias=True):
    """The keyword arguments of expert_ffn."""
    experts, w1_rows = len(plan.counts), 2 * hidden if activation == "swiglu" else hidden
    return {
        "x": leaf(plan, dtype, len(plan.slots), width),
        "weights": leaf(plan, torch.promote_types(dtype, torch.float32), *plan.slots.shape),
        "plan": plan,
        "w1": leaf(plan, dtype, experts, w1_rows, width, scale=max(width, 1) ** -0.5),
        "b1": leaf(plan, dtype, experts, w1_rows) if bias else None,
        "w2": leaf(plan, dtype, experts, out, hidden, scale=max(hidden, 1) ** -0.5),
        "b2": leaf(plan, dtype, experts, out) if bias else None,
        "activation": activation,
    }


def results(function, inputs, grad=None):
    """The output and the gradients, by name. The dropout and the gradient fed back are seeded."""
    torch.manual_seed(1)
    out = function(**inputs)
    if grad is None:
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    leaves = {name: x for name, x in inputs.items() if getattr(x, "requires_grad", False)}
    grads = torch.autograd.grad(out, list(leaves.values()), grad)
    return {"output": out.detach(), **dict(zip(leaves, grads, strict=True))}


def under_autocast(function, dtype):
    """`function` under autocast, for assert_matches_reference. `narrowest` sets its tolerance."""

    def wrapped(narrowest, **inputs):
        with torch.autocast(inputs["plan"].slots.device.type, dtype):
            return function(**inputs)

    return wrapped


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
