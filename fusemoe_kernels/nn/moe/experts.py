"""Pools of experts. Each is called as `(x [T, D], weights [T, k], plan) -> [T, out]`."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import check_features, refuse_per_sample_gradients
from fusemoe_kernels.nn.dropout import dropout
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device, init_linear, new_parameter
from fusemoe_kernels.ops.experts.functions import ACTIVATIONS, expert_ffn, grouped_linear
from fusemoe_kernels.ops.experts.reference import activate
from fusemoe_kernels.ops.routing.functions import combine, dispatch
from fusemoe_kernels.ops.routing.plan import RoutingPlan, check_plan, check_tokens
from fusemoe_kernels.ops.routing.trust import check_contents, check_padded
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_same,
    python_arguments,
)
from fusemoe_kernels.runtime.plain import members


class _Perceptrons(nn.Module):
    """The weights of two-layer experts."""

    shares_first_layer = False

    @python_arguments
    def __init__(
        self,
        width: int,
        hidden: int,
        num_experts: int,
        *,
        out_features: int | None = None,
        activation: str = "gelu",
        dropout: float = 0.0,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        out_features = width if out_features is None else out_features
        check_int("width", width, 1)
        check_int("hidden", hidden, 1)
        check_int("num_experts", num_experts, 1)
        check_int("out_features", out_features, 1)
        check_choice("activation", activation, ACTIVATIONS)
        check_number("dropout", dropout, 0, 1)
        self.width, self.hidden, self.num_experts = width, hidden, num_experts
        self.out_features, self.activation, self.dropout = out_features, activation, dropout

        units = 2 * hidden if activation == "swiglu" else hidden
        first = (units,) if self.shares_first_layer else (num_experts, units)
        second = (num_experts, out_features)
        self.w1 = new_parameter(*first, width, device=device, dtype=dtype)
        self.b1 = new_parameter(*first, device=device, dtype=dtype) if bias else None
        self.w2 = new_parameter(*second, hidden, device=device, dtype=dtype)
        self.b2 = new_parameter(*second, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_linear(self.w1, self.b1)
        init_linear(self.w2, self.b2)

    def extra_repr(self) -> str:
        return (
            f"width={self.width}, hidden={self.hidden}, num_experts={self.num_experts}, "
            f"out_features={self.out_features}, activation={self.activation!r}, "
            f"dropout={self.dropout}, bias={self.b1 is not None}"
        )


class Experts(_Perceptrons):
    """Two-layer perceptrons, stored stacked and run as one `fk.expert_ffn`.

    `w1` is [E, hidden, width], with twice the rows for "swiglu", and `w2` [E, out, hidden].
    """

    def forward(self, x: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
        refuse_per_sample_gradients(self)
        w1, b1, w2, b2 = members(self, "w1", "b1", "w2", "b2")
        dropout_p = self.dropout if self.training else 0.0
        return expert_ffn(
            x, weights, plan, w1, b1, w2, b2, activation=self.activation, dropout_p=dropout_p
        )


class SharedLayerExperts(_Perceptrons):
    """`Experts` with one first layer `w1` [hidden, width] for all, computed once for each token."""

    shares_first_layer = True

    def forward(self, x: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
        refuse_per_sample_gradients(self)
        check_tokens("x", x, plan)
        check_features("x", x, self.width)
        x = zero_masked(x, (plan.slots >= 0).any(1))
        hidden = activate(F.linear(x, self.w1, self.b1), self.activation)
        rows = dispatch(dropout(hidden, self.dropout if self.training else 0.0), plan)
        return combine(grouped_linear(rows, self.w2, self.b2, plan), weights, plan)


class ExpertList(nn.ModuleList):
    """Any modules as experts. Each maps its rows [n, width] to [n, out], and n may be 0.

    In a layer with a capacity each gets exactly `capacity` rows, the unused ones 0, and nothing
    waits for the device. Without one, the counts are read back to the host on every call.
    """

    takes_capacity = True

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__(modules)
        check_int("the number of modules", len(self), 1)

    @property
    def num_experts(self) -> int:
        return len(self)

    def forward(
        self, x: Tensor, weights: Tensor, plan: RoutingPlan, capacity: int | None = None
    ) -> Tensor:
        """`capacity` says that the plan is padded to it."""
        refuse_per_sample_gradients(self)
        check_plan(plan)
        check_contents(plan)
        check_same("number of experts", "plan", plan.counts.shape[0], "the list", len(self))
        rows = dispatch(x, plan)
        if capacity is not None:
            check_padded(plan, capacity)
            shares = rows.view(len(self), capacity, x.shape[1]).unbind()
            y = torch.cat([expert(own) for expert, own in zip(self, shares, strict=True)])
            return combine(y, weights, plan)
        sizes = torch.cat([plan.offsets.diff(), plan.num_rows - plan.offsets[-1:]]).tolist()
        *owned, _ = rows.split(sizes)
        y = torch.cat([expert(own) for expert, own in zip(self, owned, strict=True)])
        return combine(F.pad(y, (0, 0, 0, sizes[-1])), weights, plan)
