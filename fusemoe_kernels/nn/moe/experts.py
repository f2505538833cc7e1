"""Pools of experts. Each is called as `(x [T, D], weights [T, k], plan) -> [T, out]`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import check_features, check_token_mask, refuse_per_sample_gradients
from fusemoe_kernels.nn.dropout import dropout
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device, init_linear, new_parameter
from fusemoe_kernels.ops.experts.functions import ACTIVATIONS, expert_ffn, grouped_linear
from fusemoe_kernels.ops.experts.reference import GATED_ACTIVATIONS, activate
from fusemoe_kernels.ops.routing.functions import combine, dispatch, route
from fusemoe_kernels.ops.routing.plan import RoutingPlan, check_plan, check_tokens
from fusemoe_kernels.ops.routing.trust import check_contents, check_padded
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_same,
    check_tensor,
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

        units = 2 * hidden if activation in GATED_ACTIVATIONS else hidden
        first = (units,) if self.shares_first_layer else (num_experts, units)
        second = (num_experts, out_features)
        self.w1 = new_parameter(*first, width, device=device, dtype=dtype)
        self.b1 = new_parameter(*first, device=device, dtype=dtype) if bias else None
        self.w2 = new_parameter(*second, hidden, device=device, dtype=dtype)
        self.b2 = new_parameter(*second, device=device, dtype=dtype) if bias else None
        _Perceptrons.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Draw the weights anew, as `torch.nn.Linear` does."""
        init_linear(self.w1, self.b1)
        init_linear(self.w2, self.b2)

    def _feed_forward(self, x: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
        refuse_per_sample_gradients(self)
        w1, b1, w2, b2 = members(self, "w1", "b1", "w2", "b2")
        dropout_p = self.dropout if self.training else 0.0
        return expert_ffn(
            x, weights, plan, w1, b1, w2, b2, activation=self.activation, dropout_p=dropout_p
        )

    def extra_repr(self) -> str:
        return (
            f"width={self.width}, hidden={self.hidden}, num_experts={self.num_experts}, "
            f"out_features={self.out_features}, activation={self.activation!r}, "
            f"dropout={self.dropout}, bias={self.b1 is not None}"
        )


class Experts(_Perceptrons):
    """Two-layer perceptrons, stored stacked and run as one `fk.expert_ffn`.

    The parameters are `w1` `[E, hidden, width]`, `b1`, `w2` `[E, out_features, hidden]` and `b2`.
    With "swiglu", `w1` and `b1` have `2 * hidden` rows, the gate's half first.

    Args:
        width: The size of a token.
        hidden: The size of each expert's hidden layer.
        num_experts: The number of experts, E.
        out_features: The size of the output. None means `width`.
        activation: "gelu", "gelu_tanh", "relu", "silu" or "swiglu".
        dropout: In training, the probability of dropping a hidden unit.
        bias: Whether both layers have biases.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def forward(self, x: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
        """Mix the experts' outputs for each token.

        Args:
            x: The tokens, `[T, width]`.
            weights: The weight of each choice, `[T, k]`.
            plan: Where the choices go, from `fk.route`.

        Returns:
            The weighted sums, `[T, out_features]`.
        """
        return self._feed_forward(x, weights, plan)


class SharedExperts(_Perceptrons):
    """The experts that every token uses, beside those that it is routed to.

    The sum of n perceptrons is one with n times the hidden units, so the parameters are those of
    `Experts` with one expert. Expert parallelism leaves a copy of them on every rank.

    Args:
        width: The size of a token.
        hidden: The hidden units of all shared experts together.
        gated: Multiply the output by `sigmoid(x @ gate_weight.T)`, as Qwen2-MoE does. `gate_weight`
            is `[1, width]`.
        **options: The keywords of `Experts`.
    """

    @python_arguments
    def __init__(self, width: int, hidden: int, *, gated: bool = False, **options: Any) -> None:
        super().__init__(width, hidden, 1, **options)
        self.gate_weight = None
        if gated:
            self.gate_weight = new_parameter(1, width, device=self.w1.device, dtype=self.w1.dtype)
            init_linear(self.gate_weight)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.gate_weight is not None:
            init_linear(self.gate_weight)

    def forward(self, x: Tensor, token_mask: Tensor | None = None) -> Tensor:
        """Run the perceptron on every real token.

        Args:
            x: The tokens, `[T, width]`.
            token_mask: Non-zero for real tokens, `[T]`. The others give 0.

        Returns:
            `[T, out_features]`.
        """
        check_tensor("x", x, "T, width")
        check_features("x", x, self.width)
        check_token_mask("token_mask", token_mask, "x", x)
        # Each real token asks for expert 0, and a masked one for -1.
        if token_mask is None:
            indices = x.new_zeros((x.shape[0], 1), dtype=torch.long)
        else:
            indices = torch.where(token_mask.bool()[:, None], 0, -1)
        if self.gate_weight is None:
            weights = x.new_ones((x.shape[0], 1), dtype=sum_dtype(x))
        else:
            logits = F.linear(zero_masked(x, token_mask), self.gate_weight)
            weights = logits.to(sum_dtype(logits)).sigmoid()
        return self._feed_forward(x, weights, route(indices, 1))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gated={self.gate_weight is not None}"


class SharedLayerExperts(_Perceptrons):
    """Experts with one first layer `w1` `[hidden, width]` for all, computed once for each token.

    Only the second layer belongs to an expert. The arguments are those of `Experts`.
    """

    shares_first_layer = True

    def forward(self, x: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
        """Mix the experts' outputs for each token, as `Experts` does."""
        refuse_per_sample_gradients(self)
        check_tokens("x", x, plan)
        check_features("x", x, self.width)
        x = zero_masked(x, (plan.slots >= 0).any(1))
        hidden = activate(F.linear(x, self.w1, self.b1), self.activation)
        rows = dispatch(dropout(hidden, self.dropout if self.training else 0.0), plan)
        return combine(grouped_linear(rows, self.w2, self.b2, plan), weights, plan)


class ExpertList(nn.ModuleList):
    """Any modules as experts, on tokens of any shape.

    Each module maps its tokens `[n, ...]` to outputs `[n, ...]`, of one shape for all experts. In a
    layer with a capacity, n is that capacity, the unused tokens are 0, and nothing waits for the
    device. Without one, the counts are read back to the host on every call, and n may be 0 or 1.
    Batch normalisation would count those zeros, and needs more tokens: prefer `GroupNorm`.

    Args:
        modules: One for each expert.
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
        """Call each module on its own tokens, and mix their outputs.

        Args:
            x: The tokens, `[T, ...]`.
            weights: The weight of each choice, `[T, k]`.
            plan: Where the choices go, from `fk.route`.
            capacity: The capacity that `plan` is padded to, or None for a packed plan.

        Returns:
            The weighted sums, `[T, ...]`.
        """
        refuse_per_sample_gradients(self)
        check_plan(plan)
        check_contents(plan)
        check_same("number of experts", "plan", plan.counts.shape[0], "the list", len(self))
        check_tensor("x", x, "T, D, ...")
        rows = dispatch(x.flatten(1), plan).view(plan.num_rows, *x.shape[1:])
        if capacity is not None:
            check_padded(plan, capacity)
            shares, unused = rows.view(len(self), capacity, *x.shape[1:]).unbind(), 0
        else:
            *sizes, unused = torch.cat(
                [plan.offsets.diff(), plan.num_rows - plan.offsets[-1:]]
            ).tolist()
            shares = rows.split([*sizes, unused])[:-1]
        outputs = [expert(own) for expert, own in zip(self, shares, strict=True)]
        shape = outputs[0].shape[1:]
        for e, output in enumerate(outputs):
            check_same("output shape", f"expert {e}", output.shape[1:], "expert 0", shape)
        y = torch.cat(outputs)
        y = y.reshape(y.shape[0], math.prod(shape))
        mixed = combine(F.pad(y, (0, 0, 0, unused)) if capacity is None else y, weights, plan)
        return mixed.view(x.shape[0], *shape)


def run_one_expert(pool: nn.Module, num_experts: int, expert: int, x: Tensor) -> Tensor:
    """That expert's outputs for all of these tokens, from any kind of pool."""
    indices = torch.full((x.shape[0], 1), expert, device=x.device)
    return pool(x, torch.ones_like(indices, dtype=sum_dtype(x)), route(indices, num_experts))
