"""What the GPU kernels keep from the forward pass. CP and QP are C and Lq, padded by `padded`.

packed [B, Lk, planes * CP], bfloat16
    The observed values, and 0 elsewhere, in one plane for each of their pieces (gpu/pieces.py).
    If the mask has channels, it is one more plane.
summary [B, chunks * (CHUNK / 2 + 8 + CP + words * CHUNK)], int64
    The mask, in chunks of keys and words of channels. As float32, a bias for each key: 0 if it is
    live, that is, observed in some channel, and otherwise -inf. For each chunk, 1 + the place of
    its last live key, or 0, and then whether the sample has a faint channel. For each chunk and
    channel, a bit for each key that observes it. For each word and key, a bit for each channel.
stats [B, H, Lq, CP + (CP or 16)], bfloat16 for bfloat16 inputs and otherwise float32
    Each channel's weighted mean. Then 1 / its sum of weights, or one such number if all channels
    share their softmax. That is 0 for an empty channel, and negated if the cell kernel found it.
peaks [B, H, QP + (query groups + QP) * CP], float32
    The highest score of each query, as an exponent of 2. If channels have their own softmax: for
    each group of queries, which channels are left to the cell kernels, and then those channels'
    own peaks [QP, CP].

Under dropout only the cell kernels run, and `packed` is empty.
"""

import torch
from torch import Tensor

CHUNK = 64  # keys in a chunk, and channels in a word: the bits of an int64
QUERY_GROUP = 64  # queries that one program of the tensor-core forward takes


def padded(size: int) -> int:
    """Tiles load as vectors from rows that are aligned like this."""
    return (size + 15) // 16 * 16


def piece_count(dtype: torch.dtype) -> int:
    """How many bfloat16 numbers add up to one of this dtype."""
    return {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}[dtype]


def empty_buffers(
    query: Tensor, value: Tensor, mask: Tensor | None, seed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, keys, channels = value.shape
    _, heads, queries, _ = query.shape
    width, rows = padded(channels), padded(queries)
    per_channel = seed is not None or (mask is not None and mask.shape[2] > 1)
    packed_keys = keys if seed is None else 0
    planes = piece_count(value.dtype) + (1 if per_channel else 0)
    chunks, words = (keys + CHUNK - 1) // CHUNK, (channels + CHUNK - 1) // CHUNK
    groups = (queries + QUERY_GROUP - 1) // QUERY_GROUP
    stats_dtype = torch.bfloat16 if value.dtype == torch.bfloat16 else torch.float32
    inverses, own_peaks = (width, (groups + rows) * width) if per_channel else (16, 0)
    return (
        value.new_empty(batch, packed_keys, planes * width, dtype=torch.bfloat16),
        value.new_empty(
            batch, chunks * (CHUNK // 2 + 8 + width + words * CHUNK), dtype=torch.int64
        ),
        value.new_empty(batch, heads, queries, width + inverses, dtype=stats_dtype),
        value.new_empty(batch, heads, rows + own_peaks, dtype=torch.float32),
    )
