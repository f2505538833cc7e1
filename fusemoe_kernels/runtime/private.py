"""torch's private names, each with what serves when a release lacks it.

None is read anywhere else in the runtime, so a rename in torch costs speed and nothing more.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def optional(path: str, root: object = torch) -> Any:
    """The attribute at this dotted path, or None."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


def _dispatcher_probe() -> Callable[[], bool]:
    active_keys = optional("_C._dispatch_tls_local_include_set")
    profiling = optional("autograd._profiler_enabled")
    try:
        keys = torch._C.DispatchKey
        usual = torch._C.DispatchKeySet(keys.BackendSelect).add(keys.ADInplaceOrView).raw_repr()
        active_keys().raw_repr(), profiling()
    except AttributeError, TypeError:
        return lambda: False
    return lambda: active_keys().raw_repr() | usual == usual and not profiling()


# Whether it is certain that no tracer, mode or profiler waits in the dispatcher.
dispatcher_is_idle = _dispatcher_probe()

# A device's current stream as a pointer. The public call takes 5 us.
raw_stream: Callable[[int], int] = optional("_C._cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)

# (shape, strides, dtype) -> a new tensor, in a third of the time of torch.empty. Inductor's own.
empty_on_cpu = optional("_C._dynamo.guards._empty_strided_cpu")

_functorch_active = optional("_C._are_functorch_transforms_active")
_SEES_TRANSFORMS = _functorch_active is not None and hasattr(forward_ad, "_current_level")
_backward_pass_id = optional("_C._current_graph_task_id")
_version = operator.attrgetter("_version")
_assert_async = optional("_assert_async")
_GLOBAL_HOOKS = [
    optional(f"modules.module._global_{kind}_hooks", nn)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_SEES_HOOKS = None not in _GLOBAL_HOOKS and vars(nn.Module()).keys() >= {
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_parameters",
}
_hooks_of_all: Any = nn.modules.module


def transforming(tensors: Sequence[Tensor | None]) -> bool:
    """Whether torch.func or forward-mode differentiation is at work. Both need plain torch ops."""
    if _SEES_TRANSFORMS:
        return _functorch_active() or forward_ad._current_level >= 0
    return not torch.compiler.is_compiling() and any(
        torch.func.debug_unwrap(tensor) is not tensor
        or forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
        if tensor is not None
    )


def in_backward_pass() -> bool:
    return _backward_pass_id is not None and _backward_pass_id() != -1


def assert_on_device(holds: Tensor, message: str) -> None:
    """Fail unless the boolean scalar `holds`, without making the host wait for the device."""
    if _assert_async is not None and not holds.is_mps:
        _assert_async(holds, message)
    elif not holds.is_meta and not holds:
        raise RuntimeError(message)


def write_counts(tensors: Sequence[Tensor]) -> list[int] | None:
    """Numbers that each in-place write changes, or None. Inference tensors have none."""
    try:
        return list(map(_version, tensors))
    except AttributeError, RuntimeError:
        return None


def parameters_if_unhooked(module: nn.Module) -> dict[str, Any] | None:
    """The module's own parameters, if no hook, of its own or global, would see it called."""
    if (
        not _SEES_HOOKS
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _hooks_of_all._global_forward_pre_hooks
        or _hooks_of_all._global_forward_hooks
        or _hooks_of_all._global_backward_pre_hooks
        or _hooks_of_all._global_backward_hooks
    ):
        return None
    return module._parameters


def dispatch_modes() -> list[Any]:
    """The dispatch modes that are active on this thread."""
    stack = optional("utils._python_dispatch._get_current_dispatch_mode_stack")
    return [] if stack is None else stack()
