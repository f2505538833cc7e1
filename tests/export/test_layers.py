"""Every layer and gate exports, with a dynamic number of tokens."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fusemoe_kernels as fk
from tests.export.exporting import Exported, assert_close
from tests.support.marks import slow_except

WIDTH, HIDDEN, NAMES = 6, 10, ("a", "b")
GATES = ("laplace", "laplace_l1", "gaussian", "softmax", "mlp", "attention", "kmeans")


class Each(nn.ModuleDict):
    """Several modules on the same input, in one export."""

    def forward(self, *arguments):
        return [module(*arguments) for module in self.values()]


def moe(num_experts=3, **options):
    return fk.nn.MoE(WIDTH, HIDDEN, num_experts, **options)


def with_idle_expert(layer):
    layer.gate.centroids.data[1] += 100
    return layer


def tokens(count):
    """The first tokens are equal, so that their priorities tie, and masked ones hold NaN."""
    x, mask = torch.randn(count, WIDTH), torch.rand(count) < 0.8
    x[: count // 2] = x[:1]
    return x.masked_fill(~mask[:, None], torch.nan), mask


def assert_exports(model, counts=(1, 2, 7, 40)):
    exported = Exported(model, tokens(5), {"arguments": ({0: Dim("tokens")},) * 2})
    for count in counts:
        exported.assert_matches(*tokens(count))
    x, mask = tokens(3)
    exported.assert_matches(x, torch.zeros_like(mask))


def test_every_gate():
    gates = Each({kind: moe(5, gate=kind, temperature=0.7).gate for kind in GATES})
    gates["laplace"].centroids.data[3] = gates["laplace"].centroids.data[1]  # ties
    assert_exports(gates)


LAYERS = {
    "top1_idle": lambda: with_idle_expert(moe(top_k=1, activation="swiglu", bias=False)),
    "dropping": lambda: moe(capacity_factor=0.7, activation="gelu_tanh", balance="usage"),
    "by_score": lambda: moe(capacity_factor=0.7, priority="score", activation="relu", balance="cv"),
    "rerouted": lambda: moe(
        4, capacity_factor=1.1, overflow="reroute", activation="silu", balance="switch"
    ),
    "hierarchical": lambda: fk.nn.HierarchicalMoE(WIDTH, HIDDEN, (2, 2), (1, 2)),
    "multitask": lambda: fk.nn.MultiTaskMoE(NAMES, WIDTH, HIDDEN, 3, balance="entropy"),
    "shared_layer": lambda: moe(experts=fk.nn.SharedLayerExperts(WIDTH, HIDDEN, 3)),
    "listed": lambda: moe(experts=fk.nn.ExpertList(nn.Linear(WIDTH, 2) for _ in range(3))),
    "listed_capacity": lambda: moe(
        experts=fk.nn.ExpertList(nn.Linear(WIDTH, 2) for _ in range(3)), capacity_factor=1.0
    ),
}


@pytest.mark.parametrize("kind", slow_except(LAYERS, "top1_idle"))
def test_layers_over_one_stream(kind):
    assert_exports(Each({kind: LAYERS[kind]()}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"router": "permod"},
        {"router": "joint", "balance": "entropy"},
        {"router": "disjoint", "capacity_factor": 1.0},
    ],
    ids=lambda options: options["router"],
)
def test_modalities_of_different_lengths(options):
    def inputs(*counts):
        return {name: torch.randn(count, WIDTH) for name, count in zip(NAMES, counts, strict=True)}

    layer = fk.nn.MultimodalMoE(NAMES, WIDTH, HIDDEN, 3, **options)
    exported = Exported(layer, (inputs(4, 4),), ({name: {0: Dim(name)} for name in NAMES},))
    for counts in ((1, 1), (9, 2), (3, 20), (5, 0)):
        exported.assert_matches(inputs(*counts))


@pytest.mark.slow
def test_dense_fusion():
    def inputs(count):
        features = {name: torch.randn(count, WIDTH) for name in NAMES}
        return features, {name: torch.rand(count) < 0.6 for name in NAMES}

    batch = Dim("batch")
    shapes = {name: {0: batch} for name in NAMES}
    exported = Exported(fk.nn.DenseFusion(NAMES, WIDTH, HIDDEN), inputs(4), (shapes, shapes))
    for count in (1, 20):
        exported.assert_matches(*inputs(count))


@pytest.mark.slow
def test_attention_at_given_timestamps():
    def inputs(batch, keys, queries):
        mask = (torch.rand(batch, keys) < 0.7).float()
        times, asked = (start + torch.randint(100, shape) for shape in ((batch, keys), (queries,)))
        return torch.randn(batch, keys, 3), times, mask, asked

    start = 1_700_000_063  # float32 would round it by 63
    options = {"embed_time": 4, "num_heads": 2, "time_range": (start, start + 100)}
    layer = fk.nn.MultiTimeAttention(3, WIDTH, **options)
    series = {0: Dim("batch"), 1: Dim("keys")}
    exported = Exported(layer, inputs(3, 4, 5), (series, series, series, {0: Dim("queries")}))
    for sizes in ((1, 1, 1), (6, 11, 2), (2, 0, 3)):
        exported.assert_matches(*inputs(*sizes))


class LogMixture(nn.Module):
    def forward(self, x, mask):
        gating = fk.topk_select(x, 2, token_mask=mask)
        plan = fk.route(gating.indices, WIDTH, capacity=3, padded=True)
        return plan, fk.combine_log_mixture(fk.dispatch(x, plan), gating.weights, plan)


def test_operations():
    assert_exports(Each({"mixture": LogMixture()}))


@pytest.mark.slow
def test_strict_export_and_onnx_straight_from_the_model():
    layer, shapes = moe(capacity_factor=0.7).eval(), ({0: Dim("tokens")},) * 2
    strict = torch.export.export(layer, tokens(5), dynamic_shapes=shapes, strict=True).module()
    direct = torch.onnx.export(layer, tokens(5), dynamic_shapes=shapes, verbose=False)
    arguments = tokens(12)
    for served in (strict, direct):
        assert_close(served(*arguments), layer(*arguments))
