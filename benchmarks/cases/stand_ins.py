"""The classes of fk.compat, beside modules written in the manner of the originals."""

import copy
import functools

import torch

import fusemoe_kernels as fk
from benchmarks import baselines
from benchmarks.case import Case, Contender, leaf
from benchmarks.cases.attention import JUDGED, assert_accurate
from fixtures.originals import fusemoe, tutorial
from fusemoe_kernels import compat

NOTES = {"notes": (8, 8, 48, 5, 8, 768, 0.8)}  # its mask is [B, Lk], and its values need gradients
ATTENTION = baselines.ATTENTION | NOTES
# name: (router, rows, modalities, width of each, hidden)
MIXTURES = {
    "paper, joint": ("joint", 2, 3, 6144, 512),
    "paper, permod": ("permod", 2, 3, 6144, 512),
}
# The same, and the number of calls whose gradients accumulate before the optimiser's step.
STEPS = {
    f"paper, {router}, {calls} accumulated": (router, 2, 3, 6144, 512, calls)
    for calls in (16, 1)
    for router in ("joint", "permod", "hierarchical")
}

# The original mixtures' gradients are small differences of long sums. Their autocast is float16.
GRADIENT_NOISE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.05}


def attention(shape, dtype, device, dropout=0.0):
    batch, heads, queries, keys, head_dim, channels, _ = shape
    _, _, values, mask = baselines.attention_inputs(shape, dtype, device)
    query, key = (
        leaf(*size, heads * head_dim, dtype=dtype, device=device)
        for size in [(1, queries), (batch, keys)]
    )
    leaves = [query, key]
    if shape in NOTES.values():
        mask, values = mask.any(2), leaf(batch, keys, channels, dtype=dtype, device=device)
        leaves.append(values)
    original = fusemoe.multiTimeAttention(channels, 128, heads * head_dim, heads).to(device, dtype)
    case = _case(
        original, lambda layer: layer(query, key, values, mask, dropout), leaves, dtype, not dropout
    )

    def verify():
        """In float64 the stand-in runs on the reference, which drops the same weights."""
        wide = compat.fusemoe.multiTimeAttention(channels, 128, heads * head_dim, heads)
        wide.to(device, torch.float64).load_state_dict(original.state_dict())
        q, k, v = inputs = [x.detach().double().requires_grad_() for x in (query, key, values)]
        exact = functools.partial(wide, q, k[:JUDGED], v[:JUDGED], mask[:JUDGED], dropout)
        assert_accurate(case.ours._replace(leaves=leaves), exact, inputs[: len(leaves)])

    case.tolerance, case.verify = 0, verify
    return case


def attention_with_dropout(shape, dtype, device):
    return attention(shape, dtype, device, 0.1)


def mixture(shape, dtype, device):
    """float32 weights, under float16 autocast for a 16-bit dtype, with gradients accumulating."""
    original, x = _paper_layer(shape, device)

    def call(layer):
        _seed(device)
        with torch.autocast(device, torch.float16, enabled=dtype != torch.float32):
            return layer(x)

    case = _case(original, call, x, dtype)
    case.accumulate = True
    return case


def mixture_step(shape, dtype, device):
    """Calls and backward passes, then a step of default Adam and `zero_grad`.

    The learning rate is 0, so that both sides keep the same weights. They share those, and Adam's
    moments, which halves the memory and leaves the peak to the gradients and the temporaries.
    """
    *sizes, calls = shape
    original, x = _paper_layer(sizes, device)
    ours = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
    assert fk.accelerate(ours).swapped
    first = torch.optim.Adam(ours.parameters(), lr=0)
    second = torch.optim.Adam(original.parameters(), lr=0)
    second.state = first.state

    def step(layer, optimizer, calls=calls):
        _seed(device)
        for _ in range(calls):
            with torch.autocast(device, torch.float16, enabled=dtype != torch.float32):
                y, aux = layer(x)
            (y.mean() + aux).backward()
        optimizer.step()
        optimizer.zero_grad()
        return y.detach()

    step(ours, first, 1)  # which allocates the moments
    # The hierarchical stand-in draws other noise.
    published = Contender(
        "published", lambda: step(original, second), (), shape[0] != "hierarchical"
    )
    fused = Contender("fused", lambda: step(ours, first))
    return Case(fused, [published], tolerance=GRADIENT_NOISE[dtype])


def _paper_layer(shape, device):
    router, rows, modalities, width, hidden = shape
    size = modalities * width
    config = fusemoe.MoEConfig(
        16, size, hidden, size, router, gating="laplace", num_modalities=modalities, dropout=0.0
    )
    if router == "hierarchical":
        config.num_experts, config.top_k, config.gating = (4, 4), (2, 2), ("laplace", "laplace")
    with torch.device(device):
        layer = (fusemoe.HierarchicalMoE if router == "hierarchical" else fusemoe.MoE)(config)
    return layer, [leaf(rows, width, dtype=torch.float32, device=device) for _ in range(modalities)]


def _seed(device):
    """Both sides draw the same noise, and so use the same experts."""
    generator = torch.cuda.default_generators[0] if device == "cuda" else torch.default_generator
    generator.manual_seed(0)


def separated_routers(shape, dtype, device):
    """The tutorial's layer, on three modalities of 16 steps."""
    tokens, width, _, experts, k = shape
    original = tutorial.SeparatedRouterMoELayer(width, experts, top_k=k)
    inputs = {name: leaf(tokens // 48, 16, width, dtype=dtype, device=device) for name in "abc"}
    for name in inputs:
        original.add_modal_router(name)
    # Its distances are rounded to the dtype, so in 16 bits it chooses other experts.
    exact = dtype == torch.float32
    case = _case(
        original.to(device, dtype), lambda layer: layer(inputs), list(inputs.values()), dtype, exact
    )
    case.tolerance = 0.05
    return case


def _case(original, call, inputs, dtype, exact=True):
    holder = torch.nn.ModuleList([copy.deepcopy(original)])
    fk.accelerate(holder)
    (ours,) = holder
    assert type(ours).__module__.startswith("fusemoe_kernels"), "accelerate left the layer alone"
    return Case(
        Contender("fused", lambda: call(ours), [*inputs, *ours.parameters()]),
        [Contender("published", lambda: call(original), [*inputs, *original.parameters()], exact)],
        tolerance=GRADIENT_NOISE[dtype],
    )
