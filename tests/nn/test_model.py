import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusemoe_kernels as fk
from tests.nn.cases import FixedGate, small_model, stays, step


def rows(inputs, index):
    return {name: tuple(x[index] for x in given) for name, given in inputs.items()}


@pytest.mark.parametrize("mixer", ["cross", "time", "attention"])
def test_a_sample_depends_neither_on_its_batch_nor_on_padding(mixer):
    model, inputs = small_model(mixer=mixer, counts=True, min_share=0.3).eval(), stays()
    one = rows(inputs, slice(2, 3))
    values, times, mask = one["labs"]
    nan = dict(value=torch.nan)
    one["labs"] = (
        F.pad(values, (0, 0, 0, 3), **nan),
        F.pad(times, (0, 3), **nan),
        F.pad(mask, (0, 0, 0, 3)),
    )
    assert_close(model(one)[0], model(inputs)[0][2:3])


@pytest.mark.parametrize("name", ["labs", "age"])
def test_every_way_of_missing_a_modality_agrees(name):
    model, inputs = small_model(counts=True), stays()
    *given, mask = inputs.pop(name)
    result, grads = step(model, (inputs,))
    assert_close(model(inputs | {name: (*given, torch.zeros_like(mask))}), result)
    if name == "labs":
        assert_close(model(inputs | {name: (given[0][:, :0], given[1][:, :0], None)}), result)
    assert not any(grad.any() for key, grad in grads.items() if f"encoders.{name}" in key)
    assert grads["missing.embeddings"][list(model.modalities).index(name)].any()


def test_static_values_of_another_dtype_may_come_alone():
    model, (values, mask) = small_model(), stays()["age"]
    assert_close(model({"age": (values.double(), mask)}), model({"age": (values, mask)}))


@pytest.mark.parametrize("modality_dropout", [0, 0.5])
def test_a_hook_on_the_missing_modalities_is_called_and_changes_nothing(modality_dropout):
    model, calls = small_model(modality_dropout=modality_dropout, missing_penalty=0.1), []
    inputs = (stays(),)
    expected = step(model, inputs)
    model.missing.register_forward_hook(lambda *_: calls.append(1))
    assert_close(step(model, inputs), expected)
    assert calls == [1]


@pytest.mark.parametrize("mixer", ["cross", "time", "attention"])
def test_a_static_model_has_one_query_and_loads_weights_of_48(mixer):
    def build(**options):
        sizes = dict(width=8, num_heads=2, mixer=mixer)
        return fk.nn.FuseMoE({"a": 2, "b": 3}, 1, static=["a", "b"], **sizes, **options)

    inputs = {"a": (torch.randn(5, 2), None), "b": (torch.randn(5, 3), torch.rand(5) < 0.5)}
    model, saved = build(), build(num_queries=48)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert model.decide(inputs)[0].plan.slots.shape[0] == 2 * 5
    assert fk.nn.FuseMoE({"a": 2, "b": 3}, 1, static=["a"], depth=0).num_queries == 48
    model(inputs)[0].sum().backward()
    model.load_state_dict(saved.state_dict())
    assert_close(model(inputs), saved(inputs), rtol=0, atol=0)

    optimizer.zero_grad()
    model(inputs)[0].sum().backward()
    optimizer.step()
    for own, before in zip(*(m.blocks[0].mixer.parameters() for m in (model, saved)), strict=True):
        assert not torch.equal(own, before)
    with pytest.raises(RuntimeError, match="size mismatch"):
        build(num_queries=1).load_state_dict(saved.state_dict())


def test_pooling_and_the_head():
    model, inputs, seen = small_model(pooling="max+mean+last"), stays(), []
    model.blocks[-1].register_forward_hook(lambda _, __, result: seen.append(result[0]))
    features, aux_loss = model.encode(inputs)
    x = seen[0].permute(2, 0, 1, 3)  # [B, M, Lq, width]
    assert_close(features, torch.cat([x.amax(2), x.mean(2), x[:, :, -1]], 2).flatten(1))
    assert_close(model(inputs), (model.head(features), aux_loss))


@pytest.mark.parametrize(
    ("mixer", "fuses"), [("time", False), ("cross", True), ("attention", True)]
)
def test_which_mixers_let_modalities_meet(mixer, fuses):
    model, inputs = small_model(mixer=mixer), stays()
    without_age = {name: inputs[name] for name in ("vitals", "labs")}
    vitals = [model.encode(x)[0][:, :16] for x in (inputs, without_age)]
    assert torch.allclose(*vitals) != fuses


def test_it_learns_a_label_that_needs_two_modalities():
    signs = torch.randint(2, (2, 64)) * 2.0 - 1
    values = signs[0, :, None, None] + 0.3 * torch.randn(64, 5, 1)
    inputs = {"a": (values, torch.rand(64, 5), None), "s": (signs[1, :, None].double(), None)}
    labels = (signs[0] == signs[1]).long()
    sizes = dict(width=16, depth=1, num_queries=2, embed_time=4, num_heads=1)
    model = fk.nn.FuseMoE({"a": 1, "s": 1}, 2, static=["s"], **sizes)
    optimizer = torch.optim.AdamW(fk.nn.parameter_groups(model, 0.02))
    for _ in range(40):
        optimizer.zero_grad()
        outputs, aux_loss = model(inputs)
        (F.cross_entropy(outputs, labels) + aux_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
    assert torch.equal(model(inputs)[0].argmax(1), labels)


def test_the_checkpoint_option_recomputes_the_same(launches):
    model, inputs = small_model(depth=2, dropout=0.3, noisy=True, explore=0.2), (stays(),)
    expected, plain_launches = step(model, inputs), len(launches)
    model.checkpoint = True
    assert_close(step(model, inputs), expected, rtol=0, atol=0)
    assert len(launches) > 2 * plain_launches


def test_accumulated_gradients_equal_one_large_batch():
    model, inputs = small_model(), stays(6)
    twin = copy.deepcopy(model)
    model(inputs)[0].square().sum().backward()
    for part in (slice(0, 2), slice(2, 6)):
        twin(rows(inputs, part))[0].square().sum().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


def test_parameter_groups_hold_each_trained_parameter_once():
    own = FixedGate(3, 2)
    own.scale = torch.nn.Parameter(torch.ones(1))
    model = torch.nn.ModuleList(
        [small_model(noisy=True), small_model(depth=2, router="joint", gate=own), fk.nn.Gate(2, 2)]
    )
    model[0].head.requires_grad_(False)
    rest, gates = fk.nn.parameter_groups(model, 0.5)
    names = {p: name for name, p in model.named_parameters() if p.requires_grad}
    assert [names[p] for p in gates["params"]] == [
        "0.blocks.0.moe.gate.noise_weight",
        "0.blocks.0.moe.gate.centroids",
        "1.blocks.0.moe.gate.scale",
        "2.centroids",
    ]
    assert sorted(names[p] for p in rest["params"] + gates["params"]) == sorted(names.values())
    assert (rest["lr"], gates["lr"]) == (0.5, 0.05)


def test_init_from_data_fits_every_part_and_leaves_no_trace():
    model, inputs = small_model(depth=2, dropout=0.5), stays(30)
    model.blocks[0].eval()
    modes = [module.training for module in model.modules()]
    fk.nn.init_from_data(model, inputs)
    assert [module.training for module in model.modules()] == modes
    assert not any(module._forward_pre_hooks for module in model.modules())
    encoded = model.encoders["labs"](*inputs["labs"])[inputs["labs"][2].flatten(1).any(1)]
    assert_close(model.missing.embeddings[1], encoded.mean((0, 1)))

    gate, seen = model.blocks[1].moe.gate, []
    gate.register_forward_hook(lambda _, x, gating: seen.extend([x[0], gating.indices[..., 0]]))
    model.eval()(inputs)
    x, nearest = seen
    assert_close(gate.centroids[0], torch.stack([x[0, nearest[0] == e].mean(0) for e in range(3)]))


def test_every_option_of_the_parts_is_a_keyword():
    def options(layer):
        return set(inspect.signature(layer).parameters)

    parts = options(fk.nn.MoE) | options(fk.nn.MultiTimeAttention) | options(fk.nn.Experts)
    assert parts - options(fk.nn.FuseMoE) == {"channels", "out_features"}


def test_state_dict_keys_stay():
    keys = [key for key in small_model().state_dict() if "vitals" not in key and "labs" not in key]
    block = """mixer_norm.weight mixer_norm.bias mixer.weight moe_norm.weight moe_norm.bias
        moe._extra_state
        moe.gate.centroids moe.experts.w1 moe.experts.b1 moe.experts.w2 moe.experts.b2"""
    assert keys == [
        "_extra_state",
        "encoders.age.output.weight",
        "encoders.age.output.bias",
        "missing.embeddings",
        "missing._extra_state",
        *(f"blocks.0.{key}" for key in block.split()),
        "head.weight",
        "head.bias",
    ]
    assert "kind='laplace'" in repr(small_model())


def test_a_stream_reuses_the_routing_of_every_block(launches):
    model, inputs = small_model(depth=2).eval(), stays()
    expected, routing = model(inputs), model.decide(inputs)
    launches.clear()
    assert_close(model(inputs, routing=routing), expected)
    assert ("plan_routes", "native") not in launches


@pytest.mark.parametrize("probability", [0.02, 0.3, 1.0])
def test_dropout_is_unbiased_and_independent(probability):
    y = small_model(dropout=probability).dropout(torch.ones(20000, 7))
    assert_close((y == 0).float().mean(0), torch.full((7,), probability), atol=0.012, rtol=0)
    if probability < 1:
        assert y.max() == pytest.approx(1 / (1 - probability), rel=1e-4)
        assert_close(y.T.corrcoef(), torch.eye(7), atol=0.03, rtol=0)
