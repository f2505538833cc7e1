"""The expert operators' gradients.

Autograd sees only tensors that are arguments of their own. So each Function takes the lists of
weights and biases joined, right after its other differentiable inputs. Its `forward` unpacks
`*arguments`, since Dynamo can mistake named arguments beside a starred one for a missing `ctx`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusemoe_kernels.ops.experts import operators
from fusemoe_kernels.ops.experts.deferred import CAN_DEFER, DeferredGradient
from fusemoe_kernels.ops.experts.per_expert import is_on_host, only_accumulates
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.runtime.autograd import apply, autocast_dtype, for_each_input, save, saved
from fusemoe_kernels.runtime.dropout import draw_seed

LARGE_WEIGHT = 2**18  # elements of one expert's, from which deferring its gradient pays
# Up to this width of x, computing the pre-activations again is as fast as keeping them.
RECOMPUTED_WIDTH = {"native": 48, "triton": 256}


def linear(
    backend: str, rows: Tensor, weight: list[Tensor], bias: list[Tensor], plan: RoutingPlan
) -> Tensor:
    parameters = _distinct(weight + bias) if len(weight) + len(bias) > 2 else weight + bias
    groups = plan.counts, plan.offsets, plan.choices
    options = backend, autocast_dtype(rows), len(weight)
    return apply(_GroupedLinear, rows, *parameters, *groups, options)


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
    dtype = autocast_dtype(x)
    if not torch.is_grad_enabled() and not is_compiling():  # nothing need be joined or saved
        out, _ = operators.ffn_forward(
            backend, x, weights, w1, b1, w2, b2, *routing, dropout_p, activation, dtype, False
        )
        return out
    parameters = w1 + b1 + w2 + b2
    if len(parameters) > 4:
        parameters = _distinct(parameters)
    w2_start = len(w1) + len(b1)
    ends = len(w1), w2_start, w2_start + len(w2), len(parameters)
    keep = (
        x.shape[1] > RECOMPUTED_WIDTH[backend]
        and torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in (x, weights, *parameters))
    )
    options = backend, dropout_p, activation, dtype, keep, ends
    return apply(_ExpertFFN, x, weights, *parameters, *routing, options)


def _distinct(parameters: list[Tensor]) -> list[Tensor]:
    """torch.compile refuses a Function that gets one tensor twice, as tied experts would give."""
    return [own.view_as(own) for own in parameters] if is_compiling() else parameters


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        rows, *parameters, counts, offsets, choices, options = arguments
        backend, dtype, bias_start = options
        save(ctx, backend, rows, counts, offsets, choices, *parameters)
        ctx.ends = bias_start, len(parameters)
        weight, bias = _lists(parameters, ctx.ends)
        return operators.grouped_product(
            backend, rows, weight, bias, counts, offsets, choices, dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, counts, offsets, choices, *parameters = saved(ctx)
        for_rows, *for_parameters = ctx.needs_input_grad
        weight, bias = _lists(parameters, ctx.ends)
        for_weight, for_bias = _lists(for_parameters, ctx.ends)
        deferring = any(for_weight) and len(weight) > 1 and _can_defer(ctx.backend, weight, counts)
        for_stacks = [any(for_weight) and not deferring, any(for_bias)]
        wanted = [for_rows, *for_stacks]
        rows_grad, *stacked = operators.grouped_product_backward(
            ctx.backend, grad, rows, weight, bias, counts, offsets, choices, wanted
        )
        shares = _shares(stacked, [weight, bias], for_stacks, counts)
        if deferring:
            firsts = offsets.tolist()
            for e, count in enumerate(counts.tolist()):
                if count > 0 and for_weight[e]:
                    own = slice(firsts[e], firsts[e] + count)
                    shares[e] = DeferredGradient(grad[own], rows[own], weight[e].dtype)
        return for_each_input(ctx, [rows_grad, *shares])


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
        x, weights, *parameters, slots, counts, offsets, choices, seed, options = arguments
        backend, dropout_p, activation, dtype, keep, ends = options
        w1, b1, w2, b2 = _lists(parameters, ends)
        routing = slots, counts, offsets, choices, seed
        out, preactivations = operators.ffn_forward(
            backend, x, weights, w1, b1, w2, b2, *routing, dropout_p, activation, dtype, keep
        )
        save(ctx, backend, x, weights, *routing, preactivations if keep else None, *parameters)
        ctx.dropout_p, ctx.activation, ctx.ends = dropout_p, activation, ends
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, slots, counts, offsets, choices, seed, preactivations, *parameters = saved(ctx)
        for_x, for_weights, *for_parameters = ctx.needs_input_grad
        w1, b1, w2, b2 = layers = _lists(parameters, ctx.ends)
        for_stacks = [any(flags) for flags in _lists(for_parameters, ctx.ends)]
        x_grad, weights_grad, *stacked = operators.ffn_backward(
            ctx.backend, grad, x, weights, w1, b1, w2, b2, slots, counts, offsets, choices, seed,
            preactivations, ctx.dropout_p, ctx.activation, [for_x, for_weights, *for_stacks],
        )  # fmt: skip
        shares = _shares(stacked, layers, for_stacks, counts)
        return for_each_input(ctx, [x_grad, weights_grad, *shares])


def _lists(joined: list[Any], ends: tuple[int, ...]) -> list[list[Any]]:
    """Takes the joined lists apart again, given where each ends."""
    lists, start = [], 0
    for end in ends:
        lists.append(joined[start:end])
        start = end
    return lists


def _shares(
    stacked: list[Tensor], lists: list[list[Tensor]], wanted: list[bool], counts: Tensor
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
