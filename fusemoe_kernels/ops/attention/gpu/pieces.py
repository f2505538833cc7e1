"""Products at the inputs' precision, made of bfloat16 products.

A float16 number is the sum of two bfloat16 pieces, and a float32 number of three. Unlike float16,
the pieces have the range that faint weights need. A factor is split once and used many times, and
one that bfloat16 holds exactly, such as a mask, stays one piece. Factors are tuples of tiles.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import load_tile
from fusemoe_kernels.runtime.triton_math import INTERPRETED, narrow

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def split(x: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """The largest piece comes first, and each later one is what the earlier ones rounded off."""
    pieces = (narrow(x, tl.bfloat16),)
    rest = x.to(tl.float32)
    for i in tl.static_range(PIECES - 1):
        rest -= pieces[i].to(tl.float32)
        pieces += (narrow(rest, tl.bfloat16),)  # type: ignore[assignment]
    return pieces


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
def transposed(pieces: tl.tuple) -> tl.tuple:
    result = (tl.trans(pieces[0]),)
    for i in tl.static_range(1, len(pieces)):
        result += (tl.trans(pieces[i]),)  # type: ignore[assignment]
    return result


@triton.jit
def product(
    a: tl.tuple, b: tl.tuple, total: tl.tensor, MIRRORED: tl.constexpr = False
) -> tl.tensor:
    """total + a @ b, where `total` may be None. Terms below the last piece's size are left out.

    MIRRORED adds the terms as b.T @ a.T would, and so gives the same bits as that.
    """
    if INTERPRETED:
        # The order of a BLAS's sums depends on an element's place, which float64 hides.
        exact = tl.dot(_joined(a), _joined(b), out_dtype=tl.float64)
        result = (exact if total is None else exact + total).to(tl.float32)
    elif a[0].shape[0] < 64 and b[0].shape[1] >= 64:
        # sm_90's fastest instructions need 64 rows, which the transposed product has.
        turned = None if total is None else tl.trans(total)
        result = tl.trans(_add_terms(transposed(b), transposed(a), turned, not MIRRORED))
    else:
        result = _add_terms(a, b, total, MIRRORED)
    return result


@triton.jit
def _add_terms(a: tl.tuple, b: tl.tuple, total: tl.tensor, MIRRORED: tl.constexpr) -> tl.tensor:
    """The products of the pieces, smallest first."""
    for order in tl.static_range((len(a) if len(a) > len(b) else len(b)) - 1, -1, -1):
        for i in tl.static_range(
            order if MIRRORED else 0, -1 if MIRRORED else order + 1, -1 if MIRRORED else 1
        ):
            if i < len(a) and order - i < len(b):
                total = tl.dot(a[i], b[order - i], total)
    return total


@triton.jit
def _joined(pieces: tl.tuple) -> tl.tensor:
    total = pieces[0].to(tl.float32)
    for i in tl.static_range(1, len(pieces)):
        total += pieces[i].to(tl.float32)
    return total.to(tl.float64)


@triton.jit
def add_product(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """For long sums. Tensor cores truncate what they add to, which float32 results would show."""
    return total + product(a, b, None) if len(a) == 3 else product(a, b, total)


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
