"""The four buffers that the GPU kernels keep from the forward pass for the backward pass.

gpu/__init__.py explains the words. CP and QP are C and Lq, rounded up by `padded`.

packed [B, Lk, planes * CP], bfloat16
    The observed values, and 0 elsewhere, in one plane for each of their pieces. If the mask has
    channels, it is one more plane. Under dropout only the cell kernels run, and `packed` is empty.
summary [B, chunks * (CHUNK / 2 + 8 + CP + words * CHUNK)], int64
    The mask in compact form. For each sample, one after the other:
    biases        [chunks * CHUNK], float32   0 for a live key, and -inf for the others
    ends          [chunks]                    1 + the index of the chunk's last live key, or 0
    any_underflow [1], in room for 7 * chunks whether some channel of the sample underflows
    channel_bits  [chunks, CP]                bit j: key j of the chunk observes the channel
    key_bits      [words, chunks * CHUNK]     bit c: the key observes channel c of the word
stats [B, H, Lq, CP + (CP or 16)], bfloat16 for bfloat16 inputs and otherwise float32
    For each query, the average of each channel, and then 1 / each channel's denominator. If all
    channels share their softmax, there is one such inverse. It is 0 for an empty channel, and the
    cell kernel negates those that it finds, so that the tensor-core backward leaves them alone.
maxima [B, H, QP + (groups + QP) * CP], float32
    Scores are exponents of 2 here. Only the first array exists if channels share their softmax.
    row_maxima      [QP]           each query's highest score
    underflow_flags [groups, CP]   1 where a group of queries leaves a channel to the cell kernels
    channel_maxima  [QP, CP]       those channels' own highest scores
"""

import torch
from torch import Tensor

from fusemoe_kernels.runtime.kernel_op import empty_beside

CHUNK = 64  # keys in a chunk, and channels in a word: the bits of an int64
QUERY_GROUP = 64  # queries that share their underflow flags


def padded(size: int) -> int:
    """Tiles load as vectors from rows that are aligned like this."""
    return (size + 15) // 16 * 16


def piece_count(dtype: torch.dtype) -> int:
    """How many bfloat16 numbers add up to one of this dtype."""
    return {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}[dtype]


def empty_buffers(
    query: Tensor, value: Tensor, mask: Tensor | None, seed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """packed, summary, stats and maxima."""
    batch, keys, channels = value.shape
    _, heads, queries, _ = query.shape
    width, rows = padded(channels), padded(queries)
    per_channel = seed is not None or (mask is not None and mask.shape[2] > 1)
    packed_keys = keys if seed is None else 0
    planes = piece_count(value.dtype) + (1 if per_channel else 0)
    chunks, words = (keys + CHUNK - 1) // CHUNK, (channels + CHUNK - 1) // CHUNK
    groups = (queries + QUERY_GROUP - 1) // QUERY_GROUP
    stats_dtype = torch.bfloat16 if value.dtype == torch.bfloat16 else torch.float32
    inverses, for_cells = (width, (groups + rows) * width) if per_channel else (16, 0)
    summary_size = chunks * (CHUNK // 2 + 8 + width + words * CHUNK)
    return (
        empty_beside(value, torch.bfloat16, batch, packed_keys, planes * width),
        empty_beside(value, torch.int64, batch, summary_size),
        empty_beside(value, stats_dtype, batch, heads, queries, width + inverses),
        empty_beside(value, torch.float32, batch, heads, rows + for_cells),
    )
