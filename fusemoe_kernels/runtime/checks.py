"""Argument checks. Each error names the argument, what came and what was expected."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def to_python[Value](value: Value) -> Value:
    """A NumPy scalar as the Python number, bool or string that it stands for; the rest as it is.

    NumPy's scalars overflow and round in their own width, torch.compile takes them for tensors,
    and neither Triton, JSON nor `torch.load(weights_only=True)` takes them at all.
    """
    if not isinstance(value, np.generic):
        return value
    if isinstance(value, np.floating) and not float(value).is_integer():
        # np.float32(1.1) means 1.1, and not 1.10000002, which would round a capacity up.
        return cast(Value, float(np.format_float_scientific(value)))
    return cast(Value, value.item())


def python_arguments[Function: Callable[..., Any]](function: Function) -> Function:
    """For constructors: `to_python` on every argument, within containers and arrays too."""

    @functools.wraps(function)
    def converting(*arguments: Any, **keywords: Any) -> Any:
        return function(*_all_to_python(arguments), **_all_to_python(keywords))

    return cast(Function, converting)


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
    value = to_python(value)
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
    value = to_python(value)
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


def _all_to_python(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _all_to_python(tuple(value) if value.ndim else value[()])
    if type(value) is dict:
        return {to_python(key): _all_to_python(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_all_to_python, value))
    return to_python(value)


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
