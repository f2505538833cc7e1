"""Kernels as opaque torch operators: what torch.compile sees, and where a backend is entered."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fusemoe_kernels.runtime import recording
from fusemoe_kernels.runtime.allocation import quick_allocator
from fusemoe_kernels.runtime.availability import native_module
from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.flops import tell_flop_counters
from fusemoe_kernels.runtime.plain import are_ready, needs_no_dispatcher
from fusemoe_kernels.runtime.private import raw_stream
from fusemoe_kernels.runtime.storage import check_storage

NAMESPACE = "fusemoe_kernels"
_TENSORS = (Tensor, Tensor | None, list[Tensor])
_library = torch.library.Library(NAMESPACE, "DEF")


def kernel_op[Allocate: Callable[..., Any]](
    family: Family, strided: tuple[str, ...] = ()
) -> Callable[[Allocate], Allocate]:
    """Make `name(backend, *arguments)`, which only allocates its outputs, into an operator.

    The operator makes its tensors contiguous, except those named in `strided`, allocates, and has
    the backend's kernel of the same name fill the outputs: `name(*arguments, *outputs)`. Allocating
    is all that tracing needs. Arguments are positional, and the first tensor gives the device.
    """

    def register(allocate: Allocate) -> Allocate:
        name = allocate.__name__
        parameters = list(inspect.signature(allocate).parameters.values())[1:]
        tensors = [i for i, p in enumerate(parameters) if p.annotation in _TENSORS]
        dense = [i for i in tensors if parameters[i].name not in strided]
        names = [parameter.name for parameter in parameters]
        backward = name.endswith("_backward")  # what it reads was saved, and may have been freed
        first, dense_bits = tensors[0], sum(1 << i for i in dense)

        allocate_quickly = quick_allocator(allocate)

        def fill(backend: str, arguments: tuple[Any, ...], plain: bool) -> Any:
            lead = arguments[first]
            if plain and backend == "native" and lead.is_cpu:
                result = allocate_quickly(arguments)
            else:
                result = allocate(backend, *arguments)
            outputs = result if type(result) is tuple else (result,)
            launch(family, name, backend, lead.device, arguments + outputs)
            return result

        def densely(given: tuple[Any, ...]) -> tuple[Any, ...]:
            arguments = list(given)
            for i in dense:
                if isinstance(arguments[i], list):
                    arguments[i] = [tensor.contiguous() for tensor in arguments[i]]
                elif arguments[i] is not None:
                    arguments[i] = arguments[i].contiguous()
            return tuple(arguments)

        def run(backend: str, *given: Any) -> Any:
            if are_ready(given, dense_bits, True):
                return fill(backend, given, False)
            if not are_ready(given, 0, True):
                for i in tensors:
                    check_storage(names[i], given[i])
            return fill(backend, densely(given), False)

        _library.define(name + torch.library.infer_schema(allocate, mutates_args=()))
        for device_type in ("CPU", "CUDA"):
            _library.impl(name, run, device_type)
        # The autograd.Functions own the gradients, so torch's slow default check is not needed.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", allocate, lib=_library)
        operator = getattr(torch.ops.fusemoe_kernels, name).default

        def call(backend: str, *arguments: Any) -> Any:
            if needs_no_dispatcher(arguments, dense_bits, backward):
                return fill(backend, arguments, True)
            if needs_no_dispatcher(arguments, 0, backward):  # such as the gradient of a sum
                return fill(backend, densely(arguments), True)
            if not torch.compiler.is_compiling():
                tell_flop_counters(name, names)
            return operator(backend, *arguments)

        return cast(Allocate, call)

    return register


def empty_beside(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """On the tensor's device. A keyword, or the sizes as a tuple, nearly doubles torch's time."""
    if tensor.dtype is dtype:
        return tensor.new_empty(*shape)
    return tensor.new_empty(*shape, dtype=dtype)


def empty_gradients(wanted: Sequence[bool], first: Tensor, *others: Tensor | None) -> Any:
    """A backward operator's outputs. One that is not wanted, or is for None, has no elements."""
    return tuple(
        [
            _empty_like(tensor) if flag and tensor is not None else first.new_empty(0)
            for flag, tensor in zip(wanted, (first, *others), strict=True)
        ]
    )


def _empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(*tensor.shape)  # separate sizes parse faster than a tuple


def launch(
    family: Family, name: str, backend: str, device: torch.device, arguments: Sequence[Any]
) -> None:
    """Run one kernel on the tensors' own device and its current stream."""
    index = device.index  # None on a CPU
    if recorder := recording.current.recorder:  # a launcher uses another family's kernel
        recorder.unseen(launch, family, name, backend, device, arguments)
        recorder.add(_launch_again, family, name, backend, device, *arguments)
    elif index is not None and index != torch.cuda.current_device():
        with torch.cuda.device(index):
            launch(family, name, backend, device, arguments)
    elif backend == "triton":
        _triton_launcher(family.triton_module, name)(device, tuple(arguments))
    elif index is None:
        getattr(native_module().cpu, name)(torch.get_num_threads(), *arguments)
    else:
        getattr(native_module().cuda, name)(index, raw_stream(index), *arguments)


def _launch_again(
    family: Family, name: str, backend: str, device: torch.device, *arguments: Any
) -> None:
    launch(family, name, backend, device, arguments)


@functools.cache
def _triton_launcher(module: str, name: str) -> Callable[..., None]:
    from fusemoe_kernels.runtime.triton_launch import run_launcher  # it imports Triton

    return functools.partial(run_launcher, getattr(importlib.import_module(module), name))
