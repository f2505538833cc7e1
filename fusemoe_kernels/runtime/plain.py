"""Shortcuts for eager calls on plain tensors, where checks and dispatch outlast a small kernel.

A plain tensor is a Tensor or a Parameter, dense, and wholly in the memory of a CPU or a GPU.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from torch import nn
from torch.compiler import is_compiling

from fusemoe_kernels.runtime.private import dispatcher_is_idle
from fusemoe_kernels.runtime.storage import check_storage

try:
    from fusemoe_kernels._native import are_ready, attributes, signature, signature_with_layout
except ImportError:  # availability.py tells the user; here nothing is plain
    are_ready = signature = signature_with_layout = lambda *_: None
    attributes = None


MOST_SIGNATURES = 4096  # in each table
_UNSEEN = object()


def remember(table: dict[Any, Any], key: object, value: object) -> None:
    """A table that is full starts again, since sizes that never repeat must not fill the memory."""
    if len(table) >= MOST_SIGNATURES and key not in table:
        table.clear()
    table[key] = value


def once_per_signature[Check: Callable[..., Any]](check: Check) -> Check:
    """Skip `check` for arguments like some that it has passed, and return what it did then.

    It may depend only on its positional arguments, and of a tensor only on the shape, the dtype
    and the device. A tensor whose storage was freed has no signature, and is refused every time.
    """
    passed: dict[bytes, Any] = {}
    bind = inspect.signature(check).bind

    @functools.wraps(check)
    def remembering(*arguments: Any) -> Any:
        if is_compiling():
            return check(*arguments)
        if (key := signature(arguments)) is None:
            result = check(*arguments)
            for name, value in bind(*arguments).arguments.items():
                check_storage(name, value)
        elif (result := passed.get(key, _UNSEEN)) is _UNSEEN:
            result = check(*arguments)
            remember(passed, key, result)
        return result

    return cast(Check, remembering)


def members(module: nn.Module, *names: str) -> Any:
    """These attributes. For a parameter or a child, `module.name` takes several times as long."""
    if attributes is None or is_compiling():
        return tuple([getattr(module, name) for name in names])
    return attributes(module, names)


def needs_no_dispatcher(arguments: tuple[Any, ...], dense: int, unchecked: bool = True) -> bool:
    """Whether torch's dispatcher would pass these arguments straight to an operator's kernel.

    Bit i of `dense` says that argument i must be contiguous. Tracers and modes show in the keys.
    Tensors that are `unchecked` by `once_per_signature` in this call have their storage measured.
    """
    return not is_compiling() and are_ready(arguments, dense, unchecked) and dispatcher_is_idle()
