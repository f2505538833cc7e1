"""Products at float32's or float16's precision, made of bfloat16 products.

A float16 number is the sum of two bfloat16 pieces, and a float32 number of three. Unlike float16,
the pieces have float32's range. `dot` splits its two tiles and multiplies them. A factor that is
used many times can be split once, into a tuple of tiles, and passed to `product`.
"""

import triton
import triton.language as tl

from fusemoe_kernels.runtime import triton_math
from fusemoe_kernels.runtime.triton_math import INTERPRETED, narrow


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b in float32; `total` may be None. PRECISION "tf32" allows one tf32 product.

    Triton's own "tf32x3" and "bf16x6" take twice the instructions to split float32 operands.
    """
    if INTERPRETED or a.dtype != tl.float32 or PRECISION == "tf32":
        result = triton_math.dot(a, b, total, PRECISION)
    else:
        result = _add_terms(split(a, 3), split(b, 3), None, False)
        if total is not None:  # added apart, as in add_product
            result += total
    return result


@triton.jit
def split(x: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """The largest piece comes first, and each later one is what the earlier ones rounded off."""
    pieces = ()
    for _ in tl.static_range(PIECES - 1):
        piece, x = _round_off(x.to(tl.float32))
        pieces += (piece,)  # type: ignore[assignment]
    return pieces + (narrow(x, tl.bfloat16),)  # noqa: RUF005 (Triton cannot unpack here)


@triton.jit
def _round_off(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """x in bfloat16, and the float32 rest. One conversion rounds two numbers."""
    if INTERPRETED:
        piece = narrow(x, tl.bfloat16)
        rest = x - piece.to(tl.float32)
    else:
        piece, rest = tl.inline_asm_elementwise(
            """{
            .reg .b32 both, low, high;
            cvt.rn.bf16x2.f32 both, $4, $3;
            shl.b32 low, both, 16;
            and.b32 high, both, 0xFFFF0000;
            sub.f32 $1, $3, low;
            sub.f32 $2, $4, high;
            mov.b32 $0, both;
            }""",
            "=r,=r,=r,r,r", [x], (tl.bfloat16, tl.float32), is_pure=True, pack=2,
        )  # fmt: skip
    return piece, rest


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
