"""The public expert operations and their autograd.Functions."""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts import kernels, reference
from fusemoe_kernels.ops.experts.kernels import EXPERTS, NARROW_WIDTH
from fusemoe_kernels.ops.routing.plan import RoutingPlan, check_rows, check_tokens, check_weights
from fusemoe_kernels.runtime.autograd import apply, autocast_dtype, for_each_input, save, saved
from fusemoe_kernels.runtime.backend import choose_backend
from fusemoe_kernels.runtime.checks import check_choice, check_number, check_same, check_tensor
from fusemoe_kernels.runtime.dropout import draw_seed
from fusemoe_kernels.runtime.plain import once_per_signature

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "swiglu")


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, plan: RoutingPlan) -> Tensor:
    """Apply each expert's Linear layer to its own rows: [rows, in] -> [rows, out].

    `rows` is laid out as `dispatch` does, `weight` is [E, out, in] and `bias` [E, out] or None.
    Unused rows give 0, and an idle expert's gradient is exactly 0.
    """
    _check_linear(rows, weight, bias, plan)
    _check_dtypes("rows", rows, weight=weight, bias=bias)
    backend = choose_backend(EXPERTS, rows)
    if backend == "reference":
        return reference.grouped_linear(rows, weight, bias, plan)
    return apply(
        _GroupedLinear,
        rows,
        weight,
        bias,
        plan.counts,
        plan.offsets,
        plan.choices,
        autocast_dtype(rows),
        backend,
    )


def expert_ffn(
    x: Tensor,
    weights: Tensor,
    plan: RoutingPlan,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    activation: str = "gelu",
    dropout_p: float = 0.0,
) -> Tensor:
    """Dispatch, linear, activation, dropout, linear and combine, as one: [T, D] -> [T, out].

    `weights` is [T, k], `w1` [E, hidden, D] and `w2` [E, out, hidden]. The biases [E, hidden] and
    [E, out] may be None. `activation` is "gelu", "gelu_tanh", "relu", "silu" or "swiglu", for
    which `w1` and `b1` have 2 * hidden rows, the gate's half first.

    A dropped choice adds nothing, and an idle expert's gradient is exactly 0. Under autocast,
    float32 parameters are read as they are, and the result has autocast's dtype.
    """
    _check_ffn(x, weights, plan, w1, b1, w2, b2, activation, dropout_p)
    _check_dtypes("x", x, w1=w1, b1=b1, w2=w2, b2=b2)
    backend = choose_backend(EXPERTS, x, weights)
    if backend == "reference":
        return reference.expert_ffn(
            x, weights, plan, w1, b1, w2, b2, activation=activation, dropout_p=dropout_p
        )
    inputs = (x, weights.float(), w1, b1, w2, b2)
    keep = (
        w1.shape[2] > NARROW_WIDTH
        and torch.is_grad_enabled()
        and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    )
    return apply(
        _ExpertFFN,
        *inputs,
        plan.slots,
        plan.counts,
        plan.offsets,
        plan.choices,
        draw_seed(dropout_p, x.device),
        float(dropout_p),
        activation,
        autocast_dtype(x),
        keep,
        backend,
    )


# Both Functions take their operator's arguments, tensors first, and then the backend.
class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, _, backend = arguments
        save(ctx, backend, *tensors)
        return kernels.grouped_product(backend, *arguments[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [*saved(ctx), ctx.needs_input_grad[:3]]
        return for_each_input(ctx, kernels.grouped_product_backward(ctx.backend, grad, *arguments))


class _ExpertFFN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, dropout_p, activation, _, keep, backend = arguments
        out, preactivations = kernels.ffn_forward(backend, *arguments[:-1])
        save(ctx, backend, *tensors, preactivations if keep else None)
        ctx.options = dropout_p, activation
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [*saved(ctx), *ctx.options, ctx.needs_input_grad[:6]]
        return for_each_input(ctx, kernels.ffn_backward(ctx.backend, grad, *arguments))


@once_per_signature
def _check_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, plan: RoutingPlan) -> None:
    check_rows("rows", rows, plan)
    _check_layer("weight", weight, "bias", bias, "rows", rows, plan)
    check_same("input width", "weight", weight.shape[2], "rows", rows.shape[1])


@once_per_signature
def _check_ffn(
    x: Tensor,
    weights: Tensor,
    plan: RoutingPlan,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    dropout_p: float,
) -> None:
    check_tokens("x", x, plan)
    check_weights(weights, plan)
    check_choice("activation", activation, ACTIVATIONS)
    check_number("dropout_p", dropout_p, 0, 1)
    _check_layer("w1", w1, "b1", b1, "x", x, plan)
    _check_layer("w2", w2, "b2", b2, "x", x, plan)
    check_same("input width", "w1", w1.shape[2], "x", x.shape[1])
    if activation != "swiglu":
        check_same("hidden size", "w1", w1.shape[1], "w2", w2.shape[2])
    elif w1.shape[1] != 2 * w2.shape[2]:
        raise ValueError(
            "with swiglu, w1 must have twice the hidden size of w2, "
            f"got {w1.shape[1]} and {w2.shape[2]}"
        )


def _check_layer(
    name: str,
    weight: Tensor,
    bias_name: str,
    bias: Tensor | None,
    input_name: str,
    x: Tensor,
    plan: RoutingPlan,
) -> None:
    check_tensor(name, weight, "E, out, in")
    check_same("number of experts", name, weight.shape[0], "plan", plan.counts.shape[0])
    check_same("device", name, weight.device, input_name, x.device)
    if bias is not None:
        check_tensor(bias_name, bias, "E, out")
        check_same("leading shape [E, out]", bias_name, bias.shape, name, weight.shape[:2])
        check_same("device", bias_name, bias.device, input_name, x.device)


def _check_dtypes(input_name: str, x: Tensor, **parameters: Tensor | None) -> None:
    """Apart from the other checks, since autocast decides what goes together."""
    dtype = x.dtype
    for name, own in parameters.items():
        if own is not None and own.dtype != dtype and autocast_dtype(own) != autocast_dtype(x):
            check_same("dtype", name, own.dtype, input_name, dtype)
