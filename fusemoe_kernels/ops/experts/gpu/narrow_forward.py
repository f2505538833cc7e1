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
    locate_tile,
    source_rows,
    store_tile,
    tile_rows,
)
from fusemoe_kernels.ops.experts.gpu.tables import Biases, Weights, expert_pointer
from fusemoe_kernels.ops.experts.gpu.tiles import Tile
from fusemoe_kernels.runtime.triton_launch import launch
from fusemoe_kernels.runtime.triton_math import narrow
from fusemoe_kernels.runtime.triton_products import dot


def narrow_forward(
    groups: Groups,
    tile: Tile,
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
        groups.pieces(tile.height),
        x,
        w1,
        b1,
        w2,
        b2,
        groups.counts,
        groups.offsets,
        groups.choices,
        y,
        *activation[1:],
        **groups.constants,
        D=x.shape[1],
        UNITS=w2.shape[2],
        OUT=w2.shape[1],
        ACTIVATION=activation.name,
        HALVES=activation.halves,
        BM=tile.height,
        BD=tile.width,
        BU=tile.depth // activation.halves,
        **tile.options,
    )
    return y


@triton.jit(do_not_specialize=["threshold"])
def _narrow_forward_kernel(
    x: tl.tensor,
    w1: tl.tensor,
    b1: tl.tensor,
    w2: tl.tensor,
    b2: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    y: tl.tensor,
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
    HALVES: tl.constexpr,
    BM: tl.constexpr,
    BD: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    Z: tl.constexpr = UNITS * HALVES
    expert, first, count = locate_tile(counts, offsets, tl.program_id(0), E, BM)
    if count > 0:
        rows, used = tile_rows(first, count, BM)
        d, d_exist = block(0, D, BD)
        o, o_exist = block(0, OUT, BD)
        x_tile = load_tile(x, source_rows(choices, rows, K), None, d, d_exist, D, DTYPE)
        own_w1, own_w2 = expert_pointer(w1, expert, Z * D), expert_pointer(w2, expert, OUT * UNITS)
        total = tl.zeros([BM, BD], tl.float32)
        if seed is not None:
            key = tl.load(seed)
        for start in range(0, UNITS, BU):
            units, real = block(start, UNITS, BU)
            columns, exist = unit_columns(start, UNITS, BU, HALVES)
            up = load_tile(own_w1, columns, exist, d, d_exist, D, DTYPE)
            down = load_tile(own_w2, o, o_exist, units, real, UNITS, DTYPE)
            both = dot(x_tile, tl.trans(up), None, PRECISION)
            if b1 is not None:
                both += load_bias(b1, expert, columns, exist, Z)[None, :]
            z, values = split_halves(both, HALVES)
            hidden, _, _ = activate(z, values, ACTIVATION, DTYPE)
            if seed is not None:
                hidden *= dropout_factors(key, rows[:, None], units[None, :], threshold, scale)
            total = dot(narrow(hidden, DTYPE), tl.trans(down), total, PRECISION)
        if b2 is not None:
            total += load_bias(b2, expert, o, o_exist, OUT)[None, :]
        store_tile(y, rows, used, o, o_exist, OUT, total)
