"""The expert operators. __init__.py has the glossary of their index arrays.

`dtype` is that of the result, and the narrowest that the products may round their operands to. In
a backward operator it is `grad.dtype`. Under autocast each floating input may have a dtype of its
own, which its gradient shares. `wanted` has a flag for each gradient; the others come back empty.
Weights and biases are lists, as per_expert.py describes, and their gradients are stacked.
"""

import torch
from torch import Tensor

from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.kernel_op import empty_beside, empty_gradients, kernel_op

EXPERTS = Family("experts", "triton", "fusemoe_kernels.ops.experts.gpu.launchers")


@kernel_op(EXPERTS)
def grouped_product(
    backend: str,
    rows: Tensor,
    weight: list[Tensor],
    bias: list[Tensor],
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """rows @ weight[e].T + bias[e] over each expert's rows. Unused rows are unread, and give 0."""
    return empty_beside(rows, dtype, rows.shape[0], weight[0].shape[-2])


@kernel_op(EXPERTS)
def grouped_product_backward(
    backend: str,
    grad: Tensor,
    rows: Tensor,
    weight: list[Tensor],
    bias: list[Tensor],
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of rows, weight and bias."""
    (rows_grad,) = empty_gradients(wanted[:1], rows)
    return rows_grad, *_layer_gradients(wanted[1:], counts, weight, bias)


@kernel_op(EXPERTS)
def ffn_forward(
    backend: str,
    x: Tensor,
    weights: Tensor,
    w1: list[Tensor],
    b1: list[Tensor],
    w2: list[Tensor],
    b2: list[Tensor],
    slots: Tensor,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """The output [T, out], and the pre-activations [rows, w1 rows], or [0, w1 rows] without `keep`.

    `weights` is float32. Dropout hashes the plan's row and the hidden unit. The pre-activations
    include b1. Each backend orders their rows in its own way, and sets the unused ones to 0.
    """
    return (
        empty_beside(x, dtype, x.shape[0], w2[0].shape[-2]),
        empty_beside(x, dtype, choices.shape[0] if keep else 0, w1[0].shape[-2]),
    )


@kernel_op(EXPERTS)
def ffn_backward(
    backend: str,
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    w1: list[Tensor],
    b1: list[Tensor],
    w2: list[Tensor],
    b2: list[Tensor],
    slots: Tensor,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    seed: Tensor | None,
    preactivations: Tensor | None,
    dropout_p: float,
    activation: str,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weights, w1, b1, w2 and b2. Missing pre-activations are recomputed."""
    x_grad, weights_grad = empty_gradients(wanted[:2], x, weights)
    return (
        x_grad,
        weights_grad,
        *_layer_gradients(wanted[2:4], counts, w1, b1),
        *_layer_gradients(wanted[4:], counts, w2, b2),
    )


def _layer_gradients(
    wanted: list[bool], counts: Tensor, weight: list[Tensor], bias: list[Tensor]
) -> tuple[Tensor, Tensor]:
    first, experts = weight[0], counts.shape[0]
    *_, outputs, inputs = first.shape
    return (
        first.new_empty(experts, outputs, inputs) if wanted[0] else first.new_empty(0),
        bias[0].new_empty(experts, outputs) if wanted[1] and bias else first.new_empty(0),
    )
