"""The expert operators. RoutingPlan is the glossary of their index arrays.

`dtype` is that of the result, and the narrowest that the products may round their operands to. In
a backward operator it is `grad.dtype`. Under autocast each floating input may have a dtype of its
own, which its gradient shares. `wanted` has a flag for each gradient; the others come back empty.
"""

import torch
from torch import Tensor

from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.kernel_op import empty_gradients, kernel_op

EXPERTS = Family("experts", "triton", "fusemoe_kernels.ops.experts.gpu.launchers")
NARROW_WIDTH = 256  # up to this width of x, the backward pass recomputes the hidden layer


@kernel_op(EXPERTS)
def grouped_product(
    backend: str,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """rows @ weight[e].T + bias[e] over each expert's rows. Unused rows are unread, and give 0."""
    return rows.new_empty((rows.shape[0], weight.shape[1]), dtype=dtype)


@kernel_op(EXPERTS)
def grouped_product_backward(
    backend: str,
    grad: Tensor,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    choices: Tensor,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of rows, weight and bias."""
    return empty_gradients(wanted, rows, weight, bias)


@kernel_op(EXPERTS)
def ffn_forward(
    backend: str,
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
    activation: str,
    dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """The output [T, out], and the pre-activations [rows, w1 rows], or [0, w1 rows] without `keep`.

    `weights` is float32. Dropout hashes the plan's row and the hidden unit. The pre-activations
    include b1, and their unused rows are 0.
    """
    return (
        x.new_empty((x.shape[0], w2.shape[1]), dtype=dtype),
        x.new_empty((choices.shape[0] if keep else 0, w1.shape[1]), dtype=dtype),
    )


@kernel_op(EXPERTS)
def ffn_backward(
    backend: str,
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
    activation: str,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weights, w1, b1, w2 and b2. Missing pre-activations are recomputed."""
    return empty_gradients(wanted, x, weights, w1, b1, w2, b2)
