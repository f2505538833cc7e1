"""An exported FuseMoE serves any batch size and lengths."""

import functools

import pytest
import torch
from torch.export import Dim

import fusemoe_kernels as fk
from tests.export.exporting import Exported
from tests.support.marks import slow_except

CHANNELS = {"vitals": 3, "labs": 2, "age": 2}
CAPACITY = {"capacity_factor": 1.1, "overflow": "reroute", "priority": "score"}
OPTIONS = {
    "rerouted": CAPACITY | {"counts": True, "dropout": 0.3, "noisy": True, "modality_dropout": 0.5},
    "disjoint": {"router": "disjoint", "mixer": "attention", "pooling": "max", "gate": "gaussian"},
}
KINDS = slow_except(OPTIONS, "rerouted")


def batch(size, vitals, labs):
    """The first sample lacks its labs, the last its age, and masked cells hold NaN."""
    inputs = {}
    for name, length in (("vitals", vitals), ("labs", labs)):
        mask = torch.rand(size, length, CHANNELS[name]) < 0.6
        if name == "labs":
            mask[:1] = False
        values = torch.randn(mask.shape).masked_fill(~mask, torch.nan)
        inputs[name] = (values, torch.rand(size, length).masked_fill(~mask.any(2), torch.nan), mask)
    known = torch.ones(size, 2, dtype=torch.bool)
    known[-1:] = False
    return inputs | {"age": (torch.randn(size, 2), known)}


@functools.cache
def exported(kind):
    sizes = {"width": 8, "depth": 1, "embed_time": 4, "num_heads": 2, "num_queries": 3}
    model = fk.nn.FuseMoE(CHANNELS, 2, static=["age"], num_experts=4, **sizes, **OPTIONS[kind])
    model.blocks[0].moe.gate.centroids.data[:, 1] += 5  # idle, unless others overflow
    samples = Dim("batch")
    shapes = {name: ({0: samples, 1: Dim(name)},) * 3 for name in ("vitals", "labs")}
    return Exported(model, (batch(3, 5, 4),), (shapes | {"age": ({0: samples},) * 2},))


@pytest.mark.parametrize(
    "sizes", [(3, 5, 4), (1, 1, 1), (1, 9, 2), (17, 2, 30), (2, 6, 0), (1, 0, 0), (0, 2, 3)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_other_sizes(kind, sizes):
    exported(kind).assert_matches(batch(*sizes))


@pytest.mark.parametrize("length", [0, 1])
def test_a_masked_modality_stands_for_one_left_out(length):
    inputs = batch(4, 6, length)
    inputs["labs"][2].fill_(False)
    found, _ = exported("rerouted").run_onnx(inputs)
    del inputs["labs"]
    torch.testing.assert_close(found, exported("rerouted").model(inputs)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_the_program_holds_none_of_our_operators(kind):
    targets = {str(node.target) for node in exported(kind).program.graph.nodes}
    assert "aten.linear.default" in targets
    assert not [target for target in targets if "fusemoe" in target]
