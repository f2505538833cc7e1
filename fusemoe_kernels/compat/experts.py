"""The originals' lists of expert modules, run together on the fused kernels.

The kernels read each expert's own parameters. That stands for calling the modules only while they
are as they were built, so every call looks at them first. Once an adapter, a hook or another layer
has changed one, the modules are called instead.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.dropout import dropout
from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.ops.experts.autograd import LARGE_WEIGHT
from fusemoe_kernels.ops.experts.functions import expert_ffn, grouped_linear
from fusemoe_kernels.ops.routing.functions import dispatch
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.ops.routing.trust import trust

HUGE_LAYER = 2**25  # weights of one layer in all experts
FEW_ROWS = 32  # of an expert, on average


class ClippedGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x).clamp(-10, 10)


class QuickGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_python": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_fast": partial(nn.GELU, "tanh"),
    "gelu_10": ClippedGELU,
    "quick_gelu": QuickGELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "linear": nn.Identity,
}
FUSED_ACTIVATIONS = {  # by the names that expert_ffn has for them
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class MLP(nn.Module):
    """One of FuseMoE's experts."""

    def __init__(self, inputs: int, hidden: int, outputs: int, hidden_act: str, p: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden)
        self.fc2 = nn.Linear(hidden, outputs)
        self.dropout = nn.Dropout(p)
        self.activation = ACTIVATIONS[hidden_act]()

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.dropout(self.activation(self.fc1(x)))).log_softmax(1)


class Layers(NamedTuple):
    """What the kernels need of experts that are all alike: a list of E for each parameter."""

    w1: list[Tensor]
    b1: list[Tensor]
    w2: list[Tensor]
    b2: list[Tensor]
    activation: nn.Module
    dropout_p: float


class Blueprint(NamedTuple):
    """How an expert was built when it was known to be two Linear layers around `hidden_act`."""

    hidden_act: str
    names: tuple[str, str, str]  # of the first layer, the activation and the second layer
    kind: type
    children: tuple[str, ...]
    classes: tuple[type, ...]  # of the children
    approximate: str | None  # the setting of an nn.GELU

    @classmethod
    def of(cls, expert: nn.Module, hidden_act: str, names: tuple[str, str, str]) -> Blueprint:
        children = expert._modules
        required = {names[0]: nn.Linear, names[2]: nn.Linear, "dropout": nn.Dropout}
        classes = tuple(required.get(name, type(child)) for name, child in children.items())
        approximate = _approximate(children[names[1]])
        return cls(hidden_act, names, type(expert), tuple(children), classes, approximate)

    def read(self, experts: list[nn.Module]) -> Layers | None:
        """None unless every expert is built so, with the same sizes and dropout as the others."""
        w1, b1, w2, b2, settings = [], [], [], [], []
        for expert in experts:
            children: dict[str, Any] = expert._modules
            if not is_stock(expert, self.kind) or tuple(children) != self.children:
                return None
            for child, kind in zip(children.values(), self.classes, strict=True):
                if not is_stock(child, kind):
                    return None
            fc1, activation, fc2 = [children[name] for name in self.names]
            up, up_bias, down, down_bias = fc1.weight, fc1.bias, fc2.weight, fc2.bias
            if up_bias is None or down_bias is None or _approximate(activation) != self.approximate:
                return None
            dropping = "dropout" in children and children["dropout"].training
            settings.append((children["dropout"].p if dropping else 0.0, up.shape, up.dtype))
            if settings[-1] != settings[0]:
                return None
            w1.append(up)
            b1.append(up_bias)
            w2.append(down)
            b2.append(down_bias)
        return Layers(w1, b1, w2, b2, activation, settings[0][0])


def _approximate(activation: Any) -> str | None:
    return activation.approximate if type(activation) is nn.GELU else None


def flat_list(experts: Iterable[Any]) -> list[nn.Module]:
    """The experts of a list, or of a list of lists, in the order in which routing numbers them."""
    flat: list[nn.Module] = []
    for entry in experts:
        flat.extend(entry if isinstance(entry, nn.ModuleList) else [entry])
    return flat


def call_each(experts: list[nn.Module], x: Tensor, plan: RoutingPlan) -> Tensor:
    """Each module's result for its rows, in the plan's order. The host waits for the counts."""
    shares = dispatch(x, plan).split(plan.counts.tolist())
    return torch.cat([expert(own) for expert, own in zip(experts, shares, strict=True)])


def unmixed_rows(
    layers: Layers, hidden_act: str, x: Tensor, plan: RoutingPlan
) -> tuple[Tensor, RoutingPlan]:
    """x [T, in] -> the second layer's row [out] for each choice, and a plan to combine them by."""
    w1, b1, w2, b2, activation, dropout_p = layers
    if hidden_act not in FUSED_ACTIVATIONS or _is_mostly_weights(w1, plan):
        hidden = activation(grouped_linear(dispatch(x, plan), w1, b1, plan))
        return grouped_linear(dropout(hidden, dropout_p), w2, b2, plan), plan

    # Each choice becomes a token with one expert, so that expert_ffn has nothing to mix.
    singles = trust(RoutingPlan(plan.slots.view(-1, 1), plan.indices.view(-1, 1), *plan[2:]))
    copies = x[:, None].expand(-1, plan.slots.shape[1], -1).flatten(0, 1)
    ones, fused = torch.ones(singles.slots.shape, device=x.device), FUSED_ACTIVATIONS[hidden_act]
    rows = expert_ffn(copies, ones, singles, w1, b1, w2, b2, activation=fused, dropout_p=dropout_p)
    # The rows are now in the order of the choices. Combining reads only that from a plan.
    in_order = torch.arange(rows.shape[0], device=x.device)
    return rows, trust(RoutingPlan(in_order.view_as(plan.slots), *plan[1:4], in_order))


def _is_mostly_weights(w1: list[Tensor], plan: RoutingPlan) -> bool:
    """Whether the weights' gradients cost most of the time and memory, so that layers run apart.

    Each layer's is then freed before the other's exists, and on a CPU it accumulates in one pass.
    The two ways draw other dropout, so a checkpoint's recomputation must get the same answer.
    """
    size = w1[0].numel()
    if size * len(w1) >= HUGE_LAYER:
        return True
    eager_on_cpu = w1[0].is_cpu and not torch.compiler.is_compiling()
    return eager_on_cpu and size >= LARGE_WEIGHT and plan.num_rows <= FEW_ROWS * len(w1)
