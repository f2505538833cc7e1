"""Reading a layer's code, for what no probe would run: a branch for long series, or behind a flag.

Such a branch needs a number, a setting or an operation that the original lacks. This looks for
them in the bytecode of `forward` and of all that it names, so it needs no source file.
"""

import builtins
import dis
import inspect
from annotationlib import Format
from collections.abc import Iterator
from numbers import Real
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.compat.routers import ROUTER_WEIGHTS
from fusemoe_kernels.compat.swap.report import LeftAlone
from fusemoe_kernels.compat.swap.vocabulary import Vocabulary

_LIBRARIES = ("builtins", "math", "numpy", "torch", "typing")
_FORBIDDEN = ("breakpoint", "eval", "exec", "getattr", "hasattr", "open", "print", "random", "vars")


def signature_of(function: Any) -> inspect.Signature:
    """Annotations stay unevaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.STRING)


def check_source(module: nn.Module, stand_in: nn.Module, vocabulary: Vocabulary) -> None:
    """Raise LeftAlone if the code of `module` or of its parts goes beyond `vocabulary`."""
    _Reader(module, stand_in, vocabulary).attribute("the layer", "forward")


class _Reader:
    """Each method's `user` is the function whose code led there, for the report."""

    def __init__(self, module: nn.Module, stand_in: nn.Module, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.read = vocabulary, set[Any]()
        self.forward, parts = type(module).forward, _own_parts(module)
        classes = {kind for part in parts for kind in type(part).__mro__ if _is_own(kind)}
        # Which object an attribute is read from is unknown, so every part's counts.
        self.namespaces = [vars(owner) for owner in (*parts, *classes)]
        self.expected = {name for part in _own_parts(stand_in) for name in vars(part)}
        self.expected.update(ROUTER_WEIGHTS)
        for part in parts:  # whose children and tensors are checked elsewhere
            self.expected.update(part._modules, part._parameters, part._buffers)

    def attribute(self, user: str, name: str) -> None:
        if name in self.expected:
            return
        values = [namespace[name] for namespace in self.namespaces if name in namespace]
        for value in values:
            self.value(user, name, value)
        if not values:
            self.operation(user, name)

    def operation(self, user: str, name: str) -> None:
        in_torch = any(callable(getattr(owner, name, None)) for owner in (Tensor, torch, F))
        if name == "random" or (in_torch and not self.vocabulary.has_operation(name)):
            raise _beyond(user, f"calls {name}")

    def value(self, user: str, name: str, value: Any) -> None:
        """An attribute, a global or a variable of an enclosing function."""
        value = getattr(value, "__func__", value)
        if isinstance(value, FunctionType) and _is_own(value):
            if not _is_library(value.__globals__.get("__name__", "")):
                return self.function(value)
            raise _beyond(value.__qualname__, "has a decorator")
        if isinstance(value, type) and _is_own(value):
            # A module's `forward` is read where it is one of the parts, and watched where it runs.
            for kind in () if issubclass(value, nn.Module) else filter(_is_own, value.__mro__):
                for key, member in vars(kind).items():
                    if callable(member) or not key.startswith("__"):
                        self.value(user, key, member)
        elif isinstance(value, ModuleType) or inspect.isroutine(value) or isinstance(value, type):
            if _is_own(value) or name in _FORBIDDEN:
                raise _beyond(user, f"uses {name}")
            if inspect.isroutine(value) and value.__module__ != "builtins":
                self.operation(user, value.__name__)  # as after `from torch import clamp`
        else:
            # Any other setting may be changed later, even if it has no effect now.
            names_a_size = type(value) is int and value in self.vocabulary.numbers
            if not (names_a_size or _is_device(value)):
                raise _beyond(user, f"reads {name}")

    def function(self, function: FunctionType) -> None:
        if function in self.read:
            return
        self.read.add(function)
        user, code = function.__qualname__, function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.value(user, name, cell.cell_contents)
        constants = list((function.__kwdefaults__ or {}).values())
        if function is not self.forward:  # whose defaults are known to be the original's
            constants.append(function.__defaults__)
        scope = vars(builtins) | function.__globals__
        for instruction in _instructions(code):
            kind, name = instruction.opname, instruction.argval
            if kind in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"):
                constants.append(instruction.argval)
            elif kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self.attribute(user, name)
            elif kind in ("LOAD_GLOBAL", "STORE_GLOBAL") and name in scope:
                self.value(user, name, scope[name])
            elif kind == "IMPORT_NAME" and not _is_library(name):
                raise _beyond(user, f"uses {name}")
        for number in _numbers(constants):
            if not self.vocabulary.has_number(number):
                raise _beyond(user, f"has the number {number}")


def _beyond(user: str, deed: str) -> LeftAlone:
    return LeftAlone(f"{user} {deed}, which the original does not")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the comprehensions and functions inside it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _numbers(constants: Any) -> Iterator[Any]:
    for constant in constants:
        if isinstance(constant, Real):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _numbers(constant)
        elif isinstance(constant, slice):
            yield from _numbers((constant.start, constant.stop, constant.step))


def _own_parts(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if _is_own(type(part))]


def _is_own(value: Any) -> bool:
    """Whether a module, class or function comes from anywhere but the libraries."""
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return not _is_library(home or "")


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def _is_device(value: Any) -> bool:
    named = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda", "mps")
    return named or isinstance(value, torch.device)
