"""The gradients of one or two layers' weights, in one launch, with the gather folded in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    load_rows,
    load_tile,
    locate_long_chunk,
    source_rows,
    store_tile,
)
from fusemoe_kernels.ops.experts.gpu.tilings import grouped_tiling, is_large, long_chunk_rows
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_products import dot


class Layer(NamedTuple):
    """gradient[e] = left.T @ right over expert e's rows."""

    left: Tensor
    right: Tensor
    gradient: Tensor


def weight_grad_parts(
    groups: Groups, first: Layer | None, second: Layer | None, gather: bool
) -> tuple[Tensor | None, Tensor | None, int]:
    """The parts of both layers' gradients, the second one transposed; and a chunk's rows.

    With `gather`, `right` has a row for each token. The layers' operands agree in dtype.
    """
    one, other = first or second, second or first  # a missing layer gets no programs
    if one is None or other is None:
        return None, None, 1
    operands = one.left, one.right, other.left, other.right
    broad = is_large(groups, one.gradient) and min(one.left.shape[1], other.left.shape[1]) > 128
    tiling = grouped_tiling("weight gradient", groups, one.gradient, *operands, broad=broad)
    if gather:  # Triton shares the stages between the indices and the rows that they point to
        tiling = tiling._replace(stages=2 * tiling.stages - 1)
    first_blocks, second_blocks = (
        ceil_div(layer.left.shape[1], tiling.height) * ceil_div(layer.right.shape[1], tiling.width)
        if layer
        else 0
        for layer in (first, second)
    )
    chunk_rows = long_chunk_rows(groups, first_blocks + second_blocks)
    first_parts, second_parts = (
        groups.long_chunk_parts(layer.gradient, chunk_rows) if layer else None
        for layer in (first, second)
    )
    launch(
        _weight_grad_kernel,
        groups.chunks(chunk_rows) * (first_blocks + second_blocks),
        one.left,
        one.right,
        first_parts,
        other.left,
        other.right,
        second_parts,
        groups.counts,
        groups.offsets,
        groups.choices if gather else None,
        chunk_rows,
        **groups.constants,
        M1=one.left.shape[1],
        N1=one.right.shape[1],
        M2=other.left.shape[1],
        N2=other.right.shape[1],
        BLOCKS1=first_blocks,
        BLOCKS2=second_blocks,
        BM=tiling.height,
        BN=tiling.width,
        BR=tiling.depth,
        **tiling.options,
    )
    return first_parts, second_parts, chunk_rows


@triton.jit(do_not_specialize=["chunk_rows"])
def _weight_grad_kernel(
    left1: tl.tensor,  # [rows, M1]
    right1: tl.tensor,  # [rows, N1], or [T, N1] with `choices`
    parts1: tl.tensor,  # [chunks, M1, N1]
    left2: tl.tensor,  # [rows, M2]
    right2: tl.tensor,  # [rows, N2], or [T, N2] with `choices`
    parts2: tl.tensor,  # [chunks, N2, M2]
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    choices: tl.tensor,  # [rows], or None
    chunk_rows: tl.tensor,  # a scalar
    E: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    M1: tl.constexpr,
    N1: tl.constexpr,
    M2: tl.constexpr,
    N2: tl.constexpr,
    BLOCKS1: tl.constexpr,
    BLOCKS2: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BR: tl.constexpr,
) -> None:
    """Both layers go through one loop: a loop each would take shared memory twice."""
    chunk, index = tl.program_id(0) // (BLOCKS1 + BLOCKS2), tl.program_id(0) % (BLOCKS1 + BLOCKS2)
    _, first, count, has_part = locate_long_chunk(counts, offsets, chunk, chunk_rows, E, BR)
    if has_part:
        second = index >= BLOCKS1
        if second:
            left, right, index = left2, right2, index - BLOCKS1
        else:
            left, right = left1, right1
        height, width = tl.where(second, M2, M1), tl.where(second, N2, N1)
        m = index // tl.cdiv(width, BN) * BM + tl.arange(0, BM)
        n = index % tl.cdiv(width, BN) * BN + tl.arange(0, BN)
        m_mask = (m < height) | (M1 % BM + M2 % BM == 0)
        n_mask = (n < width) | (N1 % BN + N2 % BN == 0)
        left, right = left + first * height, right + n
        if choices is None:
            right += first * width
        else:
            choices += first
        # The rows that fill no step go first, so that the loop needs no masks.
        total, rest = tl.zeros([BN, BM], tl.float32), count % BR
        steps = tl.arange(0, BR)
        if rest > 0:
            sources = source_rows(choices, tl.minimum(steps, rest - 1), K)
            left_tile = load_tile(left, steps, steps < rest, m, m_mask, height, DTYPE)
            right_tile = load_rows(right, n_mask, sources, steps < rest, width, DTYPE)
            total = dot(tl.trans(right_tile), left_tile, None, PRECISION)
        if count > rest:  # ptxas serializes the products of a loop that might not run
            for start in range(rest, count, BR):
                sources = source_rows(choices, start + steps, K)
                step_left = left + tl.cast(start, tl.int64) * height
                left_tile = load_tile(step_left, steps, None, m, m_mask, height, DTYPE)
                right_tile = load_rows(right, n_mask, sources, None, width, DTYPE)
                total = dot(tl.trans(right_tile), left_tile, total, PRECISION)

        at = chunk.to(tl.int64) * height * width
        if second:
            if parts2 is not None:
                store_tile(parts2 + at, n, n < N2, m, m < M2, M2, total)
        elif parts1 is not None:
            store_tile(parts1 + at, m, m < M1, n, n < N1, N1, tl.trans(total))
