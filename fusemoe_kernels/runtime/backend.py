"""The choice of backend for each call."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.runtime.availability import obstacle
from fusemoe_kernels.runtime.checks import check_choice
from fusemoe_kernels.runtime.private import transforming

BACKENDS = ("auto", "reference", "triton", "native")


class Family(NamedTuple):
    """Operations that share their backends. On a CPU, every family's is "native"."""

    name: str
    gpu_backend: str  # "reference" if it has no GPU kernels
    triton_module: str | None = None


class _Request(threading.local):
    # Dynamo traces a threading.local, but not a ContextVar.
    def __init__(self) -> None:
        self.backend = "auto"


_request = _Request()


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Choose the backend of this thread's operations inside a `with` block.

    A family without that backend keeps its own choice, and a backward pass follows its forward.
    With activation checkpointing, put the block inside the checkpointed function, so that the
    recomputation enters it too.

    Args:
        backend: "auto" takes the kernels of the tensors' device. "reference" takes the plain
            PyTorch twins, which have second derivatives. "native" takes the C++ and CUDA kernels.
            "triton" takes the Triton kernels, for CPU tensors too under `TRITON_INTERPRET=1`.
    """
    check_choice("backend", backend, BACKENDS)
    before, _request.backend = _request.backend, backend
    try:
        yield
    finally:
        _request.backend = before


def constant_when_traced[Function: Callable[..., object]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_traced
def exporting() -> bool:
    """Whether torch.export is tracing. Traced by torch 2.11's Dynamo, the call is always true."""
    return torch.compiler.is_exporting()


def choose_backend(family: Family, *tensors: Tensor | None) -> str:
    """The backend for a call on these tensors, which are on the device of the first."""
    if exporting() or transforming(tensors):
        return "reference"
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return "reference"
    assert tensors[0] is not None
    return _resolve(family.name, family.gpu_backend, _request.backend, tensors[0].device)


def explain_backend(family: Family, device: torch.device) -> tuple[str, str]:
    """The backend that serves a family's 16- and 32-bit tensors on this device, and why."""
    backend, reason = _preferred(family.gpu_backend, _request.backend, device)
    if backend != "reference" and (cause := obstacle(backend, device)):
        return "reference", cause
    return backend, reason


def _preferred(gpu_backend: str, request: str, device: torch.device) -> tuple[str, str]:
    if device.type not in ("cpu", "cuda"):
        return "reference", f"there are no kernels for {device.type} devices"
    if request == "reference" or request == gpu_backend == "triton":
        return request, "chosen by use_backend"
    if device.type == "cpu":
        return "native", "C++ kernels serve CPU tensors"
    kernels = {"triton": "Triton", "native": "CUDA C++", "reference": "torch's own"}[gpu_backend]
    return gpu_backend, f"{kernels} kernels serve CUDA tensors"


@constant_when_traced
def _resolve(family: str, gpu_backend: str, request: str, device: torch.device) -> str:
    return _resolve_once(family, gpu_backend, request, device)


@functools.cache
def _resolve_once(family: str, gpu_backend: str, request: str, device: torch.device) -> str:
    backend, _ = _preferred(gpu_backend, request, device)
    if backend != "reference" and (cause := obstacle(backend, device)):
        warnings.warn(f"{family} runs on the slow reference on {device}: {cause}", stacklevel=2)
        return "reference"
    return backend
