"""One channel's attention weights, with what a plot of them needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.nn.attention import MultiTimeAttention
from fusemoe_kernels.nn.model.fusemoe import FuseMoE
from fusemoe_kernels.runtime.checks import check_choice


class ChannelAttention(NamedTuple):
    """One channel's attention weights, with the times that they belong to.

    Attributes:
        weights: `[B, heads, Lq, Lk]`. A row sums to 1, or to 0 if the channel was never observed.
        query_times: `[Lq]`, in the unit of the inputs' times.
        times: The times of the observations, `[B, Lk]`.
        observed: Whether the channel was observed at each of them, `[B, Lk]`.
        label: The modality and the channel, for a title.
    """

    weights: Tensor
    query_times: Tensor
    times: Tensor
    observed: Tensor
    label: str


@torch.no_grad()
def attention_weights(
    model: FuseMoE, inputs: Mapping[str, Sequence[Any]], modality: str, channel: int
) -> ChannelAttention:
    """Compute where a model looks, at each query time, in one channel of one modality.

    The attention kernels store no weights, so this computes them anew. For a `MultiTimeAttention`
    on its own, use that layer's `attention_weights`.

    Args:
        model: The model whose encoder is looked at.
        inputs: A batch, as the model takes it.
        modality: The name of a modality in `inputs` that is not static.
        channel: The number of one of its channels.

    Returns:
        The weights and their times, which `plot_attention` draws.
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
