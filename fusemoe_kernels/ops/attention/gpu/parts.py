"""Adding up the parts of a gradient that several programs wrote, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import store

COLUMNS = tl.constexpr(128)


def sum_parts(parts: Tensor, out: Tensor) -> None:
    """`parts` holds float32 copies of out's memory, one after another."""
    size = out.numel()
    launch(sum_parts_kernel, ceil_div(size, COLUMNS.value), parts, out, parts.numel() // size, size)


@triton.jit(do_not_specialize=["count", "size"])
def sum_parts_kernel(parts: tl.tensor, out: tl.tensor, count: tl.tensor, size: tl.tensor) -> None:
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([32, COLUMNS], tl.float32)
    for first in range(0, count, 32):
        part = (first + tl.arange(0, 32)).to(tl.int64)[:, None]
        inside = (part < count) & (column < size)[None, :]
        total += tl.load(parts + part * size + column[None, :], inside, 0.0)
    store(out + column, tl.sum(total, 0), column < size)
