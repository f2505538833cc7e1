"""Writes down what a launcher does to its tensors, so that like calls need not work it out again.

A launcher picks tiles and grids from sizes, allocates scratch, and launches. A recording holds only
the last two, as calls whose arguments are places in one list. Whatever could make the next call
differ spoils it: reading an address or a value, or using a tensor from elsewhere.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

# What a launcher may ask of a tensor. The answers follow from `signature_with_layout`.
_LAYOUT = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous"),
    *("dtype", "element_size", "itemsize", "nbytes", "device", "is_cpu", "is_cuda"),
}


class _Step(NamedTuple):
    function: Callable[..., Any]
    pick: Callable[[list[Any]], Sequence[Any]]  # its arguments, from the list
    result: int  # the place for it
    spent: list[int]  # places that no later step reads: scratch is freed as early as ever


class Recording(NamedTuple):
    constants: list[Any]  # the list past the launcher's arguments, with None where results go
    steps: list[_Step]

    def replay(self, arguments: Sequence[Any]) -> None:
        values = [*arguments, *self.constants]
        for function, pick, result, spent in self.steps:
            values[result] = function(*pick(values))
            for place in spent:
                values[place] = None


class _Current(threading.local):
    recorder: Recorder | None = None


current = _Current()


def record(launcher: Callable[..., None], arguments: Sequence[Any]) -> Recording | None:
    """Run the launcher. The result is None if it did something that cannot be repeated."""
    recorder = Recorder(len(arguments))
    aliases = [recorder.take(argument, place) for place, argument in enumerate(arguments)]
    with recorder:
        recorder.spoilt = not has_torch_function((None,))  # modes can be switched off
        current.recorder = recorder
        try:
            launcher(*aliases)
        finally:
            current.recorder = None
    return recorder.finish()


class Recorder(TorchFunctionMode):
    """It sees torch's functions by itself. Kernels are launched through `unseen` and `add`."""

    def __init__(self, arguments: int) -> None:
        super().__init__()
        self.spoilt, self._arguments = False, arguments
        self._values: list[Any] = [None] * arguments
        self._places: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by id
        self._calls: list[tuple[Callable[..., Any], list[int], int]] = []

    def __torch_function__(
        self, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        result = function(*arguments, **keywords)
        if current.recorder is not self:
            return result
        if _holds_tensor(result) and not _holds_tensor(list(keywords.values())):
            repeated = functools.partial(function, **keywords) if keywords else function
            self._name(result, self.add(repeated, *arguments))
        elif _name_of(function) in _LAYOUT:
            self._place(arguments[0])  # which must be a known tensor
        else:
            self.spoilt = True
        return result

    def take(self, argument: Any, place: int) -> Any:
        """An alias of the launcher's argument, since the next call may not repeat a tensor."""
        if isinstance(argument, Tensor):
            argument = argument.detach()
        elif isinstance(argument, list) and _holds_tensor(argument):
            argument = [tensor.detach() for tensor in argument]
        self._name(argument, place)
        return argument

    def unseen(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call it, and record nothing of what it does."""
        current.recorder = None
        try:
            return function(*arguments)
        finally:
            current.recorder = self

    def add(self, function: Callable[..., Any], *arguments: Any) -> int:
        """Record this call without making it. Returns the place of its result."""
        return self._add(function, [self._place(argument) for argument in arguments])

    def finish(self) -> Recording | None:
        if self.spoilt:
            return None
        last_use = {result: i for i, (*_, result) in enumerate(self._calls)}
        for i, (_, places, _) in enumerate(self._calls):
            last_use |= {place: i for place in places if place in last_use}
        steps = [
            _Step(function, _picker(places), result, [p for p in last_use if last_use[p] == i])
            for i, (function, places, result) in enumerate(self._calls)
        ]
        return Recording(self._values[self._arguments :], steps)

    def _add(self, function: Callable[..., Any], places: list[int]) -> int:
        result = self._new_place(None)
        self._calls.append((function, places, result))
        return result

    def _name(self, value: Any, place: int) -> None:
        if isinstance(value, Tensor):
            self._places[id(value)] = weakref.ref(value), place
        elif _holds_tensor(value):
            for i, item in enumerate(value):
                self._name(item, self._add(operator.itemgetter(i), [place]))

    def _place(self, value: Any) -> int:
        if isinstance(value, Tensor):
            known, place = self._places.get(id(value), (None, 0))
            self.spoilt |= known is None or known() is not value
            return place
        if _holds_tensor(value):
            make = getattr(type(value), "_make", type(value))  # a NamedTuple has the first
            return self.add(lambda *items: make(items), *value)
        return self._new_place(value)

    def _new_place(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


def _name_of(function: Any) -> str:
    """An attribute is read through its descriptor's `__get__`."""
    return (function.__self__ if function.__name__ == "__get__" else function).__name__


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
