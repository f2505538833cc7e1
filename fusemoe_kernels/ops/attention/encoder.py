"""The whole of MultiTimeAttention as one operation, on a CPU and with its default queries.

At the usual sizes its forty small torch calls would take longer than its arithmetic.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.attention.functions import check_limits
from fusemoe_kernels.ops.attention.operators import ATTENTION
from fusemoe_kernels.runtime.autograd import apply, for_each_input, save, saved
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


def encode_series(
    value: Tensor,
    times: Tensor,
    mask: Tensor | None,
    weights: Weights,
    queries: int,
    heads: int,
    dropout_p: float,
) -> Tensor:
    """[B, Lq, O] of value's dtype, at Lq = `queries` times that lie evenly over [0, 1].

    The caller has checked `value` [B, Lk, C], the float32 `times` [B, Lk] and the boolean `mask`
    [B, Lk, C or 1].
    """
    _check_weights(value, queries, heads, dropout_p, *weights)
    if weights.frequencies.dtype != torch.float32 or weights.phases.dtype != torch.float32:
        weights = weights._replace(
            frequencies=weights.frequencies.float(), phases=weights.phases.float()
        )
    seed = draw_seed(dropout_p, value.device)
    return apply(_Encode, value, times, mask, seed, queries, heads, float(dropout_p), *weights)


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        times: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        queries: int,
        heads: int,
        dropout_p: float,
        *weights: Any,
    ) -> Tensor:
        inputs: tuple[Any, ...] = value, times, mask, seed, *weights
        options: tuple[Any, ...] = queries, heads, dropout_p
        out, *intermediates = encode("native", *inputs, *options)
        save(ctx, "native", *intermediates, *inputs)
        ctx.heads, ctx.dropout_p = heads, dropout_p
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_value, *_ = ctx.needs_input_grad
        options: tuple[Any, ...] = ctx.heads, ctx.dropout_p, for_value
        value_grad, *weight_grads = encode_backward("native", grad, *saved(ctx), *options)
        return for_each_input(ctx, [value_grad, *[None] * 6, *weight_grads])


@kernel_op(ATTENTION, strided=("value",))
def encode(
    backend: str,
    value: Tensor,
    times: Tensor,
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
    queries: int,
    heads: int,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, and what the backward pass reads: `embed_series`' outputs and the attention's."""
    (batch, keys, channels), features = value.shape, phases.shape[0]
    return (
        value.new_empty(batch, queries, output_weight.shape[0]),
        times.new_empty(batch, keys, features),  # key_features
        times.new_empty(1, queries, features),  # query_features
        times.new_empty(batch, 1, 0 if count_weight is None else 2 * channels),  # count_features
        times.new_empty(batch, keys, dtype=torch.bool),  # live: the steps with an observation
        value.new_empty(batch, queries * heads, 1, channels),  # attended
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
    value: Tensor, queries: int, heads: int, dropout_p: float, *weights: Any
) -> None:
    """A user may have put other Linear layers in the place of the projections."""
    (_, keys, channels), own = value.shape, Weights(*weights)
    features, outputs = own.key_weight.shape[0], own.output_weight.shape[0]
    check_limits(queries * heads, keys, channels, 1, features)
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
