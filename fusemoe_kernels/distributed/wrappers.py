"""Wrappers that would mix sharded weights with plain ones in one operation."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn

from fusemoe_kernels.distributed.experts import ShardedExperts, pools_holding

Average = Callable[[list[Tensor], list[Tensor], Any], None]


def refuse_adapters(wrapper: nn.Module, name: str, module: nn.Module) -> None:
    """peft keeps the module that it adapts as `base_layer`."""
    if name == "base_layer" and isinstance(module, ShardedExperts):
        raise TypeError(
            "LoRA and other adapters cannot change sharded experts, since their own "
            "weights are not sharded. Adapt the model's other weights, or leave out "
            "expert_parallel and use DistributedDataParallel or fully_shard alone"
        )


def adapt_averaged_model(averaged: nn.Module, name: str, model: nn.Module) -> None:
    """Its foreach operations fail on a mix, so they get this rank's shards as plain tensors."""
    averages = isinstance(averaged, AveragedModel) and name == "module"
    if averages and pools_holding(model.parameters()):
        vars(averaged)["update_parameters"] = functools.partial(_update_parameters, averaged)


def _update_parameters(averaged: Any, model: nn.Module) -> None:
    given = averaged.multi_avg_fn
    if given is not None or averaged.avg_fn is None:
        averaged.multi_avg_fn = functools.partial(_on_shards, given or get_swa_multi_avg_fn())
    try:
        type(averaged).update_parameters(averaged, model)
    finally:
        averaged.multi_avg_fn = given


def _on_shards(average: Average, means: list[Tensor], news: list[Tensor], count: Any) -> None:
    average(_shards(means), _shards(news), count)


def _shards(tensors: list[Any]) -> list[Tensor]:
    return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
