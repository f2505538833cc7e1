"""Stacked experts that are saved as the originals' lists of modules."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.compat.state import SavedInPieces
from fusemoe_kernels.nn.dropout import Dropout
from fusemoe_kernels.ops.experts.functions import expert_ffn, grouped_linear
from fusemoe_kernels.ops.routing.functions import dispatch
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.runtime.checks import check_choice, check_number

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_python": F.gelu,
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_fast": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_10": lambda x: F.gelu(x).clamp(-10, 10),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "linear": lambda x: x,
}
_FUSED_ACTIVATIONS = {  # by the names that expert_ffn has for them
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
HUGE_LAYER = 2**25  # weights of one layer in all experts


class StackedLinear(nn.Module):
    """The `weight` [E, out, in] and `bias` [E, out] of one Linear layer in every expert."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(count, outputs))

    def reset_parameters(self) -> None:
        for expert in range(self.weight.shape[0]):
            self.reset_expert(expert)

    def reset_expert(self, expert: int) -> None:
        """As nn.Linear starts, down to the random numbers that it draws."""
        bound = 1 / math.sqrt(self.weight.shape[2])
        nn.init.kaiming_uniform_(self.weight.detach()[expert], a=math.sqrt(5))
        nn.init.uniform_(self.bias.detach()[expert], -bound, bound)

    def extra_repr(self) -> str:
        count, outputs, inputs = self.weight.shape
        return f"{count} x ({inputs} -> {outputs})"


class StackedExperts(SavedInPieces):
    """`shape` is that of the original's nested lists, which number the experts in its keys."""

    saved_layers = ("fc1", "fc2")

    def __init__(self, shape: Sequence[int], inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.shape, self.count = tuple(shape), math.prod(shape)
        self.fc1 = StackedLinear(self.count, inputs, hidden)
        self.fc2 = StackedLinear(self.count, hidden, outputs)
        for expert in range(self.count):  # in the original's order, so that a seed means the same
            self.fc1.reset_expert(expert)
            self.fc2.reset_expert(expert)

    def piece_keys(self) -> dict[str, list[str]]:
        experts = [".".join(map(str, e)) for e in itertools.product(*map(range, self.shape))]
        return {
            f"{layer}.{kind}": [f"{expert}.{saved_layer}.{kind}" for expert in experts]
            for layer, saved_layer in zip(("fc1", "fc2"), self.saved_layers, strict=True)
            for kind in ("weight", "bias")
        }


class RowExperts(StackedExperts):
    """FuseMoE's experts. A log-softmax follows each, so they give their rows and not a mixture."""

    def __init__(
        self,
        shape: Sequence[int],
        inputs: int,
        hidden: int,
        outputs: int,
        hidden_act: str,
        dropout: float,
    ) -> None:
        check_choice("hidden_act", hidden_act, ACTIVATIONS)
        check_number("dropout", dropout, 0, 1)
        super().__init__(shape, inputs, hidden, outputs)
        self.hidden_act = hidden_act
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, plan: RoutingPlan) -> tuple[Tensor, RoutingPlan]:
        """x [T, inputs] -> a row [outputs] for each choice, and the plan to combine them with."""
        fc1, fc2, dropout = self.fc1, self.fc2, self.dropout
        # Taken apart, one layer's gradient is accumulated and freed before the other's exists.
        huge = fc1.weight.numel() >= HUGE_LAYER and torch.is_grad_enabled()
        if huge or self.hidden_act not in _FUSED_ACTIVATIONS or type(dropout) is not Dropout:
            hidden = grouped_linear(dispatch(x, plan), fc1.weight, fc1.bias, plan)
            hidden = dropout(ACTIVATIONS[self.hidden_act](hidden))
            return grouped_linear(hidden, fc2.weight, fc2.bias, plan), plan

        # Each choice becomes a token with one expert, so that expert_ffn has nothing to mix.
        singles = RoutingPlan(plan.slots.view(-1, 1), plan.indices.view(-1, 1), *plan[2:])
        copies = x[:, None].expand(-1, plan.slots.shape[1], -1).flatten(0, 1)
        rows = expert_ffn(
            copies,
            torch.ones(singles.slots.shape, device=x.device),
            singles,
            fc1.weight,
            fc1.bias,
            fc2.weight,
            fc2.bias,
            activation=_FUSED_ACTIVATIONS[self.hidden_act],
            dropout_p=dropout.p if dropout.training else 0.0,
        )
        # The rows are now in the order of the choices. Combining reads only that from a plan.
        in_order = torch.arange(rows.shape[0], device=x.device)
        return rows, RoutingPlan(in_order.view_as(plan.slots), *plan[1:4], in_order)

    def extra_repr(self) -> str:
        return f"hidden_act={self.hidden_act!r}"


class SequentialExperts(StackedExperts):
    """The tutorial's experts, each saved as a Sequential of Linear, GELU and Linear."""

    saved_layers = ("0", "2")

    def forward(self, x: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        return expert_ffn(x, weights, plan, fc1.weight, fc1.bias, fc2.weight, fc2.bias)
