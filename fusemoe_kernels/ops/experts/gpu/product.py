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
    load_tile,
    locate_tile,
    source_rows,
    store_tile,
    tile_rows,
)
from fusemoe_kernels.ops.experts.gpu.tables import Biases, Weights, expert_pointer
from fusemoe_kernels.ops.experts.gpu.tiles import Tile, grouped_tile, inner_splits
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
    kept: Tensor | None = None,
) -> None:
    """out = activation(source @ weight[e] + bias[e]), or the same with weight[e].T.

    With `gather`, `source` has a row for each token. `kept` receives the pre-activations.
    The unused rows of `kept`, or of `out` if there is no activation, are set to 0.
    """
    inner, units = source.shape[1], out.shape[1]
    # Larger tiles would spill in an activation, or on cards whose operands pass through registers.
    broad = activation.name is None and units > 128 and groups.card.architecture == 90
    tile = grouped_tile("broad product" if broad else "product", groups, weight, source, weight)
    if bias is None and activation.name is None:  # it needs no cap, under which ptxas spills
        tile = tile._replace(registers=None)
    choices = groups.choices if gather else None
    partials, splits = split_product(groups, tile, source, weight, choices, transposed)
    unit_block = tile.width // activation.halves
    launch(
        _product_kernel,
        groups.pieces(tile.height) * ceil_div(units, unit_block),
        source,
        weight,
        bias,
        partials,
        groups.counts,
        groups.offsets,
        choices,
        out,
        kept,
        groups.rows,
        *activation[1:],
        **groups.constants_for(gather),
        INNER=inner,
        UNITS=units,
        TRANSPOSED=transposed,
        SPLITS=splits,
        ACTIVATION=activation.name,
        HALVES=activation.halves,
        BM=tile.height,
        BU=unit_block,
        BI=tile.depth,
        **tile.options,
    )


def split_product(
    groups: Groups,
    tile: Tile,
    source: Tensor,
    weight: Weights,
    choices: Tensor | None,
    transposed: bool,
) -> tuple[Tensor | None, int]:
    """Products [rows, splits * outer] over slices of a long inner dimension, if any; and splits."""
    inner, outer = source.shape[1], weight.shape[1 if transposed else 2]
    splits = inner_splits(groups, tile, inner, outer)
    if splits == 1:
        return None, 1
    partials = groups.new_rows(splits * outer, torch.float32)
    launch(
        _split_product_kernel,
        groups.pieces(tile.height) * splits * ceil_div(outer, tile.width),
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
        BM=tile.height,
        BN=tile.width,
        BI=tile.depth,
        **tile.options,
    )
    return partials, splits


@triton.jit
def multiply(
    source: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    exist: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BI: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """source[rows, begin:end] @ weight[expert, begin:end, columns], rounding in registers."""
    matrix = expert_pointer(weight, expert, INNER * OUTER)
    total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for start in range(begin, end, BI):
        inner, inside = block(start, INNER, BI)
        left = load_tile(source, rows, None, inner, inside, INNER, DTYPE)
        if TRANSPOSED:
            right = tl.trans(load_tile(matrix, columns, exist, inner, inside, INNER, DTYPE))
        else:
            right = load_tile(matrix, inner, inside, columns, exist, OUTER, DTYPE)
        total = dot(left, right, total, PRECISION)
    return total


@triton.jit
def sum_splits(
    partials: tl.tensor,
    rows: tl.tensor,
    used: tl.tensor,
    columns: tl.tensor,
    exist: tl.tensor,
    OUTER: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for split in range(SPLITS):
        total += load_tile(partials, rows * SPLITS + split, used, columns, exist, OUTER, tl.float32)
    return total


@triton.jit
def _split_product_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    partials: tl.tensor,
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
    expert, first, count = locate_tile(counts, offsets, program // (BLOCKS * SPLITS), E, BM)
    if count > 0:
        rows, used = tile_rows(first, count, BM)
        columns, exist = block(program % BLOCKS * BN, OUTER, BN)
        split = program // BLOCKS % SPLITS
        begin = split * SLICE
        total = multiply(
            source, source_rows(choices, rows, K), weight, expert, columns, exist,
            begin, tl.minimum(begin + SLICE, INNER), INNER, OUTER, TRANSPOSED, BI, DTYPE, PRECISION,
        )  # fmt: skip
        store_tile(partials, rows * SPLITS + split, used, columns, exist, OUTER, total)


@triton.jit(do_not_specialize=["num_rows", "threshold"])
def _product_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    num_rows: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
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
    expert, first, count = locate_tile(counts, offsets, tl.program_id(0) // BLOCKS, E, BM)
    start = tl.program_id(0) % BLOCKS * BU
    units, real = block(start, UNITS, BU)

    if count < BM:  # unused rows reach to the next expert's first, or to the end
        spare, end = (
            first + tl.arange(0, BM),
            tl.load(offsets + expert + 1, expert + 1 < E, num_rows),
        )
        unused = (spare >= first + count) & (spare < end)
        zeros = tl.zeros([BM, BU], tl.float32)
        if ACTIVATION is None:
            store_tile(out, spare, unused, units, real, UNITS, zeros)
        elif kept is not None:
            for half in tl.static_range(HALVES):
                store_tile(kept + half * UNITS, spare, unused, units, real, OUTER, zeros)

    if count > 0:
        rows, used = tile_rows(first, count, BM)
        columns, exist = unit_columns(start, UNITS, BU, HALVES)
        if partials is not None:
            total = sum_splits(partials, rows, used, columns, exist, OUTER, SPLITS)
        else:
            total = multiply(
                source, source_rows(choices, rows, K), weight, expert, columns, exist,
                0, INNER, INNER, OUTER, TRANSPOSED, BI, DTYPE, PRECISION,
            )  # fmt: skip
        if bias is not None:
            total += load_bias(bias, expert, columns, exist, OUTER)[None, :]
        result, values = split_halves(total, HALVES)
        if kept is not None:
            store_tile(kept, rows, used, units, real, OUTER, result)
            if HALVES == 2:
                store_tile(kept + UNITS, rows, used, units, real, OUTER, values)
        if ACTIVATION is not None:
            result, _, _ = activate(result, values, ACTIVATION, DTYPE)
        if seed is not None:
            result *= dropout_factors(
                tl.load(seed), rows[:, None], units[None, :], threshold, scale
            )
        store_tile(out, rows, used, units, real, UNITS, result)
