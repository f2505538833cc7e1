"""The expert block of a transformers model, on our backend and on two of its own."""

import copy
import importlib.util

import torch

from benchmarks.case import Case, Contender, leaf, size_of

HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None
# name: (width, hidden, experts, k), of OLMoE-1B-7B and Granite 3 1B-A400M
MODELS = {"Granite": (1024, 512, 32, 8), "OLMoE": (2048, 1024, 64, 8)}
TOKENS = 512  # in training and prefill


def without_eager(shape, dtype, device):
    """Its backward pass fills a gradient as large as all the experts, once for each of them."""
    return experts(shape, dtype, device, ["grouped_mm"])


def experts(shape, dtype, device, rivals=("eager", "grouped_mm")):
    """Both families have the same block. The rivals share its weights."""
    from transformers import OlmoeConfig
    from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

    from fusemoe_kernels.compat.transformers import NAME

    tokens, width, hidden, count, k = shape
    like = {"dtype": dtype, "device": device}
    config = OlmoeConfig(hidden_size=width, intermediate_size=hidden, num_experts=count)
    with torch.device("meta"):
        block = OlmoeExperts(config)
    for name, empty in list(block.named_parameters()):
        # Drawing each expert's own numbers would take longer than the benchmark.
        drawn = torch.randn(empty.shape[1:], **like) * empty.shape[2] ** -0.5
        weight = torch.stack([drawn.roll(e, 0) for e in range(count)])
        setattr(block, name, torch.nn.Parameter(weight))
    x = leaf(tokens, width, **like)
    weights, indices = torch.randn(tokens, count, device=device).softmax(1).topk(k)
    weights = weights.to(dtype).requires_grad_()
    # A model reads all its other layers between two tokens, so one finds its experts in no cache.
    # Here each call decodes several tokens in turn, which between them use every expert.
    turns = (
        [(indices + k * turn) % count for turn in range(count // k)] if tokens == 1 else [indices]
    )

    def contender(name, implementation):
        twin = copy.copy(block)
        twin.config = copy.copy(config)
        twin.config._experts_implementation = implementation
        leaves = (x, weights, *block.parameters())
        return Contender(name, lambda: tuple(twin(x, own, weights) for own in turns), leaves)

    flops = 6 * len(turns) * tokens * k * width * hidden
    stored = size_of(*block.parameters())
    active = stored * sum(len(own.unique()) for own in turns) / count
    return Case(
        contender("fused", NAME),
        [contender(name, name) for name in rivals],
        (flops, 3 * flops),
        (active, 2 * active + stored),
    )
