"""Argument checks. Each error names the argument, what came and what was expected."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def check_tensor(
    name: str, value: object, axes: str, dtypes: Sequence[torch.dtype] | None = FLOATS
) -> None:
    """`axes` spells out the shape, as in "T, D" or "..., D". `dtypes=None` takes any."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor of shape [{axes}], got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if dtypes is not None and value.dtype not in dtypes:
        expected = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")
    rank = axes.count(",") + 1
    if value.ndim < rank - 1 if "..." in axes else value.ndim != rank:
        raise ValueError(f"{name} must have shape [{axes}], got {list(value.shape)}")


def check_same(what: str, name: str, found: object, other_name: str, other: object) -> None:
    """Two arguments must agree in `what`: a size, a shape, a dtype or a device."""
    if found != other:
        error = TypeError if isinstance(found, torch.dtype) else ValueError
        raise error(
            f"{name} and {other_name} must have the same {what}, "
            f"got {_shown(found)} and {_shown(other)}"
        )


def check_same_device(**tensors: Tensor | None) -> None:
    (first_name, first), *others = tensors.items()
    assert first is not None
    for name, tensor in others:
        if tensor is not None:
            check_same("device", name, tensor.device, first_name, first.device)


def check_int(name: str, value: object, lowest: int = 0, highest: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__} {value!r}")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}")
    if highest is not None and value > highest:
        raise ValueError(f"{name} must be at most {highest}, got {value}")


def check_number(
    name: str, value: object, lowest: float = -math.inf, highest: float = math.inf
) -> None:
    """A finite int or float from `lowest` to `highest`."""
    if isinstance(value, bool) or not isinstance(value, int | float | torch.SymFloat):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (lowest <= value <= highest and -math.inf < value < math.inf):
        raise ValueError(f"{name} must be finite and in [{lowest}, {highest}], got {value}")


def check_positive(name: str, value: float) -> None:
    check_number(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be positive, got {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
