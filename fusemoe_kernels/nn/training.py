"""Helpers for training a model that holds these layers."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fusemoe_kernels.nn.gates.top_k import Gate, TopKGate
from fusemoe_kernels.nn.model.missing import MissingModalities
from fusemoe_kernels.nn.modes import evaluating
from fusemoe_kernels.nn.moe.fusion import DenseFusion
from fusemoe_kernels.nn.moe.routed import RoutedLayer
from fusemoe_kernels.runtime.checks import check_number, python_arguments


@python_arguments
def parameter_groups(
    model: nn.Module, lr: float, *, gate_lr_scale: float = 0.1
) -> list[dict[str, Any]]:
    """Split a model's parameters into two groups for an optimiser, so that gates learn slower.

    Args:
        model: Its gates are all built-in ones, and any module of yours that is a layer's `gate`.
        lr: The learning rate of the group "model".
        gate_lr_scale: The learning rate of the group "gates", as a multiple of `lr`.

    Returns:
        The two groups, without frozen parameters.
    """
    check_number("lr", lr, 0)
    check_number("gate_lr_scale", gate_lr_scale, 0)
    gates: set[nn.Parameter] = set()
    for module in model.modules():
        if isinstance(module, RoutedLayer | DenseFusion):
            gates.update(module.gate.parameters())
        elif isinstance(module, TopKGate):
            gates.update(module.parameters())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"name": "model", "params": [p for p in trained if p not in gates], "lr": lr},
        {"name": "gates", "params": [p for p in trained if p in gates], "lr": lr * gate_lr_scale},
    ]


def init_from_data(
    model: nn.Module, *inputs: Any, gates: bool = True, missing: bool = True
) -> None:
    """Run `model(*inputs)` once in eval mode, and fit each part to what reaches it.

    Centroid gates go to the k-means of their tokens, and missing-modality embeddings to the mean
    of the present encodings. A part that is called twice is fitted on its first call. Call this
    before you wrap the model in DDP.

    Args:
        model: Any module.
        *inputs: A batch, as the model takes it.
        gates: Whether to fit the centroids of each `Gate` and `KMeansGate`.
        missing: Whether to fit the embeddings of each `MissingModalities`.
    """
    kinds = (Gate,) * gates + (MissingModalities,) * missing
    hooks: dict[nn.Module, RemovableHandle] = {}

    def fit(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hooks.pop(module).remove()
        module.init_from_data(*args, **kwargs)

    try:
        for module in model.modules():
            if isinstance(module, kinds):
                hooks[module] = module.register_forward_pre_hook(fit, with_kwargs=True)
        # A graph compiled earlier would skip the hooks.
        with evaluating(model), torch.compiler.set_stance("force_eager"):
            model(*inputs)
    finally:
        for hook in hooks.values():
            hook.remove()
