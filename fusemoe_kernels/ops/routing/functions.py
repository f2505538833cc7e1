"""The public routing operations and their autograd.Functions."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusemoe_kernels.ops.routing import operators, reference
from fusemoe_kernels.ops.routing.operators import ROUTING
from fusemoe_kernels.ops.routing.plan import (
    MAX_CHOICES,
    MAX_EXPERTS,
    RoutingPlan,
    check_rows,
    check_tokens,
    check_weights,
    count_rows,
)
from fusemoe_kernels.ops.routing.trust import check_contents, trust
from fusemoe_kernels.runtime.autograd import apply, save, saved
from fusemoe_kernels.runtime.backend import choose_backend, exporting
from fusemoe_kernels.runtime.checks import (
    FLOATS,
    INTEGERS,
    check_int,
    check_same,
    check_same_device,
    check_tensor,
    to_python,
)
from fusemoe_kernels.runtime.plain import once_per_signature


def route(
    indices: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    priority: Tensor | None = None,
    fallback: Tensor | None = None,
    padded: bool = False,
) -> RoutingPlan:
    """Give each choice a row at its expert.

    Choices queue for their expert: all first choices in token order, then all second choices, and
    so on. To drop or move choices, change `indices` and route again.

    Args:
        indices: `[T, k]`, integers, with at most 2³¹ - 1 elements: each token's experts. -1 asks
            for nothing, and does not count as dropped. An index out of range raises ValueError on
            a CPU, and trips a device assertion on a GPU.
        num_experts: E, at most 4,096.
        capacity: An expert takes this many from its queue, and drops the rest. None drops nothing.
        priority: `[T]`. It replaces token order: highest first, and ties in token order.
        fallback: `[T, m]`, integers: further experts for overflow. In round r, each token that
            still has a dropped choice offers the first of them to the expert `fallback[t, r]`, in
            the same order of tokens. -1 skips the round.
        padded: Expert e's rows start at `e * capacity`, for batched products and all-to-all.
            Otherwise the rows are packed. It needs a capacity.

    Returns:
        Where each choice went.
    """
    if not is_compiling() and torch.is_inference_mode_enabled():
        options: Any = {"capacity": capacity, "priority": priority, "fallback": fallback}
        with torch.inference_mode(False):  # a write to an inference tensor would leave no trace
            return route(indices, num_experts, padded=padded, **options)
    num_experts, capacity, padded = to_python(num_experts), to_python(capacity), to_python(padded)
    _check_route(indices, num_experts, capacity, priority, fallback, padded)
    backend = choose_backend(ROUTING, indices)
    if backend == "reference":
        plan = reference.route(
            indices,
            num_experts,
            capacity=capacity,
            priority=priority,
            fallback=fallback,
            padded=padded,
        )
        return trust(plan)
    num_choices = indices.numel()
    slots, assigned, counts, offsets, choices, _ = operators.plan_routes(
        backend,
        indices.long(),
        None if priority is None else reference.best_first(priority),
        None if fallback is None else fallback.long(),
        num_experts,
        num_choices if capacity is None else capacity,
        count_rows(num_choices, num_experts, capacity, padded),
        bool(padded),
    )
    return trust(RoutingPlan(slots, assigned, counts, offsets, choices))


def dispatch(x: Tensor, plan: RoutingPlan) -> Tensor:
    """Copy each token into the rows of its choices, which groups the tokens by expert.

    Args:
        x: `[T, D]`, the tokens.
        plan: The result of `route`.

    Returns:
        `[plan.num_rows, D]`, in x's dtype. Unused rows are 0.
    """
    check_tokens("x", x, plan)
    check_contents(plan, by_expert=False)
    backend = choose_backend(ROUTING, x)
    if backend == "reference":
        return reference.dispatch(x, plan)
    return apply(_Dispatch, backend, x, plan.slots, plan.choices)


def combine(y: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
    """Add up each token's rows, times their weights.

    A dropped choice adds nothing, and the other weights stay as they are. Unused rows and the
    weights of dropped choices are never read.

    Args:
        y: `[plan.num_rows, D]`, the experts' outputs, laid out as by `dispatch`.
        weights: `[T, k]`, the weight of each choice.
        plan: The result of `route`.

    Returns:
        `[T, D]`, in y's dtype. A token left with no choice gives 0.
    """
    check_rows("y", y, plan)
    check_weights(weights, plan)
    check_contents(plan, by_expert=False)
    backend = choose_backend(ROUTING, y, weights)
    if backend == "reference":
        return reference.combine(y, weights, plan)
    return apply(_Combine, backend, y, weights.float(), plan.slots, plan.choices)


def combine_log_mixture(y: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
    """Like `combine`, but the log of the weighted sum of `softmax(y)`, however small that is.

    Args:
        y: `[plan.num_rows, D]`, the experts' logits over D classes.
        weights: `[T, k]`, not negative. A choice of weight 0 counts as dropped.
        plan: The result of `route`.

    Returns:
        `[T, D]`, float32 unless an input is float64. A token left with no choice gives 0.
    """
    check_rows("y", y, plan)
    check_weights(weights, plan)
    check_contents(plan, by_expert=False)
    backend = choose_backend(ROUTING, y, weights)
    if backend == "reference":
        return reference.combine_log_mixture(y, weights, plan)
    return apply(_LogMixture, backend, y, weights.float(), plan.slots, plan.choices)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, slots: Tensor, choices: Tensor) -> Tensor:
        save(ctx, backend, slots)
        return operators.gather_rows(backend, x, slots, choices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (slots,) = saved(ctx)
        return None, operators.sum_choices(ctx.backend, grad, None, slots), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, y: Tensor, weights: Tensor, slots: Tensor, choices: Tensor
    ) -> Tensor:
        save(ctx, backend, y, weights, slots, choices)
        return operators.sum_choices(backend, y, weights, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y_grad, weights_grad = operators.sum_choices_backward(ctx.backend, grad, *saved(ctx))
        return None, y_grad, weights_grad, None, None


class _LogMixture(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, y: Tensor, weights: Tensor, slots: Tensor, choices: Tensor
    ) -> Tensor:
        mixture, normalizers = operators.log_mixture(backend, y, weights, slots)
        save(ctx, backend, y, weights, slots, choices, mixture, normalizers)
        return mixture

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y_grad, weights_grad = operators.log_mixture_backward(ctx.backend, grad, *saved(ctx))
        return None, y_grad, weights_grad, None, None


@once_per_signature
def _check_route(
    indices: Tensor,
    num_experts: int,
    capacity: int | None,
    priority: Tensor | None,
    fallback: Tensor | None,
    padded: bool,
) -> None:
    check_tensor("indices", indices, "T, k", INTEGERS)
    check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    tokens, k = indices.shape
    if not exporting():  # a bound would have to be declared with each dynamic size
        check_int("the size of indices", tokens * k, 0, MAX_CHOICES)
    if capacity is not None:
        check_int("capacity", capacity, 0)
    elif padded:
        raise ValueError("padded=True needs a capacity, got capacity=None")
    if priority is not None:
        check_tensor("priority", priority, "T", FLOATS + INTEGERS)
        check_same("number of tokens", "priority", priority.shape[0], "indices", tokens)
    if fallback is not None:
        check_tensor("fallback", fallback, "T, m", INTEGERS)
        check_same("number of tokens", "fallback", fallback.shape[0], "indices", tokens)
    check_same_device(indices=indices, priority=priority, fallback=fallback)
