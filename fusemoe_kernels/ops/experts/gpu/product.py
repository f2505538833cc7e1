"""The grouped product, with the gather, the bias and the activation fused in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import (
    NO_ACTIVATION,
    Activation,
    activate,
    dropout_factors,
    split_halves,
    unit_columns,
)
from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    block,
    load_bias,
    load_masked,
    load_tile,
    locate_chunk,
    row_block,
    source_rows,
    store_tile,
    tile_pointers,
)
from fusemoe_kernels.ops.experts.gpu.tables import Biases, Weights, expert_pointer
from fusemoe_kernels.ops.experts.gpu.tilings import Tiling, grouped_tiling, inner_splits
from fusemoe_kernels.runtime.triton_launch import ceil_div, launch
from fusemoe_kernels.runtime.triton_products import dot


def product(
    groups: Groups,
    source: Tensor,
    weight: Weights,
    bias: Biases,
    out: Tensor,
    *,
    transposed: bool,
    gather: bool = False,
    activation: Activation = NO_ACTIVATION,
    preactivations: Tensor | None = None,
) -> None:
    """out = activation(source @ weight[e] + bias[e]), or the same with weight[e].T.

    With `gather`, `source` has a row for each token. The unused rows of `preactivations`, or of
    `out` if there is no activation, are set to 0.
    """
    inner, units = source.shape[1], out.shape[1]
    broad = activation.function is None and units > 128
    tiling = grouped_tiling("product", groups, weight, source, weight, broad=broad)
    if bias is None and activation.function is None:  # it needs no cap, under which ptxas spills
        tiling = tiling._replace(registers=None)
    choices = groups.choices if gather else None
    partials, splits = split_product(groups, tiling, source, weight, choices, transposed)
    unit_block = tiling.width // activation.halves
    launch(
        _product_kernel,
        groups.chunks(tiling.height) * ceil_div(units, unit_block),
        source,
        weight,
        bias,
        partials,
        groups.counts,
        groups.offsets,
        choices,
        out,
        preactivations,
        groups.rows,
        *activation.dropout,
        **groups.constants_for(gather),
        INNER=inner,
        UNITS=units,
        TRANSPOSED=transposed,
        SPLITS=splits,
        ACTIVATION=activation.function,
        HALVES=activation.halves,
        BM=tiling.height,
        BU=unit_block,
        BI=tiling.depth,
        **tiling.options,
    )


def split_product(
    groups: Groups,
    tiling: Tiling,
    source: Tensor,
    weight: Weights,
    choices: Tensor | None,
    transposed: bool,
) -> tuple[Tensor | None, int]:
    """Products [rows, splits * outer] over slices of a long inner dimension, if any; and splits."""
    inner, outer = source.shape[1], weight.shape[1 if transposed else 2]
    splits = inner_splits(groups, tiling, inner, outer)
    if splits == 1:
        return None, 1
    partials = groups.new_rows(splits * outer, torch.float32)
    launch(
        _split_product_kernel,
        groups.chunks(tiling.height) * splits * ceil_div(outer, tiling.width),
        source,
        weight,
        groups.counts,
        groups.offsets,
        choices,
        partials,
        **groups.constants_for(choices is not None),
        INNER=inner,
        OUTER=outer,
        TRANSPOSED=transposed,
        SPLITS=splits,
        BM=tiling.height,
        BN=tiling.width,
        BI=tiling.depth,
        **tiling.options,
    )
    return partials, splits


@triton.jit
def multiply(
    source: tl.tensor,  # [any, INNER]
    rows: tl.tensor,  # [M]
    weight: tl.tensor,  # [E, INNER, OUTER], or [E, OUTER, INNER] if TRANSPOSED
    expert: tl.tensor,
    columns: tl.tensor,  # [N]
    column_mask: tl.tensor,  # [N]
    begin: tl.tensor,
    end: tl.tensor,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BI: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """source[rows, begin:end] @ weight[expert, begin:end, columns], with operands in DTYPE."""
    matrix = expert_pointer(weight, expert, INNER * OUTER)
    total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    inner = begin + tl.arange(0, BI)
    left_at = tile_pointers(source, rows, inner, INNER)
    if TRANSPOSED:
        right_at = tile_pointers(matrix, columns, inner, INNER)
    else:
        right_at = tile_pointers(matrix, inner, columns, OUTER)
    for start in range(begin, end, BI):
        _, inner_mask = block(start, INNER, BI)
        left = load_masked(left_at, None, inner_mask, DTYPE)
        if TRANSPOSED:
            right = tl.trans(load_masked(right_at, column_mask, inner_mask, DTYPE))
        else:
            right = load_masked(right_at, inner_mask, column_mask, DTYPE)
        total = dot(left, right, total, PRECISION)
        left_at += BI
        right_at += BI if TRANSPOSED else BI * OUTER
    return total


@triton.jit
def sum_splits(
    partials: tl.tensor,  # [any, SPLITS, OUTER]
    rows: tl.tensor,  # [M]
    used: tl.tensor,  # [M]
    columns: tl.tensor,  # [N]
    column_mask: tl.tensor,  # [N]
    OUTER: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for split in range(SPLITS):
        total += load_tile(
            partials, rows * SPLITS + split, used, columns, column_mask, OUTER, tl.float32
        )
    return total


@triton.jit
def _split_product_kernel(
    source: tl.tensor,  # [rows, INNER], or [T, INNER] with `choices`
    weight: tl.tensor,  # [E, INNER, OUTER], or [E, OUTER, INNER] if TRANSPOSED
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    choices: tl.tensor,  # [rows], or None
    partials: tl.tensor,  # [rows, SPLITS, OUTER], float32
    E: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SPLITS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BI: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(OUTER, BN)
    SLICE: tl.constexpr = triton.cdiv(INNER, SPLITS * BI) * BI
    program = tl.program_id(0)
    expert, first, count = locate_chunk(counts, offsets, program // (BLOCKS * SPLITS), E, BM)
    if count > 0:
        rows, used, read = row_block(first, count, BM)
        columns, column_mask = block(program % BLOCKS * BN, OUTER, BN)
        split = program // BLOCKS % SPLITS
        begin = split * SLICE
        total = multiply(
            source, source_rows(choices, read, K), weight, expert, columns, column_mask,
            begin, tl.minimum(begin + SLICE, INNER), INNER, OUTER, TRANSPOSED, BI, DTYPE, PRECISION,
        )  # fmt: skip
        store_tile(partials, rows * SPLITS + split, used, columns, column_mask, OUTER, total)


@triton.jit(do_not_specialize=["num_rows", "threshold"])
def _product_kernel(
    source: tl.tensor,  # [rows, INNER], or [T, INNER] with `choices`
    weight: tl.tensor,  # [E, INNER, OUTER], or [E, OUTER, INNER] if TRANSPOSED
    bias: tl.tensor,  # [E, OUTER], where OUTER = HALVES * UNITS
    partials: tl.tensor,  # [rows, SPLITS, OUTER], if split_product has multiplied
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    choices: tl.tensor,  # [rows], or None
    out: tl.tensor,  # [rows, UNITS]
    preactivations: tl.tensor,  # [rows, OUTER]
    num_rows: tl.tensor,  # a scalar
    seed: tl.tensor,  # [1], int64; None without dropout
    threshold: tl.tensor,  # a scalar, as dropout.py defines it
    scale: tl.tensor,  # a scalar: 1 / (1 - p)
    E: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    INNER: tl.constexpr,
    UNITS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    BM: tl.constexpr,
    BU: tl.constexpr,
    BI: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(UNITS, BU)
    OUTER: tl.constexpr = UNITS * HALVES
    expert, first, count = locate_chunk(counts, offsets, tl.program_id(0) // BLOCKS, E, BM)
    start = tl.program_id(0) % BLOCKS * BU
    units, unit_mask = block(start, UNITS, BU)

    if count < BM:  # unused rows reach to the next expert's first, or to the end
        spare, end = (
            first + tl.arange(0, BM),
            tl.load(offsets + expert + 1, expert + 1 < E, num_rows),
        )
        unused = (spare >= first + count) & (spare < end)
        zeros = tl.zeros([BM, BU], tl.float32)
        if ACTIVATION is None:
            store_tile(out, spare, unused, units, unit_mask, UNITS, zeros)
        elif preactivations is not None:
            for half in tl.static_range(HALVES):
                store_tile(
                    preactivations + half * UNITS, spare, unused, units, unit_mask, OUTER, zeros
                )

    if count > 0:
        rows, used, read = row_block(first, count, BM)
        columns, column_mask = unit_columns(start, UNITS, BU, HALVES)
        if partials is not None:
            total = sum_splits(partials, rows, used, columns, column_mask, OUTER, SPLITS)
        else:
            total = multiply(
                source, source_rows(choices, read, K), weight, expert, columns, column_mask,
                0, INNER, INNER, OUTER, TRANSPOSED, BI, DTYPE, PRECISION,
            )  # fmt: skip
        if bias is not None:
            total += load_bias(bias, expert, columns, column_mask, OUTER)[None, :]
        result, values = split_halves(total, HALVES)
        if preactivations is not None:
            store_tile(preactivations, rows, used, units, unit_mask, OUTER, result)
            if HALVES == 2:
                store_tile(preactivations + UNITS, rows, used, units, unit_mask, OUTER, values)
        if ACTIVATION is not None:
            result, _, _ = activate(result, values, ACTIVATION, HALVES, DTYPE)
        if seed is not None:
            result *= dropout_factors(
                tl.load(seed), rows[:, None], units[None, :], threshold, scale
            )
        store_tile(out, rows, used, units, unit_mask, UNITS, result)
