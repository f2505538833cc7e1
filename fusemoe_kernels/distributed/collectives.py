"""Collectives that return their result. torch's traceable ones are private, and so optional."""

import importlib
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


def all_to_all(rows: Tensor, received: list[int], sent: list[int], mesh: DeviceMesh) -> Tensor:
    """Send `sent[r]` of the rows to rank r, and get `received[r]` from it. It is differentiable."""
    if _functional is None:
        return _AllToAll.apply(rows, received, sent, mesh)
    # The kernels read raw memory, so they need the result itself and not its lazy wrapper.
    pending = _functional.all_to_all_single(rows.contiguous(), received, sent, mesh)
    return _functional.wait_tensor(pending)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, received: list[int], sent: list[int], mesh: DeviceMesh
    ) -> Tensor:
        ctx.way_back = sent, received, mesh
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, mesh.get_group())
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None
