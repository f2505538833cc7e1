"""Small layers of every kind, inputs for them, and a plain mixture to compare with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fusemoe_kernels as fk

WIDTH = 6
NAMES = ("a", "b", "c")
CHANNELS = {"vitals": 3, "labs": 2, "age": 4}


class FixedGate(torch.nn.Module):
    """A user's gate: a token's first features are its logits."""

    def __init__(self, num_experts, top_k):
        super().__init__()
        self.num_experts, self.top_k = num_experts, top_k

    def forward(self, x, token_mask):
        return fk.topk_select(x[:, : self.num_experts], self.top_k, token_mask=token_mask)


def padded_tokens(*shape):
    """Tokens with NaN under their mask."""
    mask = torch.rand(shape) < 0.7
    return torch.randn(*shape, WIDTH).masked_fill(~mask[..., None], torch.nan), mask


def tokens(batch=5, length=4):
    return padded_tokens(batch, length)


def modalities(batch=5, length=4):
    """Unequal lengths, one without a mask, and "b" left out."""
    x, mask = padded_tokens(batch, length)
    return {"c": torch.randn(batch, 2, WIDTH), "a": x}, {"a": mask}


def features(batch=5, length=4):
    x, present = padded_tokens(batch)
    return {"c": torch.randn(batch, WIDTH), "a": x}, {"a": present}


def series(batch, length, channels):
    mask = torch.rand(batch, length, channels) < 0.5
    mask[:1] = False
    values = torch.randn(mask.shape).masked_fill(~mask, torch.nan)
    return values, torch.rand(batch, length), mask


def stays(batch=5, length=4):
    known = torch.rand(batch, 4) < 0.7
    age = torch.randn(batch, 4).masked_fill(~known, torch.nan), known
    return {"vitals": series(batch, length, 3), "labs": series(batch, length + 2, 2), "age": age}


def stays_without_labs(batch=5, length=4):
    return ({name: x for name, x in stays(batch, length).items() if name != "labs"},)


def small_model(**options):
    sizes = dict(width=8, depth=1, num_experts=3, num_queries=3, embed_time=4, num_heads=2)
    return fk.nn.FuseMoE(CHANNELS, 2, static=["age"], **sizes | options)


def moe(**options):
    return fk.nn.MoE(WIDTH, 7, 4, **options)


def multimodal(**options):
    return fk.nn.MultimodalMoE(NAMES, WIDTH, 7, 4, **options)


def own_experts(count=4):
    def deep():
        linear = torch.nn.Linear
        return torch.nn.Sequential(linear(WIDTH, 3), torch.nn.Tanh(), linear(3, WIDTH))

    return fk.nn.ExpertList(
        deep() if e % 2 else torch.nn.Linear(WIDTH, WIDTH) for e in range(count)
    )


class Case(NamedTuple):
    build: Callable
    inputs: Callable


RANDOM = dict(noisy=True, explore=0.3, dropout=0.2)
CROWDED = dict(capacity_factor=0.9, overflow="reroute", priority="score", min_share=0.2)
DEEPSEEK = dict(score="sigmoid", scale=2.5, bias_rate=0.01, expert_groups=2, top_groups=1)
CASES = {
    "moe": Case(moe, tokens),
    "everything": Case(lambda: moe(**RANDOM, **CROWDED, balance={"cv2": 1, "cv": 2}), tokens),
    "mlp": Case(lambda: multimodal(gate="mlp", noisy=True, balance="entropy"), modalities),
    "deepseek": Case(
        lambda: multimodal(
            gate="softmax", **DEEPSEEK, **RANDOM, **CROWDED, shared_experts=2, shared_gate=True
        ),
        modalities,
    ),
    "attention": Case(lambda: multimodal(gate="attention", balance="switch"), modalities),
    "kmeans": Case(lambda: multimodal(gate="kmeans"), modalities),
    "joint": Case(
        lambda: multimodal(router="joint", noisy=True, balance={"cv2": 1, "entropy": 1}), modalities
    ),
    "disjoint": Case(lambda: multimodal(router="disjoint", **RANDOM, **CROWDED), modalities),
    "gate_dict": Case(
        lambda: multimodal(gate={name: fk.nn.MLPGate(WIDTH, 4, noisy=True) for name in NAMES}),
        modalities,
    ),
    "own_experts": Case(lambda: moe(experts=own_experts(), capacity_factor=1.0), tokens),
    "shared_layer": Case(lambda: moe(experts=fk.nn.SharedLayerExperts(WIDTH, 7, 4)), tokens),
    "hierarchical": Case(
        lambda: fk.nn.HierarchicalMoE(WIDTH, 7, (2, 2), (1, 2), **RANDOM, **CROWDED), tokens
    ),
    "tasks": Case(lambda: fk.nn.MultiTaskMoE(NAMES, WIDTH, 7, 4, balance="usage"), tokens),
    "dense": Case(lambda: fk.nn.DenseFusion(NAMES, WIDTH, 7, noisy=True, balance="cv2"), features),
    "missing": Case(
        lambda: fk.nn.MissingModalities(NAMES, WIDTH, dropout=0.3, penalty=1), features
    ),
    "model": Case(lambda: small_model(counts=True), stays_without_labs),
    "model_options": Case(
        lambda: small_model(mixer="attention", pooling="max", modality_dropout=0.3, **RANDOM),
        lambda *sizes: (stays(*sizes),),
    ),
}


def total(result):
    """A scalar in which each element of the result has a weight of its own."""
    return sum(
        (x.flatten().float() * torch.arange(x.numel(), device=x.device).cos()).sum()
        for x in tree_leaves(result)
    )


def step(layer, inputs, call=None):
    """The result and every parameter's gradient, from a fixed seed."""
    torch.manual_seed(1)
    layer.zero_grad()
    result = (layer if call is None else call)(*inputs)
    total(result).backward()
    return result, {name: parameter.grad for name, parameter in layer.named_parameters()}


def run_expert(experts, e, x):
    return F.linear(F.gelu(F.linear(x, experts.w1[e], experts.b1[e])), experts.w2[e], experts.b2[e])


def mixture(expert, x, weights, indices):
    """Token by token, with `expert(e, token)`."""
    return torch.stack(
        [
            sum((w * expert(e, token) for w, e in zip(ws, es, strict=True) if e >= 0), 0 * token)
            for token, ws, es in zip(x, weights, indices.tolist(), strict=True)
        ]
    )


def expected_output(experts, x, weights, indices):
    return mixture(lambda e, token: run_expert(experts, e, token), x, weights, indices)
