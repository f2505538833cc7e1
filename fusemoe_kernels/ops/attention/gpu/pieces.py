"""Attention's factors as tuples of bfloat16 pieces, which runtime/triton_products.py multiplies.

Unlike float16, the pieces have the range that faint weights need. A factor that bfloat16 holds
exactly, such as a mask, stays one piece.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import load_tile
from fusemoe_kernels.runtime.triton_math import narrow
from fusemoe_kernels.runtime.triton_products import product, split, transposed

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def as_rounded(x: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    """x as a product sees it. Only a single piece rounds off enough to matter."""
    return narrow(x, tl.bfloat16).to(tl.float32) if PIECES == 1 else x


@triton.jit
def load_pieces(
    rows: tl.tensor, wanted: tl.tensor, columns: tl.tensor, width: tl.tensor, PIECES: tl.constexpr
) -> tl.tuple:
    """A tile whose pieces lie in planes of this width, side by side in each row."""
    pieces = (load_tile(rows, wanted, columns, width),)
    for i in tl.static_range(1, PIECES):
        pieces += (load_tile(rows + i * width, wanted, columns, width),)  # type: ignore[assignment]
    return pieces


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
