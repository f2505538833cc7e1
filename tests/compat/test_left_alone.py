"""What `accelerate` must not swap."""

import inspect
import re
import textwrap
import types

import pytest
import torch
from torch import nn

from benchmarks.originals import fusemoe
from fusemoe_kernels.compat import accelerate
from tests.compat.cases import ORIGINALS, original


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


@pytest.mark.parametrize("kind, old, new", EDITS)
def test_changed_maths(kind, old, new):
    options = {"dropout": 0.1} if kind == "joint" else {}
    assert_left_alone(edited(kind, old, new, **options), "its maths is not the original's")


@pytest.mark.parametrize(
    "old, new",
    [
        ("torch.randn_like(clean) * scale", "torch.randn_like(clean) * scale"),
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
