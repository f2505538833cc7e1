"""The partial sums that a backward pass leaves, and the one kernel that adds them all up.

Each sum is taken in a fixed order, where atomics would give other bits on every run.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.groups import Groups, block, load_tile, store_tile
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch, tile_size
from fusemoe_kernels.runtime.triton_math import store

_ELEMENTS = tl.constexpr(2048)  # that a program loads at a step
_BIAS_BLOCK = tl.constexpr(64)  # a bias is short but has many parts, so several load at once


class Gradients(NamedTuple):
    """The gradients of expert_ffn's inputs, None where they are not wanted; or their parts.

    As parts, `x` is [rows, D], `weights` is [rows, any] and the rest come from Groups.new_parts.
    """

    x: Tensor | None = None
    weights: Tensor | None = None
    w1: Tensor | None = None
    b1: Tensor | None = None
    w2: Tensor | None = None
    b2: Tensor | None = None


class ChunkRows(NamedTuple):
    """The rows in a chunk, for the parts of w1 and w2, of b1, and of b2."""

    w: int
    b1: int
    b2: int


def sum_parts(
    groups: Groups,
    parts: Gradients,
    grads: Gradients,
    slots: Tensor | None,
    chunk_rows: ChunkRows,
) -> None:
    """Add up `parts` into `grads`, except where a part is the gradient itself."""
    tokens, k = (0, 1) if slots is None else slots.shape
    width, terms = (0 if part is None else part.shape[1] for part in parts[:2])
    w1, b1, w2, b2 = (
        0 if part is grad or grad is None else grad.numel() // groups.experts
        for part, grad in zip(parts[2:], grads[2:], strict=True)
    )
    token_programs, width_block = _token_blocks(tokens, width)
    term_block = tile_size(terms, 4, 256)
    elements, bias_block = _ELEMENTS.value, _BIAS_BLOCK.value
    choice_programs = ceil_div(tokens * k, elements // term_block) if terms else 0
    expert_programs = ceil_div(w1, elements) + ceil_div(w2, elements)
    expert_programs += ceil_div(b1, bias_block) + ceil_div(b2, bias_block)
    launch(
        _sum_parts_kernel,
        groups.experts * expert_programs + token_programs + choice_programs,
        *parts,
        *grads,
        groups.counts,
        groups.offsets,
        slots,
        tokens,
        token_programs,
        *chunk_rows,
        E=groups.experts,
        K=k,
        D=width,
        TERMS=terms,
        W1=w1,
        B1=b1,
        W2=w2,
        B2=b2,
        BD=width_block,
        BT=term_block,
    )


def sum_choices(y: Tensor, weights: Tensor, slots: Tensor, out: Tensor) -> None:
    """The routing kernel of this name, for where the CUDA extension does not run."""
    (tokens, k), width = slots.shape, y.shape[1]
    programs, columns = _token_blocks(tokens, width)
    launch(_sum_choices_kernel, programs, y, weights, slots, out, tokens, K=k, D=width, BD=columns)


def _token_blocks(tokens: int, width: int) -> tuple[int, int]:
    """The programs that _sum_token_rows needs, and the columns that each takes."""
    columns = tile_size(width, 16, 256)
    return ceil_div(tokens, _ELEMENTS.value // columns) * ceil_div(width, columns), columns


@triton.jit(do_not_specialize=["tokens"])
def _sum_choices_kernel(
    y: tl.tensor,  # [rows, D]
    weights: tl.tensor,  # [tokens, K], float32
    slots: tl.tensor,  # [tokens, K], int64
    out: tl.tensor,  # [tokens, D]
    tokens: tl.tensor,  # a scalar
    K: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    _sum_token_rows(tl.program_id(0), y, weights, out, slots, tokens, K, D, BD)


@triton.jit(
    do_not_specialize=["tokens", "token_programs", "w_chunk_rows", "b1_chunk_rows", "b2_chunk_rows"]
)
def _sum_parts_kernel(
    x_parts: tl.tensor,  # [rows, D]
    weights_parts: tl.tensor,  # [rows, TERMS]
    w1_parts: tl.tensor,  # [chunks, W1]
    b1_parts: tl.tensor,  # [chunks, B1]
    w2_parts: tl.tensor,  # [chunks, W2]
    b2_parts: tl.tensor,  # [chunks, B2]
    x_grad: tl.tensor,  # [tokens, D]
    weights_grad: tl.tensor,  # [tokens, K]
    w1_grad: tl.tensor,  # [E, W1]
    b1_grad: tl.tensor,  # [E, B1]
    w2_grad: tl.tensor,  # [E, W2]
    b2_grad: tl.tensor,  # [E, B2]
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    slots: tl.tensor,  # [tokens, K]
    tokens: tl.tensor,  # a scalar, as are the next four
    token_programs: tl.tensor,
    w_chunk_rows: tl.tensor,
    b1_chunk_rows: tl.tensor,
    b2_chunk_rows: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    TERMS: tl.constexpr,
    W1: tl.constexpr,
    B1: tl.constexpr,
    W2: tl.constexpr,
    B2: tl.constexpr,
    BD: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    """Each sum takes the next range of programs. A size of 0 skips it."""
    at = tl.program_id(0)
    at = _sum_chunks(at, b1_parts, b1_grad, counts, offsets, b1_chunk_rows, E, B1, _BIAS_BLOCK)
    at = _sum_chunks(at, b2_parts, b2_grad, counts, offsets, b2_chunk_rows, E, B2, _BIAS_BLOCK)
    at = _sum_chunks(at, w1_parts, w1_grad, counts, offsets, w_chunk_rows, E, W1, _ELEMENTS)
    at = _sum_chunks(at, w2_parts, w2_grad, counts, offsets, w_chunk_rows, E, W2, _ELEMENTS)
    if D > 0:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if (at >= 0) & (at < token_programs):
            _sum_token_rows(at, x_parts, None, x_grad, slots, tokens, K, D, BD)
    if TERMS > 0:  # noqa: SIM102
        if at >= token_programs:
            _sum_row_terms(
                at - token_programs, weights_parts, weights_grad, slots, tokens * K, TERMS, BT
            )


@triton.jit
def _sum_chunks(
    program: tl.tensor,
    parts: tl.tensor,
    grad: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    chunk_rows: tl.tensor,
    E: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """grad[e] = the sum of expert e's parts. Returns the program's number among those after."""
    BLOCKS: tl.constexpr = triton.cdiv(SIZE, BLOCK)
    AT_ONCE: tl.constexpr = _ELEMENTS // BLOCK
    if SIZE > 0:  # noqa: SIM102
        if (program >= 0) & (program < E * BLOCKS):
            expert = (program // BLOCKS).to(tl.int64)
            columns, column_mask = block((program % BLOCKS).to(tl.int64) * BLOCK, SIZE, BLOCK)
            first = tl.load(offsets + expert) // chunk_rows + expert
            count = tl.cdiv(tl.load(counts + expert), chunk_rows).to(tl.int32)
            total = tl.zeros([AT_ONCE, BLOCK], tl.float32)
            for start in range(0, count, AT_ONCE):
                chunk = start + tl.arange(0, AT_ONCE)
                total += load_tile(
                    parts, first + chunk, chunk < count, columns, column_mask, SIZE, tl.float32
                )
            store(grad + expert * SIZE + columns, tl.sum(total, 0), column_mask)
    return program - E * BLOCKS


@triton.jit
def _sum_token_rows(
    program: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    K: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """out[t] = the sum of token t's rows, times their weights unless those are None."""
    BLOCKS: tl.constexpr = triton.cdiv(D, BD)
    AT_ONCE: tl.constexpr = _ELEMENTS // BD
    tokens = (program // BLOCKS).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns, column_mask = block(program % BLOCKS * BD, D, BD)
    total = tl.zeros([AT_ONCE, BD], tl.float32)
    for j in range(K):
        rows = tl.load(slots + tokens * K + j, tokens < num_tokens, -1)
        tile = load_tile(parts, rows, rows >= 0, columns, column_mask, D, tl.float32)
        if weights is not None:
            tile *= tl.load(weights + tokens * K + j, rows >= 0, 0.0)[:, None]
        total += tile
    store_tile(out, tokens, tokens < num_tokens, columns, column_mask, D, total)


@triton.jit
def _sum_row_terms(
    program: tl.tensor,
    parts: tl.tensor,
    grad: tl.tensor,
    slots: tl.tensor,
    num_choices: tl.tensor,
    TERMS: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    """grad[choice] = the sum of the terms in its row, or 0 if it has no row."""
    AT_ONCE: tl.constexpr = _ELEMENTS // BT
    choices = program.to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    rows = tl.load(slots + choices, choices < num_choices, -1)
    total = tl.zeros([AT_ONCE, BT], tl.float32)
    for start in range(0, TERMS, BT):
        terms, column_mask = block(start, TERMS, BT)
        total += load_tile(parts, rows, rows >= 0, terms, column_mask, TERMS, tl.float32)
    store(grad + choices, tl.sum(total, 1), choices < num_choices)
