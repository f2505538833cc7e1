"""Every tiling that is shipped, and the choices that follow from shapes and the card alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts.gpu.activations import Activation
from fusemoe_kernels.ops.experts.gpu.groups import Groups
from fusemoe_kernels.ops.experts.gpu.tables import Table, Weights
from fusemoe_kernels.runtime.triton_launch import ceil_div, tile_size

FEW_ROWS = 32  # an expert's share, up to which only the traffic of the weights counts
CAST_ROWS = 256  # an expert's share, from which a 16-bit copy of float32 weights pays
SMALL_PRODUCT = 2**30  # multiply-adds, up to which a launch costs more than a better kernel saves
SHORTEST_SLICE = 1024  # of an inner dimension that is split


class Tiling(NamedTuple):
    """A program makes `height` x `width` results, and sums `depth` terms at a step."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, which lets two programs share a multiprocessor

    @property
    def options(self) -> dict[str, Any]:
        return {"warps": self.warps, "stages": self.stages, "maxnreg": self.registers}


# Tilings go by job, and then by the kind of operands:
#   fast            16 bits on sm_90, whose products read operands from its large shared memory
#   portable        16 bits on any other card
#   float32         some are float32, and may be rounded as they are read
#   large float32   float32 products on sm_90: a larger tile uses each split number more often
#   odd             their widths rule out vector loads
#   large odd       the same in 16 bits on sm_90: a larger tile uses each slow load more often
_FEW_ROWS_PRODUCT = {
    "fast": Tiling(16, 64, 128, 4, 3),
    "float32": Tiling(16, 64, 64, 4, 3),
    "odd": Tiling(16, 64, 32, 4, 3),
}
_SQUARE = {
    "fast": Tiling(128, 128, 64, 8, 3, 128),
    "portable": Tiling(128, 128, 64, 8, 3),
    "float32": Tiling(64, 64, 32, 4, 3),
    "large float32": Tiling(128, 128, 32, 8, 3),
    "odd": Tiling(32, 64, 32, 4, 3),
    "large odd": Tiling(128, 128, 32, 8, 3),
}
GROUPED = {
    "product": _SQUARE,
    "hidden gradient": _SQUARE,
    "weight gradient": _SQUARE | {"float32": Tiling(128, 64, 32, 4, 3)},
}
# These replace them on sm_90 where a result is large, and no activation needs the registers.
GROUPED_BROAD = {
    "product": {"fast": Tiling(128, 256, 64, 8, 3), "float32": Tiling(128, 64, 32, 4, 3)},
    "weight gradient": {"fast": Tiling(256, 128, 64, 8, 3)},
}
GROUPED_FEW_ROWS = {
    "product": _FEW_ROWS_PRODUCT,
    "hidden gradient": _FEW_ROWS_PRODUCT,
    "weight gradient": {
        "fast": Tiling(64, 128, 16, 4, 1),
        "float32": Tiling(64, 128, 16, 4, 1),
        "odd": Tiling(32, 128, 16, 4, 1),
    },
}

# A narrow tiling serves tokens up to its width. Forward, a program takes `height` rows through
# `depth` hidden units at a step. Backward, it takes `height` hidden units through `depth` rows at a
# step. Here "float32" means float32 products, and "mixed" float32 operands rounded to 16 bits.
# Off sm_90, "portable KIND" replaces KIND. What has no tiling goes to the grouped products.
_MODEST = (Tiling(64, 64, 32, 4, 2), Tiling(64, 128, 32, 4, 2))
NARROW = {
    "forward": {
        "fast": (
            Tiling(128, 64, 64, 4, 2),
            Tiling(128, 128, 64, 8, 2, 128),
            Tiling(128, 256, 64, 8, 2),
        ),
        "portable": (
            Tiling(128, 64, 64, 4, 2),
            Tiling(128, 128, 64, 8, 2),
            Tiling(64, 256, 32, 4, 2),
        ),
        "mixed": (_MODEST[0], Tiling(128, 128, 64, 8, 2)),
        "portable mixed": _MODEST,
        "odd": _MODEST,
        "float32": (Tiling(32, 64, 32, 4, 2), Tiling(64, 128, 32, 4, 2)),
        "portable float32": (Tiling(32, 64, 32, 4, 2), Tiling(32, 128, 32, 4, 2)),
    },
    "backward": {
        "fast": (Tiling(64, 64, 64, 4, 5), Tiling(64, 128, 64, 4, 3), Tiling(64, 256, 128, 8, 1)),
        "portable": _MODEST[:1],
        "mixed": (Tiling(64, 64, 64, 4, 2), Tiling(64, 128, 128, 8, 1)),
        "portable mixed": _MODEST,
        "odd": _MODEST[:1],
        "float32": (Tiling(32, 64, 32, 4, 2),),
    },
    # A third weight gradient takes half as many registers again.
    "gated backward": {
        "fast": (Tiling(64, 64, 64, 4, 3), Tiling(64, 128, 128, 8, 1)),
        "mixed": (Tiling(64, 128, 128, 8, 1),),
        "portable mixed": (),
    },
}


def has_few_rows(groups: Groups) -> bool:
    return groups.rows <= FEW_ROWS * groups.experts


def is_small(groups: Groups, weight: Weights) -> bool:
    return groups.rows * weight.shape[-2] * weight.shape[-1] <= SMALL_PRODUCT


def is_large(groups: Groups, weight: Weights) -> bool:
    """Whether weights are read often enough to pay for a 16-bit copy, or for the largest tiles."""
    return groups.rows > CAST_ROWS * groups.experts and not is_small(groups, weight)


def grouped_tiling(
    job: str, groups: Groups, layer: Weights, *operands: Tensor | Table, broad: bool = False
) -> Tiling:
    """`layer` gives the product's size, and `operands` its kind. `broad` allows GROUPED_BROAD."""
    kind = _kind(groups, operands)
    if has_few_rows(groups):
        return GROUPED_FEW_ROWS[job]["fast" if kind == "portable" else kind]
    if groups.card.architecture == 90:
        split = groups.dtype == torch.float32 and groups.constants["PRECISION"] != "tf32"
        if split and kind == "float32" and is_large(groups, layer):
            kind = "large float32"
        if kind == "odd" and groups.dtype != torch.float32 and is_large(groups, layer):
            kind = "large odd"
        if broad and kind in GROUPED_BROAD[job]:
            return GROUPED_BROAD[job][kind]
    return GROUPED[job][kind]


def narrow_tiling(
    job: str, groups: Groups, activation: Activation, x: Tensor, w1: Weights, w2: Weights
) -> Tiling | None:
    """The tiling that keeps the hidden layer on chip, or None if grouped products do better."""
    if has_few_rows(groups) and w1.shape[1] > 2048:
        return None  # a forward program would stream a huge expert through one multiprocessor
    if job == "backward" and activation.gated:
        job = "gated backward"
    kind = _kind(groups, (x, w1, w2))
    if groups.dtype == torch.float32:
        if not is_small(groups, w1):
            return None
        kind = "float32"
    elif kind == "float32":
        kind = "mixed"
    if groups.card.architecture != 90 and f"portable {kind}" in NARROW[job]:
        kind = f"portable {kind}"
    width = max(x.shape[1], w2.shape[1])
    for tiling in NARROW[job].get(kind, ()):
        if width <= tiling.width:
            return tiling
    return None


def inner_splits(groups: Groups, tiling: Tiling, inner: int, outer: int) -> int:
    """How many programs share a product's inner dimension, so that no multiprocessor idles."""
    row_blocks = min(groups.rows, max(groups.experts, groups.rows // tiling.height))
    programs = max(row_blocks * ceil_div(outer, tiling.width), 1)
    enough = groups.card.processors * (8 if has_few_rows(groups) else 1)
    return min(tile_size(enough // programs, 1, 16), max(inner // SHORTEST_SLICE, 1))


def long_chunk_rows(groups: Groups, programs: int) -> int:
    """The most rows that one of a weight gradient's `programs` for each expert should sum.

    Cutting an expert's rows fills the card and evens out skewed routing, but each chunk costs a
    float32 copy of the weights. More than all rows means no cut.
    """
    processors, share = groups.card.processors, groups.rows // groups.experts
    # Uncut, one expert alone fills half of the card, or a third where all fill it twice over.
    enough = processors // (3 if programs * groups.experts >= 2 * processors else 2)
    if programs >= enough or groups.rows <= 1024 or share < 128:
        return groups.rows + 1
    chunks = max(2 * processors // (max(programs, 1) * groups.experts), 1)
    # Half a chunk of slack, so that an expert just above its share needs no further chunk.
    return max(2 * share // (2 * chunks - 1), 256)


def _kind(groups: Groups, operands: tuple[Tensor | Table, ...]) -> str:
    if any(operand.shape[-1] * operand.element_size() % 16 for operand in operands):
        return "odd"
    if any(operand.dtype == torch.float32 for operand in operands):
        return "float32"
    return "fast" if groups.card.architecture == 90 else "portable"
