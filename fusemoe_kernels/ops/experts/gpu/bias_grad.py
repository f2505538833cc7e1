"""What an output bias adds to a backward pass: sums down the gradient's rows, and along them."""

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.groups import Groups, block, load_bias, load_tile, locate_chunk
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import store

BIAS_CHUNK_ROWS = 128
BIAS_COLUMNS = tl.constexpr(64)  # of such a chunk, that a program sums at a step


def linear_bias_parts(groups: Groups, grad: Tensor, bias_grad: Tensor | None) -> Tensor | None:
    """The parts of a bias's gradient, from the output's [rows, out]."""
    parts = groups.new_parts(bias_grad, BIAS_CHUNK_ROWS)
    blocks = 0 if parts is None else ceil_div(grad.shape[1], 128)
    launch(
        _linear_bias_kernel,
        groups.chunks(BIAS_CHUNK_ROWS) * blocks,
        grad,
        groups.counts,
        groups.offsets,
        parts,
        E=groups.experts,
        OUT=grad.shape[1],
        BLOCKS=blocks,
        BM=BIAS_CHUNK_ROWS,
    )
    return parts


@triton.jit
def output_bias_terms(
    grad: tl.tensor,  # [any, OUT]
    rows: tl.tensor,  # [M]
    used: tl.tensor,  # [M]
    row_weights: tl.tensor,  # [M]
    bias: tl.tensor,  # [E, OUT], or None
    expert: tl.tensor,
    parts: tl.tensor,  # [chunks, OUT], or None
    chunk: tl.tensor,
    index: tl.tensor,
    SLICES: tl.constexpr,
    OUT: tl.constexpr,
    BC: tl.constexpr,
) -> tl.tensor:
    """On slice `index` of the columns: parts[chunk] = row_weights @ grad[rows].

    Returns grad[rows] @ bias[expert] on that slice.
    """
    SLICE: tl.constexpr = triton.cdiv(OUT, SLICES * BC) * BC
    terms = tl.zeros([rows.shape[0]], tl.float32)
    for start in range(index * SLICE, tl.minimum((index + 1) * SLICE, OUT), BC):
        columns, column_mask = block(start, OUT, BC)
        tile = load_tile(grad, rows, used, columns, column_mask, OUT, tl.float32)
        if parts is not None:
            sums = tl.sum(tile * row_weights[:, None], 0)
            store(parts + chunk.to(tl.int64) * OUT + columns, sums, column_mask)
        if bias is not None:
            terms += tl.sum(tile * load_bias(bias, expert, columns, column_mask, OUT)[None, :], 1)
    return terms


@triton.jit
def _linear_bias_kernel(
    grad: tl.tensor,  # [rows, OUT]
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    parts: tl.tensor,  # [chunks, OUT]
    E: tl.constexpr,
    OUT: tl.constexpr,
    BLOCKS: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    chunk, index = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    expert, first, count = locate_chunk(counts, offsets, chunk, E, BM)
    if count > 0:
        rows, used = first + tl.arange(0, BM), tl.arange(0, BM) < count
        ones = tl.full([BM], 1.0, tl.float32)
        output_bias_terms(
            grad, rows, used, ones, None, expert, parts, chunk, index, BLOCKS, OUT, BIAS_COLUMNS
        )
