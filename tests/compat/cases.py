"""Small originals, their stand-ins, and inputs for them."""

import functools
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fixtures.originals import fusemoe, mtan, tutorial
from fusemoe_kernels import compat
from fusemoe_kernels.accuracy import relative_error

ORIGINALS = {"mtan": mtan, "fusemoe": fusemoe, "tutorial": tutorial}
STAND_INS = {name: getattr(compat, name) for name in ORIGINALS}
KINDS = [
    "mtan",
    "attention",
    "joint",
    "permod",
    "disjoint",
    "hierarchical",
    "gate",
    "separated",
    "encoder",
]
MIXTURES = ["joint", "permod", "disjoint", "hierarchical"]
CONFIGS = {"vitals": {"input_dim": 3}, "labs": {"input_dim": 3, "output_dim": 5}}


@functools.cache
def golden():
    """What the research code gave, by "family/Class/case"."""
    return {
        f"{family}/{name}": case
        for family in ORIGINALS
        for name, case in torch.load(Path(__file__).parent / "golden" / f"{family}.pt").items()
    }


def make(kind, families=STAND_INS, **options):
    if kind in ("mtan", "attention"):
        return families["mtan" if kind == "mtan" else "fusemoe"].multiTimeAttention(3, 5, 8, 2)
    if kind == "gate":
        return families["tutorial"].LaplaceGating(8, 4, **options)
    if kind == "encoder":
        return families["tutorial"].IrregularTimeEncoder(3, 8, 5, 2)
    if kind == "separated":
        layer = families["tutorial"].SeparatedRouterMoELayer(8, 4, **options)
        for name in ("vitals", "labs"):
            layer.add_modal_router(name)
        return layer
    settings = {"num_experts": 6, "moe_input_size": 8, "moe_hidden_size": 5, "moe_output_size": 7}
    settings |= {"router_type": kind, "gating": "laplace", "num_modalities": 2, "top_k": 2}
    settings["dropout"] = 0.0
    family = families["fusemoe"]
    if kind != "hierarchical":
        return family.MoE(family.MoEConfig(**settings | options))
    settings |= {"num_experts": [3, 4], "top_k": [2, 2], "gating": ["laplace", "softmax"]}
    return family.HierarchicalMoE(family.MoEConfig(**settings | {"router_type": "joint"} | options))


def original(kind, **options):
    return make(kind, ORIGINALS, **options)


def pair(kind, **options):
    """An original and a stand-in with the same weights, routers included."""
    old, new = randomize_routers(original(kind, **options)), make(kind, **options)
    listed = {name: vars(old).get(name, []) for name in ("w_gate", "w_noise")}
    routers = {f"{name}.{m}": x for name in listed for m, x in enumerate(listed[name])}
    new.load_state_dict(old.state_dict() | routers)
    return old, new


def arguments(kind, batch=6):
    if kind in ("mtan", "attention"):
        query, key, value = torch.randn(1, 4, 8), torch.randn(batch, 9, 8), torch.randn(batch, 9, 3)
        return query, key, value, (torch.rand(batch, 9, 3) < 0.5).float(), None
    if kind == "gate":
        return (torch.randn(batch, 8),)
    if kind == "encoder":
        mask = torch.arange(9) < torch.randint(1, 9, (batch, 1))
        return torch.randn(batch, 9, 3), torch.rand(batch, 9, 1), mask
    if kind == "separated":
        return ({name: torch.randn(batch, 3, 8) for name in ("vitals", "labs")},)
    return ([torch.randn(batch, 4), torch.randn(batch, 4)],)


def modal_data():
    return {
        name: (*arguments("encoder"), torch.arange(6) % n > 0) for n, name in enumerate(CONFIGS, 2)
    }


def moved(tree, *to):
    """Floating tensors go to the device and dtype, others only to the device."""

    def move(x):
        if not torch.is_tensor(x):
            return x
        moved = x.detach().to(*to)
        kept = moved if x.is_floating_point() else x.to(moved.device)
        return kept.requires_grad_(x.requires_grad)

    return tree_map(move, tree)


def randomize_routers(layer):
    """They start at 0, where every gate looks alike."""
    for part in layer.modules():
        for weights in (part.w_gate, part.w_noise) if hasattr(part, "w_gate") else ():
            for weight in [weights] if torch.is_tensor(weights) else weights:
                torch.nn.init.normal_(weight)
    return layer


def seeded_call(layer, args, seed=1):
    torch.manual_seed(seed)
    return tree_leaves(layer(*args))


def gradients_by_key(layer):
    """One that is None, as an idle expert's is in the tutorial, counts as 0."""
    named = layer.named_parameters()
    return {key: torch.zeros_like(x) if x.grad is None else x.grad for key, x in named}


def assert_close(found, expected, tolerance=1e-5):
    found, expected = tree_leaves(found), tree_leaves(expected)
    assert len(found) == len(expected) > 0
    for a, b in zip(found, expected, strict=True):
        assert relative_error(a, b) <= tolerance
