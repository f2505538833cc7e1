"""Every operation and layer as a module, with inputs of any batch size n."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import relative_error
from tests.support.targets import CPU, HAS_GPU, TRITON

WIDTH, HIDDEN, EXPERTS, K = 12, 20, 5, 2


class Subject(NamedTuple):
    name: str
    build: Callable  # takes device= and dtype=
    inputs: Callable  # n -> float32 arguments on the CPU

    def __str__(self):
        return self.name

    def make(self, n=9, device="cpu", dtype=torch.float32):
        torch.manual_seed(0)
        return self.build().to(device, dtype), self.arguments(n, device, dtype)

    def arguments(self, n, device="cpu", dtype=torch.float32):
        return map_tensors(
            lambda x: x.to(device, dtype if x.requires_grad else None), self.inputs(n)
        )


class Operation(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def normal(*shape):
    return torch.randn(shape, requires_grad=True)


def attention_inputs(n):
    return (
        normal(1, 2, 6, 4),
        normal(n, 2, n + 2, 4),
        normal(n, n + 2, 3),
        torch.rand(n, n + 2, 3) < 0.5,
    )


def routed(n):
    """Gate weights and choices. The last expert is idle."""
    return (0.1 + torch.rand(n, K)).requires_grad_(), torch.rand(n, EXPERTS - 1).argsort()[:, :K]


def plan_for(indices):
    capacity = fk.expert_capacity(indices.shape[0], EXPERTS, K, 1.1)
    return fk.route(indices, EXPERTS, capacity=capacity, padded=True)


def mix_with(combine):
    def mix(x, weights, indices):
        plan = plan_for(indices)
        return combine(fk.dispatch(x, plan), weights, plan)

    return mix


def linear(x, weights, indices, weight, bias):
    plan = plan_for(indices)
    return fk.combine(fk.grouped_linear(fk.dispatch(x, plan), weight, bias, plan), weights, plan)


def ffn(x, weights, indices, *parameters):
    return fk.expert_ffn(x, weights, plan_for(indices), *parameters, dropout_p=0.25)


def ffn_inputs(width):
    def inputs(n):
        up, down = (EXPERTS, HIDDEN), (EXPERTS, width)
        return (
            normal(n, width),
            *routed(n),
            normal(*up, width),
            normal(*up),
            normal(*down, HIDDEN),
            normal(*down),
        )

    return inputs


def gate(x, centroids, noise, mask):
    return fk.topk_gate(x, centroids, K, noise=noise, token_mask=mask)


def select_and_balance(logits):
    gating = fk.topk_select(logits, K)
    return gating.weights, fk.balance_loss(gating)


def operation(name, function, inputs):
    return Subject(name, lambda **_: Operation(function), inputs)


def tokens(n):
    return normal(n, WIDTH), torch.arange(n) % 4 != 3


def modalities(n):
    return ({"vitals": normal(n, 3, WIDTH), "notes": normal(n, WIDTH)},)


def series(n):
    return normal(n, n + 2, 3), torch.rand(n, n + 2), torch.rand(n, n + 2, 3) < 0.5


def record(n):
    return ({"vitals": series(n), "age": (normal(n, 2), torch.rand(n, 2) < 0.6)},)


def layer(name, inputs, *arguments, **options):
    return Subject(
        name, functools.partial(getattr(fk.nn, name.split("-")[0]), *arguments, **options), inputs
    )


MOE, NAMES = (WIDTH, HIDDEN, EXPERTS), ["vitals", "notes"]
TIME = {"embed_time": 8, "num_heads": 2, "num_queries": 4, "counts": True}

OPERATIONS = [
    operation("attention", fk.mtand_attention, attention_inputs),
    operation(
        "attention-dropout", functools.partial(fk.mtand_attention, dropout_p=0.25), attention_inputs
    ),
    operation(
        "gate",
        gate,
        lambda n: (normal(n, WIDTH), normal(EXPERTS, WIDTH), normal(n, EXPERTS), tokens(n)[1]),
    ),
    operation("select-and-balance", select_and_balance, lambda n: (normal(n, EXPERTS),)),
    operation("combine", mix_with(fk.combine), lambda n: (normal(n, WIDTH), *routed(n))),
    operation(
        "log-mixture", mix_with(fk.combine_log_mixture), lambda n: (normal(n, WIDTH), *routed(n))
    ),
    operation("linear", linear, lambda n: ffn_inputs(WIDTH)(n)[:5]),
    operation("ffn", ffn, ffn_inputs(WIDTH)),
    operation("ffn-wide", ffn, ffn_inputs(260)),
]
MODEL = layer(
    "FuseMoE",
    record,
    {"vitals": 3, "labs": 4, "age": 2},
    2,
    static=["age"],
    width=WIDTH,
    depth=1,
    dropout=0.1,
    **TIME,
)
LAYERS = [
    layer("MultiTimeAttention", series, 3, WIDTH, dropout=0.1, **TIME),
    layer("Gate", tokens, WIDTH, EXPERTS, noisy=True, explore=0.2),
    layer("MoE", tokens, *MOE, dropout=0.1),
    layer(
        "MoE-reroute",
        tokens,
        *MOE,
        capacity_factor=1.0,
        overflow="reroute",
        priority="score",
        noisy=True,
    ),
    layer("HierarchicalMoE", tokens, WIDTH, HIDDEN, (2, 3)),
    layer("MultimodalMoE", modalities, NAMES, *MOE, router="disjoint", gate="mlp"),
    layer("MultiTaskMoE", tokens, ["mortality", "stay"], *MOE, gate="attention"),
    layer(
        "DenseFusion", lambda n: ({name: normal(n, WIDTH) for name in NAMES},), NAMES, WIDTH, HIDDEN
    ),
    MODEL,
]
SUBJECTS = OPERATIONS + LAYERS


def on_subjects(subjects=SUBJECTS, interpreted=True):
    """Each subject on each backend. The interpreter is slow, so it takes the operations alone."""
    has_triton = [s for s in subjects if s.name not in ("combine", "log-mixture")]
    if not HAS_GPU:
        has_triton = [s for s in has_triton if interpreted and s in OPERATIONS]
    pairs = [(s, t) for s in subjects for t in CPU] + [(s, t) for s in has_triton for t in TRITON]
    if HAS_GPU:
        pairs += [(s, CPU[0]._replace(device="cuda")) for s in subjects if s not in has_triton]
    return pytest.mark.parametrize(("subject", "target"), pairs, ids=str, indirect=["target"])


def map_tensors(function, tree):
    """Fresh leaves, which need a gradient where the old ones did."""
    return tree_map(lambda x: function(x).detach().requires_grad_(x.requires_grad), tree)


def floats_of(result):
    return [x for x in tree_leaves(result) if x.is_floating_point()]


def leaves_of(module, arguments):
    return [x for x in tree_leaves(arguments) if x.requires_grad] + list(module.parameters())


def weighted_sum(outputs):
    """A loss whose gradient differs from element to element, and takes no random numbers."""
    ramps = [torch.arange(x.numel(), device=x.device).view(x.shape) for x in outputs]
    return sum((x * (ramp % 7 - 2.5)).sum() for x, ramp in zip(outputs, ramps, strict=True))


def step(module, arguments, call=None, seed=1):
    """Outputs, then the gradients of inputs and parameters. None of them may be missing."""
    if seed is not None:
        torch.manual_seed(seed)
    outputs = floats_of((module if call is None else call)(*arguments))
    leaves = leaves_of(module, arguments)
    for leaf in leaves:
        leaf.grad = None
    weighted_sum(outputs).backward()
    return [x.detach() for x in outputs] + [leaf.grad for leaf in leaves]


def assert_same_bits(found, expected):
    assert all(x.isfinite().all() for x in expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_close(found, expected, tolerance=2e-5):
    """For two float32 routes through a whole layer, whose roundings differ."""
    errors = [relative_error(x, y) for x, y in zip(found, expected, strict=True)]
    assert max(errors) <= tolerance, errors
