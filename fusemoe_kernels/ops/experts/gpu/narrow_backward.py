"""The backward pass of narrow experts, but for the product that gives x's gradient.

A program holds a block of an expert's hidden units, with their weights and those weights'
gradients, and streams rows past them. It recomputes the hidden layer, and of all that has size
rows x hidden it writes only the pre-activations' gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import Activation, activate, dropout_factors
from fusemoe_kernels.ops.experts.gpu.bias_grad import BIAS_SPAN, output_bias_terms
from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    block,
    load_bias,
    load_rows,
    load_tile,
    locate_stretch,
    locate_tile,
    store_tile,
    tile_rows,
    tokens_and_weights,
)
from fusemoe_kernels.ops.experts.gpu.hidden_grad import Inputs
from fusemoe_kernels.ops.experts.gpu.parts import Gradients, Spans
from fusemoe_kernels.ops.experts.gpu.tables import expert_pointer
from fusemoe_kernels.ops.experts.gpu.tiles import Tile, stretch_span
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import narrow, store
from fusemoe_kernels.runtime.triton_products import dot


def narrow_backward(
    groups: Groups,
    tile: Tile,
    inputs: Inputs,
    activation: Activation,
    grads: Gradients,
    z_grad: Tensor | None,
) -> tuple[Gradients, Spans]:
    """Fill `z_grad`. Returns the parts of every gradient but x's, and their spans."""
    out, units = inputs.w2.shape[1:]
    blocks = max(ceil_div(units, tile.height), 1)
    terms = blocks + (inputs.b2 is not None)
    span = stretch_span(groups, blocks)
    parts = Gradients(
        weights=None if grads.weights is None else groups.new_rows(terms, torch.float32),
        w1=groups.stretch_parts(grads.w1, span),
        b1=groups.stretch_parts(grads.b1, span),
        w2=groups.stretch_parts(grads.w2, span),
        b2=groups.new_parts(grads.b2, BIAS_SPAN),
    )
    unit_programs = groups.pieces(span) * blocks
    launch(
        _narrow_backward_kernel,
        unit_programs + (0 if inputs.b2 is None else groups.pieces(BIAS_SPAN)),
        *inputs,
        groups.counts,
        groups.offsets,
        groups.choices,
        z_grad,
        *parts[1:],
        unit_programs,
        span,
        *activation[1:],
        **groups.constants,
        D=inputs.x.shape[1],
        UNITS=units,
        OUT=out,
        ACTIVATION=activation.name,
        BLOCKS=blocks,
        TERMS=terms,
        BU=tile.height,
        BD=tile.width,
        BR=tile.depth,
        BM=BIAS_SPAN,
        **tile.options,
    )
    return parts, Spans(span, span, BIAS_SPAN)


@triton.jit(do_not_specialize=["unit_programs", "span", "threshold"])
def _narrow_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    w1: tl.tensor,
    b1: tl.tensor,
    w2: tl.tensor,
    b2: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    z_grad: tl.tensor,
    weights_parts: tl.tensor,
    w1_parts: tl.tensor,
    b1_parts: tl.tensor,
    w2_parts: tl.tensor,
    b2_parts: tl.tensor,
    unit_programs: tl.tensor,
    span: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    D: tl.constexpr,
    UNITS: tl.constexpr,
    OUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCKS: tl.constexpr,
    TERMS: tl.constexpr,
    BU: tl.constexpr,
    BD: tl.constexpr,
    BR: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """The programs after the first `unit_programs` each take b2's part in BM rows."""
    program = tl.program_id(0)
    if program < unit_programs:
        piece, unit_block = program // BLOCKS, program % BLOCKS
        expert, first, count, owed = locate_stretch(counts, offsets, piece, span, E, BR)
        units, real = block(unit_block * BU, UNITS, BU)
        d, d_exist = block(0, D, BD)
        o, o_exist = block(0, OUT, BD)
        w1_grad, w2_grad = tl.zeros([BU, BD], tl.float32), tl.zeros([BU, BD], tl.float32)
        # Products with ones add b1 and sum its gradient, in fewer registers and instructions.
        b1_grad = tl.zeros([BU, 16], tl.float32)  # 16 copies
        ones = narrow(tl.full([BR, 16], 1.0, tl.float32), DTYPE)
        if count > 0:
            own_w1 = expert_pointer(w1, expert, UNITS * D)
            own_w2 = expert_pointer(w2, expert, OUT * UNITS)
            up = load_tile(own_w1, units, real, d, d_exist, D, DTYPE)
            down = load_tile(own_w2, o, o_exist, units, real, UNITS, DTYPE)
            if b1 is not None:
                bias = load_bias(b1, expert, units, real, UNITS)[None, :]
                if tl.float32 != DTYPE:
                    bias = _as_factor(bias, DTYPE)
            if seed is not None:
                key = tl.load(seed)
            # Hidden tiles are [rows, units], so that a row's sum stays among four threads.
            for start in range(0, count, BR):
                rows, used = tile_rows(first + start, count - start, BR)
                tokens, row_weights = tokens_and_weights(choices, weights, rows, used, K)
                x_tile = load_rows(x + d, d_exist, tokens, None, D, DTYPE)
                grad_tile = load_rows(grad + o, o_exist, tokens, None, OUT, DTYPE)
                z = dot(x_tile, tl.trans(up), None, PRECISION)
                hidden_grad = dot(grad_tile, down, None, PRECISION)
                if b1 is not None:
                    z = z + bias if tl.float32 == DTYPE else dot(ones, bias, z, PRECISION)
                hidden, slope, _ = activate(z, z, ACTIVATION, DTYPE, True)
                if seed is not None:
                    dropout = dropout_factors(key, rows[:, None], units[None, :], threshold, scale)
                    hidden, slope = hidden * dropout, slope * dropout
                term = tl.sum(hidden_grad * hidden, 1)
                rounded = narrow(hidden_grad * slope * row_weights[:, None], DTYPE)
                weighted = narrow(hidden * row_weights[:, None], DTYPE)
                if z_grad is not None:
                    store_tile(z_grad, rows, used, units, real, UNITS, rounded)
                if weights_parts is not None:
                    store(weights_parts + rows * TERMS + unit_block, term, used)
                b1_grad = dot(tl.trans(rounded), ones, b1_grad, PRECISION)
                w1_grad = dot(tl.trans(rounded), x_tile, w1_grad, PRECISION)
                w2_grad = dot(tl.trans(weighted), grad_tile, w2_grad, PRECISION)
        if owed:
            at = piece.to(tl.int64) * UNITS
            if w1_parts is not None:
                store_tile(w1_parts + at * D, units, real, d, d_exist, D, w1_grad)
            if w2_parts is not None:
                store_tile(w2_parts + at * OUT, o, o_exist, units, real, UNITS, tl.trans(w2_grad))
            if b1_parts is not None:
                store(b1_parts + at + units, tl.max(b1_grad, 1), real)
    elif b2 is not None:
        _take_output_bias(
            grad, weights, b2, counts, offsets, choices, weights_parts, b2_parts,
            program - unit_programs, E, K, OUT, TERMS, BM,
        )  # fmt: skip


@triton.jit
def _as_factor(bias: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """16 rows that add up to `bias` [1, units]: its rounded value, what that lost, and zeros."""
    row = tl.arange(0, 16)[:, None]
    lost = bias - narrow(bias, DTYPE).to(tl.float32)
    lost = tl.where((row == 1) & (tl.abs(lost) < float("inf")), lost, 0.0)
    return narrow(tl.where(row == 0, bias, lost), DTYPE)


@triton.jit
def _take_output_bias(
    grad: tl.tensor,
    weights: tl.tensor,
    b2: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    weights_parts: tl.tensor,
    b2_parts: tl.tensor,
    piece: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    OUT: tl.constexpr,
    TERMS: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """A piece's part of b2's gradient, and grad . b2 as the last term of its gate weights'."""
    expert, first, count = locate_tile(counts, offsets, piece, E, BM)
    if count > 0:
        rows, used = tile_rows(first, count, BM)
        tokens, row_weights = tokens_and_weights(choices, weights, rows, used, K)
        term = output_bias_terms(
            grad, tokens, used, row_weights, b2, expert, b2_parts, piece, 0, 1, OUT
        )
        if weights_parts is not None:
            store(weights_parts + rows * TERMS + (TERMS - 1), term, used)
