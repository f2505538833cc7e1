"""The gradients of one or two layers' weights, in one launch, with the gathers folded in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    block,
    load_tile,
    locate_stretch,
    source_rows,
    store_tile,
)
from fusemoe_kernels.ops.experts.gpu.tiles import grouped_tile, stretch_span
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import dot


class Layer(NamedTuple):
    """weight_grad[e] = output_grad.T @ source over expert e's rows. None: it is not wanted."""

    output_grad: Tensor | None = None
    source: Tensor | None = None
    weight_grad: Tensor | None = None


def weight_parts(
    groups: Groups, first: Layer, second: Layer, gather: bool
) -> tuple[Tensor | None, Tensor | None, int]:
    """The parts of both layers' gradients, and their span.

    With `gather`, the first layer's source and the second's output gradient have a row for each
    token.
    """
    layers = [Layer() if layer.weight_grad is None else layer for layer in (first, second)]
    operands = [operand for layer in layers for operand in layer[:2] if operand is not None]
    tile = grouped_tile("weight gradient", groups, *operands)
    shapes = [(0, 0) if grad is None else grad.shape[1:] for *_, grad in layers]
    blocks = sum(ceil_div(m, tile.height) * ceil_div(n, tile.width) for m, n in shapes)
    span = stretch_span(groups, blocks)
    first_parts, second_parts = (groups.stretch_parts(grad, span) for *_, grad in layers)
    launch(
        _weight_grad_kernel,
        groups.pieces(span) * blocks,
        *layers[0][:2],
        first_parts,
        *layers[1][:2],
        second_parts,
        groups.counts,
        groups.offsets,
        groups.choices if gather else None,
        span,
        **groups.constants,
        M1=shapes[0][0],
        N1=shapes[0][1],
        M2=shapes[1][0],
        N2=shapes[1][1],
        BM=tile.height,
        BN=tile.width,
        BR=tile.depth,
        warps=tile.warps,
        stages=tile.stages,
    )
    return first_parts, second_parts, span


@triton.jit(do_not_specialize=["span"])
def _weight_grad_kernel(
    left1: tl.tensor,
    right1: tl.tensor,
    parts1: tl.tensor,
    left2: tl.tensor,
    right2: tl.tensor,
    parts2: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    span: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    M1: tl.constexpr,
    N1: tl.constexpr,
    M2: tl.constexpr,
    N2: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BR: tl.constexpr,
) -> None:
    BLOCKS1: tl.constexpr = triton.cdiv(M1, BM) * triton.cdiv(N1, BN)
    BLOCKS2: tl.constexpr = triton.cdiv(M2, BM) * triton.cdiv(N2, BN)
    piece, index = tl.program_id(0) // (BLOCKS1 + BLOCKS2), tl.program_id(0) % (BLOCKS1 + BLOCKS2)
    _, first, count, owed = locate_stretch(counts, offsets, piece, span, E, BR)
    if owed:
        if index < BLOCKS1:
            _sum_outer_products(
                left1, None, right1, choices, first, count, parts1, piece, index,
                K, M1, N1, BM, BN, BR, DTYPE, PRECISION,
            )  # fmt: skip
        else:
            _sum_outer_products(
                left2, choices, right2, None, first, count, parts2, piece, index - BLOCKS1,
                K, M2, N2, BM, BN, BR, DTYPE, PRECISION,
            )  # fmt: skip


@triton.jit
def _sum_outer_products(
    left: tl.tensor,
    left_choices: tl.tensor,
    right: tl.tensor,
    right_choices: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    piece: tl.tensor,
    index: tl.tensor,
    K: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BR: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Block `index` of parts[piece] = left[rows].T @ right[rows]."""
    if M * N > 0:
        ACROSS: tl.constexpr = triton.cdiv(N, BN)
        m, m_exist = block(index // ACROSS * BM, M, BM)
        n, n_exist = block(index % ACROSS * BN, N, BN)
        total = tl.zeros([BM, BN], tl.float32)
        for start in range(0, count, BR):
            rows, used = first + start + tl.arange(0, BR), tl.arange(0, BR) < count - start
            left_rows = source_rows(left_choices, rows, used, K)
            right_rows = source_rows(right_choices, rows, used, K)
            left_tile = load_tile(left, left_rows, used, m, m_exist, M, DTYPE)
            right_tile = load_tile(right, right_rows, used, n, n_exist, N, DTYPE)
            total = dot(tl.trans(left_tile), right_tile, total, PRECISION)
        store_tile(parts + piece.to(tl.int64) * M * N, m, m_exist, n, n_exist, N, total)
