"""The routing operators. csrc/routing.h says what each computes, and gives the shapes."""

import torch
from torch import Tensor

from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.kernel_op import kernel_op

ROUTING = Family("routing", gpu_backend="native")
_PLAN_BLOCKS = 128  # kMaxPlanBlocks in csrc/routing.h


@kernel_op(ROUTING)
def plan_routes(
    backend: str,
    indices: Tensor,
    order: Tensor | None,
    fallback: Tensor | None,
    num_experts: int,
    capacity: int,
    rows: int,
    padded: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of a RoutingPlan, and the kernel's scratch histograms."""
    tokens, k = indices.shape
    return (
        indices.new_empty(tokens, k),
        indices.new_empty(tokens, k),
        indices.new_empty(num_experts),
        indices.new_empty(num_experts + 1),
        indices.new_empty(rows),
        indices.new_empty(_PLAN_BLOCKS + 1, num_experts, dtype=torch.int32),
    )


@kernel_op(ROUTING)
def gather_rows(backend: str, x: Tensor, slots: Tensor, choices: Tensor) -> Tensor:
    return x.new_empty(choices.shape[0], x.shape[1])


@kernel_op(ROUTING)
def sum_choices(backend: str, y: Tensor, weights: Tensor | None, slots: Tensor) -> Tensor:
    return y.new_empty(slots.shape[0], y.shape[1])


@kernel_op(ROUTING)
def sum_choices_backward(
    backend: str, grad: Tensor, y: Tensor, weights: Tensor, slots: Tensor, choices: Tensor
) -> tuple[Tensor, Tensor]:
    return y.new_empty(*y.shape), weights.new_empty(*weights.shape)


@kernel_op(ROUTING)
def log_mixture(backend: str, y: Tensor, weights: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The mixture [T, D], and each choice's Normalizer [T, k, 3]."""
    return weights.new_empty(slots.shape[0], y.shape[1]), weights.new_empty(*slots.shape, 3)


@kernel_op(ROUTING)
def log_mixture_backward(
    backend: str,
    grad: Tensor,
    y: Tensor,
    weights: Tensor,
    slots: Tensor,
    choices: Tensor,
    mixture: Tensor,
    normalizers: Tensor,
) -> tuple[Tensor, Tensor]:
    return y.new_empty(*y.shape), weights.new_empty(*weights.shape)
