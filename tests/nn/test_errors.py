import pytest
import torch

import fusemoe_kernels as fk
from tests.nn.cases import WIDTH, FixedGate, moe, multimodal, own_experts, small_model, stays

X = torch.zeros(2, 3, WIDTH)

MISTAKES = {
    "top_k must be at most 4, got 5": lambda: moe(top_k=5),
    "gate must be one of .*'kmeans'.* got 'cosine'": lambda: moe(gate="cosine"),
    "overflow must be one of": lambda: moe(overflow="wait"),
    "temperature must be positive": lambda: moe(temperature=0),
    r"min_share must be .*0.25\], got 0.3": lambda: moe(min_share=0.3),
    "no room for min_share": lambda: moe(min_share=0.25, capacity_factor=0.4),
    "balance must be one of": lambda: moe(balance={"z": 1}),
    "compares modalities that share a pool": lambda: moe(balance="entropy"),
    'needs a MultimodalMoE with router "joint"': lambda: multimodal(
        router="disjoint", balance="entropy"
    ),
    "noisy=True cannot change the module": lambda: moe(gate=FixedGate(4, 2), noisy=True),
    "same top_k, got 1 and 2": lambda: moe(gate=fk.nn.Gate(WIDTH, 4, 1)),
    "same number of experts, got 4 and 12": lambda: multimodal(
        router="disjoint", experts=fk.nn.Experts(WIDTH, 7, 4)
    ),
    "ExpertList.* got ModuleList": lambda: moe(experts=torch.nn.ModuleList()),
    "gate must have a router for each": lambda: multimodal(gate=FixedGate(4, 2)),
    r"gate must return indices \[6, 2\]": lambda: moe(gate=FixedGate(4, 1))(X),
    r"x must have shape \[..., 6\], got \[2, 3, 3\]": lambda: moe()(X[..., :3]),
    r"token_mask and x .* \[3, 2\] and \[2, 3\]": lambda: moe()(X, torch.ones(3, 2)),
    "already holds its mask": lambda: moe()(X, X[..., 0], routing=moe().decide(X)),
    "a slice for each router": lambda: fk.nn.Gate(WIDTH, 4, routers=3)(X),
    "num_experts must be a pair": lambda: fk.nn.HierarchicalMoE(WIDTH, 7, 4),
    "modalities must be a list of names, got str": lambda: fk.nn.MultimodalMoE("ab", WIDTH, 7, 4),
    "distinct names": lambda: fk.nn.MultimodalMoE(["a", "a"], WIDTH, 7, 4),
    "inputs must have keys among .* got 'd'": lambda: multimodal()({"d": X}),
    "token_mask must have keys among": lambda: multimodal()({"a": X}, {"A": X[..., 0]}),
    "inputs must hold at least one": lambda: small_model()({}),
    "inputs must be a dict by modality": lambda: multimodal()(X),
    "tasks must have keys among": lambda: fk.nn.MultiTaskMoE(["a"], WIDTH, 7, 4)(X, tasks=["b"]),
    "static must be one of": lambda: fk.nn.FuseMoE({"a": 1}, 1, static=["b"]),
    "names that a submodule can take": lambda: fk.nn.FuseMoE({"a.b": 1}, 1),
    "pooling must be one of .* got 'sum'": lambda: small_model(pooling="mean+sum"),
    r"inputs\['age'\] must be \(values \[B, C\], mask\), got 3": lambda: small_model()(
        {"age": stays()["labs"]}
    ),
    r"inputs\['labs'\]: .* channels, got 3 and 2": lambda: small_model()(
        {"labs": stays()["vitals"]}
    ),
    r"inputs\['age'\]: mask must have shape": lambda: small_model()(
        {"age": (torch.zeros(5, 4), torch.ones(4))}
    ),
    r"inputs\['age'\] and inputs\['vitals'\] .* batch size, got 1 and 5": lambda: small_model()(
        stays() | {"age": stays(1)["age"]}
    ),
    "with a bias_rate needs the dot-product gate": lambda: moe(score="sigmoid", bias_rate=0.1),
    "bias_rate must be finite": lambda: moe(bias_rate=-1),
    "expert_groups must divide the 4 experts": lambda: moe(expert_groups=3),
    "scale=2 cannot change the module": lambda: moe(gate=FixedGate(4, 2), scale=2),
    "same score, got sigmoid and softmax": lambda: multimodal(
        gate={
            name: fk.nn.Gate(WIDTH, 4, score="sigmoid" if name == "b" else "softmax")
            for name in "abc"
        }
    ),
    "takes its groups from num_experts": lambda: fk.nn.HierarchicalMoE(
        WIDTH, 7, (2, 2), top_groups=1
    ),
    "DenseFusion .* no score": lambda: fk.nn.DenseFusion(
        ["a", "b"], 3, 7, gate=fk.nn.Gate(6, 2, scale=2)
    ),
    "shared_gate=True needs shared experts": lambda: moe(shared_gate=True),
    "cannot copy the experts of ExpertList": lambda: moe(experts=own_experts(), shared_experts=1),
    "shared_experts must be an int, got bool": lambda: moe(shared_experts=True),
    "shared_experts and experts must have the same output shape": lambda: moe(
        shared_experts=torch.nn.Linear(WIDTH, 1)
    )(X),
    "depth must be at least 1": lambda: fk.nn.MLPGate(WIDTH, 4, depth=0),
    r"tokens of shape \(3, 6\) need experts of your own": lambda: fk.nn.MoE((3, WIDTH), 7, 4),
    r"x must have shape \[..., 6, 3\], got \[2, 3, 6\]": lambda: fk.nn.MoE(
        (WIDTH, 3), 0, 4, experts=own_experts()
    )(X),
    "expert 1 and expert 0 must have the same output shape": lambda: fk.nn.MoE(
        WIDTH, 0, 2, experts=fk.nn.ExpertList([torch.nn.Identity(), torch.nn.Linear(WIDTH, 1)])
    )(X),
    "x must be finite": lambda: fk.nn.Gate(WIDTH, 4).init_from_data(X / 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    ("dtype", "start", "length"),
    [
        (torch.bfloat16, 1.7e9, 172_800),
        (torch.float32, 1.7e9, 172_800),
        (torch.float32, 45_000, 1),
        (torch.float16, 0, 172_800),
        (torch.float16, 2000, 20),
    ],
)
def test_times_in_a_dtype_that_cannot_resolve_their_range(dtype, start, length):
    layer = fk.nn.MultiTimeAttention(2, 4, time_range=(start, start + length))
    values, times = torch.randn(1, 3, 2), start + length * torch.rand(1, 3, dtype=torch.float64)
    for name, call in (
        ("times", lambda: layer(values, times.to(dtype))),
        ("times", lambda: layer.attention_weights(times.to(dtype), None, 0)),
        ("query_times", lambda: layer(values, times, None, times.to(dtype))),
    ):
        with pytest.raises(ValueError, match=f"^{name} of dtype {dtype} cannot resolve time_range"):
            call()
    unit = fk.nn.MultiTimeAttention(2, 4)
    unit.load_state_dict(layer.state_dict())
    torch.testing.assert_close(layer(values, times), unit(values, (times - start) / length))
    assert not layer(values[:, :0], times[:, :0].to(dtype)).isnan().any()  # an absent modality
