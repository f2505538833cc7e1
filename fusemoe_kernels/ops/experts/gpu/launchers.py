"""The expert operators on a GPU: which kernels each launches. operators.py has their contracts.

    forward, narrow     narrow_forward, sum_choices
    forward, general    product (up), product (down), sum_choices
    backward, narrow    narrow_backward, product (x), sum_parts
    backward, general   hidden_grad, weight_grad, product (x), sum_parts

With few rows the general kernels take small tiles. A split_product goes before a product whose
inner dimension is long, if that product alone would leave multiprocessors idle. If the experts'
tensors are not stacked, a first launch writes their addresses to a table.
"""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import Activation
from fusemoe_kernels.ops.experts.gpu.bias_grad import BIAS_CHUNK_ROWS, linear_bias_parts
from fusemoe_kernels.ops.experts.gpu.groups import Groups
from fusemoe_kernels.ops.experts.gpu.hidden_grad import Inputs, hidden_grad
from fusemoe_kernels.ops.experts.gpu.narrow_backward import narrow_backward
from fusemoe_kernels.ops.experts.gpu.narrow_forward import narrow_forward
from fusemoe_kernels.ops.experts.gpu.parts import ChunkRows, Gradients, sum_choices, sum_parts
from fusemoe_kernels.ops.experts.gpu.product import product
from fusemoe_kernels.ops.experts.gpu.tables import for_kernels
from fusemoe_kernels.ops.experts.gpu.tilings import is_large, narrow_tiling
from fusemoe_kernels.ops.experts.gpu.weight_grad import Layer, weight_grad_parts
from fusemoe_kernels.ops.routing.operators import ROUTING
from fusemoe_kernels.runtime import kernel_op
from fusemoe_kernels.runtime.availability import obstacle
from fusemoe_kernels.runtime.private import optional

_copy_each = optional("_foreach_copy_")  # casts a list of tensors in one launch


def grouped_product(
    rows: Tensor,
    weight_list: list[Tensor],
    bias_list: list[Tensor],
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    groups = Groups.of(counts, offsets, choices, 1, dtype)
    rows, weight, bias = _operands(groups, rows, weight_list, bias_list)
    product(groups, rows, weight, bias, out, transposed=True)


def grouped_product_backward(
    grad: Tensor,
    rows: Tensor,
    weight_list: list[Tensor],
    bias_list: list[Tensor],
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    wanted: list[bool],
    *outputs: Tensor,
) -> None:
    groups = Groups.of(counts, offsets, choices, 1, grad.dtype)
    rows, weight, _ = _operands(groups, rows, weight_list, [])
    rows_grad, weight_grad, bias_grad = _wanted(outputs)
    if rows_grad is not None:
        product(groups, grad, weight, None, rows_grad, transposed=False)
    layer = None if weight_grad is None else Layer(grad, rows, weight_grad)
    weight_part, _, chunk_rows = weight_grad_parts(groups, layer, None, gather=False)
    parts = Gradients(w1=weight_part, b1=linear_bias_parts(groups, grad, bias_grad))
    grads = Gradients(w1=weight_grad, b1=bias_grad)
    sum_parts(groups, parts, grads, None, ChunkRows(chunk_rows, BIAS_CHUNK_ROWS, BIAS_CHUNK_ROWS))


def ffn_forward(
    x: Tensor,
    weights: Tensor,
    w1_list: list[Tensor],
    b1_list: list[Tensor],
    w2_list: list[Tensor],
    b2_list: list[Tensor],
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
    activation = Activation.of(activation_name, seed, dropout_p)
    x, w1, b1, w2, b2 = _operands(groups, x, w1_list, b1_list, w2_list, b2_list)
    if not keep and (tiling := narrow_tiling("forward", groups, activation, x, w1, w2)):
        y = narrow_forward(groups, tiling, x, w1, b1, w2, b2, activation)
    else:
        hidden, y = groups.new_rows(w2.shape[2]), groups.new_rows(w2.shape[1])
        product(
            groups,
            x,
            w1,
            b1,
            hidden,
            transposed=True,
            gather=True,
            activation=activation,
            preactivations=preactivations if keep else None,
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
    w1_list: list[Tensor],
    b1_list: list[Tensor],
    w2_list: list[Tensor],
    b2_list: list[Tensor],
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
    activation = Activation.of(activation_name, seed, dropout_p)
    x, w1, b1, w2, b2 = _operands(groups, x, w1_list, b1_list, w2_list, b2_list)
    inputs, grads = Inputs(grad, x, weights, w1, b1, w2, b2), Gradients(*_wanted(outputs))

    z_grad = None if grads.x is None else groups.new_rows(w1.shape[1])
    if tiling := narrow_tiling("backward", groups, activation, x, w1, w2):
        parts, chunk_rows = narrow_backward(groups, tiling, inputs, activation, grads, z_grad)
    else:
        parts, chunk_rows = _general_backward(
            groups, inputs, activation, preactivations, grads, z_grad
        )
    if z_grad is not None:
        rows_grad = groups.new_rows(x.shape[1])
        product(groups, z_grad, w1, None, rows_grad, transposed=False)
        parts = parts._replace(x=rows_grad)
    sum_parts(groups, parts, grads, slots, chunk_rows)


def _general_backward(
    groups: Groups,
    inputs: Inputs,
    activation: Activation,
    preactivations: Tensor | None,
    grads: Gradients,
    z_grad: Tensor | None,
) -> tuple[Gradients, ChunkRows]:
    """As narrow_backward, at any width."""
    z_grad = groups.new_rows(inputs.w1.shape[1]) if z_grad is None else z_grad
    weighted = groups.new_rows(inputs.w2.shape[2])
    first = None if grads.w1 is None else Layer(z_grad, inputs.x.to(groups.dtype), grads.w1)
    second = None if grads.w2 is None else Layer(weighted, inputs.grad, grads.w2)
    parts, bias_chunk_rows = hidden_grad(
        groups, inputs, activation, preactivations, grads, z_grad, weighted
    )
    w1_parts, w2_parts, chunk_rows = weight_grad_parts(groups, first, second, gather=True)
    parts = parts._replace(w1=w1_parts, w2=w2_parts)
    return parts, ChunkRows(chunk_rows, bias_chunk_rows, bias_chunk_rows)


def _operands(groups: Groups, x: Tensor, *parameters: list[Tensor]) -> list[Any]:
    """An input, and each layer's weight and bias. Unless a cast here pays, kernels round them."""
    if is_large(groups, parameters[0][0]):
        x, layers = x.to(groups.dtype), list(parameters)
        layers[::2] = [_cast(weight, groups.dtype) for weight in layers[::2]]
        return [x, *for_kernels(*layers)]
    return [x, *for_kernels(*parameters)]


def _cast(weight: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    first = weight[0]
    if first.dtype == dtype:
        return weight
    if len(weight) == 1:
        return [first.to(dtype)]
    if _copy_each is None:
        return [torch.stack(weight).to(dtype)]
    stack = first.new_empty((len(weight), *first.shape), dtype=dtype)
    _copy_each(stack.unbind(), weight)
    return [stack]


def _wanted(gradients: tuple[Tensor, ...]) -> list[Tensor | None]:
    """Nothing need be computed for an empty gradient, which is how an unwanted one comes."""
    return [gradient if gradient.numel() else None for gradient in gradients]
