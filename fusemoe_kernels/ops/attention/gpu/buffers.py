"""Finding one's place in the attention's tensors, and in the buffers that layout.py describes."""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention import layout

CHUNK = tl.constexpr(layout.CHUNK)
QUERY_GROUP = tl.constexpr(layout.QUERY_GROUP)

# These arguments change from call to call or from modality to modality, and cause no compile.
VARYING = (
    *("query_batch_stride", "query_head_stride", "query_row_stride"),
    *("key_batch_stride", "key_head_stride", "key_row_stride"),
    *("value_batch_stride", "value_row_stride"),
    *("batch", "heads", "queries", "keys", "channels", "query_splits", "key_splits", "threshold"),
)


@triton.jit
def unravel(index: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Take the fastest axis off a flat index: the rest, and the place along that axis."""
    return index // count, index % count


@triton.jit
def padded(size: tl.tensor) -> tl.tensor:
    return (size + 15) // 16 * 16


@triton.jit
def head_start(
    tensor: tl.tensor,  # [B or 1, H, Lq or Lk, D]
    b: tl.tensor,
    h: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """Strides come in units of UNIT elements, which tells the compiler how rows are aligned."""
    return tensor + (b.to(tl.int64) * batch_stride + h.to(tl.int64) * head_stride) * UNIT


@triton.jit
def rows_at(start: tl.tensor, rows: tl.tensor, stride: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Pointers to these rows, with 64-bit offsets."""
    return start + tl.cast(rows, tl.int64) * stride * UNIT


@triton.jit
def load_tile(
    rows: tl.tensor,  # [M], pointers
    wanted: tl.tensor,  # [M]
    columns: tl.tensor,  # [N]
    width: tl.tensor,
) -> tl.tensor:
    """[M, N], with 0 in the rows that are not wanted and in the columns from `width` on."""
    inside = wanted[:, None] & (columns < width)[None, :]
    return tl.load(rows[:, None] + columns[None, :], inside, 0)


@triton.jit
def load_planes(
    rows: tl.tensor, wanted: tl.tensor, columns: tl.tensor, width: tl.tensor, PLANES: tl.constexpr
) -> tl.tuple:
    """The same tile from each of the planes that lie side by side in the rows of `packed`."""
    planes = (load_tile(rows, wanted, columns, width),)
    for i in tl.static_range(1, PLANES):
        planes += (load_tile(rows + i * width, wanted, columns, width),)  # type: ignore[assignment]
    return planes


@triton.jit
def output_rows(
    tensor: tl.tensor,  # [B, Lq, H, C]
    b: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """Pointers to the rows of queries i."""
    return (
        tensor
        + (b.to(tl.int64) * queries * heads + h) * channels
        + i.to(tl.int64) * heads * channels
    )


@triton.jit
def summary_of(
    summary: tl.tensor, b: tl.tensor, keys: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to one sample's biases, ends, channel_bits and key_bits."""
    chunks, words = tl.cdiv(keys, CHUNK).to(tl.int64), (width + CHUNK - 1) // CHUNK
    start = summary + b * chunks * (CHUNK // 2 + 8 + width + words * CHUNK)
    ends = start + chunks * (CHUNK // 2)
    channel_bits = ends + chunks * 8
    return start.to(tl.pointer_type(tl.float32)), ends, channel_bits, channel_bits + chunks * width


@triton.jit
def live_length(ends: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The number of keys up to the last live one. The padding after it is skipped."""
    chunks, found = tl.cdiv(keys, CHUNK), tl.zeros([32], tl.int32)
    for first in tl.range(0, chunks, 32, num_stages=1):
        chunk = first + tl.arange(0, 32)
        found = tl.maximum(found, tl.load(ends + chunk, chunk < chunks, 0).to(tl.int32))
    return tl.max(found)


@triton.jit
def load_biases(biases: tl.tensor, j: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Those of a tile of keys j that starts before `length`. A chunk's are always all there."""
    if j.shape[0] <= CHUNK:
        found = tl.load(biases + j)
    else:
        found = tl.load(biases + j, j < padded(length), -float("inf"))
    return found


@triton.jit
def any_underflow(ends: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """A pointer to the sample's one flag, which lets most programs of the cell kernels leave."""
    return ends + tl.cdiv(keys, CHUNK)


@triton.jit
def stats_rows(
    stats: tl.tensor,
    head: tl.tensor,  # b * H + h
    i: tl.tensor,
    queries: tl.tensor,
    width: tl.tensor,
    PER_CHANNEL: tl.constexpr,
) -> tl.tensor:
    """Pointers to the averages of queries i. Their inverse denominators follow `width` later."""
    stride = width + (width if PER_CHANNEL else 16)
    return rows_at(stats + head.to(tl.int64) * queries * stride, i, stride, 1)


@triton.jit
def maxima_of(
    maxima: tl.tensor,
    head: tl.tensor,  # b * H + h
    queries: tl.tensor,
    width: tl.tensor,
    PER_CHANNEL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to one head's row_maxima, underflow_flags and channel_maxima."""
    rows, groups = padded(queries).to(tl.int64), tl.cdiv(queries, QUERY_GROUP).to(tl.int64)
    start = maxima + head * (rows + ((groups + rows) * width if PER_CHANNEL else 0))
    return start, start + rows, start + rows + groups * width
