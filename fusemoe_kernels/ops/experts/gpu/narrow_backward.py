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
from fusemoe_kernels.ops.experts.gpu.bias_grad import (
    BIAS_CHUNK_ROWS,
    BIAS_COLUMNS,
    output_bias_terms,
)
from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    block,
    load_bias,
    load_rows,
    load_tile,
    locate_chunk,
    locate_long_chunk,
    row_block,
    store_tile,
    tokens_and_weights,
)
from fusemoe_kernels.ops.experts.gpu.hidden_grad import Inputs
from fusemoe_kernels.ops.experts.gpu.parts import ChunkRows, Gradients
from fusemoe_kernels.ops.experts.gpu.tables import expert_pointer
from fusemoe_kernels.ops.experts.gpu.tilings import Tiling, long_chunk_rows
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import narrow, store
from fusemoe_kernels.runtime.triton_products import dot


def narrow_backward(
    groups: Groups,
    tiling: Tiling,
    inputs: Inputs,
    activation: Activation,
    grads: Gradients,
    z_grad: Tensor | None,
) -> tuple[Gradients, ChunkRows]:
    """Fill `z_grad`. Returns the parts of every gradient but x's, and their chunks' sizes."""
    out, units = inputs.w2.shape[1:]
    blocks = max(ceil_div(units, tiling.height), 1)
    terms = blocks + (inputs.b2 is not None)
    chunk_rows = long_chunk_rows(groups, blocks)
    parts = Gradients(
        weights=None if grads.weights is None else groups.new_rows(terms, torch.float32),
        w1=groups.long_chunk_parts(grads.w1, chunk_rows),
        b1=groups.long_chunk_parts(grads.b1, chunk_rows),
        w2=groups.long_chunk_parts(grads.w2, chunk_rows),
        b2=groups.new_parts(grads.b2, BIAS_CHUNK_ROWS),
    )
    unit_programs = groups.chunks(chunk_rows) * blocks
    launch(
        _narrow_backward_kernel,
        unit_programs + (0 if inputs.b2 is None else groups.chunks(BIAS_CHUNK_ROWS)),
        *inputs,
        groups.counts,
        groups.offsets,
        groups.choices,
        z_grad,
        *parts[1:],
        unit_programs,
        chunk_rows,
        *activation.dropout,
        **groups.constants,
        D=inputs.x.shape[1],
        UNITS=units,
        OUT=out,
        ACTIVATION=activation.function,
        HALVES=activation.halves,
        BLOCKS=blocks,
        TERMS=terms,
        BU=tiling.height,
        BD=tiling.width,
        BR=tiling.depth,
        BM=BIAS_CHUNK_ROWS,
        **tiling.options,
    )
    return parts, ChunkRows(chunk_rows, chunk_rows, BIAS_CHUNK_ROWS)


@triton.jit(do_not_specialize=["unit_programs", "chunk_rows", "threshold"])
def _narrow_backward_kernel(
    grad: tl.tensor,  # [T, OUT]
    x: tl.tensor,  # [T, D]
    weights: tl.tensor,  # [T, K], float32
    w1: tl.tensor,  # [E, Z, D]
    b1: tl.tensor,  # [E, Z]
    w2: tl.tensor,  # [E, OUT, UNITS]
    b2: tl.tensor,  # [E, OUT]
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    choices: tl.tensor,  # [rows]
    z_grad: tl.tensor,  # [rows, Z]
    weights_parts: tl.tensor,  # [rows, TERMS]
    w1_parts: tl.tensor,  # [long chunks, Z, D]
    b1_parts: tl.tensor,  # [long chunks, Z]
    w2_parts: tl.tensor,  # [long chunks, OUT, UNITS]
    b2_parts: tl.tensor,  # [chunks of BM rows, OUT]
    unit_programs: tl.tensor,  # a scalar
    chunk_rows: tl.tensor,  # a scalar: the most rows in a long chunk
    seed: tl.tensor,  # [1], int64; None without dropout
    threshold: tl.tensor,  # a scalar, as dropout.py defines it
    scale: tl.tensor,  # a scalar: 1 / (1 - p)
    E: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    D: tl.constexpr,
    UNITS: tl.constexpr,
    OUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCKS: tl.constexpr,
    TERMS: tl.constexpr,
    BU: tl.constexpr,
    BD: tl.constexpr,
    BR: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """The programs after the first `unit_programs` each take b2's part in BM rows."""
    Z: tl.constexpr = UNITS * HALVES
    program = tl.program_id(0)
    if program < unit_programs:
        chunk, unit_block = program // BLOCKS, program % BLOCKS
        expert, first, count, has_part = locate_long_chunk(
            counts, offsets, chunk, chunk_rows, E, BR
        )
        units, unit_mask = block(unit_block * BU, UNITS, BU)
        d, d_mask = block(0, D, BD)
        o, o_mask = block(0, OUT, BD)
        # With a gated activation, the `value_` tiles are those of w1's and b1's second half.
        # Otherwise nothing stores them, and they are compiled away.
        w1_grad, w2_grad = tl.zeros([BU, BD], tl.float32), tl.zeros([BU, BD], tl.float32)
        b1_grad = tl.zeros([BU, 16], tl.float32)  # 16 copies, from a product with ones
        value_w1_grad, value_b1_grad = w1_grad, b1_grad
        value_units = units + (Z - UNITS)
        ones = narrow(tl.full([BR, 16], 1.0, tl.float32), DTYPE)
        if count > 0:
            own_w1 = expert_pointer(w1, expert, Z * D)
            own_w2 = expert_pointer(w2, expert, OUT * UNITS)
            # Transposed inside the loop, these would be copied to shared memory at every step.
            up = tl.trans(load_tile(own_w1, units, unit_mask, d, d_mask, D, DTYPE))
            value_up = tl.trans(load_tile(own_w1, value_units, unit_mask, d, d_mask, D, DTYPE))
            down = load_tile(own_w2, o, o_mask, units, unit_mask, UNITS, DTYPE)
            if b1 is not None:
                bias = _as_rows(load_bias(b1, expert, units, unit_mask, Z), DTYPE)
                value_bias = _as_rows(load_bias(b1, expert, value_units, unit_mask, Z), DTYPE)
            if seed is not None:
                key = tl.load(seed)
            # Hidden tiles are [rows, units], so that a row's sum stays among four threads.
            # At the largest width, the addresses that LLVM would hoist out of the loop spill.
            for start in tl.range(0, count, BR, disable_licm=BD > 128):
                rows, used, read = row_block(first + start, count - start, BR)
                tokens, row_weights = tokens_and_weights(choices, weights, read, used, K)
                x_tile = load_rows(x + d, d_mask, tokens, None, D, DTYPE)
                grad_tile = load_rows(grad + o, o_mask, tokens, None, OUT, DTYPE)
                z = dot(x_tile, up, None, PRECISION)
                values = dot(x_tile, value_up, None, PRECISION)
                hidden_grad = dot(grad_tile, down, None, PRECISION)
                if b1 is not None:
                    z, values = _add_rows(z, bias, ones), _add_rows(values, value_bias, ones)
                hidden, slope, value_slope = activate(z, values, ACTIVATION, HALVES, DTYPE, True)
                factors = row_weights[:, None]
                if seed is not None:
                    dropout = dropout_factors(key, rows[:, None], units[None, :], threshold, scale)
                    hidden, factors = hidden * dropout, factors * dropout
                term = tl.sum(hidden_grad * hidden, 1)
                weighted = narrow(hidden * row_weights[:, None], DTYPE)
                z_tile = narrow(hidden_grad * factors * slope, DTYPE)
                value_tile = narrow(hidden_grad * factors * value_slope, DTYPE)
                if z_grad is not None:
                    store_tile(z_grad, rows, used, units, unit_mask, Z, z_tile)
                    if HALVES == 2:
                        store_tile(z_grad, rows, used, value_units, unit_mask, Z, value_tile)
                if weights_parts is not None:
                    store(weights_parts + rows * TERMS + unit_block, term, used)
                b1_grad = dot(tl.trans(z_tile), ones, b1_grad, PRECISION)
                w1_grad = dot(tl.trans(z_tile), x_tile, w1_grad, PRECISION)
                if HALVES == 2:
                    value_b1_grad = dot(tl.trans(value_tile), ones, value_b1_grad, PRECISION)
                    value_w1_grad = dot(tl.trans(value_tile), x_tile, value_w1_grad, PRECISION)
                w2_grad = dot(tl.trans(weighted), grad_tile, w2_grad, PRECISION)
        if has_part:
            at = chunk.to(tl.int64) * Z
            for half in tl.static_range(HALVES):
                columns = value_units if half else units
                if w1_parts is not None:
                    tile = value_w1_grad if half else w1_grad
                    store_tile(w1_parts + at * D, columns, unit_mask, d, d_mask, D, tile)
                if b1_parts is not None:
                    sums = tl.max(value_b1_grad if half else b1_grad, 1)
                    store(b1_parts + at + columns, sums, unit_mask)
            if w2_parts is not None:
                own_part = w2_parts + chunk.to(tl.int64) * OUT * UNITS
                store_tile(own_part, o, o_mask, units, unit_mask, UNITS, tl.trans(w2_grad))
    elif b2 is not None:
        _take_output_bias(
            grad, weights, b2, counts, offsets, choices, weights_parts, b2_parts,
            program - unit_programs, E, K, OUT, TERMS, BM,
        )  # fmt: skip


@triton.jit
def _as_rows(bias: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rows in DTYPE that add up to `bias`. In 16 bits: its rounded value, what that lost, zeros."""
    rows = bias[None, :]
    if tl.float32 != DTYPE:
        row = tl.arange(0, 16)[:, None]
        lost = rows - narrow(rows, DTYPE).to(tl.float32)
        lost = tl.where((row == 1) & (tl.abs(lost) < float("inf")), lost, 0.0)
        rows = narrow(tl.where(row == 0, rows, lost), DTYPE)
    return rows


@triton.jit
def _add_rows(tile: tl.tensor, rows: tl.tensor, ones: tl.tensor) -> tl.tensor:
    """Add a bias from _as_rows. A product with ones keeps it out of the registers."""
    return tile + rows if rows.dtype == tl.float32 else dot(ones, rows, tile, None)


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
    chunk: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    OUT: tl.constexpr,
    TERMS: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """A chunk's part of b2's gradient, and grad . b2 as the last term of its gate weights'."""
    expert, first, count = locate_chunk(counts, offsets, chunk, E, BM)
    if count > 0:
        rows, used, read = row_block(first, count, BM)
        tokens, row_weights = tokens_and_weights(choices, weights, read, used, K)
        term = output_bias_terms(
            grad, tokens, used, row_weights, b2, expert, b2_parts, chunk, 0, 1, OUT, BIAS_COLUMNS
        )
        if weights_parts is not None:
            store(weights_parts + rows * TERMS + (TERMS - 1), term, used)
