"""Running buffers move with their own model's training, and nothing else."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusemoe_kernels as fk
from fusemoe_kernels.nn.gates.running import running_gates
from tests.nn.cases import (
    NAMES,
    WIDTH,
    features,
    modalities,
    moe,
    multimodal,
    own_experts,
    small_model,
    stays,
    tokens,
    total,
)
from tests.nn.test_gates import blobs


class Assembled(nn.Module):
    """A user's layer, which tells the gate nothing of itself."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = fk.nn.KMeansGate(WIDTH, 4), fk.nn.Experts(WIDTH, 7, 4)

    def forward(self, x):
        gating = self.gate(x)
        return self.experts(x, gating.weights, fk.route(gating.indices, 4))


MODELS = {
    "moe": (lambda: moe(gate="kmeans"), tokens),
    "bias": (lambda: moe(bias_rate=0.1), tokens),
    "both": (lambda: moe(gate="kmeans", bias_rate=0.1), tokens),
    "assembled": (Assembled, lambda: (torch.randn(9, WIDTH),)),
    "by_name": (
        lambda: multimodal(gate={name: fk.nn.KMeansGate(WIDTH, 4) for name in NAMES}),
        lambda: ({name: modalities()[0]["c"] for name in NAMES},),
    ),
    "hierarchical": (lambda: fk.nn.HierarchicalMoE(WIDTH, 7, (2, 2), gate="kmeans"), tokens),
    "dense": (lambda: fk.nn.DenseFusion(NAMES, WIDTH, 7, gate="kmeans"), features),
    "shared": (
        lambda: small_model(depth=2, gate=fk.nn.KMeansGate(8, 3, routers=3), checkpoint=True),
        lambda: (stays(),),
    ),
}


def moved_by(action, model):
    buffers = [buffer for gate in running_gates(model) for buffer in gate.buffers()]
    before = [buffer.clone() for buffer in buffers]
    action()
    return {not torch.equal(*pair) for pair in zip(buffers, before, strict=True)}


@pytest.mark.parametrize("name", MODELS)
def test_only_its_own_optimiser_moves_it_and_only_unfrozen(name):
    build, inputs = MODELS[name]
    original = build()
    for model in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), original):
        assert model.state_dict().keys() == original.state_dict().keys()
        twin = build()
        own, stranger = (torch.optim.SGD(each.parameters(), 0.0) for each in (model, twin))
        total(model(*inputs())).backward()
        assert moved_by(stranger.step, model) == {False}
        assert moved_by(own.step, model) == {True}
        assert moved_by(own.step, model) == {False}
        model.requires_grad_(False)(*inputs())
        assert moved_by(own.step, model) == {False}
        model.requires_grad_(True)
        assert moved_by(own.step, model) == {False}


def test_an_optimiser_of_flat_buffers_is_its_own():
    layer = moe(gate="kmeans")
    flat = nn.utils.parameters_to_vector(layer.parameters()).detach()
    nn.utils.vector_to_parameters(flat, layer.parameters())
    layer(*tokens())
    assert moved_by(torch.optim.SGD([flat]).step, layer) == {True}


def test_it_trains_beside_a_frozen_expert():
    layer = moe(gate="kmeans", experts=own_experts())
    layer.experts[0].requires_grad_(False)
    layer(*tokens())
    assert moved_by(torch.optim.SGD(layer.parameters()).step, layer) == {True}


def test_running_means_move_once_at_each_optimiser_step():
    layer = moe(gate=fk.nn.KMeansGate(WIDTH, 4, momentum=0.25))
    optimizer = torch.optim.AdamW(layer.parameters())
    centres, x = blobs()
    start = centres + 1
    layer.gate.centroids.copy_(start)
    x = x[torch.arange(300) % 4 < 3]  # the last cluster is empty
    for part in x.split(100):
        layer(part)
    layer.eval()(x + 1)
    assert_close(layer.gate.centroids, start)
    expected = start.lerp(torch.cat([x.view(-1, 3, WIDTH).mean(0), start[3:]]), 0.25)
    for _ in range(2):
        optimizer.step()
        assert_close(layer.gate.centroids, expected)
    assert list(layer.gate.parameters()) == []


def test_running_means_survive_an_overflow():
    gate = fk.nn.KMeansGate(WIDTH, 4)
    gate(torch.full((3, WIDTH), torch.inf))
    gate.update()
    assert gate.centroids.isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_running_means_under_checkpointing(reentrant):
    plain = moe(gate="kmeans")
    twin, results = copy.deepcopy(plain), []
    first, second = (torch.randn(30, WIDTH, requires_grad=True) for _ in range(2))
    for layer, call in (
        (plain, plain),
        (twin, lambda x: checkpoint(twin, x, use_reentrant=reentrant)),
    ):
        first.grad = None
        (total(call(first)) + total(layer(second))).backward()
        counts = layer.gate.pending["centroids"][:, -1].clone()
        layer.gate.update()
        results.append((first.grad, layer.experts.w1.grad, counts, layer.gate.centroids))
    assert_close(*results)


def test_it_may_be_updated_before_the_backward_pass():
    layer, x = moe(gate="kmeans"), torch.randn(30, WIDTH, requires_grad=True)
    expected = torch.autograd.grad(total(layer(x)), x)
    loss = total(layer(x))
    layer.gate.update()
    assert_close(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["argument", "cast", "assigned"])
def test_small_steps_add_up_in_a_16_bit_model(way, narrow):
    gate = fk.nn.KMeansGate(1, 1, 1, momentum=0.001, dtype=narrow if way == "argument" else None)
    gate.centroids.fill_(2)
    if way == "cast":
        gate.to(narrow)
    if way == "assigned":
        gate.load_state_dict({"centroids": gate.centroids.to(narrow)}, assign=True)
    for _ in range(20):
        gate(torch.full((3, 1), 2.5, dtype=narrow))
        gate.update()
    assert_close(gate.centroids, torch.tensor([[2.5 - 0.5 * 0.999**20]]))
    exact = gate.centroids.clone()
    assert torch.equal(gate.to(narrow).centroids, exact)


def test_a_state_goes_between_a_layers_gate_and_a_lone_one():
    inside, lone = moe(gate="kmeans").gate, fk.nn.KMeansGate(WIDTH, 4, device="meta")
    lone.load_state_dict(inside.state_dict(), assign=True)
    inside.load_state_dict(lone.state_dict())
    lone(torch.randn(9, WIDTH))
    assert moved_by(torch.optim.SGD(lone.parameters()).step, lone) == {True}


def test_nothing_keeps_a_model_or_its_optimiser_alive():
    layer = moe(gate="kmeans")
    optimizer = torch.optim.SGD(layer.parameters())
    optimizer.step()
    references = [weakref.ref(own) for own in (layer, layer.gate, optimizer)]
    del layer, optimizer
    gc.collect(0)
    assert [reference() for reference in references] == [None] * 3
