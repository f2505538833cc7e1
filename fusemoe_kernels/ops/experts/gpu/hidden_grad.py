"""The hidden layer's gradient, and with it the parts of the biases' and the gate weights'."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import Activation, activate, dropout_factors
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
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch, tile_size
from fusemoe_kernels.runtime.triton_math import store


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
    z_grad: Tensor,
    weighted_hidden: Tensor,
) -> tuple[Gradients, int]:
    """Fill the pre-activations' gradient, and the hidden layer times each row's gate weight.

    Returns the parts of the gradients of the gate weights and the biases, and a chunk's rows.
    """
    grad, x, _, w1, _, w2, _ = inputs
    out, units = w2.shape[1:]
    operands = (grad, w2, x, w1) if preactivations is None else (grad, w2)
    tiling = grouped_tiling("hidden gradient", groups, w2, *operands)
    partials, splits = split_product(groups, tiling, grad, w2, groups.choices, transposed=False)
    blocks = max(ceil_div(units, tiling.width), 1)  # b2 has a gradient even without hidden units
    at_once = 32 * 32 * tiling.warps  # the elements of a step's tile: 32 for each thread
    bias_columns = tile_size(out, 16, at_once // tiling.height)
    bias_slices = 0 if inputs.b2 is None else min(blocks, ceil_div(out, bias_columns))
    terms = blocks + bias_slices
    parts = Gradients(
        weights=None if grads.weights is None else groups.new_rows(terms, torch.float32),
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
        BIAS_SLICES=bias_slices,
        BM=tiling.height,
        BU=tiling.width,
        BI=tiling.depth,
        BR=min(tiling.height, at_once // (tiling.width * activation.halves)),
        BC=bias_columns,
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
    weights_parts: tl.tensor,  # [rows, BLOCKS + BIAS_SLICES]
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
    BLOCKS: tl.constexpr,  # of BU units
    BIAS_SLICES: tl.constexpr,  # how many of those blocks also take a slice of b2
    BM: tl.constexpr,
    BU: tl.constexpr,
    BI: tl.constexpr,  # a product's terms at a step
    BR: tl.constexpr,
    BC: tl.constexpr,  # b2's columns at a step
) -> None:
    """A program takes BM rows and BU hidden units.

    It leaves its products where its results will go, and finishes them from there, BR rows at a
    step. They are then still in the cache, and so few registers suffice that a second program can
    use the tensor cores meanwhile.

    A gate weight's gradient is grad . y, which is (grad @ w2) . hidden + grad . b2: no y needed.
    Each block of units leaves one term of it, and the first blocks a slice of grad . b2 as well.
    """
    Z: tl.constexpr = UNITS * HALVES
    TERMS: tl.constexpr = BLOCKS + BIAS_SLICES
    chunk, unit_block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    expert, first, count = locate_chunk(counts, offsets, chunk, E, BM)
    if count > 0:
        rows, used, read = row_block(first, count, BM)
        units, unit_mask = block(unit_block * BU, UNITS, BU)
        tokens, row_weights = tokens_and_weights(choices, weights, read, used, K)
        if BIAS_SLICES > 0:  # noqa: SIM102 (this test is made when compiling, the next when running)
            if unit_block < BIAS_SLICES:
                term = output_bias_terms(
                    grad, tokens, used, row_weights, b2, expert, b2_parts, chunk, unit_block,
                    BIAS_SLICES, OUT, BC,
                )  # fmt: skip
                if weights_parts is not None:
                    store(weights_parts + rows * TERMS + BLOCKS + unit_block, term, used)

        if preactivations is None:
            for half in range(HALVES):
                columns = half * UNITS + units
                z = multiply(
                    x, tokens, w1, expert, columns, unit_mask,
                    0, D, D, Z, True, BI, DTYPE, PRECISION,
                )  # fmt: skip
                if b1 is not None:
                    z += load_bias(b1, expert, columns, unit_mask, Z)[None, :]
                store_tile(z_grad, rows, used, columns, unit_mask, Z, z)
        if partials is not None:
            total = sum_splits(partials, rows, used, units, unit_mask, UNITS, SPLITS)
        else:
            total = multiply(
                grad, tokens, w2, expert, units, unit_mask,
                0, OUT, OUT, UNITS, False, BI, DTYPE, PRECISION,
            )  # fmt: skip
        store_tile(weighted_hidden, rows, used, units, unit_mask, UNITS, total)
        tl.debug_barrier()  # other threads read what these have stored

        z_sums, value_sums = tl.zeros([BU], tl.float32), tl.zeros([BU], tl.float32)
        for start in range(0, count, BR):
            step_rows, step_used, step_read = row_block(first + start, count - start, BR)
            _, step_weights = tokens_and_weights(choices, weights, step_read, step_used, K)
            step_z_grad, step_value_grad, step_term = _finish_rows(
                z_grad if preactivations is None else preactivations, z_grad, weighted_hidden,
                step_rows, step_used, step_weights, units, unit_mask, seed, threshold, scale,
                UNITS, ACTIVATION, HALVES, DTYPE,
            )  # fmt: skip
            if weights_parts is not None:
                store(weights_parts + step_rows * TERMS + unit_block, step_term, step_used)
            z_sums += tl.sum(step_z_grad, 0)
            value_sums += tl.sum(step_value_grad, 0)
        if b1_parts is not None:
            sums_at = b1_parts + chunk.to(tl.int64) * Z + units
            store(sums_at, z_sums, unit_mask)
            if HALVES == 2:
                store(sums_at + UNITS, value_sums, unit_mask)


@triton.jit
def _finish_rows(
    preactivations: tl.tensor,  # [any, Z]; it may be z_grad
    z_grad: tl.tensor,  # [any, Z]
    weighted_hidden: tl.tensor,  # [any, UNITS]; it holds grad @ w2, which is overwritten
    rows: tl.tensor,  # [M]
    used: tl.tensor,  # [M]
    row_weights: tl.tensor,  # [M]
    units: tl.tensor,  # [N]
    unit_mask: tl.tensor,  # [N]
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    UNITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Store both results. Returns z_grad's two halves, and the terms of the gate weights'."""
    Z: tl.constexpr = UNITS * HALVES
    hidden_grad = load_tile(weighted_hidden, rows, used, units, unit_mask, UNITS, tl.float32)
    z = load_tile(preactivations, rows, used, units, unit_mask, Z, tl.float32)
    values = load_tile(preactivations + (Z - UNITS), rows, used, units, unit_mask, Z, tl.float32)
    tl.debug_barrier()  # the thread that overwrites a number need not be the one that reads it

    hidden, slope, value_slope = activate(z, values, ACTIVATION, HALVES, DTYPE, True)
    factors = row_weights[:, None]
    if seed is not None:
        dropout = dropout_factors(tl.load(seed), rows[:, None], units[None, :], threshold, scale)
        hidden, hidden_grad_factors = hidden * dropout, factors * dropout
    else:
        hidden_grad_factors = factors
    term = tl.sum(hidden_grad * hidden, 1)
    store_tile(weighted_hidden, rows, used, units, unit_mask, UNITS, hidden * factors)
    hidden_grad *= hidden_grad_factors
    first_half, second_half = hidden_grad * slope, hidden_grad * value_slope
    store_tile(z_grad, rows, used, units, unit_mask, Z, first_half)
    if HALVES == 2:
        store_tile(z_grad + UNITS, rows, used, units, unit_mask, Z, second_half)
    return first_half, second_half, term
