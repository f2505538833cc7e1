"""The expert operators' gradients.

Autograd sees only tensors that are arguments of their own. So each Function takes the lists of
weights and biases joined, as its last arguments, and before them where each list starts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusemoe_kernels.ops.experts import operators
from fusemoe_kernels.ops.experts.deferred import CAN_DEFER, DeferredGradient
from fusemoe_kernels.ops.experts.per_expert import is_on_host, only_accumulates
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.runtime.autograd import apply, autocast_dtype, save, saved
from fusemoe_kernels.runtime.dropout import draw_seed

LARGE_WEIGHT = 2**18  # elements of one expert's, from which deferring its gradient pays


def linear(
    backend: str, rows: Tensor, weight: list[Tensor], bias: list[Tensor], plan: RoutingPlan
) -> Tensor:
    parameters = _distinct(weight + bias) if len(weight) + len(bias) > 2 else weight + bias
    return apply(
        _GroupedLinear,
        backend,
        rows,
        plan.counts,
        plan.offsets,
        plan.choices,
        autocast_dtype(rows),
        len(weight),
        *parameters,
    )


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
    seed = draw_seed(dropout_p, x.device)
    routing = plan.slots, plan.counts, plan.offsets, plan.choices, seed
    options = dropout_p, activation, autocast_dtype(x)
    if not torch.is_grad_enabled() and not is_compiling():  # nothing need be joined or saved
        out, _ = operators.ffn_forward(
            backend, x, weights, w1, b1, w2, b2, *routing, *options, False
        )
        return out
    parameters = w1 + b1 + w2 + b2
    if len(parameters) > 4:
        parameters = _distinct(parameters)
    second = len(w1) + len(b1)
    keep = (
        x.shape[1] > operators.NARROW_WIDTH
        and torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in (x, weights, *parameters))
    )
    return apply(
        _ExpertFFN,
        backend,
        x,
        weights,
        *routing,
        (*options, keep),
        (len(w1), second, second + len(w2)),
        *parameters,
    )


def _distinct(parameters: list[Tensor]) -> list[Tensor]:
    """torch.compile refuses a Function that gets one tensor twice, as tied experts would give."""
    return [own.view_as(own) for own in parameters] if is_compiling() else parameters


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        backend, rows, counts, offsets, choices, dtype, start, *parameters = arguments
        save(ctx, backend, rows, counts, offsets, choices, *parameters)
        ctx.start, weight, bias = start, parameters[:start], parameters[start:]
        return operators.grouped_product(
            backend, rows, weight, bias, counts, offsets, choices, dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, counts, offsets, choices, *parameters = saved(ctx)
        start, for_rows, needed = ctx.start, ctx.needs_input_grad[1], ctx.needs_input_grad[7:]
        weight, bias, for_weight = parameters[:start], parameters[start:], any(needed[:start])
        deferring = for_weight and start > 1 and _can_defer(ctx.backend, weight, counts)
        wanted = [for_rows, for_weight and not deferring, any(needed[start:])]
        rows_grad, *stacked = operators.grouped_product_backward(
            ctx.backend, grad, rows, weight, bias, counts, offsets, choices, wanted
        )
        shares = _shares(stacked, (weight, bias), wanted[1:], counts)
        if deferring:
            firsts = offsets.tolist()
            for e, count in enumerate(counts.tolist()):
                if count > 0 and needed[e]:
                    own = slice(firsts[e], firsts[e] + count)
                    shares[e] = DeferredGradient(grad[own], rows[own], weight[e].dtype)
        return None, rows_grad if for_rows else None, None, None, None, None, None, *shares


def _can_defer(backend: str, weight: list[Tensor], counts: Tensor) -> bool:
    return (
        CAN_DEFER
        and backend == "native"
        and is_on_host(counts)
        and weight[0].numel() >= LARGE_WEIGHT
        and all(only_accumulates(own) for own in weight if own.requires_grad)
    )


class _ExpertFFN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        backend, x, weights, *routing, options, starts = arguments[:10]
        parameters = list(arguments[10:])
        out, preactivations = operators.ffn_forward(
            backend, x, weights, *_lists(parameters, starts), *routing, *options
        )
        dropout_p, activation, _, keep = options
        save(ctx, backend, x, weights, *routing, preactivations if keep else None, *parameters)
        ctx.options, ctx.starts = (dropout_p, activation), starts
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = saved(ctx), ctx.needs_input_grad
        x, weights, slots, counts, *others = tensors[:8]
        layers = _lists(tensors[8:], ctx.starts)
        wanted = [*needed[1:3], *map(any, _lists(needed[10:], ctx.starts))]
        given: list[Any] = [grad, x, weights, *layers, slots, counts, *others, *ctx.options, wanted]
        x_grad, weights_grad, *stacked = operators.ffn_backward(ctx.backend, *given)
        inputs = x_grad if needed[1] else None, weights_grad if needed[2] else None
        return None, *inputs, *[None] * 7, *_shares(stacked, layers, wanted[2:], counts)


def _lists(joined: Sequence[Any], starts: tuple[int, int, int]) -> tuple[Any, ...]:
    """What belongs to w1, b1, w2 and b2."""
    b1, w2, b2 = starts
    return joined[:b1], joined[b1:w2], joined[w2:b2], joined[b2:]


def _shares(
    stacked: list[Tensor], lists: tuple[list[Tensor], ...], wanted: list[bool], counts: Tensor
) -> list[Tensor | None]:
    """Each list's stacked gradient, as one for each of the joined tensors."""
    shares: list[Tensor | None] = []
    idle = None
    for i, tensors in enumerate(lists):
        if not wanted[i]:
            shares += [None] * len(tensors)
        elif len(tensors) == 1 and tensors[0].ndim == stacked[i].ndim:
            shares.append(stacked[i])
        else:
            if idle is None:
                known = counts.tolist() if is_on_host(counts) else []
                idle = [e for e, count in enumerate(known) if count == 0]
            own: list[Tensor | None] = list(stacked[i].unbind())
            for e in idle:
                if only_accumulates(tensors[e]):
                    own[e] = None  # adding zeros would change nothing
            shares += own
    return shares
