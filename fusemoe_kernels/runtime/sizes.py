"""The least and the greatest of some sizes, which a traced graph computes anew on each call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch


def smallest(sizes: Sequence[int]) -> int:
    return _extreme(sizes, min, torch.sym_min)


def largest(sizes: Sequence[int]) -> int:
    return _extreme(sizes, max, torch.sym_max)


def _extreme(sizes: Sequence[int], builtin: Callable[..., int], symbolic: Any) -> int:
    # Dynamo keeps the builtins symbolic, and torch 2.11's fails on torch's own functions.
    if torch.compiler.is_dynamo_compiling():
        return builtin(sizes)
    return functools.reduce(symbolic, sizes)
