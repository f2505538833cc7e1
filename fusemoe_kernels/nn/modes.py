"""How a module is being run: with hooks or without, for evaluation, or a second time."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fusemoe_kernels.runtime.private import in_backward_pass, parameters_if_unhooked


def is_stock(module: nn.Module, kind: type) -> bool:
    """Whether a fused operation may read this module's weights and leave it uncalled.

    Not if it is of another kind, as an adapter is, or has hooks, as pruning and profilers add, or a
    patched `forward`, as offloading gives it, or weights of a subclass, as quantised ones are.
    """
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    parameters = parameters_if_unhooked(module)
    if parameters is None:
        return False
    for weight in parameters.values():
        if weight is not None and type(weight) not in (nn.Parameter, Tensor):
            return False
    return True


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as a checkpoint's second one does."""
    return not torch.compiler.is_compiling() and in_backward_pass()


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each submodule has its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
