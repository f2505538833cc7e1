"""Checks of the arguments that layers take: tokens, masks and dicts by modality."""

import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.runtime.checks import check_same, check_tensor
from fusemoe_kernels.runtime.plain import once_per_signature

Named = Mapping[str, Tensor]  # by modality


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


@once_per_signature
def check_shaped_tokens(x: Tensor, token_mask: Tensor | None, shape: tuple[int, ...]) -> None:
    """x is [..., *shape], and its mask [...]."""
    axes = ", ".join(["...", *[str(size) for size in shape]])
    check_tensor("x", x, axes)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x must have shape [{axes}], got {list(x.shape)}")
    if token_mask is not None:
        check_tensor("token_mask", token_mask, "...", None)
        check_same("leading shape", "token_mask", token_mask.shape, "x", x.shape[: -len(shape)])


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


def refuse_per_sample_gradients(layer: nn.Module, exempt: nn.Module | None = None) -> None:
    """Opacus takes axis 0 of each module's one input for the sample. Here that would be wrong."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or "opacus" not in sys.modules:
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
