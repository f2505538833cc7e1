"""Products of tiles. A float32 product is six bfloat16 ones, or one in tf32 if torch allows it."""

import triton
import triton.language as tl

from fusemoe_kernels.runtime import triton_math
from fusemoe_kernels.runtime.triton_math import INTERPRETED

# Two float32 numbers at a time: round them, and go on with what that left.
_SPLIT = tl.constexpr(
    """{
    .reg .b32 a, b, part;
    cvt.rn.bf16x2.f32 $0, $4, $3;
    shl.b32 part, $0, 16;         sub.f32 a, $3, part;
    and.b32 part, $0, 0xFFFF0000; sub.f32 b, $4, part;
    cvt.rn.bf16x2.f32 $1, b, a;
    shl.b32 part, $1, 16;         sub.f32 a, a, part;
    and.b32 part, $1, 0xFFFF0000; sub.f32 b, b, part;
    cvt.rn.bf16x2.f32 $2, b, a;
    }"""
)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Three bfloat16 tiles that add up to x, the largest first."""
    return tl.inline_asm_elementwise(
        _SPLIT, "=r,=r,=r,r,r", [x], (tl.bfloat16, tl.bfloat16, tl.bfloat16), is_pure=True, pack=2
    )


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b in float32; `total` may be None.

    Triton's own "tf32x3" and "bf16x6" take twice the instructions to split their operands.
    """
    if INTERPRETED or a.dtype != tl.float32 or PRECISION == "tf32":
        result = triton_math.dot(a, b, total, PRECISION)
    else:
        a0, a1, a2 = _split(a)
        b0, b1, b2 = _split(b)
        # Tensor cores truncate what they add to. So small terms go first, and `total` stays out.
        result = tl.dot(a2, b0, tl.dot(a1, b1, tl.dot(a0, b2)))
        result = tl.dot(a0, b0, tl.dot(a1, b0, tl.dot(a0, b1, result)))
        if total is not None:
            result += total
    return result
