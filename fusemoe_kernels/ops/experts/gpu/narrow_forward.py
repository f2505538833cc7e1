"""Both layers of narrow experts in one kernel: the hidden layer never leaves the chip."""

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
from fusemoe_kernels.ops.experts.gpu.groups import (
    Groups,
    block,
    load_bias,
    load_tile,
    locate_chunk,
    row_block,
    source_rows,
    store_tile,
)
from fusemoe_kernels.ops.experts.gpu.tables import Biases, Weights, expert_pointer
from fusemoe_kernels.ops.experts.gpu.tilings import Tiling
from fusemoe_kernels.runtime.triton_launch import launch
from fusemoe_kernels.runtime.triton_math import narrow
from fusemoe_kernels.runtime.triton_products import dot


def narrow_forward(
    groups: Groups,
    tiling: Tiling,
    x: Tensor,
    w1: Weights,
    b1: Biases,
    w2: Weights,
    b2: Biases,
    activation: Activation,
) -> Tensor:
    """The experts' outputs [rows, out]. Unused rows are left unwritten."""
    y = groups.new_rows(w2.shape[1])
    launch(
        _narrow_forward_kernel,
        groups.chunks(tiling.height),
        x,
        w1,
        b1,
        w2,
        b2,
        groups.counts,
        groups.offsets,
        groups.choices,
        y,
        *activation.dropout,
        **groups.constants,
        D=x.shape[1],
        UNITS=w2.shape[2],
        OUT=w2.shape[1],
        ACTIVATION=activation.function,
        HALVES=activation.halves,
        BM=tiling.height,
        BD=tiling.width,
        BU=tiling.depth // activation.halves,
        **tiling.options,
    )
    return y


@triton.jit(do_not_specialize=["threshold"])
def _narrow_forward_kernel(
    x: tl.tensor,  # [T, D]
    w1: tl.tensor,  # [E, Z, D]
    b1: tl.tensor,  # [E, Z]
    w2: tl.tensor,  # [E, OUT, UNITS]
    b2: tl.tensor,  # [E, OUT]
    counts: tl.tensor,  # [E]
    offsets: tl.tensor,  # [E + 1]
    choices: tl.tensor,  # [rows]
    y: tl.tensor,  # [rows, OUT]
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
    BM: tl.constexpr,
    BD: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    Z: tl.constexpr = UNITS * HALVES
    expert, first, count = locate_chunk(counts, offsets, tl.program_id(0), E, BM)
    if count > 0:
        rows, used, read = row_block(first, count, BM)
        d, d_mask = block(0, D, BD)
        o, o_mask = block(0, OUT, BD)
        x_tile = load_tile(x, source_rows(choices, read, K), None, d, d_mask, D, DTYPE)
        own_w1, own_w2 = expert_pointer(w1, expert, Z * D), expert_pointer(w2, expert, OUT * UNITS)
        total = tl.zeros([BM, BD], tl.float32)
        if seed is not None:
            key = tl.load(seed)
        for start in range(0, UNITS, BU):
            units, unit_mask = block(start, UNITS, BU)
            columns, column_mask = unit_columns(start, UNITS, BU, HALVES)
            up = load_tile(own_w1, columns, column_mask, d, d_mask, D, DTYPE)
            down = load_tile(own_w2, o, o_mask, units, unit_mask, UNITS, DTYPE)
            both = dot(x_tile, tl.trans(up), None, PRECISION)
            if b1 is not None:
                both += load_bias(b1, expert, columns, column_mask, Z)[None, :]
            z, values = split_halves(both, HALVES)
            hidden, _, _ = activate(z, values, ACTIVATION, HALVES, DTYPE)
            if seed is not None:
                hidden *= dropout_factors(key, rows[:, None], units[None, :], threshold, scale)
            total = dot(narrow(hidden, DTYPE), tl.trans(down), total, PRECISION)
        if b2 is not None:
            total += load_bias(b2, expert, o, o_mask, OUT)[None, :]
        store_tile(y, rows, used, o, o_mask, OUT, total)
