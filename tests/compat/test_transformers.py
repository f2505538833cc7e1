"""The backend for Hugging Face transformers, against its `eager` one on tiny random models."""

import copy
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from tests.support.marks import slow_except
from tests.support.targets import CPU, TRITON, on_targets

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
SIZES |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 24)
SIZES |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 6)
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.2}
ONE_GROUP = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FUSED, APART = "ffn_forward", "gather_rows"
# model type: (an operator that its experts must run, its settings)
FAMILIES = {
    "mixtral": (FUSED, {}),
    "olmoe": (FUSED, {}),
    "granitemoe": (FUSED, {}),
    "qwen2_moe": (FUSED, {"shared_expert_intermediate_size": 16}),
    "qwen3_moe": (FUSED, {}),
    "phimoe": (FUSED, {"router_jitter_noise": 0.0}),
    "glm4_moe": (FUSED, ONE_GROUP),
    "deepseek_v3": (FUSED, ONE_GROUP | LATENT | {"v_head_dim": 8}),
    # Transposed, interleaved and biased, with a gate of its own that clamps.
    "gpt_oss": (APART, {"swiglu_limit": 1.0}),
    "aria_text": (APART, {"moe_num_experts": 6}),  # transposed
    "beam": (APART, ONE_GROUP | {"mlp_layer_types": ["dense", "sparse"]}),  # its own gate
    "gemma4_text": (  # a GELU gate
        APART,
        {"enable_moe_block": True, "top_k_experts": 2, "vocab_size_per_layer_input": 64},
    ),
    "nemotron_h": (  # no gate half
        APART,
        {
            "layers_block_type": ["full_attention", "moe"],
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
    "ergo": (  # no gate half, transposed, and a norm for each expert
        APART,
        {"first_dense_intermediate_size": 16, "shared_intermediate_size": 16},
    ),
}


@pytest.fixture(scope="module", autouse=True)
def transformers():
    """Not imported at the top, where every worker would pay for it while collecting."""
    module = pytest.importorskip("transformers")
    importlib.import_module("fusemoe_kernels.compat.transformers")
    return module


def tiny(family, implementation=None, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family][1] | options)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for parameter in model.parameters():  # biases start at 0 and norms at 1, which hides mistakes
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def on_eager(model):
    twin = copy.deepcopy(model)
    twin.set_experts_implementation("eager")
    return twin


def experts_of(model):
    return {name: part for name, part in model.named_modules() if hasattr(part, "has_gate")}


def model_results(model, tokens):
    output = model(tokens, labels=tokens)
    names, leaves = zip(*[x for x in model.named_parameters() if x[1].requires_grad], strict=True)
    grads = torch.autograd.grad(output.loss, leaves, materialize_grads=True)
    by_name = {name: grad.flatten() for name, grad in zip(names, grads, strict=True)}
    return {
        "logits": output.logits,
        "all gradients": torch.cat(list(by_name.values())),
        **{name: grad for name, grad in by_name.items() if ".experts." in name},
    }


def assert_as_exact_as_eager(found, eager, exact, dtype=torch.float32):
    for name in exact:
        allowed = max(TOLERANCES[dtype], 2 * relative_error(eager[name], exact[name]))
        assert relative_error(found[name], exact[name]) <= allowed, name


def assert_model_matches_eager(model, eager):
    tokens = torch.randint(2, 64, (2, 9))
    runs = [model_results(m, tokens) for m in (model, eager, copy.deepcopy(eager).double())]
    assert_as_exact_as_eager(*runs)


@pytest.mark.parametrize("family", slow_except(FAMILIES, "mixtral", "gpt_oss", "ergo"))
def test_logits_gradients_and_generated_tokens(family, launches):
    model = tiny(family)
    eager, parameters = on_eager(model), list(model.parameters())
    report = fk.accelerate(model)
    assert list(report.swapped) == list(experts_of(model)) != [] and not report.left_alone
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_model_matches_eager(model, eager)
    assert (FAMILIES[family][0], "native") in launches

    launches.clear()
    prompt = torch.randint(2, 64, (2, 3))
    found, expected = (
        m.generate(prompt, max_new_tokens=5, do_sample=False) for m in (model, eager)
    )
    assert found.shape == (2, 8) and torch.equal(found, expected)
    assert launches.count(("plan_routes", "native")) == 5 * len(report.swapped)


def block_results(experts, implementation, inputs, dtype=None, autocast=None, call=None):
    """Of a copy of the block, in `dtype`. `inputs` ends with the output's gradient."""
    experts = copy.deepcopy(experts).to(dtype)
    experts.config._experts_implementation = implementation
    x, indices, weights, grad = (t.to(dtype) if t.is_floating_point() else t for t in inputs)
    leaves = {"x": x.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        out = (call or (lambda module: module))(experts)(leaves["x"], indices, leaves["weights"])
    assert out.dtype == x.dtype
    leaves |= experts.named_parameters()
    grads = torch.autograd.grad(out, list(leaves.values()), grad, materialize_grads=True)
    return {"out": out, **dict(zip(leaves, grads, strict=True))}


def block_inputs(device="cpu", with_no_expert=True):
    """Expert 0 is idle. Index 6 is "no expert", with the weight 0 that transformers gives it."""
    indices = torch.rand(11, 5 + with_no_expert).argsort(1)[:, :2] + 1
    indices[0] = 6 if with_no_expert else indices[0]
    weights = torch.rand(11, 2) * (indices < 6)
    return [t.to(device) for t in (torch.randn(11, 32), indices, weights, torch.randn(11, 32))]


def assert_block_matches_eager(experts, inputs, dtype=torch.float32, autocast=None, **options):
    experts = experts.to(dtype)
    inputs = [t.to(dtype) if t.is_floating_point() else t for t in inputs]
    found = block_results(experts, "fusemoe", inputs, autocast=autocast, **options)
    eager = block_results(experts, "eager", inputs, autocast=autocast)
    exact = block_results(experts, "eager", inputs, torch.float64)
    assert_as_exact_as_eager(found, eager, exact, autocast or dtype)


def custom_experts(activation="silu", apply_gate=None, **layout):
    """A user's class with any of the interface's options, whose own forward is the definition."""
    from transformers import PreTrainedConfig
    from transformers.activations import ACT2FN
    from transformers.integrations.moe import use_experts_implementation

    gated = layout.get("has_gate", True)
    up = "gate_up_proj" if gated else "up_proj"

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 6, ACT2FN[activation]
            for name, shape in {up: (24 * (1 + gated), 32), "down_proj": (32, 24)}.items():
                stored = shape[::-1] if layout.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(6, *stored) / 5))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(6, shape[0])))

        def linear(self, name, e, x):
            weight = getattr(self, name)[e]
            bias = getattr(self, f"{name}_bias")[e] if self.has_bias else None
            return nn.functional.linear(x, weight.T if self.is_transposed else weight, bias)

        def forward(self, x, indices, weights):
            mixed = torch.zeros_like(x)
            for e in range(6):
                z = self.linear(up, e, x)
                y = self.linear("down_proj", e, self._apply_gate(z) if gated else self.act_fn(z))
                mixed = mixed + y * (weights * (indices == e)).sum(1, keepdim=True)
            return mixed

    if apply_gate:
        Experts._apply_gate = apply_gate
    return use_experts_implementation(Experts, **layout)(PreTrainedConfig())


def interleaved_gate(self, z):
    return self.act_fn(z[..., ::2]) * z[..., 1::2]


LAYOUTS = {
    "plain": (FUSED, {}),
    "biased": (FUSED, {"has_bias": True}),
    "transposed": (APART, {"is_transposed": True, "has_bias": True}),
    "interleaved": (APART, {"is_concatenated": False, "apply_gate": interleaved_gate}),
    "GELU gate": (APART, {"activation": "gelu"}),
    **{
        f"no gate, {name}": (operator, {"has_gate": False, "has_bias": True, "activation": name})
        for operator, names in [
            (FUSED, ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]),
            (APART, ["relu2"]),
        ]
        for name in names
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_option_of_the_interface(layout, launches):
    operator, options = LAYOUTS[layout]
    assert_block_matches_eager(custom_experts(**options), block_inputs())
    assert (operator, "native") in launches


@on_targets(CPU)
@pytest.mark.parametrize("layout", ["biased", "transposed"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mode", ["dtype", "autocast"])
def test_16_bits(target, layout, narrow, mode):
    experts = custom_experts(**LAYOUTS[layout][1])
    assert_block_matches_eager(experts, block_inputs(), **{mode: narrow})


@pytest.mark.slow
@on_targets(TRITON)
@pytest.mark.parametrize("layout", ["biased", "transposed"])
def test_on_the_gpu_kernels(target, layout, dtype):
    experts = custom_experts(**LAYOUTS[layout][1]).to(target.device)
    assert_block_matches_eager(experts, block_inputs(target.device), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["biased", "transposed"])
def test_it_compiles_to_one_graph(layout, launches):
    operator, options = LAYOUTS[layout]

    def compiled(experts):
        return torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")

    assert_block_matches_eager(custom_experts(**options), block_inputs(), call=compiled)
    assert (operator, "native") in launches


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.act_fn.register_forward_hook(lambda _, args, out: 2 * out),
        lambda m: setattr(m.act_fn, "forward", torch.tanh),
        lambda m: setattr(m, "_apply_gate", lambda z: z[..., 24:]),
    ],
)
def test_an_activation_changed_on_the_instance_is_called(change):
    experts = custom_experts()
    change(experts)
    assert_block_matches_eager(experts, block_inputs())


def test_no_tokens_and_an_index_out_of_range():
    experts, (x, indices, weights, _) = custom_experts(), block_inputs()
    experts.config._experts_implementation = "fusemoe"
    assert experts(x[:0], indices[:0], weights[:0]).shape == (0, 32)
    with pytest.raises(ValueError, match="indices"):
        experts(x, indices + 1, weights)


@pytest.mark.slow
def test_every_experts_class_of_transformers(transformers):
    class Config(transformers.PreTrainedConfig):
        """Has the settings of all the families at once."""

    settings = SIZES | {"hidden_act": "silu", "mlp_hidden_act": "relu2", "moe_latent_size": None}
    settings |= {"hidden_activation": "gelu_pytorch_tanh", "moe_hidden_size": 32}
    settings |= {"moe_num_experts": 6, "expert_ffn_hidden_size": 24, "limit_after_act": True}
    settings |= {"swiglu_limit": 1.0, "swiglu_limits": [1.0], "swiglu_alpha": 1.7}
    settings |= {"post_norm_eps": 1e-5, "rms_norm_eps": 1e-5}
    settings |= {"mlp_gate_softcap": 2.0, "mlp_up_softcap": 1.0}
    checked, unbuilt = [], []
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"@use_experts_implementation.*\nclass (\w+)", path.read_text()):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            kind = getattr(module, name)
            extras = {"layer_idx": 0, "intermediate_size": 24}
            extras = {k: v for k, v in extras.items() if k in inspect.signature(kind).parameters}
            try:
                experts = kind(Config(**settings), **extras)
            except AttributeError as error:  # a setting that only this family has
                unbuilt.append((name, error))
                continue
            for parameter in experts.parameters():
                nn.init.normal_(parameter, std=0.2)
            # Two families' own forward raises on the index that means "no expert".
            assert_block_matches_eager(experts, block_inputs(with_no_expert=False))
            checked.append(name)
    assert len(checked) >= 60 and len(unbuilt) <= len(checked) / 10, unbuilt


def test_chosen_by_name_saved_and_loaded(transformers, tmp_path, launches):
    model, tokens = tiny("mixtral", "fusemoe"), torch.randint(2, 64, (1, 5))
    with fk.monitor.record(model) as recording:
        expected = model(tokens).logits
    assert (FUSED, "native") in launches and "mlp.experts" in str(recording.usage())
    assert set(fk.accelerate(model).left_alone.values()) == {"it runs on 'fusemoe' already"}

    model.save_pretrained(tmp_path)
    assert "fusemoe" not in (tmp_path / "config.json").read_text()  # so it loads without us
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert torch.equal(load(tmp_path, experts_implementation="fusemoe")(tokens).logits, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_with_gradient_checkpointing_and_lora_on_the_experts(family, launches):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    lora.init_lora_weights = False
    model = peft.get_peft_model(tiny(family), lora).train()
    model.activation_checkpointing_enable()
    eager = on_eager(model)
    assert len(fk.accelerate(model).swapped) == 2
    assert_model_matches_eager(model, eager)
    assert (FAMILIES[family][0], "native") in launches


class Quantised(torch.Tensor):
    pass


def replace_weight(convert):
    def change(model, experts):
        experts.down_proj = nn.Parameter(convert(experts.down_proj.detach()), requires_grad=False)

    return change


def subclass(model, experts):
    experts.__class__ = type("Mine", (type(experts),), {"forward": lambda self, x, *_: x})


@pytest.mark.parametrize(
    "change, reason",
    [
        (replace_weight(lambda w: w.to(torch.int8)), "down_proj is torch.int8"),
        (replace_weight(lambda w: w.as_subclass(Quantised)), "down_proj is a Quantised"),
        (subclass, "Mine.forward does not call"),
        (lambda model, _: model.set_experts_implementation("sonicmoe"), "'sonicmoe' was chosen"),
    ],
)
def test_what_cannot_be_switched_keeps_its_whole_model_as_it_was(change, reason):
    model, other = tiny("mixtral"), tiny("mixtral", "eager")
    change(model, model.model.layers[1].mlp.experts)
    before = model.get_experts_implementation()
    report = fk.accelerate(nn.ModuleDict({"changed": model, "other": other}))
    assert reason in report.left_alone["changed.model.layers.1.mlp.experts"]
    assert len(report.left_alone) == len(report.swapped) == 2
    assert model.get_experts_implementation() == before
    assert other.get_experts_implementation() == {"": "fusemoe"}


def test_a_users_own_forward_is_left_alone_while_it_is_what_runs():
    experts = custom_experts()
    assert "its own forward" in fk.accelerate(experts).left_alone[""]
    experts.config._experts_implementation = "grouped_mm"
    assert fk.accelerate(experts).swapped == {"": "compat.transformers, on expert_ffn"}


@pytest.mark.slow
def test_a_model_that_asks_for_eager_is_left_alone(transformers):
    config = transformers.AutoConfig.for_model("openai_privacy_filter", **SIZES)
    report = fk.accelerate(transformers.AutoModel.from_config(config))
    assert not report.swapped and all("asks for 'eager'" in x for x in report.left_alone.values())
    assert len(report.left_alone) == 2


@pytest.mark.slow
def test_transformers_stays_optional():
    program = """
import sys, torch, fusemoe_kernels as fk
fk.accelerate(torch.nn.Linear(2, 2))
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
