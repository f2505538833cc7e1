"""The tile sizes. All fit the 99 KB of shared memory of sm_86."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate.gpu.kinds import ABSOLUTE, PRODUCT
from fusemoe_kernels.runtime.triton_launch import card, ceil_div, tile_size

_LONGEST_SPLIT = 1024  # columns in one float32 sum
_SHORTEST_SPLIT = 256
FEW_EXPERTS = 32  # beyond these, the logits' gradient gets a launch of its own


class Tile(NamedTuple):
    tokens: int
    experts: int
    columns: int
    stages: int = 1
    warps: int = 4
    resident: int = 2  # programs that the backward pass gives each processor

    def constants(self) -> dict[str, int]:
        sizes = {"BT": self.tokens, "BE": self.experts, "BD": self.columns}
        return sizes | {"stages": self.stages, "warps": self.warps}


def routers(x: Tensor) -> int:
    return len(x) if x.ndim == 3 else 1


def is_busy(x: Tensor, panels: int = 1) -> bool:
    """Whether large tiles, which do less work in all, still leave no processor idle."""
    return routers(x) * x.shape[-2] * panels >= 64 * card(x.device).processors


def row_tile(experts: int, elements: int) -> dict[str, int]:
    """A tile of about this many elements that holds all experts, at up to 8 for each thread."""
    columns = tile_size(experts, 2)
    rows = max(1, elements // columns)
    return {"BT": rows, "BE": columns, "warps": max(4, rows * columns // 256)}


def selection_tile(experts: int) -> dict[str, int]:
    """The choice reduces each row many times, which costs least within a single warp."""
    if FEW_EXPERTS < experts <= 512:
        return row_tile(experts, 256) | {"warps": 1}
    return row_tile(experts, 512)


def _has_exact_products(x: Tensor, centroids: Tensor) -> bool:
    return x.dtype == centroids.dtype != torch.float32


def uses_tensor_cores(x: Tensor, centroids: Tensor, term: str) -> bool:
    many = centroids.shape[-2] > 16
    return term != ABSOLUTE.value and (many or x.dtype != torch.float32)


def forward_tile(x: Tensor, centroids: Tensor, term: str) -> Tile:
    experts = centroids.shape[-2]
    busy = is_busy(x, ceil_div(experts, 64))
    if not uses_tensor_cores(x, centroids, term):
        panel = tile_size(experts, 2, 16)
        block = 64 if busy and panel <= 8 else 32  # more rows share each load of a centroid
        return Tile(block, panel, 128 // x.element_size(), 2)
    if not _has_exact_products(x, centroids):
        panel = tile_size(experts, 16, 64)
        if not busy or x.dtype == torch.float32:
            return Tile(64 if busy else 32, panel, 32, 2)
        return Tile(128, panel, 64, 2, 8) if panel == 64 else Tile(64, panel, 64, 2)
    panel = tile_size(experts, 8, 64)
    if busy and x.shape[-1] % 16:  # unaligned rows take a register for each element
        return Tile(64, panel, 32, 2)
    return Tile(64, panel, 64, 2) if busy else Tile(32, panel, 128)


def split_width(x: Tensor, centroids: Tensor, term: str, programs: int) -> int:
    """Wide rows are split so that the card has work, at the price of a second launch."""
    width = x.shape[-1]
    wanted = 2 * card(x.device).processors // programs if width > _LONGEST_SPLIT else 1
    share = max(ceil_div(width, max(wanted, 1)), _SHORTEST_SPLIT)
    # A long sum's rounding is far below that of 16-bit inputs, unless a subtraction magnifies it.
    if term != PRODUCT.value or not _has_exact_products(x, centroids):
        share = min(share, _LONGEST_SPLIT)
    return ceil_div(share, 64) * 64


def backward_tile(x: Tensor, centroids: Tensor, term: str) -> Tile:
    """Each tile of columns works out its tokens' factors again."""
    experts, width = centroids.shape[-2:]
    narrow = x.dtype != torch.float32
    if term == ABSOLUTE.value:
        return Tile(32, tile_size(experts, 8 if narrow else 16, 32), 64, resident=4)
    compact = x.dtype == centroids.dtype == torch.bfloat16  # each operand is a single piece
    panel = tile_size(experts, 8 if compact else 16, 64)
    if panel == 64 and not compact:
        return Tile(32, 64, 128, warps=8, resident=1)
    if (panel == 32 and not compact) or (panel < 32 and not is_busy(x)):
        return Tile(32, panel, 64, resident=4)
    columns = tile_size(width, 64, 256 if panel == 8 and width % 16 == 0 else 128)
    return Tile(16 if panel == 64 else 32, panel, columns, resident=4 if columns == 64 else 2)


def stores_factors(centroids: Tensor, term: str) -> bool:
    return term == PRODUCT.value and centroids.shape[-2] > FEW_EXPERTS


def linear_tiles(x: Tensor, centroids: Tensor) -> tuple[Tile, Tile]:
    """For the gradients of x and of the centroids, from stored factors."""
    if x.dtype == torch.float32:
        return Tile(64, 32, 128, 2), Tile(32, 64, 128, 2)
    panel = tile_size(centroids.shape[-2], 64, 128)
    return Tile(128, 32, 128, 3, 8), Tile(32, panel, 128, 3, panel // 16)
