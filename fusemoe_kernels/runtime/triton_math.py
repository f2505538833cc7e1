"""Device functions that the Triton kernels of every family share.

The interpreter's bfloat16 arithmetic is silently wrong. So kernels compute in float32, and touch
16-bit tiles only through `.to(tl.float32)`, `narrow`, `store` and `dot`.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x in `dtype`, rounded to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:
        wide = x.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        rounded = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The nearest float32 that a tf32 product reads whole. Tensor cores would truncate."""
    if INTERPRETED:
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        rounded = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        rounded = tl.inline_asm_elementwise(
            "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
        )
    return rounded


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x to the last bit but one, for a normal float32 x. A division takes nine instructions."""
    if INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
        )
    return result


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b in float32; `total` may be None. PRECISION applies to float32 tiles."""
    a, b = _as_read(a, PRECISION), _as_read(b, PRECISION)
    if INTERPRETED:
        result = tl.dot(a, b, total, "ieee")
    elif a.dtype == tl.float32:
        result = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        result = tl.dot(a, b, total)
    return result


@triton.jit
def _as_read(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """An operand as a product takes it. The interpreter multiplies only float32."""
    if PRECISION == "tf32" and x.dtype == tl.float32:
        x = round_to_tf32(x)
    if INTERPRETED:
        x = x.to(tl.float32)
    return x


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    return (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)


@triton.jit
def dropout_row_keys(seed: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The keys of these rows, as dropout.py defines them. `seed` is the loaded int64."""
    mixed = rows.to(tl.int64) ^ seed
    return _scramble(_scramble(mixed.to(tl.uint32)) + (mixed >> 32).to(tl.uint32))


@triton.jit
def dropout_keep(row_keys: tl.tensor, columns: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Which elements are kept. Keys and columns broadcast; `threshold` is keep_threshold(p)."""
    steps = columns.to(tl.uint32) * tl.full([], 0x9E3779B9, tl.uint32)
    # The top 24 bits reach the threshold. Where that is 2^24, a scale of 0 drops the rest.
    return _scramble(row_keys + steps) >= tl.minimum(threshold, 0xFFFFFF).to(tl.uint32) << 8
