"""The backward pass of narrow experts in 16 bits, but for the product that gives x's gradient.

A program holds a block of an expert's hidden units, with their weights and those weights'
gradients, and streams rows past them. It recomputes the hidden layer, and of all that has size
rows x hidden it writes only the pre-activations' gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import Activation, activate, dropout_factors
from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    block,
    load_bias,
    load_tile,
    locate_stretch,
    store_tile,
)
from fusemoe_kernels.ops.experts.gpu.hidden_grad import Inputs
from fusemoe_kernels.ops.experts.gpu.parts import Gradients
from fusemoe_kernels.ops.experts.gpu.tiles import Tile, stretch_span
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch, tile_size
from fusemoe_kernels.runtime.triton_math import dot, narrow, store


def narrow_backward(
    groups: Groups,
    tile: Tile,
    inputs: Inputs,
    activation: Activation,
    grads: Gradients,
    z_grad: Tensor | None,
) -> tuple[Gradients, int]:
    """Fill `z_grad`. Returns the parts of every gradient but x's, and their span."""
    out, units = inputs.w2.shape[1:]
    blocks = max(ceil_div(units, tile.height), 1)  # b2 has a gradient even without hidden units
    span = stretch_span(groups, blocks)
    parts = Gradients(
        None,
        None if grads.weights is None else groups.new_rows(blocks, torch.float32),
        *(groups.stretch_parts(grad, span) for grad in grads[2:]),
    )
    launch(
        _narrow_backward_kernel,
        groups.pieces(span) * blocks,
        *inputs,
        groups.counts,
        groups.offsets,
        groups.choices,
        z_grad,
        *parts[1:],
        span,
        *activation[1:],
        **groups.constants,
        D=inputs.x.shape[1],
        UNITS=units,
        OUT=out,
        ACTIVATION=activation.name,
        BLOCKS=blocks,
        BU=tile.height,
        BD=tile.width,
        BR=tile.depth,
        BC=tile_size(ceil_div(out, blocks)),
        warps=tile.warps,
        stages=tile.stages,
    )
    return parts, span


@triton.jit(do_not_specialize=["span", "threshold"])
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
    BU: tl.constexpr,
    BD: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Hidden tiles are [units, rows], so that they enter the next products from registers."""
    piece, unit_block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    expert, first, count, owed = locate_stretch(counts, offsets, piece, span, E, BR)
    if owed:
        units, real = block(unit_block * BU, UNITS, BU)
        d, d_exist = block(0, D, BD)
        o, o_exist = block(0, OUT, BD)
        mine = unit_block * BC + tl.arange(0, BC)  # this program's slice of b2
        up = load_tile(w1 + expert * UNITS * D, units, real, d, d_exist, D, DTYPE)
        down = tl.trans(load_tile(w2 + expert * OUT * UNITS, o, o_exist, units, real, UNITS, DTYPE))
        if b1 is not None:
            up_bias = load_bias(b1, expert, units, real, UNITS)
        if b2 is not None:
            down_bias = load_bias(b2, expert, mine, mine < OUT, OUT)
        w1_grad, w2_grad = tl.zeros([BU, BD], tl.float32), tl.zeros([BU, BD], tl.float32)
        b1_grad, b2_grad = tl.zeros([BU], tl.float32), tl.zeros([BR, BC], tl.float32)

        for start in range(0, count, BR):
            rows, used = first + start + tl.arange(0, BR), tl.arange(0, BR) < count - start
            row_choices = tl.load(choices + rows, used, 0).to(tl.int32)
            tokens, row_weights = row_choices // K, tl.load(weights + row_choices, used, 0.0)
            x_tile = load_tile(x, tokens, used, d, d_exist, D, DTYPE)
            grad_tile = load_tile(grad, tokens, used, o, o_exist, OUT, DTYPE)
            z = dot(up, tl.trans(x_tile), None, PRECISION)
            hidden_grad = dot(down, tl.trans(grad_tile), None, PRECISION)
            if b1 is not None:
                z += up_bias[:, None]
            hidden, slope, _ = activate(z, z, ACTIVATION, DTYPE)
            if seed is not None:
                dropout = dropout_factors(seed, rows[None, :], units[:, None], threshold, scale)
                hidden, slope = hidden * dropout, slope * dropout
            term = tl.sum(hidden_grad * hidden, 0)
            tile_grad = hidden_grad * slope * row_weights[None, :]
            b1_grad += tl.sum(tile_grad, 1)
            rounded = narrow(tile_grad, DTYPE)
            weighted = narrow(hidden * row_weights[None, :], DTYPE)
            if z_grad is not None:
                store_tile(z_grad, rows, used, units, real, UNITS, tl.trans(rounded))
            if b2 is not None:
                strip = load_tile(grad, tokens, used, mine, mine < OUT, OUT, tl.float32)
                b2_grad += strip * row_weights[:, None]
                term += tl.sum(strip * down_bias[None, :], 1)
            if weights_parts is not None:
                store(weights_parts + rows * BLOCKS + unit_block, term, used)
            w1_grad = dot(rounded, x_tile, w1_grad, PRECISION)
            w2_grad = dot(weighted, grad_tile, w2_grad, PRECISION)

        part = piece.to(tl.int64)
        if w1_parts is not None:
            store_tile(w1_parts + part * UNITS * D, units, real, d, d_exist, D, w1_grad)
        if w2_parts is not None:
            matrix = w2_parts + part * OUT * UNITS
            store_tile(matrix, o, o_exist, units, real, UNITS, tl.trans(w2_grad))
        if b1_parts is not None:
            store(b1_parts + part * UNITS + units, b1_grad, real)
        if b2_parts is not None:
            store(b2_parts + part * OUT + mine, tl.sum(b2_grad, 0), mine < OUT)
