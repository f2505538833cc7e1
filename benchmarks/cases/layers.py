"""The layers and the whole model, beside the same weights on the baselines."""

import copy
import dataclasses
import functools

import torch

import fusemoe_kernels as fk
from benchmarks import baselines
from benchmarks.case import Case, Contender, eager_and_compiled, leaf
from benchmarks.cases.attention import JUDGED, assert_accurate, can_store_scores, distrust_ratios
from benchmarks.plain_layers import PlainAttention, PlainMoE, formulations, plain_model
from fusemoe_kernels import demo

# name: (channels, steps with padding, mean steps, share of a step's cells), as in PhysioNet 2012
ICU_SERIES = {"vitals": (12, 110, 59, 0.5), "labs": (18, 14, 6, 0.39), "gases": (7, 50, 17, 0.31)}
# name: (batch, changes to the training recipe)
MODELS = {
    "physionet": (64, {}),
    "default sizes": (
        64,
        {"width": 128, "hidden": 256, "depth": 2, "num_experts": 8, "num_queries": 48}
        | {"num_heads": 8, "embed_time": 64},
    ),
}


def time_attention(shape, dtype, device):
    batch, heads, queries, keys, head_dim, channels, _ = shape
    _, _, values, mask = baselines.attention_inputs(shape, dtype, device)
    inputs = values, torch.rand(batch, keys, device=device), mask
    sizes = {"embed_time": heads * head_dim, "num_heads": heads, "num_queries": queries}
    layer = fk.nn.MultiTimeAttention(channels, 128, **sizes, device=device, dtype=dtype)
    leaves = list(layer.parameters())
    published = PlainAttention(layer, baselines.attention_as_published)
    fast = PlainAttention(layer, baselines.attention_two_matmuls)
    rivals = eager_and_compiled("two matmuls", fast, *inputs, leaves=leaves)
    if can_store_scores(shape):
        rivals.insert(0, Contender("published", lambda: published(*inputs), leaves))
    rivals = distrust_ratios(rivals, dtype)
    ours = Contender("fused", lambda: layer(*inputs), leaves)

    def verify():
        wide = copy.deepcopy(layer).double()
        first = values[:JUDGED].double(), inputs[1][:JUDGED].double(), mask[:JUDGED]
        exact, first_terms = (
            functools.partial(PlainAttention(wide, attend), *first)
            for attend in (baselines.attention_two_matmuls, _with_constant_denominators)
        )
        assert_accurate(ours, exact, list(wide.parameters()), first_terms)

    return Case(ours, rivals, verify=verify)


def _with_constant_denominators(q, k, v, mask):
    weights = (q @ k.mT * q.shape[-1] ** -0.5).exp()
    bottom = weights.detach() @ mask[:, None].to(v.dtype)
    return (weights @ v[:, None] / bottom.clamp_min(1e-30)).transpose(1, 2)


def moe(shape, dtype, device):
    tokens, width, hidden, experts, k = shape[:5]
    layer = fk.nn.MoE(width, hidden, experts, k, device=device, dtype=dtype)
    x = leaf(tokens, width, dtype=dtype, device=device)
    leaves, rivals = [x, *layer.parameters()], []
    for name, (_, choose, formulation) in formulations(dtype, device).items():
        plain = PlainMoE(layer, choose, formulation)
        # In 16 bits the matmul gate's rounded products choose other experts.
        exact = name == "published" or dtype == torch.float32
        both = eager_and_compiled(name, plain, x, leaves=leaves, exact=exact)
        rivals += both[:1] if formulation == "published" else both
    flops = 4 * tokens * k * width * hidden
    return Case(
        Contender("fused", lambda: layer(x), leaves), rivals, (flops, 3 * flops), tolerance=0.05
    )


def training_step(shape, dtype, device, step_class=demo.TrainingStep, compiled=False):
    """Loss, gradients, clipping, AdamW and weight averaging; 16-bit dtypes through autocast.

    The learning rate is 0, so that all sides keep the same weights. The baselines have no dropout.
    """
    model, recipe, inputs = _icu_model(shape, device)
    labels = (torch.rand(shape[0], device=device) < 0.14).float()

    def stepper(model):
        step = step_class(model, recipe)
        return lambda: step(inputs, labels)

    return _model_case(model, stepper, dtype, device, compiled)


def compiled_step(shape, dtype, device):
    """Our model under torch.compile too."""
    return training_step(shape, dtype, device, compiled=True)


def graphed_step(shape, dtype, device):
    """Everyone under a CUDA graph, except those who wait for the GPU and so cannot be captured."""
    case = training_step(shape, dtype, device, demo.GraphedStep)
    case.rivals = [rival for rival in case.rivals if rival.name not in ("published", "looped")]
    return case


def prediction(shape, dtype, device, compiled=False):
    model, _, inputs = _icu_model((1, shape[1]), device)
    return _model_case(model.eval(), lambda own: lambda: own(inputs)[0], dtype, device, compiled)


def compiled_prediction(shape, dtype, device):
    return prediction(shape, dtype, device, compiled=True)


def _model_case(model, runner, dtype, device, compiled):
    def contender(name, model, exact=True):
        cast = torch.autocast(device, dtype, enabled=dtype != torch.float32, cache_enabled=False)
        return Contender(name, cast(runner(model)), exact=exact)

    rivals = []
    for name, parts in formulations(dtype, device).items():
        rivals.append(contender(name, plain_model(model, *parts), name != "grouped"))
        if parts[2] != "published":
            plain = plain_model(model, *parts)
            rivals.append(contender(f"{name}, compiled", plain, name != "grouped"))
            rivals[-1].forward()  # finds the capacity, which waits for the device
            plain.compile(dynamic=False)
    if compiled:
        model.compile(dynamic=False)
    return Case(contender("fused", model), distrust_ratios(rivals, dtype), tolerance=1e-3)


def _icu_model(shape, device):
    batch, changes = shape
    recipe = dataclasses.replace(
        demo.Recipe(), lr=0.0, dropout=0.0, modality_dropout=0.0, **changes
    )
    inputs = {"descriptors": (torch.randn(batch, 8), torch.rand(batch, 8) < 0.9)}
    for name, (channels, steps, mean_steps, share) in ICU_SERIES.items():
        real = torch.arange(steps) < mean_steps * (0.3 * torch.randn(batch, 1)).exp()
        mask = (torch.rand(batch, steps, channels) < share) & real[..., None]
        inputs[name] = torch.randn(mask.shape) * mask, torch.rand(batch, steps).sort()[0], mask
    channels = {name: fields[0].shape[-1] for name, fields in inputs.items()}
    inputs = {name: tuple(x.to(device) for x in fields) for name, fields in inputs.items()}
    model = demo.build_model(channels, ["descriptors"], recipe, device=device)
    return model, recipe, demo.with_magnitudes(inputs)
