"""Watching the operations that a layer calls, for any that could act on other inputs only."""

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusemoe_kernels.compat.swap.vocabulary import Vocabulary

# What a tensor was computed from. A result has the highest of its arguments'.
MASK_OR_CONSTANT, DATA, ROUTING = range(3)

_ORDERINGS = ("gt", "ge", "lt", "le")
_ZERO_TESTS = ("bool", "nonzero", "logical_not", "any")
_READS = ("bool", "float", "index", "item", "tolist")


class Watcher(TorchFunctionMode):
    """`objection` describes the first operation that the original would not have called.

    The originals decide things in two places only: by where a mask is 0, and by what top-k chose.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.objection: str | None = None
        self._origins: dict[int, tuple[int, Tensor]] = {}  # holding a tensor keeps its id taken

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name, operands = func.__name__.strip("_"), [*args, *(kwargs or {}).values()]
        origin = max(map(self._origin, _tensors(operands)), default=MASK_OR_CONSTANT)
        objection = self._object_to(name, operands, result, origin)
        if objection and not self.objection and not _inside_a_distribution():
            self.objection = objection
        for tensor in _tensors([args[0] if name == "setitem" else result]):
            self._origins[id(tensor)] = ROUTING if name == "topk" else origin, tensor
        return result

    def _origin(self, tensor: Tensor) -> int:
        unseen = DATA if tensor.requires_grad else MASK_OR_CONSTANT, tensor
        return self._origins.get(id(tensor), unseen)[0]

    def _object_to(self, name: str, operands: list[Any], result: Any, origin: int) -> str | None:
        if not self.vocabulary.has_operation(name):
            return f"calls {name}"
        if name in _READS and not isinstance(result, Tensor):
            counted = origin == ROUTING and not operands[0].is_floating_point()
            return None if counted else "reads a tensor's values in Python"
        if name in ("eq", "ne", *_ORDERINGS):
            left, right = operands[:2]
            return None if self._may_compare(name, left, right, origin) else "compares values"
        cast_to_bool = name in ("to", "type") and getattr(result, "dtype", None) == torch.bool
        tests = name in _ZERO_TESTS or cast_to_bool or (name == "where" and len(operands) == 1)
        return "tests its inputs for 0" if tests and origin == DATA else None

    def _may_compare(self, name: str, left: Tensor, right: Any, origin: int) -> bool:
        if origin != ROUTING:
            return origin == MASK_OR_CONSTANT and name not in _ORDERINGS and _is_zero(right)
        if name in _ORDERINGS:  # a gate with 0, or a logit with the k-th largest
            return _is_zero(right) or (isinstance(right, Tensor) and self._origin(right) >= DATA)
        return _is_zero(right) or not left.is_floating_point()  # or an index with an expert's


def _is_zero(operand: Any) -> bool:
    return not isinstance(operand, Tensor) and operand == 0


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _inside_a_distribution() -> bool:
    """FuseMoE uses `torch.distributions.Normal`, which checks its arguments."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch.distributions") for module in modules)
