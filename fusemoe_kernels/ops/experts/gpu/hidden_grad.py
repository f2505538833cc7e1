"""The hidden layer's gradient, and with it the parts of the biases' and the gate weights'."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import (
    Activation,
    activate,
    dropout_factors,
    split_halves,
    unit_columns,
)
from fusemoe_kernels.ops.experts.gpu.bias_grad import output_bias_terms
from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    block,
    load_bias,
    load_tile,
    locate_chunk,
    row_block,
    store_tile,
    tokens_and_weights,
)
from fusemoe_kernels.ops.experts.gpu.parts import Gradients
from fusemoe_kernels.ops.experts.gpu.product import multiply, split_product, sum_splits
from fusemoe_kernels.ops.experts.gpu.tables import Biases, Weights
from fusemoe_kernels.ops.experts.gpu.tilings import grouped_tiling
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_math import narrow, store
from fusemoe_kernels.runtime.triton_products import dot


class Inputs(NamedTuple):
    """The output's gradient, and the floating inputs of expert_ffn."""

    grad: Tensor
    x: Tensor
    weights: Tensor
    w1: Weights
    b1: Biases
    w2: Weights
    b2: Biases


def hidden_grad(
    groups: Groups,
    inputs: Inputs,
    activation: Activation,
    preactivations: Tensor | None,
    grads: Gradients,
    z_grad: Tensor | None,
    weighted_hidden: Tensor | None,
) -> tuple[Gradients, int]:
    """Fill the pre-activations' gradient, and the hidden layer times each row's gate weight.

    Returns the parts of the gradients of the gate weights and the biases, and a chunk's rows.
    """
    grad, x, _, w1, _, w2, _ = inputs
    out, units = w2.shape[1:]
    operands = (grad, w2, x, w1) if preactivations is None else (grad, w2)
    tiling = grouped_tiling("hidden gradient", groups, w2, *operands)
    partials, splits = split_product(groups, tiling, grad, w2, groups.choices, transposed=False)
    unit_block = tiling.width // activation.halves
    blocks = max(ceil_div(units, unit_block), 1)  # b2 has a gradient even without hidden units
    parts = Gradients(
        weights=None if grads.weights is None else groups.new_rows(blocks, torch.float32),
        b1=groups.new_parts(grads.b1, tiling.height),
        b2=groups.new_parts(grads.b2, tiling.height),
    )
    launch(
        _hidden_grad_kernel,
        groups.chunks(tiling.height) * blocks,
        *inputs,
        preactivations,
        partials,
        groups.counts,
        groups.offsets,
        groups.choices,
        z_grad,
        weighted_hidden,
        parts.weights,
        parts.b1,
        parts.b2,
        *activation.dropout,
        **groups.constants,
        D=x.shape[1],
        UNITS=units,
        OUT=out,
        SPLITS=splits,
        ACTIVATION=activation.function,
        HALVES=activation.halves,
        BLOCKS=blocks,
        BM=tiling.height,
        BU=unit_block,
        BI=tiling.depth,
        **tiling.options,
    )
    return parts, tiling.height


@triton.jit(do_not_specialize=["threshold"])
def _hidden_grad_kernel(
    grad: tl.tensor,  # [T, OUT]
    x: tl.tensor,  # [T, D]
    weights: tl.tensor,  # [T, K], float32
    w1: tl.tensor,  # [E, Z, D]
    b1: tl.tensor,  # [E, Z]
    w2: tl.tensor,  # [E, OUT, UNITS]
    b2: tl.tensor,  # [E, OUT]
    preactivations: tl.tensor,  # [rows, Z]; None: recompute them
    partials: tl.tensor,  # [rows, SPLITS, UNITS], if split_product has multiplied
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    choices: tl.tensor,  # [rows]
    z_grad: tl.tensor,  # [rows, Z]
    weighted_hidden: tl.tensor,  # [rows, UNITS]
    weights_parts: tl.tensor,  # [rows, BLOCKS]
    b1_parts: tl.tensor,  # [chunks, Z]
    b2_parts: tl.tensor,  # [chunks, OUT]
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
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCKS: tl.constexpr,
    BM: tl.constexpr,
    BU: tl.constexpr,
    BI: tl.constexpr,
) -> None:
    """A gate weight's gradient is grad . y, which is (grad @ w2) . hidden + grad . b2: no y needed.

    Each block of hidden units leaves one term of it, which includes a slice of grad . b2.
    """
    Z: tl.constexpr = UNITS * HALVES
    chunk, unit_block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    expert, first, count = locate_chunk(counts, offsets, chunk, E, BM)
    if count > 0:
        rows, used = row_block(first, count, BM)
        units, unit_mask = block(unit_block * BU, UNITS, BU)
        tokens, row_weights = tokens_and_weights(choices, weights, rows, used, K)
        term = tl.zeros([BM], tl.float32)
        if b2 is not None:
            term = output_bias_terms(
                grad,
                tokens,
                used,
                row_weights,
                b2,
                expert,
                b2_parts,
                chunk,
                unit_block,
                BLOCKS,
                OUT,
            )

        if preactivations is None:
            columns, column_mask = unit_columns(unit_block * BU, UNITS, BU, HALVES)
            both = multiply(
                x, tokens, w1, expert, columns, column_mask, 0, D, D, Z, True, BI, DTYPE, PRECISION
            )
            if b1 is not None:
                both += load_bias(b1, expert, columns, column_mask, Z)[None, :]
            z, values = split_halves(both, HALVES)
        else:  # loaded first, so that the product hides the wait
            z = load_tile(preactivations, rows, None, units, unit_mask, Z, DTYPE)
            values = load_tile(preactivations + (Z - UNITS), rows, None, units, unit_mask, Z, DTYPE)
        if partials is not None:
            hidden_grad = sum_splits(partials, rows, used, units, unit_mask, UNITS, SPLITS)
        else:
            hidden_grad = multiply(
                grad, tokens, w2, expert, units, unit_mask,
                0, OUT, OUT, UNITS, False, BI, DTYPE, PRECISION,
            )  # fmt: skip
        if preactivations is not None:
            # Unused rows weigh 0, whatever z is. Mixing the two here has Triton move z into the
            # product's register layout once, and not every tile below back and forth.
            z = tl.where(used[:, None], z.to(tl.float32), hidden_grad)
            values = tl.where(used[:, None], values.to(tl.float32), hidden_grad)

        hidden, slope, value_slope = activate(z, values, ACTIVATION, HALVES, DTYPE, True)
        factors = row_weights[:, None]
        if seed is not None:
            dropout = dropout_factors(
                tl.load(seed), rows[:, None], units[None, :], threshold, scale
            )
            hidden, slope, value_slope = hidden * dropout, slope * dropout, value_slope * dropout
        if weights_parts is not None:
            term += tl.sum(hidden_grad * hidden, 1)
            store(weights_parts + rows * BLOCKS + unit_block, term, used)
        if weighted_hidden is not None:
            store_tile(weighted_hidden, rows, used, units, unit_mask, UNITS, hidden * factors)
        for half in tl.static_range(HALVES):
            half_grad = hidden_grad * factors * (value_slope if half else slope)
            if z_grad is not None:
                store_tile(z_grad + half * UNITS, rows, used, units, unit_mask, Z, half_grad)
            if b1_parts is not None:
                sums = b1_parts + chunk.to(tl.int64) * Z + half * UNITS
                _store_column_sums(sums + units, unit_mask, half_grad, DTYPE)


@triton.jit
def _store_column_sums(
    pointers: tl.tensor, mask: tl.tensor, tile: tl.tensor, DTYPE: tl.constexpr
) -> None:
    """Each column of a product's result is spread over 32 threads. Tensor cores add it cheaply."""
    if tl.float32 == DTYPE or tile.shape[0] < 64:
        store(pointers, tl.sum(tile, 0), mask)
    else:
        ones = narrow(tl.full([tile.shape[0], 16], 1.0, tl.float32), DTYPE)
        copies = dot(tl.trans(narrow(tile, DTYPE)), ones, None, None)
        store(pointers, tl.max(copies, 1), mask)
