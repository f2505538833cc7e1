"""Collectives as functions. torch's traceable ones are private, and so optional."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def _traceable() -> Any:
    try:
        module = importlib.import_module("torch.distributed._functional_collectives")
    except ImportError:
        return None
    needed = ("all_reduce", "all_to_all_single", "wait_tensor")
    return module if all(hasattr(module, name) for name in needed) else None


_functional = _traceable()


def sum_over(mesh: DeviceMesh, tensor: Tensor) -> Tensor:
    if _functional is not None:
        return _functional.wait_tensor(_functional.all_reduce(tensor.contiguous(), "sum", mesh))
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    return total


def start_all_to_all(
    rows: Tensor, received: list[int], sent: list[int], mesh: DeviceMesh, overlap: bool = False
) -> Callable[[], Tensor]:
    """Send `sent[r]` of the rows to rank r, and get `received[r]` from it. It is differentiable.

    Call what it returns, once, for the rows that arrive. With `overlap`, they travel during the
    work between the two calls, and their gradients during that work's backward pass.
    """
    if _functional is None or (overlap and not torch.compiler.is_compiling()):
        transfer = _Transfer(received, sent, mesh)
        return functools.partial(_Wait.apply, _Start.apply(rows, transfer), transfer)
    # The kernels read raw memory, so they need the result itself and not its lazy wrapper.
    pending = _functional.all_to_all_single(rows.contiguous(), received, sent, mesh)
    arrived = _functional.wait_tensor(pending)
    return lambda: arrived


@dataclass
class _Transfer:
    """What the two halves of an all-to-all share."""

    received: list[int]
    sent: list[int]
    mesh: DeviceMesh
    in_flight: Any = None  # the collective's handle, its output and its input

    @functools.cached_property
    def way_back(self) -> _Transfer:
        return _Transfer(self.sent, self.received, self.mesh)


class _Start(torch.autograd.Function):
    """Returns an empty ticket for `_Wait`, so that autograd never sees a half-written tensor.

    Each half is the other's backward. Autograd runs the latest of the nodes that are ready, so the
    backward pass mirrors the forward's order, which is the same on every rank.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer, rows = transfer, rows.contiguous()
        arrived = rows.new_empty(sum(transfer.received), *rows.shape[1:])
        group = transfer.mesh.get_group()
        work = dist.all_to_all_single(
            arrived, rows, transfer.received, transfer.sent, group, async_op=True
        )
        transfer.in_flight = work, arrived, rows
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor, None]:
        return _Wait.apply(ticket, ctx.transfer.way_back), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        (work, arrived, _), transfer.in_flight = transfer.in_flight, None
        work.wait()
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Start.apply(grad, ctx.transfer.way_back), None
