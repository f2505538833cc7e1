"""The forward pass of a call with many keys and too few tiles of output to fill the card.

Several programs then share a tile's keys. Each leaves the state of its online softmax in
split_sums [B * H, Lq, key splits, 3, CP], float32: maxima, numerators and denominators. A second
kernel merges these in a fixed order.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import load_planes, rows_at
from fusemoe_kernels.ops.attention.gpu.scores import LOWEST


@triton.jit
def store_split(
    split_sums: tl.tensor,
    rows: tl.tensor,  # [BQ], head * Lq + i
    valid: tl.tensor,  # [BQ]
    c: tl.tensor,  # [BC]
    sums: tl.tuple,  # maxima, numerators and denominators, each [BQ, BC or 1]
    key_split: tl.tensor,
    key_splits: tl.tensor,
    width: tl.tensor,
) -> None:
    to = rows_at(split_sums, rows * key_splits + key_split, 3 * width, 1)[:, None] + c[None, :]
    for plane in tl.static_range(3):
        tl.store(to + plane * width, sums[plane], valid[:, None] & (c < width)[None, :])


@triton.jit
def merge_splits(
    split_sums: tl.tensor,
    rows: tl.tensor,  # [BQ], head * Lq + i
    valid: tl.tensor,  # [BQ]
    c: tl.tensor,  # [BC]
    key_splits: tl.tensor,
    width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The maxima, numerators and denominators [BQ, BC] over all keys."""
    highest = tl.full([rows.shape[0], c.shape[0]], LOWEST, tl.float32)
    numerator, denominator = tl.zeros_like(highest), tl.zeros_like(highest)
    for key_split in tl.range(key_splits, num_stages=1):
        at = rows_at(split_sums, rows * key_splits + key_split, 3 * width, 1)
        own_max, own_numerator, own_denominator = load_planes(at, valid, c, width, 3)
        new_max = tl.maximum(highest, own_max)
        rescale, weight = tl.exp2(highest - new_max), tl.exp2(own_max - new_max)
        numerator = numerator * rescale + own_numerator * weight
        highest, denominator = new_max, denominator * rescale + own_denominator * weight
    return highest, numerator, denominator
