"""Models, each rank's batches, and the one process that the ranks must match."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fusemoe_kernels as fk

WIDTH, HIDDEN = 6, 10
NAMES = ("a", "b")


class Stack(nn.Module):
    """Two layers, which may share one pool."""

    def __init__(self, experts=None, **options):
        super().__init__()
        self.first = fk.nn.MoE(WIDTH, HIDDEN, 4, experts=experts, **options)
        self.second = fk.nn.MoE(WIDTH, HIDDEN, 4, experts=experts)

    def forward(self, x, token_mask):
        y, first_loss = self.first(x, token_mask)
        z, second_loss = self.second(x + y, token_mask)
        return z, first_loss + second_loss


def fusemoe(**options):
    sizes = {"width": WIDTH, "embed_time": 4, "num_heads": 2, "num_queries": 3, "num_experts": 4}
    return fk.nn.FuseMoE({"a": 3, "b": 2, "age": 1}, 2, static=["age"], **sizes | options)


def moe(num_experts=4, **options):
    return fk.nn.MoE(WIDTH, HIDDEN, num_experts, **options)


MODELS = {
    "moe": moe,
    "capacity": lambda: moe(capacity_factor=0.8),
    "rerouted": lambda: moe(capacity_factor=1.0, overflow="reroute", priority="score"),
    "uneven": lambda: moe(7, activation="swiglu", bias=False, out_features=3),
    "uneven_capacity": lambda: moe(7, capacity_factor=1.0, top_k=3),
    "kmeans": lambda: Stack(gate="kmeans"),
    "deepseek": lambda: Stack(
        gate="softmax",
        score="sigmoid",
        bias_rate=0.05,
        expert_groups=2,
        top_groups=1,
        shared_experts=1,
        shared_gate=True,
    ),
    "hierarchical": lambda: fk.nn.HierarchicalMoE(WIDTH, HIDDEN, (2, 4)),
    "multitask": lambda: fk.nn.MultiTaskMoE(NAMES, WIDTH, HIDDEN, 4),
    "multimodal": lambda: fk.nn.MultimodalMoE(NAMES, WIDTH, HIDDEN, 4),
    "disjoint": lambda: fk.nn.MultimodalMoE(
        NAMES, WIDTH, HIDDEN, 3, router="disjoint", capacity_factor=1.0
    ),
    "dense": lambda: fk.nn.DenseFusion(NAMES, WIDTH, HIDDEN),
    "shared_pool": lambda: Stack(fk.nn.Experts(WIDTH, HIDDEN, 4), capacity_factor=1.0),
    "fusemoe": fusemoe,
    "fusemoe_checkpointed": lambda: fusemoe(checkpoint=True, capacity_factor=1.5),
}


def build(kind, seed=0):
    torch.manual_seed(seed)
    return MODELS[kind]()


def batch(model, rank, step, size=None):
    """Ranks differ in their number of samples, and in turn have one, none, or lack a modality."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    size = (9, 5, 0, 1, 12)[(rank + step) % 5] if size is None else size
    weight = next(model.parameters())

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(weight.device, weight.dtype)

    names = NAMES[:1] if (rank + step) % 3 == 1 else NAMES
    if isinstance(model, fk.nn.FuseMoE):
        inputs = {"age": (normal(size, 1), None)}
        for name in names:
            shape = (size, 4 + rank, model.modalities[name])
            inputs[name] = (normal(*shape), normal(*shape[:2]).sigmoid(), normal(*shape) > 0)
        return (inputs,)
    if isinstance(model, fk.nn.DenseFusion):
        return ({name: normal(size, WIDTH) for name in names},)
    if isinstance(model, fk.nn.MultimodalMoE) and not isinstance(model, fk.nn.MultiTaskMoE):
        return ({name: normal(size, 1 + i, WIDTH) for i, name in enumerate(names)},)
    return normal(size, WIDTH), normal(size) > -1


def run(model, arguments):
    """The flat outputs, and a loss that weighs each of them differently."""
    outputs, aux_loss = model(*arguments)
    parts = outputs.values() if isinstance(outputs, Mapping) else [outputs]
    flat = torch.cat([part.flatten() for part in parts])
    targets = torch.arange(len(flat), device=flat.device).cos()
    return flat, (flat - targets).square().sum() / 8 + aux_loss


def run_all_ranks(plain, step):
    """One process takes every rank's batch, and the mean loss. Returns this rank's outputs."""
    results = [run(plain, batch(plain, rank, step)) for rank in range(dist.get_world_size())]
    torch.stack([loss for _, loss in results]).mean().backward()
    return results[dist.get_rank()][0]


def unwrapped(model):
    return model.module if isinstance(model, DistributedDataParallel) else model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)


def assert_same_state(model, plain):
    state = {name: whole(tensor) for name, tensor in unwrapped(model).state_dict().items()}
    assert_close(state, dict(plain.state_dict()))


def assert_same_gradients(model, plain):
    assert_close(
        {name: whole(p.grad) for name, p in unwrapped(model).named_parameters()},
        {name: p.grad for name, p in plain.named_parameters()},
    )


def adam(parameters, **options):
    """The large eps keeps Adam from magnifying rounding errors, and from hiding a wrong scale."""
    return torch.optim.AdamW(parameters, lr=0.02, eps=0.01, **options)


def assert_trains_like(model, plain, optimizer=adam, steps=3):
    """Outputs, gradients, their norm and the weights, at each clipped step."""
    ours, theirs = optimizer(model.parameters()), optimizer(plain.parameters())
    for step in range(steps):
        ours.zero_grad()
        theirs.zero_grad()
        expected = run_all_ranks(plain, step)
        outputs, loss = run(model, batch(plain, dist.get_rank(), step))
        loss.backward()
        assert_close(outputs, expected)
        assert_same_gradients(model, plain)
        norm = fk.distributed.clip_grad_norm_(model.parameters(), 0.5)
        assert_close(norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
        ours.step()
        theirs.step()
        assert_same_state(model, plain)
    return ours, theirs
