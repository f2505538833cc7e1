"""The walk over a user's model."""

import gc

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusemoe_kernels.compat.state import is_under_fsdp
from fusemoe_kernels.compat.swap.differences import lost_methods
from fusemoe_kernels.compat.swap.probe import probe
from fusemoe_kernels.compat.swap.recipes import NOT_SWAPPED, RECIPES
from fusemoe_kernels.compat.swap.report import LeftAlone, Report
from fusemoe_kernels.compat.swap.structure import check_structure
from fusemoe_kernels.compat.swap.transplant import transplant


def accelerate(model: nn.Module) -> Report:
    """Move an existing model onto the fused kernels, in place.

    Each layer of FuseMoE, mTAN or the FuseMoE tutorial becomes its stand-in from `fk.compat`. It
    stays the same Python object, with its parameters, gradients, ties, hooks, mode and your own
    attributes, and loses only the methods of its old class. The experts of a Hugging Face
    transformers model are switched to the "fusemoe" backend. A second call changes nothing.

    A layer is swapped only if it does what its original does, and nothing more:

    - It has the original's class name, parameters, shapes and arguments.
    - On small random inputs, a copy gives the stand-in's outputs and gradients to 1e-4, in training
      and in eval mode.
    - It runs no operation that acts on some inputs only, such as `nan_to_num` or `clamp`.
    - Its code holds no number, flag or global that the original lacks.

    A branch on a size or a device that uses only the original's own settings can slip through.
    `MultimodalEncoderWithMissing` and `FuseMoEForClassification` are always left alone, while the
    layers inside them are swapped.

    An optimiser made before the call keeps working. Routers that the original never trained start
    to train only if the optimiser is made afterwards.

    Args:
        model: Any module, which may be such a layer itself.

    Returns:
        What was swapped, what was left and why, and what will behave differently. Print it.

    Raises:
        ValueError: If DDP or FSDP already wraps a layer to swap. Wrap the model afterwards.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    originals = {n: m for n, m in model.named_modules() if _original_name(type(m))}
    if originals:
        _refuse_distributed(model)
    report = Report()
    if found := {n: m for n, m in model.named_modules() if _has_experts_interface(m)}:
        from fusemoe_kernels.compat.swap.transformers import switch_experts

        switch_experts(model, found, report)
    for name, module in originals.items():
        kind = type(module)
        try:
            if kind.__module__.startswith("fusemoe_kernels."):
                raise LeftAlone("it is a stand-in already")
            if (original := _original_name(kind)) != kind.__name__:
                raise LeftAlone(f"{kind.__name__} is a subclass of {original}")
            if original in NOT_SWAPPED:
                raise LeftAlone(NOT_SWAPPED[original])
            recipe = RECIPES[original]
            with torch.inference_mode(False):
                stand_in = recipe.build(module)
                check_structure(module, stand_in, recipe.called)
                changes = probe(module, recipe)
                changes = transplant(module, stand_in) + changes
        except LeftAlone as reason:
            report.left_alone[name] = str(reason)
        else:
            family = type(module).__module__.split(".")[2]
            report.swapped[name] = f"compat.{family}.{original}"
            changes += recipe.differences(module) + lost_methods(kind, type(module))
            report.differences[name] = changes
    return report


def _has_experts_interface(module: nn.Module) -> bool:
    """By the attributes that transformers' `use_experts_implementation` sets."""
    return vars(module).keys() >= {"config", "has_gate", "has_bias", "is_transposed"}


def _original_name(kind: type) -> str | None:
    """The original that this class, or a base of it, is named after."""
    for base in kind.__mro__:
        if base.__module__.startswith("fusemoe_kernels.nn."):
            return None
        if base.__name__ in RECIPES or base.__name__ in NOT_SWAPPED:
            return base.__name__
    return None


def _refuse_distributed(model: nn.Module) -> None:
    """These wrappers keep their own record of the parameters, which a swap would leave stale."""
    modules = set(model.modules())
    wrappers = [m for m in modules if isinstance(m, DistributedDataParallel)]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # Nothing on `ddp.module` points back to its wrapper.
        wrappers = [x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel)]
    if any(modules.intersection(wrapper.modules()) for wrapper in wrappers):
        wrapper_name = "DistributedDataParallel"
    elif any(is_under_fsdp(module) for module in modules):
        wrapper_name = "FSDP"
    else:
        return
    raise ValueError(
        f"model must not be wrapped yet, got one under {wrapper_name}; "
        "call fk.accelerate(model) first, and wrap it afterwards"
    )
