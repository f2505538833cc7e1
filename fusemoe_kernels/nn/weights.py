"""Making and initialising a layer's parameters."""

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None


def new_parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def init_linear(weight: Tensor, bias: Tensor | None = None) -> None:
    """nn.Linear's default initialisation, for a stack of weights [..., out, in]."""
    bound = weight.shape[-1] ** -0.5
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.uniform_(bias, -bound, bound)


def dtype_of(module: nn.Module) -> torch.dtype:
    """That of its first floating-point parameter. Modules quantised to integers take float32."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return torch.float32
