"""Shortcuts for eager calls on plain tensors, where checks and dispatch outlast a small kernel.

A plain tensor is a Tensor or a Parameter, dense, in the memory of a CPU or a GPU.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

try:
    from fusemoe_kernels._native import are_ready, signature
except ImportError:  # availability.py tells the user; here nothing is plain
    are_ready = signature = lambda *_: None

Check = TypeVar("Check", bound=Callable[..., None])

MOST_SIGNATURES = 4096  # of each check

_active_keys = torch._C._dispatch_tls_local_include_set
_USUAL_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    .add(torch._C.DispatchKey.ADInplaceOrView)
    .raw_repr()
)


def once_per_signature(check: Check) -> Check:
    """Skip `check` for arguments like some that it has passed.

    It may depend only on its positional arguments, and of a tensor only on the shape, the dtype
    and the device.
    """
    passed: set[bytes] = set()

    @functools.wraps(check)
    def remembering(*arguments: Any) -> None:
        if is_compiling() or (key := signature(arguments)) is None:
            check(*arguments)
        elif key not in passed:
            check(*arguments)
            if len(passed) >= MOST_SIGNATURES:
                passed.clear()
            passed.add(key)

    return cast(Check, remembering)


def needs_no_dispatcher(arguments: tuple[Any, ...], dense: int) -> bool:
    """Whether torch's dispatcher would pass these arguments straight to an operator's kernel.

    Bit i of `dense` says that argument i must be contiguous. Tracers and modes show in the keys.
    """
    return (
        not is_compiling()
        and are_ready(arguments, dense)
        and _active_keys().raw_repr() | _USUAL_KEYS == _USUAL_KEYS
        and not torch.autograd._profiler_enabled()
    )
