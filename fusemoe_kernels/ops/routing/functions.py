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
    """Give each of the choices `indices` [T, k] a row at its expert. Index -1 asks for nothing.

    All first choices queue before all second choices, in token order, or by falling `priority` [T].
    An expert takes the first `capacity` of its queue. In round r, each token that still has a
    dropped choice then offers its first one to the expert `fallback[t, r]`.

    Rows are packed, or with `padded`, expert e's rows start at `e * capacity`.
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
    choices = indices.numel()
    *fields, _ = operators.plan_routes(
        backend,
        indices.long(),
        None if priority is None else reference.best_first(priority),
        None if fallback is None else fallback.long(),
        num_experts,
        choices if capacity is None else capacity,
        count_rows(choices, num_experts, capacity, padded),
        bool(padded),
    )
    return trust(RoutingPlan(*fields))


def dispatch(x: Tensor, plan: RoutingPlan) -> Tensor:
    """Copy the tokens x [T, D] into rows [rows, D], grouped by expert. Unused rows are 0."""
    check_tokens("x", x, plan)
    check_contents(plan, by_expert=False)
    backend = choose_backend(ROUTING, x)
    if backend == "reference":
        return reference.dispatch(x, plan)
    return apply(_Dispatch, backend, x, plan.slots, plan.choices)


def combine(y: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
    """Sum each token's rows of y [rows, D] with `weights` [T, k], into [T, D] of y's dtype.

    A dropped choice adds nothing, and the other weights stay as they are.
    """
    check_rows("y", y, plan)
    check_weights(weights, plan)
    check_contents(plan, by_expert=False)
    backend = choose_backend(ROUTING, y, weights)
    if backend == "reference":
        return reference.combine(y, weights, plan)
    return apply(_Combine, backend, y, weights.float(), plan.slots, plan.choices)


def combine_log_mixture(y: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
    """The log of the weighted sum of softmax(y) over each token's rows, as float32 [T, D].

    It stays exact however small the mixture is, by working in log space there. Weights must not
    be negative. A choice of weight 0 counts as dropped, and a token left with none gives 0.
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
        return None, operators.sum_choices(ctx.backend, grad, None, *saved(ctx)), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, y: Tensor, weights: Tensor, slots: Tensor, choices: Tensor
    ) -> Tensor:
        save(ctx, backend, y, weights, slots, choices)
        return operators.sum_choices(backend, y, weights, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *operators.sum_choices_backward(ctx.backend, grad, *saved(ctx)), None, None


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
        return None, *operators.log_mixture_backward(ctx.backend, grad, *saved(ctx)), None, None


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
