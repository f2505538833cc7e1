"""An operator's outputs on a CPU, in the layouts that a call like this one needed before."""

from collections.abc import Callable
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.runtime.plain import remember, signature_with_layout
from fusemoe_kernels.runtime.private import empty_on_cpu

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


def quick_allocator(allocate: Callable[..., Any]) -> Callable[[tuple[Any, ...]], Any]:
    """`allocate("native", *arguments)` for plain CPU tensors, past the parser and the dispatcher.

    The outputs may depend only on the tensors' layouts, and on the other arguments.
    """
    known: dict[bytes, tuple[type, list[Layout]]] = {}

    def allocate_quickly(arguments: tuple[Any, ...]) -> Any:
        # In deterministic mode torch fills new tensors.
        if empty_on_cpu is None or torch.are_deterministic_algorithms_enabled():
            return allocate("native", *arguments)
        key = signature_with_layout(arguments)
        if found := known.get(key):
            kind, layouts = found
            if kind is Tensor:
                return empty_on_cpu(*layouts[0])
            return kind(starmap(empty_on_cpu, layouts))
        result = allocate("native", *arguments)
        if key is not None:
            outputs = [result] if type(result) is Tensor else result
            layouts = [(tuple(own.shape), own.stride(), own.dtype) for own in outputs]
            remember(known, key, (type(result), layouts))
        return result

    return allocate_quickly
