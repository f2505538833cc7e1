"""Clipping and loss scaling over a mix of sharded and plain parameters, which torch's refuse."""

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusemoe_kernels.runtime.checks import check_number, check_positive, to_python


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clip by the norm of the whole model's gradient, over sharded and plain parameters.

    It replaces `torch.nn.utils.clip_grad_norm_`, which refuses that mix. All ranks must call it
    together.

    Args:
        parameters: The parameters whose gradients are scaled, in place.
        max_norm: The largest norm that is left as it is.
        norm_type: The p of the p-norm, which may be `math.inf`.
        error_if_nonfinite: Whether a norm that is NaN or infinite raises RuntimeError.

    Returns:
        The norm before the clipping, the same on every rank.
    """
    max_norm, norm_type = to_python(max_norm), to_python(norm_type)
    if max_norm != math.inf:
        check_number("max_norm", max_norm, 0)
    if float(norm_type) != math.inf:
        check_positive("norm_type", norm_type)
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    parts = split_by_mesh(parameter for parameter in given if parameter.grad is not None)
    norms = [torch.nn.utils.get_total_norm([p.grad for p in part], norm_type) for part in parts]
    whole = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    total = torch.nn.utils.get_total_norm(whole, norm_type, error_if_nonfinite)
    for part in parts:
        torch.nn.utils.clip_grads_with_norm_(part, max_norm, total)
    return total


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` for a model with sharded experts, with the same arguments.

    If one rank overflows, all ranks skip the step.
    """

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        found: dict[torch.device, Tensor] = {}
        for part in split_by_mesh(p for group in optimizer.param_groups for p in group["params"]):
            # On DTensors, torch's own method tells all ranks of the mesh what any has found.
            alone: Any = SimpleNamespace(param_groups=[{"params": part}])
            flags = super()._unscale_grads_(alone, inv_scale, found_inf, allow_fp16)
            for device, flag in flags.items():
                found[device] = found.get(device, flag).maximum(flag)
        return found


def split_by_mesh(parameters: Iterable[Tensor]) -> list[list[Any]]:
    """The plain parameters, and those of each mesh. A foreach operation takes any one of these."""
    parts: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        parts.setdefault(mesh, []).append(parameter)
    return list(parts.values())
