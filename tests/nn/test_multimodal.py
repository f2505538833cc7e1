import pytest
import torch
from torch.testing import assert_close

import fusemoe_kernels as fk
from tests.nn.cases import NAMES, WIDTH, FixedGate, moe, multimodal, padded_tokens

ROUTERS = ["joint", "permod", "disjoint"]


def unequal(lengths=(9, 2, 5)):
    pairs = {name: padded_tokens(3, n) for name, n in zip(NAMES, lengths, strict=True)}
    return tuple({name: pair[i] for name, pair in pairs.items()} for i in range(2))


def alone(layer, g, **options):
    """The MoE that modality g sees."""
    single, state = moe(**options), layer.state_dict()
    if layer.router != "joint":
        state["gate.centroids"] = state["gate.centroids"][g]
    if layer.router == "disjoint":
        state = {key: x.chunk(3)[g] if "experts" in key else x for key, x in state.items()}
    single.load_state_dict(state)
    return single


@pytest.mark.parametrize("lengths", [(9, 2, 5), (4, 4, 4), (3, 0, 3)])
@pytest.mark.parametrize("router", ROUTERS)
def test_routers_equal_a_loop_and_launch_like_one_layer(router, lengths, launches):
    layer, (inputs, masks) = multimodal(router=router), unequal(lengths)
    outputs, aux_loss = layer(inputs, masks)
    together, losses = launches.copy(), []
    for g, name in enumerate(NAMES):
        launches.clear()
        y, loss = alone(layer, g)(inputs[name], masks[name])
        assert_close(outputs[name], y)
        losses.append(loss)
    assert together == launches
    if router == "joint":
        losses = [alone(layer, 0)(*(torch.cat(list(x.values()), 1) for x in (inputs, masks)))[1]]
    assert_close(aux_loss, sum(losses))


@pytest.mark.parametrize("router", ROUTERS)
def test_order_absence_and_stacking_change_nothing(router):
    layer, (inputs, masks) = multimodal(router=router), unequal((4, 4, 4))
    outputs, aux_loss = layer(inputs, masks)
    stacked = layer(*(torch.stack(list(x.values())) for x in (inputs, masks)))
    assert_close(stacked, (torch.stack(list(outputs.values())), aux_loss))
    assert_close(layer(inputs, routing=layer.decide(inputs, masks))[0], outputs)
    fewer, _ = layer({"c": inputs["c"], "a": inputs["a"]}, masks)
    assert list(fewer) == ["c", "a"]
    assert_close(fewer, {name: outputs[name] for name in "ac"})


@pytest.mark.parametrize("lengths", [(20, 2, 7), (8, 8, 8)])
@pytest.mark.parametrize(
    "options",
    [
        dict(capacity_factor=0.7),
        dict(capacity_factor=0.7, overflow="reroute", priority="score", min_share=0.25),
    ],
)
def test_each_disjoint_pool_has_its_own_capacity(lengths, options):
    layer, (inputs, masks) = multimodal(router="disjoint", **options), unequal(lengths)
    outputs, _ = layer(inputs, masks)
    for g, name in enumerate(NAMES):
        assert_close(outputs[name], alone(layer, g, **options)(inputs[name], masks[name])[0])


def test_a_shared_capacity_counts_no_padding():
    layer = multimodal(capacity_factor=0.5)
    inputs = {"a": torch.randn(200, WIDTH), "b": torch.randn(8, WIDTH)}
    assert layer.decide(inputs).plan.counts.max() == fk.expert_capacity(208, 4, 2, 0.5)


@pytest.mark.parametrize("router", ["joint", "permod"])
def test_entropy_loss(router):
    layer = multimodal(router=router, balance="entropy", balance_coef=1)
    inputs, masks = unequal()
    del inputs["b"]
    inputs["c"] = inputs["c"] + 2
    means = torch.stack(
        [
            alone(layer, NAMES.index(name)).gate(x[masks[name]]).logits.softmax(1).mean(0)
            for name, x in inputs.items()
        ]
    )
    expected = torch.special.entr(means).sum(1).mean() - torch.special.entr(means.mean(0)).sum()
    assert expected < -1e-3
    assert_close(layer(inputs, masks)[1], expected)


def test_a_gate_of_ones_own_for_each_modality():
    gates = {"c": FixedGate(4, 2), "a": fk.nn.MLPGate(WIDTH, 4), "b": fk.nn.Gate(WIDTH, 4)}
    layer, (inputs, masks) = multimodal(gate=gates), unequal()
    outputs, _ = layer(inputs, masks)
    for name, gate in gates.items():
        single = moe(gate=gate, experts=layer.experts)
        assert_close(outputs[name], single(inputs[name], masks[name])[0])


def test_tasks_route_apart_over_one_pool():
    layer, (x, mask) = fk.nn.MultiTaskMoE(NAMES, WIDTH, 7, 4), padded_tokens(3, 5)
    outputs, _ = layer(x, mask)
    assert_close(outputs, {name: alone(layer, g)(x, mask)[0] for g, name in enumerate(NAMES)})
    one, aux_loss = layer(x, mask, tasks=["b"])
    assert_close(one, {"b": outputs["b"]})
    assert_close(layer(x, tasks=["b"], routing=layer.decide(x, mask, tasks=["b"]))[0], one)
    (one["b"].sum() + aux_loss).backward()
    assert layer.gate.centroids.grad.flatten(1).any(1).tolist() == [False, True, False]
