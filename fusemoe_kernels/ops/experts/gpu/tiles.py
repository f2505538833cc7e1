"""Every tile that is shipped, and the choices that follow from shapes and the card alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.groups import Groups
from fusemoe_kernels.ops.experts.kernels import NARROW_WIDTH
from fusemoe_kernels.runtime.triton_launch import ceil_div, tile_size

FEW_ROWS = 32  # an expert's share, up to which only the traffic of the weights counts
SMALL_PRODUCT = 2**30  # multiply-adds, up to which a launch costs more than a better kernel saves
_ROOMY_BYTES = 160 * 1024  # the shared memory that the largest tiles need


class Tile(NamedTuple):
    """A program makes `height` x `width` results, and sums `depth` terms at a step."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int


# "fast" is for aligned 16-bit operands; "plain" is for float32 operands, whatever they are rounded
# to, and for odd widths. A "tight" entry replaces "fast" on cards with little shared memory.
GROUPED = {
    "product": {
        "few": Tile(16, 64, 128, 4, 3),
        "few plain": Tile(16, 64, 64, 4, 3),
        "fast": Tile(128, 128, 64, 8, 3),
        "plain": Tile(64, 64, 32, 4, 3),
    },
    "broad product": {
        "few": Tile(16, 64, 128, 4, 3),
        "few plain": Tile(16, 64, 64, 4, 3),
        "fast": Tile(128, 256, 64, 8, 3),
        "tight": Tile(128, 128, 64, 8, 3),
        "plain": Tile(128, 64, 32, 4, 3),
    },
    "hidden gradient": {
        "few": Tile(16, 64, 128, 4, 3),
        "few plain": Tile(16, 64, 64, 4, 3),
        "fast": Tile(64, 128, 64, 4, 3),
        "plain": Tile(64, 64, 32, 4, 3),
    },
    "weight gradient": {
        "few": Tile(64, 128, 16, 4, 1),
        "few plain": Tile(32, 128, 16, 4, 1),
        "fast": Tile(128, 128, 64, 8, 5),
        "tight": Tile(128, 128, 32, 8, 5),
        "plain": Tile(128, 64, 32, 4, 3),
    },
}

# By the width that tokens are padded to. Forward, a program takes `height` rows through `depth`
# hidden units at a step. Backward, it takes `height` hidden units through `depth` rows at a step.
NARROW = {
    "forward": {
        "fast": {
            64: Tile(128, 64, 64, 4, 2),
            128: Tile(128, 128, 64, 4, 2),
            256: Tile(128, 256, 64, 8, 2),
        },
        "tight": {
            64: Tile(128, 64, 64, 4, 2),
            128: Tile(128, 128, 64, 8, 2),
            256: Tile(64, 256, 32, 4, 2),
        },
        "plain": {64: Tile(64, 64, 32, 4, 2), 128: Tile(64, 128, 32, 4, 2)},
        "float32": {64: Tile(32, 64, 32, 4, 2), 128: Tile(32, 128, 32, 4, 2)},
    },
    "backward": {
        "fast": {64: Tile(64, 64, 64, 4, 3), 128: Tile(64, 128, 32, 4, 3)},
        "plain": {64: Tile(64, 64, 32, 4, 2), 128: Tile(64, 128, 32, 4, 2)},
    },
}


def has_few_rows(groups: Groups) -> bool:
    return groups.rows <= FEW_ROWS * groups.experts


def is_small(groups: Groups, weight: Tensor) -> bool:
    return groups.rows * weight.shape[1] * weight.shape[2] <= SMALL_PRODUCT


def worth_casting(groups: Groups, weight: Tensor) -> bool:
    """Whether a 16-bit copy of float32 operands is read often enough to pay for itself."""
    return groups.rows > 4 * FEW_ROWS * groups.experts and not is_small(groups, weight)


def grouped_tile(job: str, groups: Groups, *operands: Tensor) -> Tile:
    tiles, kind = GROUPED[job], _kind(groups, operands)
    if has_few_rows(groups):
        return tiles["few plain" if kind == "plain" else "few"]
    return tiles.get(kind, tiles["fast"])


def narrow_tile(job: str, groups: Groups, x: Tensor, w1: Tensor, w2: Tensor) -> Tile | None:
    """The tile that keeps the hidden layer on chip, or None if grouped products do better."""
    width = tile_size(max(x.shape[1], w2.shape[1]), 64)
    # With few rows, a forward program would stream a huge expert through one multiprocessor.
    if width > NARROW_WIDTH or (has_few_rows(groups) and w1.shape[1] > 2048):
        return None
    tiles, kind = NARROW[job], _kind(groups, (x, w1, w2))
    if groups.dtype == torch.float32:
        return tiles.get("float32", {}).get(width) if is_small(groups, w1) else None
    return tiles.get(kind, tiles["fast"]).get(width)


def inner_splits(groups: Groups, tile: Tile, inner: int, outer: int) -> int:
    """How many programs share a product's inner dimension, so that no multiprocessor idles."""
    row_tiles = min(groups.rows, max(groups.experts, groups.rows // tile.height))
    programs = max(row_tiles * ceil_div(outer, tile.width), 1)
    enough = groups.card.processors * (8 if has_few_rows(groups) else 1)
    return min(tile_size(enough // programs, 1, 16), max(inner // 1024, 1))


def stretch_span(groups: Groups, programs: int) -> int:
    """The most rows that one of a weight gradient's `programs` for each expert should sum.

    Cutting an expert's rows fills the card and evens out skewed routing, but each piece costs a
    float32 copy of the weights. More than all rows means no cut.
    """
    processors, share = groups.card.processors, groups.rows // groups.experts
    if programs >= processors // 2 or groups.rows <= 1024 or share < 128:
        return groups.rows + 1
    pieces = max(2 * processors // (max(programs, 1) * groups.experts), 1)
    # Half a piece of slack, so that an expert just above its share needs no further piece.
    return max(2 * share // (2 * pieces - 1), 256)


def _kind(groups: Groups, operands: tuple[Tensor, ...]) -> str:
    for operand in operands:
        if operand.element_size() > 2 or operand.shape[-1] % 8:
            return "plain"
    return "fast" if groups.card.shared_bytes >= _ROOMY_BYTES else "tight"
