"""Adding up the parts of a gradient that several programs wrote, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import store


def add_parts(parts: Tensor, total: Tensor) -> None:
    """Each row of `parts` is a float32 term of total's memory."""
    count, size = parts.shape
    at_once = 64 if size <= 2**14 else 4  # a small total comes in many parts
    columns = 2048 // at_once
    launch(
        add_parts_kernel, ceil_div(size, columns), parts, total, count, size, BP=at_once, BN=columns
    )


@triton.jit(do_not_specialize=["count"])
def add_parts_kernel(
    parts: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    BP: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    sums = tl.zeros((BP, BN), tl.float32)
    for first in range(0, count, BP):
        part = first + tl.arange(0, BP)[:, None].to(tl.int64)
        sums += tl.load(parts + part * size + at[None, :], (part < count) & (at < size), 0.0)
    store(total + at, tl.sum(sums, 0), at < size)
