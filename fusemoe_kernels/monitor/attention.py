"""One channel's attention weights, with what a plot of them needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.nn.attention import MultiTimeAttention
from fusemoe_kernels.nn.model.fusemoe import FuseMoE
from fusemoe_kernels.runtime.checks import check_choice


class ChannelAttention(NamedTuple):
    weights: Tensor  # [B, H, Lq, Lk]; a row sums to 1, or to 0 if the channel was never observed
    query_times: Tensor  # [Lq]
    times: Tensor  # [B, Lk]
    observed: Tensor  # [B, Lk]
    label: str


@torch.no_grad()
def attention_weights(
    model: FuseMoE, inputs: Mapping[str, Sequence[Any]], modality: str, channel: int
) -> ChannelAttention:
    """Where the model looks, at each query time, in one channel of one modality.

    For a `MultiTimeAttention` on its own, use that layer's `attention_weights`.
    """
    if not isinstance(model, FuseMoE):
        raise TypeError(f"model must be an fk.nn.FuseMoE, got {type(model).__name__}")
    series = [name for name in model.modalities if name in inputs and name not in model.static]
    check_choice("modality", modality, series)
    encoder = model.encoders[modality]
    assert isinstance(encoder, MultiTimeAttention)
    values, times, mask = inputs[modality]
    weights = encoder.attention_weights(times, mask, channel)
    observed = torch.ones_like(times) if mask is None else mask
    if observed.ndim == 3:
        observed = observed.expand(values.shape)[..., channel]
    start, end = encoder.time_range
    query_times = torch.linspace(start, end, encoder.num_queries, dtype=torch.float64)
    label = f"{modality}, channel {channel}"
    return ChannelAttention(weights, query_times, times, observed.bool(), label)
