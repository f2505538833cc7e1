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
    locate_tile,
    store_tile,
    tile_rows,
    tokens_and_weights,
)
from fusemoe_kernels.ops.experts.gpu.parts import Gradients
from fusemoe_kernels.ops.experts.gpu.product import multiply, split_product, sum_splits
from fusemoe_kernels.ops.experts.gpu.tables import Biases, Weights
from fusemoe_kernels.ops.experts.gpu.tiles import grouped_tile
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
    kept: Tensor | None,
    grads: Gradients,
    z_grad: Tensor | None,
    weighted_hidden: Tensor | None,
) -> tuple[Gradients, int]:
    """Fill the pre-activations' gradient, and the hidden layer times each row's gate weight.

    The pre-activations are `kept`, or else recomputed. Returns the parts of the gradients of the
    gate weights and the biases, and the span of the latter.
    """
    grad, x, _, w1, _, w2, _ = inputs
    out, units = w2.shape[1:]
    operands = (grad, w2, x, w1) if kept is None else (grad, w2)
    tile = grouped_tile("hidden gradient", groups, w2, *operands)
    partials, splits = split_product(groups, tile, grad, w2, groups.choices, transposed=False)
    unit_block = tile.width // activation.halves
    blocks = max(ceil_div(units, unit_block), 1)  # b2 has a gradient even without hidden units
    parts = Gradients(
        weights=None if grads.weights is None else groups.new_rows(blocks, torch.float32),
        b1=groups.new_parts(grads.b1, tile.height),
        b2=groups.new_parts(grads.b2, tile.height),
    )
    launch(
        _hidden_grad_kernel,
        groups.pieces(tile.height) * blocks,
        *inputs,
        kept,
        partials,
        groups.counts,
        groups.offsets,
        groups.choices,
        z_grad,
        weighted_hidden,
        parts.weights,
        parts.b1,
        parts.b2,
        *activation[1:],
        **groups.constants,
        D=x.shape[1],
        UNITS=units,
        OUT=out,
        SPLITS=splits,
        ACTIVATION=activation.name,
        HALVES=activation.halves,
        BLOCKS=blocks,
        BM=tile.height,
        BU=unit_block,
        BI=tile.depth,
        **tile.options,
    )
    return parts, tile.height


@triton.jit(do_not_specialize=["threshold"])
def _hidden_grad_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    w1: tl.tensor,
    b1: tl.tensor,
    w2: tl.tensor,
    b2: tl.tensor,
    kept: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    z_grad: tl.tensor,
    weighted_hidden: tl.tensor,
    weights_parts: tl.tensor,
    b1_parts: tl.tensor,
    b2_parts: tl.tensor,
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
    piece, unit_block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    expert, first, count = locate_tile(counts, offsets, piece, E, BM)
    if count > 0:
        rows, used = tile_rows(first, count, BM)
        units, real = block(unit_block * BU, UNITS, BU)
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
                piece,
                unit_block,
                BLOCKS,
                OUT,
            )

        if kept is None:
            columns, exist = unit_columns(unit_block * BU, UNITS, BU, HALVES)
            both = multiply(
                x, tokens, w1, expert, columns, exist, 0, D, D, Z, True, BI, DTYPE, PRECISION
            )
            if b1 is not None:
                both += load_bias(b1, expert, columns, exist, Z)[None, :]
            z, values = split_halves(both, HALVES)
        else:  # loaded first, so that the product hides the wait
            z = load_tile(kept, rows, None, units, real, Z, DTYPE)
            values = load_tile(kept + (Z - UNITS), rows, None, units, real, Z, DTYPE)
        if partials is not None:
            hidden_grad = sum_splits(partials, rows, used, units, real, UNITS, SPLITS)
        else:
            hidden_grad = multiply(
                grad, tokens, w2, expert, units, real,
                0, OUT, OUT, UNITS, False, BI, DTYPE, PRECISION,
            )  # fmt: skip
        if kept is not None:
            # Unused rows weigh 0, whatever z is. Mixing the two here has Triton move z into the
            # product's register layout once, and not every tile below back and forth.
            z = tl.where(used[:, None], z.to(tl.float32), hidden_grad)
            values = tl.where(used[:, None], values.to(tl.float32), hidden_grad)

        hidden, slope, value_slope = activate(z, values, ACTIVATION, DTYPE, True)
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
            store_tile(weighted_hidden, rows, used, units, real, UNITS, hidden * factors)
        for half in tl.static_range(HALVES):
            half_grad = hidden_grad * factors * (value_slope if half else slope)
            if z_grad is not None:
                store_tile(z_grad + half * UNITS, rows, used, units, real, Z, half_grad)
            if b1_parts is not None:
                sums = b1_parts + piece.to(tl.int64) * Z + half * UNITS
                _store_column_sums(sums + units, real, half_grad, DTYPE)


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
