"""`grouped_linear` on weights that are stored as [E, in, out], without copying them.

To a Linear layer with that stored weight, `rows @ stored[e]` is the gradient of its input. So its
backward operator gives our result, and its forward operator gives the gradient of our rows.
"""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts import operators
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.runtime.autograd import apply, autocast_dtype, for_each_input, save, saved


def transposed_product(rows: Tensor, weight: Tensor, plan: RoutingPlan, backend: str) -> Tensor:
    """`grouped_linear` without a bias, on arguments that it has checked."""
    groups = plan.counts, plan.offsets, plan.choices
    return apply(_TransposedProduct, rows.to(autocast_dtype(rows)), weight.mT, *groups, backend)


class _TransposedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        stored: Tensor,
        counts: Tensor,
        offsets: Tensor,
        choices: Tensor,
        backend: str,
    ) -> Tensor:
        groups = counts, offsets, choices
        save(ctx, backend, rows, stored, *groups)
        unread = rows.new_empty(rows.shape[0], stored.shape[2])  # it only gives the result's shape
        out, _, _ = operators.grouped_product_backward(
            backend, rows, unread, [stored], [], *groups, [True, False, False]
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, stored, counts, offsets, choices = saved(ctx)
        groups = counts, offsets, choices
        rows_grad = stored_grad = None
        for_rows, for_stored, *_ = ctx.needs_input_grad
        if for_rows:
            rows_grad = operators.grouped_product(
                ctx.backend, grad, [stored], [], *groups, grad.dtype
            )
        if for_stored:
            _, stored_grad, _ = operators.grouped_product_backward(
                ctx.backend, rows, grad, [stored], [], *groups, [False, True, False]
            )
        return for_each_input(ctx, (rows_grad, stored_grad))
