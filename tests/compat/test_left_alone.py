"""What `accelerate` must not swap."""

import inspect
import re
import textwrap
import types

import pytest
import torch
from torch import nn

from fixtures.originals import fusemoe
from fusemoe_kernels.compat import accelerate
from tests.compat.cases import ORIGINALS, original
from tests.support.marks import slow_except


def assert_left_alone(model, reason, name=""):
    layer = model.get_submodule(name)
    before = type(layer), [id(x) for x in layer.parameters()], list(layer.state_dict())
    report = accelerate(model)
    assert name not in report.swapped and re.search(reason, report.left_alone[name]), report
    assert before == (type(layer), [id(x) for x in layer.parameters()], list(layer.state_dict()))


def edited(kind, old, new, **options):
    """The original after a user has edited one line of its source file."""
    family = {"mtan": "mtan", "gate": "tutorial", "separated": "tutorial", "encoder": "tutorial"}
    name = family.get(kind, "fusemoe")
    source = textwrap.dedent(inspect.getsource(ORIGINALS[name]))
    assert source.count(old) == 1
    module = types.ModuleType("edited")
    exec(source.replace(old, new), vars(module))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ORIGINALS, name, module)
        return original(kind, **options)


EDITS = [
    ("mtan", "math.sqrt(self.embed_time_k)", "math.sqrt(self.embed_time)"),
    ("mtan", "-1e9)", "-5.0)"),
    ("mtan", "torch.softmax(scores, -2)", "torch.softmax(scores.detach(), -2)"),
    ("mtan", "else dropout(weights)", "else weights"),
    ("mtan", "else dropout(weights)", "else weights * dropout(torch.ones_like(weights[..., :1]))"),
    ("attention", "0.0, self.training)", "0.0, True)"),
    ("attention", "dropout or 0.0", "2 * dropout"),
    ("attention", "mask = mask[..., None]", "mask = None"),
    # With routers at 0, where they start, these change nothing yet.
    ("joint", "torch.cdist(x, w_gate.T)", "torch.cdist(x, w_gate.T, p=1)"),
    ("hierarchical", "torch.cdist(x, w_gate.T)", "torch.cdist(x, w_gate.T, p=1)"),
    ("hierarchical", "return x @ w_gate", "return x @ w_gate / 2"),
    ("permod", "return -distances if", "return -distances / 2 if"),
    ("disjoint", "x @ w_noise.to(x.device)", "2 * x @ w_noise.to(x.device)"),
    # These show in one mode only.
    ("joint", "torch.randn_like(clean) * scale", "torch.rand_like(clean) * scale"),
    ("joint", "top[:, :k].softmax(1)", "(top[:, :k] * (1 + self.training)).softmax(1)"),
    ("joint", "top[:, :k].softmax(1)", "(top[:, :k] * (2 - self.training)).softmax(1)"),
    ("joint", "self.dropout(self.activation(self.fc1(x)))", "self.activation(self.fc1(x))"),
    ("joint", "self.dropout(self.activation(", "self.activation(self.dropout("),
    # These show in the loss or the gradients only.
    ("joint", ") + 0.01", ") + 0.02"),
    ("permod", "aux = aux + loss", "aux = loss"),
    ("joint", "v.float().var()", "v.float().var(correction=0)"),
    ("joint", "(clean - to_beat)", "(clean - to_beat.detach())"),
    ("joint", "w_gate.to(x.device), gating", "w_gate.detach(), gating"),
    ("hierarchical", "torch.stack(inner_losses).mean()", "torch.stack(inner_losses).sum()"),
    ("hierarchical", "torch.zeros(2, self.input_size", "torch.randn(2, self.input_size"),
    ("joint", "return F.gelu(x)\n", 'return F.gelu(x, approximate="tanh")\n'),
    ("joint", "return F.gelu(x)\n", "return F.gelu(x).clamp_max(30)\n"),
    ("joint", "nn.LogSoftmax(1)", "nn.Identity()"),
    ("permod", "aux = aux + loss", "aux = aux + loss * (modalities is None)"),
    ("gate", "-distances / self.temperature", "-distances.sqrt() / self.temperature"),
    ("separated", "weights = top.softmax(-1)", "weights = top / top.sum(-1, keepdim=True)"),
    ("separated", "nn.GELU()", "nn.ReLU()"),
    ("separated", "self.hidden_dim, self.num_experts)", "self.hidden_dim, self.num_experts, 2.0)"),
    ("encoder", "linspace(0, 1, 16", "linspace(0, 48, 16"),
    ("encoder", "hidden_dim, 4, batch_first", "hidden_dim, 2, batch_first"),
    ("encoder", "hidden_dim, 4, batch_first", "hidden_dim, 4, 0.1, batch_first"),
]


@pytest.mark.parametrize("edit", slow_except(EDITS, *EDITS[::3]), ids=str)
def test_changed_maths(edit):
    kind, old, new = edit
    options = {"dropout": 0.1} if kind == "joint" else {}
    assert_left_alone(edited(kind, old, new, **options), "its maths is not the original's")


MIX = "return self.mix(weights if dropout is None else dropout(weights), value)"
ROUTE = "experts = w_gate.shape[1]"


def before(line, added):
    return line, f"{added}\n        {line}"


@pytest.mark.parametrize(
    "kind, old, new, reason",
    [
        # Each of these leaves the probe's results as they were.
        ("mtan", *before(MIX, "value = value.nan_to_num()"), "it calls nan_to_num"),
        ("mtan", *before(MIX, "value = value.clamp(-10, 10)"), "it calls clamp"),
        ("mtan", *before(MIX, "value = nn.Hardtanh(-99, 99)(value)"), "it calls hardtanh"),
        ("mtan", *before(MIX, "value = value.masked_fill(value != value, 0)"), "compares values"),
        ("mtan", *before(MIX, "value = value.where(value.bool(), -1)"), "tests its inputs for 0"),
        ("mtan", *before(MIX, "if not value.sum(): return 0"), "reads a tensor's values"),
        ("mtan", "mask[:, None, None] == 0", "mask[:, None, None] <= 0", "it calls le"),
        ("mtan", "-1e9)", "-100.0)", "has the number -100"),
        (
            "mtan",
            *before(MIX, "weights, value = weights[..., -16:, :], value[:, -16:]"),
            "forward has the number -16",
        ),
        ("mtan", *before(MIX, "if len(value) > 500: value = 2 * value"), "has the number 500"),
        ("mtan", *before(MIX, "if value.is_cuda: value = value.relu()"), "forward calls relu"),
        ("mtan", *before(MIX, "if self.h == 3: print(value)"), "forward uses print"),
        ("mtan", *before(MIX, "import random"), "forward uses random"),
        ("mtan", "masked_score):", "masked_score, most=512):", "channel_weights has the number"),
        (
            "mtan",
            "    def mix(",
            "    @torch.autocast('cpu', enabled=False)\n    def mix(",
            "decor",
        ),
        ("joint", *before(ROUTE, "x = x.where(x < 99, 99)"), "compares values"),
        ("joint", "(gates > 0).sum(0).tolist()", "(gates > 1e-30).sum(0).tolist()", "compares"),
        ("joint", "x[tokens].split(", "x[tokens][:4096].split(", "has the number 4096"),
        ("joint", "return F.gelu(x)\n", "return F.gelu(x).clamp_max(1e4)\n", "calls clamp_max"),
        ("joint", *before("y = aux = 0", "modalities and 'ecg' in modalities"), "IgnoredModal"),
        ("gate", "differences.abs()", "differences.abs().clamp_max(1e3)", "it calls clamp_max"),
        ("separated", "x.flatten(0, 1)\n", "x.flatten(0, 1) * (1 + (name == 'labs'))\n", "maths"),
        ("encoder", "self.embed(times))", "self.embed(times.clip(-99, 99)))", "it calls clip"),
    ],
)
def test_an_edit_that_acts_on_other_inputs_only(kind, old, new, reason):
    assert_left_alone(edited(kind, old, new), reason)


def test_a_capacity_that_only_a_crowded_expert_would_reach():
    line = "own = chosen[:, j] == e"
    limited = f"{line}; own[int(self.expert_capacity_factor * len(own)) :] = False"
    assert_left_alone(edited("separated", line, limited), "its maths is not")
    unused = f"{line}; capacity = self.expert_capacity_factor * len(own)"
    assert "" in accelerate(edited("separated", line, unused)).swapped


def test_a_setting_that_has_no_effect_yet():
    layer = edited("mtan", *before(MIX, "value = value * self.gain"))
    layer.gain = 1
    assert_left_alone(layer, "forward reads gain")
    del layer.gain
    type(layer).gain = 1
    assert_left_alone(layer, "forward reads gain")
    layer = edited("mtan", *before(MIX, "value = value * GAIN"))
    type(layer).forward.__globals__["GAIN"] = 1
    assert_left_alone(layer, "forward reads GAIN")


def test_an_imported_operation_and_a_helper_class_are_read_too():
    layer = edited("mtan", *before(MIX, "if value.is_cuda: value = tidy(value)"))
    type(layer).forward.__globals__["tidy"] = torch.nan_to_num
    assert_left_alone(layer, "forward calls nan_to_num")
    helper = """
class Helper:
    def __call__(self, x):
        return x / 2 if len(x) > 64 else x
"""
    layer = edited("joint", *before(ROUTE, "x = Helper()(x)"))
    exec(helper, type(layer).forward.__globals__)
    assert_left_alone(layer, "Helper.__call__ has the number 64")


@pytest.mark.parametrize(
    "old, new",
    [
        ("gates.T.nonzero().unbind(1)", "torch.where(torch.t(gates) != 0)"),
        ("torch.cdist(x, w_gate.T)", "(x[:, None] - w_gate.T).norm(dim=2)"),
        ('"joint" else zeros', '"joint" else nn.ParameterList(zeros)'),
    ],
)
def test_the_same_maths_in_other_words_is_swapped(old, new):
    assert accelerate(edited("permod", old, new)).swapped


@pytest.mark.parametrize(
    "kind, old, new, reason",
    [
        ("attention", "dropout=0.1):", "dropout=0.2):", "other arguments or defaults"),
        ("mtan", "dropout=None):", "dropout=None, causal=False):", "other arguments"),
        ("joint", "return y, loss_coef * aux", "return y, loss_coef * aux, gates", "returns other"),
        ("joint", "aux = aux + loss", "aux = aux + loss; self.gates = gates", "records gates"),
        ("joint", "aux = aux + loss", "aux = aux + loss + undefined", "probe raised NameError"),
        ("joint", "nn.Softplus()", "nn.PReLU()", "it has softplus.weight"),
        (
            "joint",
            "config.moe_output_size)\n",
            "config.moe_output_size, False)\n",
            "lacks.*fc2.bias",
        ),
    ],
)
def test_changed_interface(kind, old, new, reason):
    assert_left_alone(edited(kind, old, new), reason)


def test_a_user_who_stopped_the_noise_in_eval_is_told_where_it_stays_on():
    line = "top, chosen = noisy.topk(min(k + 1, experts))"
    quiet = """if not self.training:
            top, chosen = clean.topk(k)
            gates = torch.zeros_like(clean).scatter(1, chosen, top.softmax(1))
            return gates, self.variation(gates.sum(0)) + self.variation((gates > 0).sum(0))"""
    (changes,) = accelerate(edited("joint", *before(line, quiet))).differences.values()
    assert "its noise stays on in .eval()" in changes[0]


def test_a_forward_that_keeps_a_log_is_left_with_its_log_untouched():
    layer = edited("joint", "aux = aux + loss", "aux = aux + loss; self.log.append(loss)")
    layer.log = []
    assert_left_alone(layer, "records log")
    assert layer.log == []


@pytest.mark.parametrize(
    "name",
    ["MoE", "HierarchicalMoE", "multiTimeAttention", "LaplaceGating", "IrregularTimeEncoder"],
)
def test_a_class_that_only_shares_a_name(name):
    assert_left_alone(type(name, (nn.Linear,), {})(2, 2), "name but not its structure")


def test_subclasses_and_overrides():
    layer = original("joint")
    layer.__class__ = type("MyMoE", (fusemoe.MoE,), {})
    assert_left_alone(layer, "MyMoE is a subclass of MoE")
    layer.__class__ = type("MoE", (fusemoe.MoE,), {"train": lambda self, mode=True: self})
    assert_left_alone(layer, "overrides train")


def set_attribute(path, value):
    def change(layer):
        holder, _, name = path.rpartition(".")
        setattr(layer.get_submodule(holder), name, value(layer))

    return change


@pytest.mark.parametrize(
    "change, reason",
    [
        (set_attribute("experts.5.dropout.p", lambda m: 0.5), "experts differ"),
        (set_attribute("experts.5.activation", lambda m: nn.ReLU()), "experts differ"),
        (lambda m: [setattr(e, "activation", nn.ELU()) for e in m.experts], "activation, ELU"),
        (set_attribute("forward", lambda m: m.forward), "forward was replaced"),
        (set_attribute("experts.3.forward", lambda m: torch.neg), "experts.3.forward was replaced"),
        (lambda m: m.std.fill_(2), "its maths is not"),
    ],
)
def test_changed_instance(change, reason):
    layer = original("permod")
    change(layer)
    assert_left_alone(layer, reason)
