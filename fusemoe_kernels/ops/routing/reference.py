"""Routing in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.ops.routing.plan import RoutingPlan, count_rows
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.backend import exporting
from fusemoe_kernels.runtime.private import assert_on_device


def route(
    indices: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    priority: Tensor | None = None,
    fallback: Tensor | None = None,
    padded: bool = False,
) -> RoutingPlan:
    _check_range("indices", indices, num_experts)
    tokens, k = indices.shape
    device = indices.device
    order = torch.arange(tokens, device=device) if priority is None else best_first(priority)
    asked = indices.long()[order]  # from here on, tokens are in queueing order

    counts = torch.zeros(num_experts, dtype=torch.int64, device=device)
    ranks, counts = _admit(asked.T.flatten(), counts, capacity)
    ranks = ranks.view(k, tokens).T
    assigned = torch.where(ranks >= 0, asked, -1)
    if fallback is not None:
        _check_range("fallback", fallback, num_experts)
        for offer in fallback.long()[order].unbind(1):
            dropped = (asked >= 0) & (assigned < 0)
            rank, counts = _admit(torch.where(dropped.any(1), offer, -1), counts, capacity)
            moved = dropped & (dropped.long().cumsum(1) == 1) & (rank >= 0)[:, None]
            ranks = torch.where(moved, rank[:, None], ranks)
            assigned = torch.where(moved, offer[:, None], assigned)

    offsets = F.pad(counts.cumsum(0), (1, 0))
    if padded and capacity is not None:
        offsets = torch.arange(num_experts + 1, device=device) * capacity
    slots = torch.where(assigned >= 0, offsets[assigned.clamp_min(0)] + ranks, -1)
    back = torch.zeros_like(order).scatter(0, order, torch.arange(tokens, device=device))
    slots, assigned = slots[back].contiguous(), assigned[back].contiguous()

    rows = count_rows(tokens * k, num_experts, capacity, padded)
    numbers = torch.arange(tokens * k, device=device)
    choices = slots.new_full((rows + 1,), -1).scatter(0, slots.flatten() + 1, numbers)[1:]
    return RoutingPlan(slots, assigned, counts, offsets, choices)


def dispatch(x: Tensor, plan: RoutingPlan) -> Tensor:
    k = plan.slots.shape[1]
    tokens = torch.where(plan.choices >= 0, plan.choices // k, -1)
    return _rows_or_zero(x.to(sum_dtype(x)), tokens).to(x.dtype)


def combine(y: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
    dtype = sum_dtype(y, weights)
    kept_weights = torch.where(plan.slots >= 0, weights.to(dtype), 0)
    return (_rows_or_zero(y.to(dtype), plan.slots) * kept_weights[..., None]).sum(1).to(y.dtype)


def combine_log_mixture(y: Tensor, weights: Tensor, plan: RoutingPlan) -> Tensor:
    dtype = sum_dtype(y, weights)
    logs = _rows_or_zero(y.to(dtype), plan.slots).log_softmax(-1)  # [T, k, D]
    counted = ((plan.slots >= 0) & (weights != 0))[..., None]
    terms = torch.where(counted, weights[..., None].to(dtype), 1).log() + logs
    # A token with no choice keeps its terms, so that its masked gradient is 0 and not NaN.
    alive = counted.any(1)
    terms = torch.where(counted, terms, torch.where(alive, -torch.inf, 0.0)[:, None].to(dtype))
    return torch.where(alive, terms.logsumexp(1), 0)


def best_first(values: Tensor) -> Tensor:
    """The indices along the last axis by falling value, ties in their own order."""
    if not exporting():
        return values.detach().argsort(dim=-1, descending=True, stable=True)
    # The ONNX exporter has no stable sort, so a second sort puts each run of ties in order.
    ordered, indices = values.detach().sort(dim=-1, descending=True)
    size = values.shape[-1]
    before = ordered[..., (torch.arange(size, device=values.device) - 1).clamp_min(0)]
    runs = ((ordered != before) & ~(ordered.isnan() & before.isnan())).long().cumsum(-1)
    return indices.gather(-1, (runs * size + indices).argsort(dim=-1))


def _admit(queue: Tensor, counts: Tensor, capacity: int | None) -> tuple[Tensor, Tensor]:
    """Each entry's rank at its expert, or -1 if it finds no place, and the new counts."""
    wants = (queue[:, None] == torch.arange(counts.shape[0], device=queue.device)).long()
    ranks = (wants * (wants.cumsum(0) + counts)).sum(1) - 1
    counts = counts + wants.sum(0)
    if capacity is None:
        return ranks, counts
    return torch.where(ranks < capacity, ranks, -1), counts.clamp_max(capacity)


def _rows_or_zero(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index], with zeros for -1."""
    return F.pad(rows, (0, 0, 1, 0))[index + 1]


def _check_range(name: str, indices: Tensor, num_experts: int) -> None:
    if exporting():
        return
    outside = (indices.long() < -1) | (indices.long() >= num_experts)
    message = f"{name} must be -1 or an expert below num_experts"
    # Other devices wait for the answer: Apple's MPS has no assertion of its own in torch 2.11.
    if indices.device.type in ("cuda", "meta") or torch.compiler.is_compiling():
        assert_on_device(~outside.any(), message)
    elif outside.any():
        raise ValueError(f"{message} = {num_experts}, got {indices[outside][0].item()}")
