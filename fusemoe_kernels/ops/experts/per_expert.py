"""A weight or a bias of every expert: one stacked tensor, or a sequence of the experts' own.

Below the public functions either is a list, of one tensor or of E, and no bias is an empty list.
The kernels write one stacked gradient in both cases, and each expert's tensor gets its slice.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fusemoe_kernels.runtime.checks import check_same, check_tensor
from fusemoe_kernels.runtime.plain import once_per_signature
from fusemoe_kernels.runtime.private import dispatch_modes, optional

PerExpert = Tensor | Sequence[Tensor]
Summary = Tensor | tuple[int, Tensor]

_IN_A_SIGNATURE = 64  # tensors, as many as once_per_signature remembers together
_accumulates_everything = optional("autograd._is_checkpoint_valid") or (lambda: False)


def summary(name: str, parameter: Any, axes: str) -> Any:
    """A sequence as (E, its first tensor), once all are known to be alike. Others stay as they are.

    `axes` are those of one expert's tensor.
    """
    if isinstance(parameter, Tensor) or not isinstance(parameter, (list, tuple, nn.ParameterList)):
        return parameter
    tensors = tuple(parameter)
    if not tensors:
        raise ValueError(f"{name} must hold a tensor of shape [{axes}] for each expert, got none")
    for start in range(0, len(tensors), _IN_A_SIGNATURE):
        _check_alike(name, axes, tensors[0], start, tensors[start : start + _IN_A_SIGNATURE])
    return len(tensors), tensors[0]


@once_per_signature
def _check_alike(name: str, axes: str, first: Tensor, start: int, some: tuple[Tensor, ...]) -> None:
    for e, own in enumerate(some, start):
        check_tensor(f"{name}[{e}]", own, axes)
        check_same("shape", f"{name}[{e}]", own.shape, f"{name}[0]", first.shape)
        check_same("dtype", f"{name}[{e}]", own.dtype, f"{name}[0]", first.dtype)
        check_same("device", f"{name}[{e}]", own.device, f"{name}[0]", first.device)


def listed(parameter: PerExpert | None) -> list[Tensor]:
    if isinstance(parameter, Tensor):
        return [parameter]
    return [] if parameter is None else list(parameter)


def shape_and_device(name: str, parameter: Summary, axes: str) -> tuple[tuple[int, ...], Any]:
    """The shape is [E, *axes]: that which a sequence would have if it were stacked."""
    if isinstance(parameter, tuple):
        return (parameter[0], *parameter[1].shape), parameter[1].device
    check_tensor(name, parameter, f"E, {axes}")
    return tuple(parameter.shape), parameter.device


def is_on_host(counts: Tensor) -> bool:
    """Whether Python may read the counts: with no wait for a GPU, and with no tracer watching."""
    return not is_compiling() and type(counts) is Tensor and counts.is_cpu and not dispatch_modes()


def only_accumulates(tensor: Tensor) -> bool:
    """Whether this backward pass only adds the tensor's gradient to a `.grad`, with no hook on it.

    DDP's hooks sit on the node that adds, which runs even for a gradient of None.
    """
    return (
        tensor.is_leaf
        and tensor.grad is not None
        and not getattr(tensor, "_backward_hooks", True)
        and not getattr(tensor, "_post_accumulate_grad_hooks", True)
        and _accumulates_everything()  # .backward(), and not autograd.grad
    )
