"""Into and out of the layout of `FuseMoE`'s tokens, [M, Lq, B, width]: modality, time, sample.

Mixing over time is then one product, and each modality's tokens lie together for its router, so
neither needs a copy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

POOLINGS = ("mean", "last", "max")


def stack_tokens(encodings: Sequence[Tensor], num_queries: int) -> Tensor:
    """M encodings [B, Lq or 1, width] -> [M, Lq, B, width]. A single token fills every time."""
    by_time = [own.transpose(0, 1) for own in encodings]
    return torch.stack(
        [own if own.shape[0] == num_queries else own.expand(num_queries, -1, -1) for own in by_time]
    )


def presence(masks: Sequence[Tensor]) -> Tensor:
    """M boolean masks [B, ...] -> [M, B]: whether a sample's part of each holds a True."""
    return torch.stack([mask if mask.ndim == 1 else _any_cell(mask.flatten(1)) for mask in masks])


def pool_tokens(x: Tensor, kinds: Sequence[str]) -> Tensor:
    """[M, Lq, B, width] -> [B, M * len(kinds) * width]: each kind of pooling over the times."""
    pooled = [
        x.select(1, -1) if kind == "last" else x.mean(1) if kind == "mean" else x.amax(1)
        for kind in kinds
    ]
    return torch.cat(pooled, 2).transpose(0, 1).flatten(1)


def _any_cell(mask: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # in ONNX, `any` over no cells is True
        return mask.logical_not().byte().all(1) == 0
    if mask.is_cpu:  # a CPU reduces bytes 25 times as fast as bools
        return mask.view(torch.uint8).any(1).view(torch.bool)
    return mask.any(1)
