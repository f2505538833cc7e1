"""The routing plan, and the sizes that follow from shapes alone."""

from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.runtime.backend import constant_when_traced
from fusemoe_kernels.runtime.checks import (
    check_int,
    check_number,
    check_same,
    check_tensor,
    to_python,
)
from fusemoe_kernels.runtime.plain import once_per_signature
from fusemoe_kernels.runtime.sizes import smallest

MAX_EXPERTS = 4096  # the CUDA plan keeps its counters in shared memory
MAX_CHOICES = 2**31 - 1  # and counts in 32 bits


class RoutingPlan(NamedTuple):
    """Where each choice went. A choice is a (token, j) pair, numbered `token * k + j`.

    A plan that you build, edit or copy is checked before a kernel follows it. Fields that are not
    int64 raise TypeError. Fields that contradict each other raise ValueError, or trip an assertion
    on a GPU and under `torch.compile`. A plan straight from `route` skips the check of its values.

    Attributes:
        slots: `[T, k]`. Each choice's row, or -1 if it was dropped or asked for nothing.
        indices: `[T, k]`. The expert that each choice ended at, or -1.
        counts: `[E]`. How many rows each expert owns.
        offsets: `[E + 1]`. Each expert's first row.
        choices: `[rows]`. The choice in each row, or -1 if the row is unused.
    """

    slots: Tensor
    indices: Tensor
    counts: Tensor
    offsets: Tensor
    choices: Tensor

    @property
    def num_rows(self) -> int:
        """T * k without a capacity, E * capacity when padded, and otherwise the smaller.

        It follows from shapes alone, so nothing waits for the GPU.
        """
        return self.choices.shape[0]


def expert_capacity(tokens: int, num_experts: int, k: int, factor: float) -> int:
    """The capacity for `route` that gives each expert `factor` times an even share of the choices.

    Args:
        tokens: The number of tokens.
        num_experts: The number of experts.
        k: The number of choices for each token.
        factor: The capacity factor. 1.1 is read as 11/10, and not as the nearest float.

    Returns:
        `ceil(factor * tokens * k / num_experts)`, in exact arithmetic.
    """
    tokens, num_experts = to_python(tokens), to_python(num_experts)
    k, factor = to_python(k), to_python(factor)
    check_int("tokens", tokens)
    check_int("num_experts", num_experts, 1)
    check_int("k", k, 1)
    check_number("factor", factor, 0)
    numerator, denominator = _meant_ratio(*factor.as_integer_ratio())
    denominator *= num_experts
    return (numerator * k * tokens + denominator - 1) // denominator


@constant_when_traced
def _meant_ratio(numerator: int, denominator: int) -> tuple[int, int]:
    exact = Fraction(numerator, denominator)
    simple = exact.limit_denominator(10**7)
    meant = simple if float(simple) == float(exact) else Fraction(repr(float(exact)))
    return meant.numerator, meant.denominator


def count_rows(choices: int, num_experts: int, capacity: int | None, padded: bool) -> int:
    if capacity is None:
        return choices
    places = num_experts * capacity
    return places if padded else smallest([choices, places])


@once_per_signature
def check_plan(plan: RoutingPlan) -> None:
    """The fields' types and shapes. `trust.check_contents` looks at their values."""
    if not isinstance(plan, RoutingPlan):
        raise TypeError(f"plan must be the RoutingPlan from fk.route, got {type(plan).__name__}")
    axes = ("T, k", "T, k", "E", "E + 1", "rows")
    for name, field, own in zip(RoutingPlan._fields, plan, axes, strict=True):
        check_tensor(f"plan.{name}", field, own, None)
        if field.dtype != torch.int64:
            raise TypeError(
                f"plan.{name} must have dtype torch.int64, got {field.dtype}: "
                "keep the plan as fk.route made it, or cast it back with .long()"
            )
        check_same("device", f"plan.{name}", field.device, "plan.slots", plan.slots.device)
    check_same("shape", "plan.indices", plan.indices.shape, "plan.slots", plan.slots.shape)
    experts = plan.counts.shape[0]
    check_int("the number of experts in plan.counts", experts, 1, MAX_EXPERTS)
    check_same("experts", "plan.offsets", plan.offsets.shape[0] - 1, "plan.counts", experts)


@once_per_signature
def check_rows(name: str, rows: Tensor, plan: RoutingPlan) -> None:
    """`rows` [rows, D] is laid out as `dispatch` does for this plan."""
    check_plan(plan)
    check_tensor(name, rows, "rows, D")
    check_same("number of rows", name, rows.shape[0], "plan", plan.num_rows)
    check_same("device", name, rows.device, "plan", plan.slots.device)


@once_per_signature
def check_tokens(name: str, x: Tensor, plan: RoutingPlan) -> None:
    check_plan(plan)
    check_tensor(name, x, "T, D")
    check_same("number of tokens", name, x.shape[0], "plan", plan.slots.shape[0])
    check_same("device", name, x.device, "plan", plan.slots.device)


@once_per_signature
def check_weights(weights: Tensor, plan: RoutingPlan) -> None:
    check_tensor("weights", weights, "T, k")
    check_same("shape", "weights", weights.shape, "plan.slots", plan.slots.shape)
    check_same("device", "weights", weights.device, "plan", plan.slots.device)
