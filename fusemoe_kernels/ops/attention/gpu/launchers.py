"""The attention operators of operators.py on Triton: which kernels run, their grids and scratch.

Under dropout the cell kernels do everything. Otherwise the tensor-core kernels run first. If the
mask has channels, the cell kernels then redo those that were flagged as underflowing, and their
other programs leave at once. So the host never has to know what the data held.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.attention.gpu import means
from fusemoe_kernels.ops.attention.gpu.cell_backward import cell_backward_kernel
from fusemoe_kernels.ops.attention.gpu.cell_forward import cell_forward_kernel, cell_merge_kernel
from fusemoe_kernels.ops.attention.gpu.embedding import embed_series, embed_series_backward
from fusemoe_kernels.ops.attention.gpu.masks import mask_kind
from fusemoe_kernels.ops.attention.gpu.pack import pack_kernel
from fusemoe_kernels.ops.attention.gpu.parts import sum_parts_kernel
from fusemoe_kernels.ops.attention.gpu.tensor_backward import tensor_backward_kernel
from fusemoe_kernels.ops.attention.gpu.tensor_forward import (
    tensor_forward_kernel,
    tensor_merge_kernel,
)
from fusemoe_kernels.ops.attention.gpu.tiles import (
    SMALL_CELL_FORWARD,
    TENSOR_MERGE,
    Tile,
    choose_tiles,
    forward_splits,
    length_class,
    split_work,
)
from fusemoe_kernels.ops.attention.layout import CHUNK, padded, piece_count
from fusemoe_kernels.runtime.dropout import keep_scale, keep_threshold
from fusemoe_kernels.runtime.triton_launch import card, ceil_div, launch, tile_size
from fusemoe_kernels.runtime.triton_parts import add_parts

__all__ = ["attend", "attend_backward", "embed_series", "embed_series_backward"]

SMALL_OUTPUT = 1024  # numbers for each sample
SMALL_WORK = 8  # chunks of keys for each processor, over all samples and heads
SUM_ELEMENTS = 2048  # that a program of the last sum reads at a time
SUM_WARPS = 2
PACK_WARPS = 4


class _Call:
    """The sizes of one call, and its kernels' arguments by name."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        scale: float,
        dropout_p: float,
        for_value: bool,
        **tensors: Tensor | None,
    ) -> None:
        self.batch, self.keys, self.channels = value.shape
        _, self.heads, self.queries, self.head_dim = query.shape
        self.card, self.mask, pieces = card(value.device), mask_kind(mask), piece_count(value.dtype)
        self.on_tensor_cores, self.on_cells = seed is None, seed is not None or self.mask == "cells"

        # Compiling H and C in saves a third of the instructions. Small calls take less time than
        # their launches, so they share one set of compiled kernels instead.
        chunks = self.batch * self.heads * ceil_div(self.keys, CHUNK)
        self.small = (
            self.heads * self.queries * self.channels < SMALL_OUTPUT
            and chunks <= SMALL_WORK * self.card.processors
        )
        compiled_in = {"heads": tl.constexpr(self.heads), "channels": tl.constexpr(self.channels)}
        self.constant_sizes = {} if self.small else compiled_in
        # Without dropout the cell kernels seldom have work, so all sizes share theirs too.
        self.cell_sizes = {} if self.on_tensor_cores else self.constant_sizes
        self.length = "middling" if self.small else length_class(self.keys)
        self.tiles = choose_tiles(
            self.card,
            pieces,
            self.head_dim,
            64 if self.small else self.channels,
            seed is not None,
            self.length,
            for_value,
        )

        query, key = _with_dense_rows(query), _with_dense_rows(key)
        strides = _strides("query", query) | _strides("key", key)
        unit = 1 if self.head_dim % 8 or any(stride % 8 for stride in strides.values()) else 8
        self.arguments: dict[str, Any] = {
            **tensors,
            **{name: stride // unit for name, stride in strides.items()},
            "query": query,
            "key": key,
            "value": value,
            "mask": mask,
            "seed": seed,
            "value_batch_stride": value.stride(0),
            "value_row_stride": value.stride(1),
            "value_column_stride": value.stride(2),
            "batch": self.batch,
            "heads": self.heads,
            "queries": self.queries,
            "keys": self.keys,
            "channels": self.channels,
            "scale": scale,
            "threshold": keep_threshold(dropout_p),
            "kept_scale": keep_scale(dropout_p),
            "D": self.head_dim,
            "UNIT": unit,
            "PIECES": pieces,
            "MASK": self.mask,
            "PER_CHANNEL": self.on_cells,
            "BD": self.tiles.head_dim,
        }

    def launch(
        self,
        kernel: triton.JITFunction,
        programs: int,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        **own: Any,
    ) -> None:
        """Each of the kernel's parameters gets the argument of its name. `own` ones come first."""
        arguments = self.arguments | own
        in_order = [arguments[name] for name in kernel.arg_names]
        launch(kernel, programs, *in_order, warps=warps, stages=stages, maxnreg=registers)

    def launch_tiled(
        self, kernel: triton.JITFunction, programs: int, tile: Tile, **own: Any
    ) -> None:
        sizes = {"BQ": tile.queries, "BK": tile.keys, "BC": tile.channels}
        self.launch(kernel, programs, tile.warps, tile.stages, tile.registers, **sizes, **own)

    def output_tiles(self, tile: Tile) -> int:
        """How many tiles of this size the output has."""
        per_head = ceil_div(self.queries, tile.queries) * ceil_div(self.channels, tile.channels)
        return self.batch * self.heads * per_head


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    dropout_p: float,
    mean: bool,
    out: Tensor,
    packed: Tensor,
    summary: Tensor,
    stats: Tensor,
    maxima: Tensor,
) -> None:
    if out.numel() == 0 or value.numel() == 0:
        out.zero_()
        return
    call = _Call(
        query, key, value, mask, seed, scale, dropout_p, for_value=False,
        out=out, packed=packed if seed is None else None, summary=summary, stats=stats,
        maxima=maxima,
    )  # fmt: skip
    channel_tiles = 1 if call.mask == "cells" else ceil_div(call.channels, CHUNK)
    programs = call.batch * ceil_div(call.keys, CHUNK) * channel_tiles
    columns = CHUNK if call.small else tile_size(call.channels, 16, CHUNK)
    call.launch(pack_kernel, programs, PACK_WARPS, BC=columns, **call.constant_sizes)
    if call.on_tensor_cores:
        tile, sizes = call.tiles.tensor_forward, call.constant_sizes
        _forward(call, tensor_forward_kernel, tile, tensor_merge_kernel, TENSOR_MERGE, sizes)
    if call.on_cells:
        tile = call.tiles.cell_forward
        few = call.output_tiles(SMALL_CELL_FORWARD) < 4 * call.card.processors
        if seed is not None and (call.small or (few and call.length != "short")):
            tile = SMALL_CELL_FORWARD
        _forward(call, cell_forward_kernel, tile, cell_merge_kernel, tile, call.cell_sizes)
    if mean and mask is not None:
        programs = call.batch * ceil_div(call.channels, means.BC.value)
        if seed is not None:
            programs *= call.heads * ceil_div(call.queries, means.BQ.value)
        call.launch(means.mean_forward_kernel, programs)


def _forward(
    call: _Call,
    kernel: triton.JITFunction,
    tile: Tile,
    merge_kernel: triton.JITFunction,
    merge_tile: Tile,
    sizes: dict[str, Any],
) -> None:
    """Launch a forward kernel, and if it splits the keys, the kernel that merges the splits."""
    programs, sums = call.output_tiles(tile), None
    splits = forward_splits(call.card, programs * tile.warps, call.keys)
    if splits > 1:
        rows = call.batch * call.heads * call.queries
        sums = call.arguments["maxima"].new_empty(rows, splits, 3, padded(call.channels))
    own = sizes | {"split_sums": sums, "key_splits": splits}
    call.launch_tiled(kernel, programs * splits, tile, **own)
    if splits > 1:
        call.launch_tiled(merge_kernel, call.output_tiles(merge_tile), merge_tile, **own)


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    packed: Tensor,
    summary: Tensor,
    stats: Tensor,
    maxima: Tensor,
    scale: float,
    dropout_p: float,
    mean: bool,
    for_query: bool,
    for_key: bool,
    for_value: bool,
    query_grad: Tensor,
    key_grad: Tensor,
    value_grad: Tensor,
) -> None:
    if grad.numel() == 0 or value.numel() == 0:
        for out in (query_grad, key_grad, value_grad):
            out.zero_()
        return
    call = _Call(
        query, key, value, mask, seed, scale, dropout_p, for_value,
        grad=grad, packed=packed, summary=summary, stats=stats, maxima=maxima,
    )  # fmt: skip
    # The kernel that runs first decides on the splits and the parts.
    lead = call.tiles.tensor_backward if call.on_tensor_cores else call.tiles.cell_backward
    heads, channel_tiles = call.batch * call.heads, ceil_div(call.channels, lead.channels)
    unsplit = heads * channel_tiles * max(ceil_div(call.head_dim, call.tiles.head_dim), 1)
    query_tiles, key_tiles = ceil_div(call.queries, lead.queries), ceil_div(call.keys, lead.keys)
    query_splits, key_splits = split_work(unsplit, query_tiles, key_tiles, call.tiles.programs)
    programs = unsplit * query_splits * key_splits

    # Parts that are written once, and not added to tile after tile, need no more digits than the
    # gradient. If the keys' gradient has only one such part, that is the gradient itself.
    written_once = call.on_tensor_cores and query_splits == query_tiles
    like = packed if written_once and value.dtype == torch.bfloat16 else maxima
    query_parts = like.new_empty(key_splits * channel_tiles, heads, call.queries, call.head_dim)
    whole_key_grad = (
        call.on_tensor_cores
        and for_key
        and query_tiles == channel_tiles == 1
        and len(key_grad) == call.batch
        and key_grad.is_contiguous()
    )
    if whole_key_grad:
        key_parts = key_grad
    else:
        key_parts = like.new_empty(query_splits * channel_tiles, heads, call.keys, call.head_dim)
    value_parts = maxima.new_zeros(query_splits * call.heads, value.numel()) if for_value else None
    call.arguments.update(
        query_parts=query_parts,
        key_parts=key_parts,
        value_parts=value_parts,
        query_splits=query_splits,
        key_splits=key_splits,
        WHOLE_KEY_GRAD=whole_key_grad,
    )

    if call.on_tensor_cores:
        call.launch_tiled(tensor_backward_kernel, programs, lead, **call.constant_sizes)
    if call.on_cells:
        tile, part_channels = call.tiles.cell_backward, min(lead.channels, call.channels)
        call.launch_tiled(
            cell_backward_kernel,
            programs,
            tile,
            tables=maxima.new_empty(
                programs, ceil_div(part_channels, CHUNK), 3 * CHUNK * tile.queries
            ),
            part_channels=part_channels,
            ROWS_PER_KEY=tile.rows_per_key,
            **call.cell_sizes,
        )

    of_query = _plan_sum(call, query_parts, query_grad, for_query)
    of_key = _plan_sum(call, key_parts, key_grad, for_key and not whole_key_grad)
    call.launch(
        sum_parts_kernel,
        of_query.programs + of_key.programs,
        SUM_WARPS,
        query_grad=query_grad,
        key_grad=key_grad,
        query_head_stride=of_query.head_stride,
        query_row_stride=of_query.row_stride,
        key_head_stride=of_key.head_stride,
        key_row_stride=of_key.row_stride,
        query_terms=of_query.terms,
        key_terms=of_key.terms,
        query_programs=of_query.programs,
        SHARED_QUERY=of_query.shared,
        SHARED_KEY=of_key.shared,
        ELEMENTS=SUM_ELEMENTS,
        QUERY_ROWS=of_query.rows,
        KEY_ROWS=of_key.rows,
        BD=_sum_columns(call),
    )
    if value_parts is not None:
        add_parts(value_parts, value_grad)
        if mean and mask is not None:
            tiles = ceil_div(call.keys, means.BK.value) * ceil_div(call.channels, means.BC.value)
            call.launch(means.mean_backward_kernel, call.batch * tiles, value_grad=value_grad)


class _Sum(NamedTuple):
    """One gradient's share of sum_parts_kernel. The defaults are for one that needs no sum."""

    programs: int = 0
    rows: int = 1  # of one program
    terms: int = 0
    shared: bool = False  # by the samples, each of which then adds its own terms
    head_stride: int = 0
    row_stride: int = 0


def _plan_sum(call: _Call, parts: Tensor, grad: Tensor, wanted: bool) -> _Sum:
    if not wanted or grad.numel() == 0:
        return _Sum()
    samples, heads, length, head_dim = grad.shape
    shared, columns = samples == 1, _sum_columns(call)
    # A program that has many terms to read, or whose head has few rows, takes fewer rows.
    rows = (64 if shared or call.length == "short" else SUM_ELEMENTS) // columns
    return _Sum(
        programs=samples * heads * ceil_div(length, rows) * ceil_div(head_dim, columns),
        rows=rows,
        terms=len(parts) * (call.batch if shared else 1),
        shared=shared,
        head_stride=grad.stride(1) // head_dim,
        row_stride=grad.stride(2) // head_dim,
    )


def _sum_columns(call: _Call) -> int:
    return tile_size(call.head_dim, 4, 64)


def _with_dense_rows(heads: Tensor) -> Tensor:
    return heads if heads.stride(3) == 1 else heads.contiguous()


def _strides(name: str, heads: Tensor) -> dict[str, int]:
    """By their names in the kernels. An axis of size 1 has stride 0, which is what shares it."""
    axes = zip(("batch", "head", "row"), heads.stride(), heads.shape, strict=False)
    return {f"{name}_{axis}_stride": stride * (size > 1) for axis, stride, size in axes}
