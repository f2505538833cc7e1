"""What a swap keeps."""

import copy
import pickle
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

from fixtures.originals import fusemoe as original_fusemoe
from fixtures.originals import tutorial as original_tutorial
from fusemoe_kernels.compat import accelerate, fusemoe
from tests.compat.cases import (
    CONFIGS,
    KINDS,
    MIXTURES,
    arguments,
    assert_close,
    gradients_by_key,
    make,
    modal_data,
    moved,
    original,
    randomize_routers,
    seeded_call,
)
from tests.support.marks import slow_except


def every_kind():
    return nn.ModuleDict({kind: original(kind) for kind in KINDS})


@pytest.mark.filterwarnings("ignore:this checkpoint has no")
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_that_is_the_whole_model_becomes_its_stand_in(kind):
    layer, args = randomize_routers(original(kind)), arguments(kind)
    state, expected = copy.deepcopy(layer.state_dict()), seeded_call(layer, args)
    report = accelerate(layer)
    assert type(layer) is type(make(kind)) and "" in report.swapped and not report.left_alone
    assert_close([layer.state_dict()[key] for key in state], list(state.values()), 0)
    if kind == "hierarchical":  # whose noise is drawn for other rows
        twin = make(kind)
        twin.load_state_dict(state, strict=False)
        expected = seeded_call(twin, args)
    assert_close(seeded_call(layer, args), expected)
    assert_close(seeded_call(pickle.loads(pickle.dumps(layer)), args), expected)
    assert [n for n, _ in layer.named_parameters()] == [n for n, _ in make(kind).named_parameters()]


@pytest.mark.parametrize("kind", KINDS)
def test_annotations_may_name_what_only_a_type_checker_imports(kind, monkeypatch):
    def annotated(x: ImportedForTypeCheckers):  # noqa: F821
        pass

    layer = original(kind)
    monkeypatch.setattr(type(layer).forward, "__annotate__", annotated.__annotate__)
    assert "" in accelerate(layer).swapped


@pytest.mark.parametrize(
    "hidden_act", slow_except(original_fusemoe.ACTIVATIONS, "gelu_new", "gelu_10")
)
def test_every_activation_is_recognised(hidden_act):
    layer, args = original("joint", hidden_act=hidden_act), arguments("joint")
    expected = seeded_call(layer, args)
    assert accelerate(layer).swapped
    assert_close(seeded_call(layer, args), expected)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("joint", {"gating": "softmax", "top_k": 6, "dropout": 0.3}),
        ("joint", {"gating": "gaussian", "moe_input_size": 3000, "moe_output_size": 3000}),
        ("permod", {"top_k": 1, "num_modalities": 3, "moe_hidden_size": 40}),
        ("disjoint", {"noisy_gating": False, "num_experts": 7, "disjoint_top_k": 3}),
        ("hierarchical", {"top_k": [3, 4], "gating": ["gaussian", "laplace"]}),
        pytest.param(
            "hierarchical", {"top_k": [1, 1], "num_experts": [40, 2]}, marks=pytest.mark.slow
        ),
        ("gate", {"temperature": 0.01, "use_l2": True}),
        ("hierarchical", {"moe_input_size": 32, "moe_output_size": 3}),
        ("hierarchical", {"moe_input_size": 1, "num_modalities": 1}),
        ("joint", {"moe_output_size": 1}),
        ("gate", {"temperature": 50}),
        ("separated", {"top_k": 1}),
    ],
)
def test_other_settings_are_swapped_and_kept(kind, options):
    layer = original(kind, **options)
    assert not accelerate(layer).left_alone
    assert layer.extra_repr() == make(kind, **options).extra_repr()


def test_the_report_says_what_will_change():
    model = nn.ModuleList([original("permod"), original("permod"), original("joint", dropout=0.1)])
    report = accelerate(model)
    first, second, joint = ("\n".join(lines) for lines in report.differences.values())
    assert first == second and "routers now train" in first and "routers now" not in joint
    assert "noise stops in .eval()" in joint and "it no longer has clean_logits, route" in joint
    assert "dropout" in joint and "dropout" not in first
    assert "What changes in 0 and 1 more like it:\n  - its routers now train" in str(report)


def test_the_report_and_a_second_call():
    model = nn.ModuleDict({"encoder": nn.Sequential(original("mtan")), "moe": original("permod")})
    model.moe.experts[1].dropout.p = 0.5
    lines = str(accelerate(model)).splitlines()
    assert lines[:3] == [
        "Swapped (1):",
        "  encoder.0: compat.mtan.multiTimeAttention",
        "Left alone (1):",
    ]
    assert lines[3].startswith("  moe: its experts differ")
    assert "Found no class" in str(accelerate(nn.Linear(2, 2)))

    model = nn.ModuleList([original("attention"), original("permod")])
    first, before = accelerate(model), list(model.parameters())
    second = accelerate(model)
    assert not second.swapped and second.left_alone == dict.fromkeys(
        first.swapped, "it is a stand-in already"
    )
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize(
    "to",
    [
        *slow_except([torch.float64, torch.bfloat16, "meta"], torch.bfloat16),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_device_and_dtype_reach_the_routers_too(to):
    model = every_kind().to(to)
    assert not accelerate(model).left_alone
    like = torch.zeros(1).to(to)
    assert {(x.device, x.dtype) for x in model.state_dict().values()} == {(like.device, like.dtype)}
    if to != "meta":
        for kind, layer in model.items():
            assert seeded_call(layer, moved(arguments(kind), to))[0].isfinite().all()


@pytest.mark.parametrize("training", slow_except([False, True], False))
def test_mode_is_kept(training):
    model = every_kind().train(training)
    assert not accelerate(model).left_alone
    assert {part.training for part in model.modules()} == {training}


def test_dropout_left_on_in_eval_is_kept():
    layer = original("permod", dropout=0.2).eval()
    for expert in layer.experts:
        expert.dropout.train()
    assert accelerate(layer).swapped
    args = (*arguments("permod"), False)
    assert not layer.training and not torch.equal(layer(*args)[0], layer(*args)[0])


def test_frozen_parameters_stay_frozen():
    model = every_kind().requires_grad_(False)
    assert not accelerate(model).left_alone
    assert not any(parameter.requires_grad for parameter in model.parameters())

    layer = original("joint")
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name == "w_noise" or name.endswith("bias"))
    assert accelerate(layer).swapped
    trained = [name for name, parameter in layer.named_parameters() if parameter.requires_grad]
    assert trained == ["w_noise", *(f"experts.{e}.fc{i}.bias" for e in range(6) for i in (1, 2))]


def test_tied_layers_and_parameters_stay_tied():
    shared, other = original("joint"), original("joint")
    other.w_gate = shared.w_gate
    model = nn.ModuleList([shared, shared, other, original("mtan"), original("mtan")])
    model[4].linears[0] = model[3].linears[1]
    assert list(accelerate(model).swapped) == ["0", "2", "3", "4"]
    assert model[0] is model[1] is shared and isinstance(shared, fusemoe.MoE)
    assert other.w_gate is shared.w_gate and model[4].linears[0] is model[3].linears[1]


def test_accumulated_gradients_are_kept():
    layer = original("disjoint")
    layer(*arguments("disjoint"))[0].sum().backward()
    expected = {key: p.grad for key, p in layer.named_parameters()}
    accelerate(layer)
    assert_close([gradients_by_key(layer)[key] for key in expected], list(expected.values()), 0)
    assert layer.w_noise[1].grad is None  # which no zero_grad had ever reached


@pytest.mark.parametrize("kind", ["mtan", "joint", "separated"])
def test_hooks_and_attributes_on_a_layer_are_kept_and_see_no_probe(kind):
    layer, args, calls = original(kind), arguments(kind), []
    layer.tag = "mine"
    layer.register_forward_pre_hook(lambda module, _: calls.append(module))
    handle = layer.register_forward_hook(lambda _, args, out: 2 * tree_leaves(out)[0])
    expected = seeded_call(layer, args)
    assert "" in accelerate(layer).swapped
    assert_close(seeded_call(layer, args), expected)
    assert calls == [layer, layer] and layer.tag == "mine"
    handle.remove()
    assert_close(2 * seeded_call(layer, args)[0], expected)


def test_attention_keeps_pruned_parametrised_and_wrapped_projections():
    layer, args = original("attention"), arguments("attention")
    prune.l1_unstructured(layer.linears[0], "weight", 0.5)
    parametrizations.weight_norm(layer.linears[1])
    layer.linears[2] = nn.Sequential(layer.linears[2], nn.Tanh())
    expected = layer(*args)
    assert accelerate(layer).swapped
    assert_close(layer(*args), expected)


def test_the_tutorials_model_keeps_its_numbers():
    model, data = original_tutorial.FuseMoEForClassification(CONFIGS, 8, 2).eval(), modal_data()
    expected = model(data)
    report = accelerate(model)
    assert list(report.left_alone) == ["", "multimodal_encoder"] and len(report.swapped) == 6
    assert_close(model(data), expected)


def test_random_states_and_settings_are_undisturbed():
    class multiTimeAttention(original_fusemoe.multiTimeAttention):
        def forward(self, query, key, value, mask=None, dropout=0.1):
            jitter = random.random() + numpy.random.rand() + torch.rand(1)
            return super().forward(query, key, value, mask, dropout) + jitter

    def states():
        drawn = numpy.random.get_state()
        rng = torch.get_rng_state().tolist(), random.getstate(), drawn[1].tolist(), drawn[2]
        return rng, torch.backends.mkldnn.enabled, torch.get_default_dtype()

    model = nn.ModuleDict({"joint": original("joint"), "jittered": multiTimeAttention(3)})
    before = states()
    assert list(accelerate(model).left_alone) == ["jittered"]
    assert states() == before
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "context",
    slow_except(
        [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")], torch.inference_mode
    ),
)
def test_inside_another_mode(context):
    model = nn.ModuleDict({kind: original(kind) for kind in MIXTURES[1:]})
    with context():
        assert not accelerate(model).left_alone
    sum(layer(*arguments(kind))[0].sum() for kind, layer in model.items()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_not_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        accelerate([original("joint")])
