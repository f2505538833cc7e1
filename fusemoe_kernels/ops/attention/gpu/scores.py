"""Scores, query . key, which all four kernels must find to the same bits."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import load_tile
from fusemoe_kernels.runtime.triton_products import product, split, transposed

LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept as exponents of 2
LOWEST = tl.constexpr(-3.4e38)  # a maximum before any score; -inf would give -inf - -inf


@triton.jit
def score_factor(x: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """Queries or keys, for `dot_heads`. Two 16-bit tiles multiply exactly as they are."""
    return split(x, PIECES) if x.dtype == tl.float32 else (x,)


@triton.jit
def dot_heads(
    left: tl.tuple,  # score_factor of [M, BD]
    left_rows: tl.tensor,  # [M], pointers
    left_wanted: tl.tensor,  # [M]
    right: tl.tuple,  # score_factor of [N, BD]
    right_rows: tl.tensor,  # [N], pointers
    right_wanted: tl.tensor,  # [N]
    D: tl.constexpr,
    MIRRORED: tl.constexpr = False,
) -> tl.tensor:
    """left @ right.T over the whole head, which is read anew if it is wider than the tiles.

    The backward kernels have the keys on the left. With MIRRORED they find the forward's very
    scores again, as they must: the last bit of a large score is a large part of its weight.
    """
    if left[0].shape[1] >= D:
        total = product(left, transposed(right), None, MIRRORED)
    else:
        total = tl.zeros([left[0].shape[0], right[0].shape[0]], tl.float32)
        for first in tl.range(0, D, 32, num_stages=1):
            d = first + tl.arange(0, 32)
            a = score_factor(load_tile(left_rows, left_wanted, d, D), len(left))
            b = score_factor(load_tile(right_rows, right_wanted, d, D), len(right))
            total += product(a, transposed(b), None, MIRRORED)
    return total
