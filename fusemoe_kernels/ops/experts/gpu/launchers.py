"""The expert operators on a GPU: which kernels each one launches. kernels.py has their contracts.

    forward, narrow     narrow_forward, sum_choices
    forward, general    product (up), product (down), sum_choices
    backward, narrow    narrow_backward, product (x), sum_parts
    backward, general   hidden_grad, weight_parts, product (x), sum_parts

With few rows the general kernels take small tiles. A split_product goes before a product whose
inner dimension is long, if that product alone would leave multiprocessors idle.
"""

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import Activation
from fusemoe_kernels.ops.experts.gpu.bias_grad import BIAS_SPAN, linear_bias_parts
from fusemoe_kernels.ops.experts.gpu.groups import Groups
from fusemoe_kernels.ops.experts.gpu.hidden_grad import Inputs, hidden_grad
from fusemoe_kernels.ops.experts.gpu.narrow_backward import narrow_backward
from fusemoe_kernels.ops.experts.gpu.narrow_forward import narrow_forward
from fusemoe_kernels.ops.experts.gpu.parts import Gradients, Spans, sum_choices, sum_parts
from fusemoe_kernels.ops.experts.gpu.product import product
from fusemoe_kernels.ops.experts.gpu.tiles import narrow_tile, worth_casting
from fusemoe_kernels.ops.experts.gpu.weight_grad import Layer, weight_parts
from fusemoe_kernels.ops.routing.kernels import ROUTING
from fusemoe_kernels.runtime import kernel_op
from fusemoe_kernels.runtime.availability import obstacle
from fusemoe_kernels.runtime.dropout import keep_scale, keep_threshold


def grouped_product(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    groups = Groups.of(counts, offsets, choices, 1, dtype)
    rows, weight = _operands(groups, rows, weight)
    product(groups, rows, weight, bias, out, transposed=True)


def grouped_product_backward(
    grad: Tensor,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    wanted: list[bool],
    *outputs: Tensor,
) -> None:
    groups = Groups.of(counts, offsets, choices, 1, grad.dtype)
    rows, weight = _operands(groups, rows, weight)
    rows_grad, weight_grad, bias_grad = _wanted(outputs)
    if rows_grad is not None:
        product(groups, grad, weight, None, rows_grad, transposed=False)
    layer = None if weight_grad is None else Layer(grad, rows, weight_grad)
    weight_part, _, span = weight_parts(groups, layer, None, gather=False)
    parts = Gradients(w1=weight_part, b1=linear_bias_parts(groups, grad, bias_grad))
    grads = Gradients(w1=weight_grad, b1=bias_grad)
    sum_parts(groups, parts, grads, None, Spans(span, BIAS_SPAN, BIAS_SPAN))


def ffn_forward(
    x: Tensor,
    weights: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    slots: Tensor,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    activation_name: str,
    dtype: torch.dtype,
    keep: bool,
    out: Tensor,
    preactivations: Tensor,
) -> None:
    groups = Groups.of(counts, offsets, choices, slots.shape[1], dtype)
    activation = Activation(activation_name, seed, keep_threshold(dropout_p), keep_scale(dropout_p))
    x, w1, w2 = _operands(groups, x, w1, w2)
    if not keep and (tile := narrow_tile("forward", groups, activation, x, w1, w2)):
        y = narrow_forward(groups, tile, x, w1, b1, w2, b2, activation)
    else:
        hidden, y = groups.new_rows(w2.shape[2]), groups.new_rows(w2.shape[1])
        kept = preactivations if keep else None
        product(
            groups,
            x,
            w1,
            b1,
            hidden,
            transposed=True,
            gather=True,
            activation=activation,
            kept=kept,
        )
        product(groups, hidden, w2, b2, y, transposed=True)
    if obstacle("native", x.device) is None:  # it needs no compile, and launches sooner
        kernel_op.launch(ROUTING, "sum_choices", "native", x.device, [y, weights, slots, out])
    else:
        sum_choices(y, weights, slots, out)


def ffn_backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    slots: Tensor,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    seed: Tensor | None,
    preactivations: Tensor | None,
    dropout_p: float,
    activation_name: str,
    wanted: list[bool],
    *outputs: Tensor,
) -> None:
    groups = Groups.of(counts, offsets, choices, slots.shape[1], grad.dtype)
    activation = Activation(activation_name, seed, keep_threshold(dropout_p), keep_scale(dropout_p))
    x, w1, w2 = _operands(groups, x, w1, w2)
    inputs, grads = Inputs(grad, x, weights, w1, b1, w2, b2), Gradients(*_wanted(outputs))

    z_grad = None if grads.x is None else groups.new_rows(w1.shape[1])
    if tile := narrow_tile("backward", groups, activation, x, w1, w2):
        parts, spans = narrow_backward(groups, tile, inputs, activation, grads, z_grad)
    else:
        parts, spans = _general_backward(groups, inputs, activation, preactivations, grads, z_grad)
    if z_grad is not None:
        rows_grad = groups.new_rows(x.shape[1])
        product(groups, z_grad, w1, None, rows_grad, transposed=False)
        parts = parts._replace(x=rows_grad)
    sum_parts(groups, parts, grads, slots, spans)


def _general_backward(
    groups: Groups,
    inputs: Inputs,
    activation: Activation,
    kept: Tensor | None,
    grads: Gradients,
    z_grad: Tensor | None,
) -> tuple[Gradients, Spans]:
    """As narrow_backward, at any width."""
    first = second = weighted = None
    if grads.w1 is not None:
        z_grad = groups.new_rows(inputs.w1.shape[1]) if z_grad is None else z_grad
        first = Layer(z_grad, inputs.x.to(groups.dtype), grads.w1)
    if grads.w2 is not None:
        weighted = groups.new_rows(inputs.w2.shape[2])
        second = Layer(weighted, inputs.grad, grads.w2)
    parts, bias_span = hidden_grad(groups, inputs, activation, kept, grads, z_grad, weighted)
    w1_parts, w2_parts, span = weight_parts(groups, first, second, gather=True)
    return parts._replace(w1=w1_parts, w2=w2_parts), Spans(span, bias_span, bias_span)


def _operands(groups: Groups, *tensors: Tensor) -> tuple[Tensor, ...]:
    """An input and its weights, cast here if that pays; otherwise kernels round as they read."""
    if worth_casting(groups, tensors[1]):
        return tuple(x if x.dtype == groups.dtype else x.to(groups.dtype) for x in tensors)
    return tensors


def _wanted(gradients: tuple[Tensor, ...]) -> list[Tensor | None]:
    """Nothing need be computed for an empty gradient, which is how an unwanted one comes."""
    return [gradient if gradient.numel() else None for gradient in gradients]
