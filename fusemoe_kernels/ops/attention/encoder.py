"""The whole of MultiTimeAttention as one operation, on a CPU and with its default queries.

At the usual sizes its forty small torch calls would take longer than its arithmetic.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.attention.functions import check_limits
from fusemoe_kernels.ops.attention.operators import ATTENTION
from fusemoe_kernels.runtime.autograd import apply, for_each_input, save, saved
from fusemoe_kernels.runtime.backend import choose_backend
from fusemoe_kernels.runtime.checks import check_number, check_same, check_tensor
from fusemoe_kernels.runtime.dropout import draw_seed
from fusemoe_kernels.runtime.kernel_op import empty_gradients, kernel_op
from fusemoe_kernels.runtime.plain import once_per_signature


class Weights(NamedTuple):
    """E is the number of time features, and O the width of the result."""

    frequencies: Tensor  # [E]
    phases: Tensor  # [E]
    query_weight: Tensor  # [E, E]
    query_bias: Tensor | None  # [E]
    key_weight: Tensor  # [E, E]
    output_weight: Tensor  # [O, H * C]
    output_bias: Tensor | None  # [O]
    count_weight: Tensor | None  # [O, 2 * C]


def can_encode(value: Tensor, times: Tensor, weights: Weights) -> bool:
    """Of the attention's backends, only the CPU's is native."""
    return not times.requires_grad and choose_backend(ATTENTION, value, *weights) == "native"


def encode_series(
    value: Tensor,
    times: Tensor,
    grid: Tensor,
    mask: Tensor | None,
    weights: Weights,
    heads: int,
    dropout_p: float,
) -> Tensor:
    """[B, Lq, O] of value's dtype, from float32 `times` [B, Lk] and query times `grid` [1, Lq].

    The caller has checked the series, and `mask` is boolean, [B, Lk, C or 1].
    """
    _check_weights(value, grid, heads, dropout_p, *weights)
    series = value, times, grid, mask, draw_seed(dropout_p, value.device)
    waves = weights.frequencies.float(), weights.phases.float()
    return apply(_Encode, *series, *waves, *weights[2:], heads, float(dropout_p))


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out, *kept = encode("native", *arguments)
        save(ctx, "native", *kept, *arguments[:-2])
        ctx.options = arguments[-2:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = *saved(ctx), *ctx.options, ctx.needs_input_grad[0]
        value_grad, *weight_grads = encode_backward("native", grad, *arguments)
        return for_each_input(ctx, [value_grad, None, None, None, None, *weight_grads])


@kernel_op(ATTENTION, strided=("value",))
def encode(
    backend: str,
    value: Tensor,
    times: Tensor,
    grid: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    frequencies: Tensor,
    phases: Tensor,
    query_weight: Tensor,
    query_bias: Tensor | None,
    key_weight: Tensor,
    output_weight: Tensor,
    output_bias: Tensor | None,
    count_weight: Tensor | None,
    heads: int,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the four outputs of `embed_series` with float32 features, and the attention's."""
    (batch, keys, channels), queries, features = value.shape, grid.shape[1], phases.shape[0]
    return (
        value.new_empty(batch, queries, output_weight.shape[0]),
        times.new_empty(batch, keys, features),
        times.new_empty(1, queries, features),
        times.new_empty(batch, 1, 0 if count_weight is None else 2 * channels),
        times.new_empty(batch, keys, dtype=torch.bool),
        value.new_empty(batch, queries * heads, 1, channels),
    )


@kernel_op(ATTENTION, strided=("value",))
def encode_backward(
    backend: str,
    grad: Tensor,
    key_features: Tensor,
    query_features: Tensor,
    count_features: Tensor,
    live: Tensor,
    attended: Tensor,
    value: Tensor,
    times: Tensor,
    grid: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    frequencies: Tensor,
    phases: Tensor,
    query_weight: Tensor,
    query_bias: Tensor | None,
    key_weight: Tensor,
    output_weight: Tensor,
    output_bias: Tensor | None,
    count_weight: Tensor | None,
    heads: int,
    dropout_p: float,
    for_value: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the value and of the weights."""
    of_queries = frequencies, phases, query_weight, query_bias, key_weight
    of_outputs = output_weight, output_bias, count_weight
    return empty_gradients([for_value] + [True] * 8, value, *of_queries, *of_outputs)


@once_per_signature
def _check_weights(
    value: Tensor, grid: Tensor, heads: int, dropout_p: float, *weights: Any
) -> None:
    """A user may have put other Linear layers in the place of the projections."""
    (_, keys, channels), own = value.shape, Weights(*weights)
    features, outputs = own.key_weight.shape[0], own.output_weight.shape[0]
    check_limits(grid.shape[1] * heads, keys, channels, 1, features)
    check_number("dropout", dropout_p, 0, 1)
    check_same("remainder", "embed_time over num_heads", features % heads, "a whole number", 0)
    vector, square = (features,), (features, features)
    shapes = [vector, vector, square, vector, square]
    shapes += [(outputs, heads * channels), (outputs,), (outputs, 2 * channels)]
    for name, weight, shape in zip(Weights._fields, weights, shapes, strict=True):
        if weight is not None:
            check_tensor(name, weight, "...")
            check_same("shape", name, weight.shape, "the layer's", shape)
            check_same("device", name, weight.device, "values", value.device)
