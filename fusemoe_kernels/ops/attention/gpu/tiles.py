"""The attention's tile sizes, and how the work is shared out among programs."""

import functools
from typing import NamedTuple

from fusemoe_kernels.ops.attention.layout import CHUNK, QUERY_GROUP
from fusemoe_kernels.runtime.triton_launch import Card, tile_size

MOST_SPLITS = 32  # of the queries and of the keys; each split is a float32 copy of a gradient
LEAST_SPLIT_KEYS = 256  # of one split in the forward pass
_SM90_BYTES = 227 * 1024


class Tile(NamedTuple):
    queries: int
    keys: int
    channels: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most for each thread, so that more programs run at once
    rows_per_key: int = 1  # in the cell kernel's backward


class Tiles(NamedTuple):
    head_dim: int
    tensor_forward: Tile
    tensor_backward: Tile
    cell_forward: Tile
    cell_backward: Tile  # its channels are those of one part
    programs: int  # that the backward pass should have at least


# For the cell kernel's forward in a small call. With 4 queries in each warp, a step is shorter.
SMALL_CELL_FORWARD = Tile(16, CHUNK, 32, warps=4)
TENSOR_MERGE = Tile(QUERY_GROUP, 0, 16)  # narrow, since such a call has few programs


def length_class(keys: int) -> str:
    """Only so much of a length may choose tiles, since each choice costs a compile."""
    return "short" if keys <= 8 else "long" if keys > 512 else "middling"


@functools.cache
def choose_tiles(
    card: Card,
    pieces: int,
    head_dim: int,
    channels: int,
    dropout: bool,
    length: str,
    for_value: bool,
) -> Tiles:
    """`pieces` is layout.piece_count of the inputs' dtype."""
    # Other cards hold all factors in registers, and have less shared memory.
    roomy = card.architecture == 90 and card.shared_bytes >= _SM90_BYTES
    columns = tile_size(head_dim, 16, 128)
    tile_channels = tile_size(channels, 16, 128 if roomy or pieces == 1 else 64)
    # The bfloat16 numbers that one key, or one query, brings to the products.
    row = pieces * (columns + tile_channels)

    stages = 2 if length == "long" and row <= 128 else 1
    keys = 16 if length == "short" else 64 if stages == 2 or (roomy and row > 128) else 32
    # With 168 registers three programs fit a processor, and the narrowest heads do not spill.
    narrow_head = roomy and stages == 2 and pieces * columns == 16 and not for_value
    registers = 168 if narrow_head else None
    forward = Tile(QUERY_GROUP, keys, tile_channels, stages=stages, registers=registers)
    if roomy and row > 512 and for_value:
        backward = Tile(32, 32, tile_channels)
    elif roomy:
        keys = 16 if row > 512 or length == "short" else 32 if row > 256 else 64
        backward = Tile(64, keys, tile_channels, stages=stages, registers=registers)
    else:
        keys = 16 if row > 384 or length == "short" else 32 if row > 256 else 64
        backward = Tile(64 if row <= 128 else 32, keys, tile_channels, stages=stages)

    # In the cell kernels, a warp has 32 channels or keys in its lanes and 16 queries in registers.
    # Warps that share a wide head's keys read and split them only once.
    warps = 1 if pieces * columns <= 64 else 4 if roomy or pieces * columns <= 128 else 2
    cell_forward = Tile(16 * warps, CHUNK, 32, warps)
    if not dropout:
        cell_backward = Tile(16, 64 if warps == 1 else 32, tile_channels, max(warps, 2))
    elif length == "short":
        cell_backward = Tile(16 * warps, 8, CHUNK, warps, rows_per_key=4)
    else:
        cell_backward = Tile(16 * warps, 32, 2 * CHUNK, warps)

    # More splits fill the card better, but each is another part to write and to sum.
    programs = (16 if warps == 1 else 8 // warps) if dropout else 4 if length == "long" else 1
    return Tiles(
        columns, forward, backward, cell_forward, cell_backward, programs * card.processors
    )


def forward_splits(card: Card, warps: int, keys: int) -> int:
    """Into how many splits to cut the keys of a forward pass that has this many warps without."""
    splits = min(8 * card.processors // warps, keys // LEAST_SPLIT_KEYS, MOST_SPLITS)
    return splits if splits >= 4 else 1  # fewer would not pay for the launch that merges them


def split_work(programs: int, query_tiles: int, key_tiles: int, wanted: int) -> tuple[int, int]:
    """Into how many splits the backward pass cuts queries and keys, to have `wanted` programs."""
    query_splits = key_splits = 1
    while programs * query_splits * key_splits < wanted:
        more_queries = query_splits < min(query_tiles, MOST_SPLITS)
        more_keys = key_splits < min(key_tiles, MOST_SPLITS)
        if more_queries and not (more_keys and key_splits < query_splits):
            query_splits = min(2 * query_splits, query_tiles)
        elif more_keys:
            key_splits = min(2 * key_splits, key_tiles)
        else:
            break
    return query_splits, key_splits
