"""Small pieces that several layers need."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.runtime.backend import exporting
from fusemoe_kernels.runtime.checks import check_same, check_tensor
from fusemoe_kernels.runtime.plain import once_per_signature
from fusemoe_kernels.runtime.private import in_backward_pass, parameters_if_unhooked

Device = torch.device | str | int | None
Named = Mapping[str, Tensor]  # by modality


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


def widest(x: Tensor) -> Tensor:
    """x in float64, on the CPU if its device is Apple's, which has none."""
    return (x.cpu() if x.is_mps else x).double()


def regroup(x: Tensor, *shape: int) -> Tensor:
    """`reshape`. Merging some of many axes gives torch 2.11 strides that it cannot export."""
    return x.flatten().view(shape) if exporting() else x.reshape(shape)


def zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """x [..., D] with zeros, whatever it held, where `mask` [...] is 0."""
    return x if mask is None else torch.where(mask.bool()[..., None], x, 0)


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


def refuse_per_sample_gradients(layer: nn.Module, exempt: nn.Module | None = None) -> None:
    """Opacus takes axis 0 of each module's one input for the sample. Here that would be wrong."""
    if torch.compiler.is_compiling() or "opacus" not in sys.modules or not torch.is_grad_enabled():
        return
    free = set() if exempt is None else set(map(id, exempt.parameters()))
    for weight in layer.parameters() if layer.training else ():
        expanded = type(weight).__name__ == "ExpandedWeight"
        watched = expanded or ("grad_sample" in vars(weight) and weight.requires_grad)
        if watched and id(weight) not in free:
            raise NotImplementedError(
                f"Opacus cannot take per-sample gradients in {type(layer).__name__}, which "
                "regroups the samples' tokens. Freeze it with requires_grad_(False) before "
                "make_private, or clip and sum the gradients of one sample at a time"
            )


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


@once_per_signature
def check_features(name: str, x: Tensor, width: int) -> None:
    check_tensor(name, x, "..., width")
    if x.shape[-1] != width:
        raise ValueError(f"{name} must have shape [..., {width}], got {list(x.shape)}")


def check_stacked(name: str, x: Tensor, modalities: int, width: int) -> None:
    check_features(name, x, width)
    if x.ndim < 2 or x.shape[0] != modalities:
        raise ValueError(
            f"{name} must be a dict by modality, or stacked as [{modalities}, ..., {width}], "
            f"got a tensor of shape {list(x.shape)}"
        )


def check_token_mask(name: str, mask: Tensor | None, tokens_name: str, x: Tensor) -> None:
    if mask is not None:
        _check_mask(name, mask, tokens_name, x)


@once_per_signature
def _check_mask(name: str, mask: Tensor, tokens_name: str, x: Tensor) -> None:
    check_tensor(name, mask, "...", None)
    check_same("leading shape", name, mask.shape, tokens_name, x.shape[:-1])


def distinct_names(argument: str, names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of names, got {type(names).__name__}")
    listed = tuple(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{argument} must be named by strings, got {listed}")
    if not listed or len(set(listed)) != len(listed):
        raise ValueError(f"{argument} must hold one or more distinct names, got {listed}")
    return listed


def check_named(argument: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    """`given` is a dict, and its keys are among `known`."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{argument} must be a dict with keys among {list(known)}, got {type(given).__name__}"
        )
    for name in given:
        if name not in known:
            raise ValueError(f"{argument} must have keys among {list(known)}, got {name!r}")


def check_modalities(argument: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    check_named(argument, given, known)
    if len(given) == 0:
        raise ValueError(f"{argument} must hold at least one of {list(known)}, got an empty dict")


def named_modules(argument: str, modules: Mapping[str, nn.Module]) -> nn.ModuleDict:
    try:
        return nn.ModuleDict(modules)
    except KeyError as error:
        raise ValueError(f"{argument} must have names that a submodule can take: {error}") from None
