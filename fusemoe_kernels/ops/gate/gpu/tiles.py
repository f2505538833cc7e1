"""The tile sizes. All fit the 99 KB of shared memory of sm_86."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate.gpu.kinds import ABSOLUTE, PRODUCT
from fusemoe_kernels.runtime.triton_launch import card, ceil_div, tile_size

_LONGEST_SPLIT = 1024  # columns in one float32 sum
_SHORTEST_SPLIT = 256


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


def is_busy(x: Tensor) -> bool:
    """Whether large tiles, which do less work in all, still leave no processor idle."""
    return routers(x) * x.shape[-2] >= 64 * card(x.device).processors


def row_tile(experts: int, elements: int) -> dict[str, int]:
    """A tile of about this many elements that holds all experts, at up to 8 for each thread."""
    columns = tile_size(experts, 2)
    rows = max(1, elements // columns)
    return {"BT": rows, "BE": columns, "warps": max(4, rows * columns // 256)}


def _has_exact_products(x: Tensor, centroids: Tensor) -> bool:
    return x.dtype == centroids.dtype != torch.float32


def uses_tensor_cores(x: Tensor, centroids: Tensor, term: str) -> bool:
    many = centroids.shape[-2] > 16
    return term != ABSOLUTE.value and (many or _has_exact_products(x, centroids))


def forward_tile(x: Tensor, centroids: Tensor, term: str) -> Tile:
    experts, busy = centroids.shape[-2], is_busy(x)
    if not uses_tensor_cores(x, centroids, term):
        panel = tile_size(experts, 2, 16)
        block = 64 if busy and panel <= 8 else 32  # more rows share each load of a centroid
        return Tile(block, panel, 128 // x.element_size(), 2)
    if not _has_exact_products(x, centroids):
        return Tile(32, tile_size(experts, 16, 64), 32, 2)
    panel = tile_size(experts, 8, 64)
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
    narrow, by_pairs = torch.float32 not in (x.dtype, centroids.dtype), term == ABSOLUTE.value
    compact = x.dtype == centroids.dtype == torch.bfloat16 and not by_pairs  # no tf32 copies
    panel = tile_size(centroids.shape[-2], 8 if narrow else 16, 64 if compact else 32)
    if by_pairs or (panel == 32 and not compact) or (panel < 32 and not is_busy(x)):
        return Tile(32, panel, 64, resident=4)
    columns = tile_size(x.shape[-1], 64, 256 if compact and panel == 8 else 128)
    return Tile(16 if panel == 64 else 32, panel, columns, resident=4 if columns == 64 else 2)
