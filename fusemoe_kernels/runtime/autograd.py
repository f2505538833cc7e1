"""What every autograd.Function does with its context, and how operations follow autocast."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

# A checkpoint may be recomputed on another backend, whose saved tensors mean something else.
# Each backend saves an empty tensor of its own shape, so that such a mix is always caught.
with torch.inference_mode(False):
    _MARKS = {
        backend: torch.empty(0, size, dtype=torch.int8, device="cpu")
        for size, backend in enumerate(("native", "triton"), start=2)
    }


class _NoBackward:
    """The context of a call that will have no backward pass."""

    def _ignore(self, *_: object) -> None:
        pass

    save_for_backward = mark_non_differentiable = set_materialize_grads = _ignore


_NO_BACKWARD = _NoBackward()  # what calls write to it is never read


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, less its bookkeeping in inference, where small calls would feel it."""
    if torch.is_grad_enabled() or is_compiling():
        return function.apply(*arguments)
    return function.forward(_NO_BACKWARD, *arguments)


def save(ctx: Any, backend: str, *tensors: Tensor | None) -> None:
    """Keep the backend, as `ctx.backend`, and the tensors for the backward pass."""
    ctx.backend = backend
    ctx.save_for_backward(None if is_compiling() else _MARKS[backend], *tensors)


def saved(ctx: Any) -> list[Any]:
    """The tensors given to `save`. Every backward starts here."""
    mark, *tensors = ctx.saved_tensors
    if mark is None:
        return tensors
    # once_differentiable would let a gradient penalty through, with a silent gradient of 0.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused kernels have no second derivative (create_graph=True); "
            'run the forward pass inside fk.use_backend("reference")'
        )
    if mark.shape != _MARKS[ctx.backend].shape:
        raise RuntimeError(
            f"a checkpoint ran on the {ctx.backend} backend but was recomputed on another; "
            "put fk.use_backend inside the checkpointed function"
        )
    return tensors


def for_each_input(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """What a backward returns, given the gradients of its first inputs."""
    return tuple([grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad)])


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that a matrix product would take this tensor in."""
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    if tensor.dtype != torch.float64 and _autocasting(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """For the references, which choose their own precision."""
    if _autocasting(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def sum_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that sums over these tensors are kept in: float32, unless one is float64."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def _autocasting(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)
