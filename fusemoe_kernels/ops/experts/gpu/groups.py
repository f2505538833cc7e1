"""The rows of a plan, grouped by expert: how programs find theirs, and load and store them.

Each expert's rows are cut into chunks of `chunk_rows` rows. The host does not know the counts, so
the chunks of expert e are numbered from `offsets[e] // chunk_rows + e`. That leaves every expert
enough numbers without a scan, out of `rows // chunk_rows + E` in all. A spare number gets no rows.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.tables import expert_pointer
from fusemoe_kernels.runtime.triton_launch import Card, card, float32_precision
from fusemoe_kernels.runtime.triton_math import INTERPRETED, narrow, store

_TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Groups(NamedTuple):
    """What the launches of one call share. Products round their operands to `dtype`."""

    counts: Tensor
    offsets: Tensor
    choices: Tensor
    rows: int
    experts: int
    dtype: torch.dtype
    card: Card
    constants: dict[str, Any]  # those of every kernel that multiplies

    @classmethod
    def of(
        cls, counts: Tensor, offsets: Tensor, choices: Tensor, k: int, dtype: torch.dtype
    ) -> Groups:
        rows, experts = choices.shape[0], counts.shape[0]
        constants = {
            "E": experts,
            "K": k,
            "DTYPE": _TRITON_DTYPES[dtype],
            "PRECISION": float32_precision(),
        }
        return cls(counts, offsets, choices, rows, experts, dtype, card(counts.device), constants)

    def constants_for(self, gather: bool) -> dict[str, Any]:
        """Only a gather needs K. Without it, one compiled kernel serves every k."""
        return self.constants if gather else self.constants | {"K": 1}

    def chunks(self, chunk_rows: int) -> int:
        return self.rows // chunk_rows + self.experts

    def new_rows(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.counts.new_empty((self.rows, width), dtype=dtype or self.dtype)

    def new_parts(self, gradient: Tensor | None, chunk_rows: int) -> Tensor | None:
        """Where each chunk writes its share of a gradient [E, ...]."""
        if gradient is None:
            return None
        return gradient.new_empty(
            (self.chunks(chunk_rows), *gradient.shape[1:]), dtype=torch.float32
        )

    def long_chunk_parts(self, gradient: Tensor | None, chunk_rows: int) -> Tensor | None:
        """The same for long chunks. If each is a whole expert, it writes the gradient itself."""
        return gradient if chunk_rows > self.rows else self.new_parts(gradient, chunk_rows)


@triton.jit
def _uniform(x: tl.tensor) -> tl.tensor:
    """An int32 scalar, broadcast from a warp's first thread.

    That shows ptxas that the threads agree on it. Loops that depend on it then keep their counters
    and addresses once for each warp, which saves registers and instructions.
    """
    if not INTERPRETED:
        x = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, is_pure=False, pack=1
        )
    return x


@triton.jit
def _locate(
    counts: tl.tensor, offsets: tl.tensor, chunk: tl.tensor, chunk_rows: tl.tensor, E: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A chunk's expert, that expert's first row and count, and which of its chunks this is."""
    e = tl.arange(0, triton.next_power_of_2(E))
    begun = tl.load(offsets + e, e < E, 0) < (chunk - e + 1).to(tl.int64) * chunk_rows
    expert = _uniform(tl.sum((begun & (e < E)).to(tl.int32)) - 1).to(tl.int64)
    start = tl.load(offsets + expert)
    return expert, start, tl.load(counts + expert), chunk - expert - start // chunk_rows


@triton.jit
def locate_chunk(
    counts: tl.tensor, offsets: tl.tensor, chunk: tl.tensor, E: tl.constexpr, BM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The expert, the first row and the number of used rows of a chunk of BM rows."""
    expert, start, count, index = _locate(counts, offsets, chunk, BM, E)
    used = tl.minimum(tl.maximum(count - index * BM, 0), BM)
    return expert, start + index * BM, used.to(tl.int32)


@triton.jit
def locate_long_chunk(
    counts: tl.tensor,
    offsets: tl.tensor,
    chunk: tl.tensor,
    chunk_rows: tl.tensor,
    E: tl.constexpr,
    BR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """As locate_chunk, for a program that loops over its rows, BR at a step.

    An expert's chunks share its rows evenly. The fourth result says whether the chunk must write a
    part. An idle expert's first chunk must, so that the gradient is 0.
    """
    expert, start, count, index = _locate(counts, offsets, chunk, chunk_rows, E)
    chunks = tl.maximum(tl.cdiv(count, chunk_rows), 1)
    share = tl.cdiv(count, chunks * BR) * BR
    used = tl.minimum(tl.maximum(count - index * share, 0), share)
    return expert, start + index * share, _uniform(used.to(tl.int32)), index < chunks


@triton.jit
def block(start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """BLOCK indices from `start`, a multiple of BLOCK below SIZE, and the mask of those below."""
    indices = start + tl.arange(0, BLOCK)
    if SIZE > 0 and SIZE // BLOCK * BLOCK == SIZE:
        column_mask = tl.full([BLOCK], True, tl.int1)
    else:
        column_mask = indices < SIZE
    return indices, column_mask


@triton.jit
def row_block(first: tl.tensor, count: tl.tensor, BM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """BM rows, which of them are used, and the rows to read.

    Those repeat the last used row in place of the unused ones, so that loads need no mask. Stores
    take the plain rows, whose addresses are a constant apart.
    """
    steps = tl.arange(0, BM)
    return first + steps, steps < count, first + tl.minimum(steps, count - 1)


@triton.jit
def source_rows(choices: tl.tensor, rows: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The rows' tokens, or the rows themselves if `choices` is None."""
    if choices is not None:
        rows = tl.load(choices + rows).to(tl.uint32) // K
    return rows


@triton.jit
def tokens_and_weights(
    choices: tl.tensor, weights: tl.tensor, read: tl.tensor, used: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tokens and gate weights of a row_block. An unused row weighs 0."""
    row_choices = tl.load(choices + read).to(tl.uint32)
    return row_choices // K, tl.load(weights + row_choices, used, 0.0)


@triton.jit
def tile_pointers(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return (matrix + rows.to(tl.int64) * width)[:, None] + columns[None, :]


@triton.jit
def load_tile(
    matrix: tl.tensor,  # [any, width]
    rows: tl.tensor,  # [M]
    row_mask: tl.tensor,  # [M], or None
    columns: tl.tensor,  # [N]
    column_mask: tl.tensor,  # [N]
    width: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """matrix[rows, columns] in DTYPE, and 0 outside the masks."""
    return load_masked(tile_pointers(matrix, rows, columns, width), row_mask, column_mask, DTYPE)


@triton.jit
def load_rows(
    starts: tl.tensor,  # [N], pointers into row 0
    column_mask: tl.tensor,  # [N]
    rows: tl.tensor,  # [M], 32-bit
    row_mask: tl.tensor,  # [M], or None
    width: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """load_tile for a loop over rows, which computes their addresses at every step."""
    if not INTERPRETED:  # the copy keeps LLVM from widening the division by K to 64 bits
        rows = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [rows], tl.uint32, is_pure=True, pack=1
        )
    pointers = starts[None, :] + (rows.to(tl.int64) * width)[:, None]
    return load_masked(pointers, row_mask, column_mask, DTYPE, True)


@triton.jit
def load_masked(
    pointers: tl.tensor,  # [M, N]
    row_mask: tl.tensor,  # [M], or None
    column_mask: tl.tensor,  # [N]
    DTYPE: tl.constexpr,
    ONCE: tl.constexpr = False,  # the numbers are read once, so they bypass the L1 cache
) -> tl.tensor:
    mask = column_mask[None, :] if row_mask is None else row_mask[:, None] & column_mask[None, :]
    return narrow(tl.load(pointers, mask, 0.0, cache_modifier=".cg" if ONCE else ""), DTYPE)


@triton.jit
def store_tile(
    matrix: tl.tensor,  # [any, WIDTH]
    rows: tl.tensor,  # [M]
    row_mask: tl.tensor,  # [M]
    columns: tl.tensor,  # [N]
    column_mask: tl.tensor,  # [N]
    WIDTH: tl.constexpr,
    tile: tl.tensor,  # [M, N]
) -> None:
    store(
        tile_pointers(matrix, rows, columns, WIDTH), tile, row_mask[:, None] & column_mask[None, :]
    )


@triton.jit
def load_bias(
    bias: tl.tensor, expert: tl.tensor, columns: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(expert_pointer(bias, expert, WIDTH) + columns, mask, 0.0).to(tl.float32)
