"""The rows of a plan, grouped by expert: how programs find theirs, and load and store them.

Each expert's rows are cut into pieces of `span` rows. The host does not know the counts, so the
pieces of expert e are numbered from `offsets[e] // span + e`. That leaves every expert enough
numbers without a scan, out of `rows // span + E` in all. A spare number gets no rows.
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
    ) -> "Groups":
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

    def pieces(self, span: int) -> int:
        return self.rows // span + self.experts

    def new_rows(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.counts.new_empty((self.rows, width), dtype=dtype or self.dtype)

    def new_parts(self, gradient: Tensor | None, span: int) -> Tensor | None:
        """Where each piece writes its share of a gradient [E, ...]."""
        if gradient is None:
            return None
        return gradient.new_empty((self.pieces(span), *gradient.shape[1:]), dtype=torch.float32)

    def stretch_parts(self, gradient: Tensor | None, span: int) -> Tensor | None:
        """The same for locate_stretch, whose pieces write the gradient itself if none is cut."""
        return gradient if span > self.rows else self.new_parts(gradient, span)


@triton.jit
def _uniform(x: tl.tensor) -> tl.tensor:
    """An int32 scalar, in a form that shows ptxas that a warp's threads agree on it.

    Loops that depend on it can then count, and address shared memory, in uniform registers.
    """
    if not INTERPRETED:
        x = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, is_pure=False, pack=1
        )
    return x


@triton.jit
def _locate(
    counts: tl.tensor, offsets: tl.tensor, piece: tl.tensor, span: tl.tensor, E: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A piece's expert, that expert's first row and count, and which of its pieces this is."""
    e = tl.arange(0, triton.next_power_of_2(E))
    begun = tl.load(offsets + e, e < E, 0) < (piece - e + 1).to(tl.int64) * span
    expert = _uniform(tl.sum((begun & (e < E)).to(tl.int32)) - 1).to(tl.int64)
    start = tl.load(offsets + expert)
    return expert, start, tl.load(counts + expert), piece - expert - start // span


@triton.jit
def locate_tile(
    counts: tl.tensor, offsets: tl.tensor, piece: tl.tensor, E: tl.constexpr, BM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The expert, the first row and the number of used rows of a piece of BM rows."""
    expert, start, count, index = _locate(counts, offsets, piece, BM, E)
    used = tl.minimum(tl.maximum(count - index * BM, 0), BM)
    return expert, start + index * BM, used.to(tl.int32)


@triton.jit
def locate_stretch(
    counts: tl.tensor,
    offsets: tl.tensor,
    piece: tl.tensor,
    span: tl.tensor,
    E: tl.constexpr,
    BR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """As locate_tile, with an expert's rows shared evenly among its pieces, in steps of BR.

    The fourth result says whether the piece owes a sum. An idle expert's first piece does: zeros.
    """
    expert, start, count, index = _locate(counts, offsets, piece, span, E)
    pieces = tl.maximum(tl.cdiv(count, span), 1)
    share = tl.cdiv(count, pieces * BR) * BR
    used = tl.minimum(tl.maximum(count - index * share, 0), share)
    return expert, start + index * share, _uniform(used.to(tl.int32)), index < pieces


@triton.jit
def block(start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """BLOCK indices from `start`, a multiple of BLOCK below SIZE, and which of them exist."""
    indices = start + tl.arange(0, BLOCK)
    if SIZE > 0 and SIZE // BLOCK * BLOCK == SIZE:
        exist = tl.full([BLOCK], True, tl.int1)
    else:
        exist = indices < SIZE
    return indices, exist


@triton.jit
def tile_rows(first: tl.tensor, count: tl.tensor, BM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """BM rows, and which of them are used. The others repeat the last, so loads need no mask."""
    return first + tl.minimum(tl.arange(0, BM), count - 1), tl.arange(0, BM) < count


@triton.jit
def source_rows(choices: tl.tensor, rows: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The rows' tokens, or the rows themselves if `choices` is None."""
    if choices is not None:
        rows = tl.load(choices + rows).to(tl.uint32) // K
    return rows


@triton.jit
def tokens_and_weights(
    choices: tl.tensor, weights: tl.tensor, rows: tl.tensor, used: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tokens and gate weights of tile_rows. An unused row weighs 0."""
    row_choices = tl.load(choices + rows).to(tl.uint32)
    return row_choices // K, tl.load(weights + row_choices, used, 0.0)


@triton.jit
def load_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """matrix[rows, columns] in DTYPE, and 0 outside the masks. `row_mask` may be None."""
    pointers = (matrix + rows.to(tl.int64) * width)[:, None] + columns[None, :]
    return _load_masked(pointers, row_mask, column_mask, DTYPE)


@triton.jit
def load_rows(
    starts: tl.tensor,  # [columns], pointers into row 0
    column_mask: tl.tensor,
    rows: tl.tensor,  # 32-bit
    row_mask: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """load_tile for a loop over rows, which computes their addresses at every step."""
    if not INTERPRETED:  # or LLVM would merge the division by K into five 64-bit instructions
        rows = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [rows], tl.uint32, is_pure=True, pack=1
        )
    pointers = starts[None, :] + (rows.to(tl.int64) * width)[:, None]
    return _load_masked(pointers, row_mask, column_mask, DTYPE)


@triton.jit
def _load_masked(
    pointers: tl.tensor, row_mask: tl.tensor, column_mask: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    mask = column_mask[None, :] if row_mask is None else row_mask[:, None] & column_mask[None, :]
    return narrow(tl.load(pointers, mask, 0.0), DTYPE)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    pointers = (matrix + rows.to(tl.int64) * WIDTH)[:, None] + columns[None, :]
    store(pointers, tile, row_mask[:, None] & column_mask[None, :])


@triton.jit
def load_bias(
    bias: tl.tensor, expert: tl.tensor, columns: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(expert_pointer(bias, expert, WIDTH) + columns, mask, 0.0).to(tl.float32)
