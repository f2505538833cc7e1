"""The expert operators' gradients.

Autograd sees only tensors that are arguments of their own. So each Function takes the lists of
weights and biases joined, as its last arguments, and before them the lists' `lengths`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts import kernels
from fusemoe_kernels.ops.experts.deferred import DeferredGradient
from fusemoe_kernels.ops.experts.per_expert import is_on_host, only_accumulates, share_out
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.runtime.autograd import apply, autocast_dtype, save, saved
from fusemoe_kernels.runtime.dropout import draw_seed

LARGE_WEIGHT = 2**18  # elements of one expert's, from which deferring its gradient pays


def linear(
    backend: str, rows: Tensor, weight: list[Tensor], bias: list[Tensor], plan: RoutingPlan
) -> Tensor:
    groups, lengths = (plan.counts, plan.offsets, plan.choices), (len(weight), len(bias))
    dtype = autocast_dtype(rows)
    return apply(_GroupedLinear, backend, rows, *groups, dtype, lengths, *weight, *bias)


def feed_forward(
    backend: str,
    x: Tensor,
    weights: Tensor,
    plan: RoutingPlan,
    layers: tuple[list[Tensor], ...],
    activation: str,
    dropout_p: float,
) -> Tensor:
    w1, b1, w2, b2 = layers
    parameters = w1 + b1 + w2 + b2
    keep = (
        x.shape[1] > kernels.NARROW_WIDTH
        and torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in (x, weights, *parameters))
    )
    return apply(
        _ExpertFFN,
        backend,
        x,
        weights,
        plan.slots,
        plan.counts,
        plan.offsets,
        plan.choices,
        draw_seed(dropout_p, x.device),
        (dropout_p, activation, autocast_dtype(x), keep),
        (len(w1), len(b1), len(w2), len(b2)),
        *parameters,
    )


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        backend, rows, counts, offsets, choices, dtype, ctx.lengths, *parameters = arguments
        save(ctx, backend, rows, counts, offsets, choices, *parameters)
        weight, bias = _lists(parameters, arguments[6])
        return kernels.grouped_product(backend, rows, weight, bias, counts, offsets, choices, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, counts, offsets, choices, *parameters = saved(ctx)
        layer, needed = _lists(parameters, ctx.lengths), ctx.needs_input_grad
        wanted = [needed[1], *map(any, _lists(needed[7:], ctx.lengths))]
        deferring = wanted[1] and _can_defer(ctx.backend, layer[0], counts)
        wanted[1] = wanted[1] and not deferring
        arguments = [grad, rows, *layer, counts, offsets, choices, wanted]
        rows_grad, *stacked = kernels.grouped_product_backward(ctx.backend, *arguments)
        shares = _shares(stacked, layer, wanted[1:], counts)
        if deferring:
            for e, (start, count) in enumerate(
                zip(offsets.tolist(), counts.tolist(), strict=False)
            ):
                if count > 0 and needed[7 + e]:
                    own = slice(start, start + count)
                    shares[e] = DeferredGradient(grad[own], rows[own], layer[0][e].dtype)
        return None, rows_grad if needed[1] else None, *[None] * 5, *shares


def _can_defer(backend: str, weight: list[Tensor], counts: Tensor) -> bool:
    return (
        len(weight) > 1
        and backend == "native"
        and is_on_host(counts)
        and weight[0].numel() >= LARGE_WEIGHT
        and all(only_accumulates(own) for own in weight if own.requires_grad)
    )


class _ExpertFFN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        backend, x, weights, *routing, options, lengths = arguments[:10]
        parameters = list(arguments[10:])
        out, preactivations = kernels.ffn_forward(
            backend, x, weights, *_lists(parameters, lengths), *routing, *options
        )
        dropout_p, activation, _, keep = options
        save(ctx, backend, x, weights, *routing, preactivations if keep else None, *parameters)
        ctx.options, ctx.lengths = (dropout_p, activation), lengths
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = saved(ctx), ctx.needs_input_grad
        x, weights, slots, counts, *others = tensors[:8]
        layers = _lists(tensors[8:], ctx.lengths)
        wanted = [*needed[1:3], *map(any, _lists(needed[10:], ctx.lengths))]
        arguments = [grad, x, weights, *layers, slots, counts, *others, *ctx.options, wanted]
        x_grad, weights_grad, *stacked = kernels.ffn_backward(ctx.backend, *arguments)
        inputs = x_grad if needed[1] else None, weights_grad if needed[2] else None
        return None, *inputs, *[None] * 7, *_shares(stacked, layers, wanted[2:], counts)


def _lists(joined: Sequence[Any], lengths: Sequence[int]) -> list[Any]:
    lists, start = [], 0
    for length in lengths:
        lists.append(joined[start : start + length])
        start += length
    return lists


def _shares(
    stacked: list[Tensor], lists: list[list[Tensor]], wanted: list[bool], counts: Tensor
) -> list[Tensor | None]:
    """A gradient for each of the joined tensors."""
    shares: list[Tensor | None] = []
    for i, tensors in enumerate(lists):
        shares += share_out(stacked[i], tensors, counts) if wanted[i] else [None] * len(tensors)
    return shares
