"""What the GPU kernels keep from the forward pass. CP is C, padded by `padded`.

packed [B, Lk, CP or 2 * CP]
    Each observed value less its channel's centre, and 0 elsewhere; then, if the mask has channels,
    the mask as numbers. It is bfloat16 for bfloat16 inputs, and otherwise float32.
summary [B, 2 * CP + Lk + segments]
    Each channel's centre, and whether it was observed. Whether each key is live, that is, observed
    in some channel. For each segment of keys, 1 + the place of its last live key, or 0.
stats [B, H, Lq, 3 * CP]
    For each channel: its result less its centre, 1 / its sum of weights, and the peak score that
    the weights are measured from. The inverse is negated if that peak is the channel's own.
    The peak is in the units of gpu/tiles.py's `score_tile`.
"""

import torch
from torch import Tensor

SEGMENT = 256  # keys


def padded(channels: int, seed: Tensor | None) -> int:
    """Tiles of channels load as vectors from aligned rows. Dropout reads them one by one."""
    return (channels + 15) // 16 * 16 if seed is None else channels


def empty_buffers(
    query: Tensor, value: Tensor, mask: Tensor | None, seed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    batch, keys, channels = value.shape
    width, segments = padded(channels, seed), (keys + SEGMENT - 1) // SEGMENT
    halves = 2 if mask is not None and mask.shape[2] > 1 else 1
    dtype = torch.bfloat16 if value.dtype == torch.bfloat16 else torch.float32
    return (
        value.new_empty(batch, keys, halves * width, dtype=dtype),
        value.new_empty(batch, 2 * width + keys + segments, dtype=torch.float32),
        value.new_empty(batch, query.shape[1], query.shape[2], 3 * width, dtype=torch.float32),
    )
