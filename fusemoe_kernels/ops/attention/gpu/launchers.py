"""The attention operators of operators.py on Triton: which kernels run, their grids and scratch.

Under dropout the cell kernels do everything. Otherwise the tensor-core kernels run first. If the
mask has channels, the cell kernels then take those that were flagged as faint, and their other
programs leave at once. So the host never has to know what the data held.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.ops.attention.gpu import means
from fusemoe_kernels.ops.attention.gpu.cell_backward import cell_backward_kernel
from fusemoe_kernels.ops.attention.gpu.cell_forward import cell_forward_kernel
from fusemoe_kernels.ops.attention.gpu.embedding import embed_series, embed_series_backward
from fusemoe_kernels.ops.attention.gpu.masks import mask_kind
from fusemoe_kernels.ops.attention.gpu.pack import pack_kernel
from fusemoe_kernels.ops.attention.gpu.parts import ELEMENTS, sum_parts_kernel
from fusemoe_kernels.ops.attention.gpu.tensor_backward import tensor_backward_kernel
from fusemoe_kernels.ops.attention.gpu.tensor_forward import tensor_forward_kernel
from fusemoe_kernels.ops.attention.gpu.tiles import (
    FEW_WALKS,
    Tile,
    choose_tiles,
    length_class,
    split_work,
)
from fusemoe_kernels.ops.attention.layout import CHUNK, piece_count
from fusemoe_kernels.runtime.dropout import keep_scale, keep_threshold
from fusemoe_kernels.runtime.triton_launch import card, ceil_div, launch, tile_size
from fusemoe_kernels.runtime.triton_parts import add_parts

__all__ = ["attend", "attend_backward", "embed_series", "embed_series_backward"]

SMALL_OUTPUT = 1024  # numbers for each sample


class _Call:
    """The sizes of one call, and the arguments that its kernels share."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        summary: Tensor,
        stats: Tensor,
        peaks: Tensor,
        scale: float,
        dropout_p: float,
        for_value: bool = False,
    ) -> None:
        self.batch, self.keys, self.channels = value.shape
        _, self.heads, self.queries, self.head_dim = query.shape
        self.card, self.mask = card(value.device), mask_kind(mask)
        self.pieces = piece_count(value.dtype)
        self.on_tensor_cores, self.on_cells = seed is None, seed is not None or self.mask == "cells"
        # Constant sizes save a third of the instructions. Small series, whose time is the host's,
        # share one set of compiled kernels instead.
        small = self.heads * self.queries * self.channels < SMALL_OUTPUT
        self.length = "middling" if small else length_class(self.keys)
        self.fixed = int if small else tl.constexpr
        self.tiles = choose_tiles(
            self.card,
            self.pieces,
            self.head_dim,
            64 if small else self.channels,
            seed is not None,
            self.length,
            for_value,
        )

        query, key = _with_dense_rows(query), _with_dense_rows(key)
        strides = (*_strides(query), *_strides(key))
        unit = 1 if self.head_dim % 8 or any(stride % 8 for stride in strides) else 8
        self._arguments = query, key, stats, peaks, *[stride // unit for stride in strides]
        self.small, self._scale = small, scale
        self._constants = {
            "D": self.head_dim,
            "UNIT": unit,
            "PIECES": self.pieces,
            "BD": self.tiles.head_dim,
        }
        dropout = keep_threshold(dropout_p), keep_scale(dropout_p)
        self.cell_arguments = value, summary, seed, *value.stride(), *dropout
        sizes = self.heads, self.queries, self.keys, self.channels
        self.mean_arguments = stats, seed, *dropout, *sizes

    def launch(
        self, kernel: triton.JITFunction, tile: Tile, programs: int, *own: Any, **constants: Any
    ) -> None:
        constants.update(self._constants, warps=tile.warps, stages=tile.stages)
        # Faint channels are rare, so all widths share the kernels for them too.
        rare = self.on_tensor_cores and kernel in (cell_forward_kernel, cell_backward_kernel)
        fixed = int if rare else self.fixed
        sizes = fixed(self.heads), self.queries, self.keys, fixed(self.channels)
        launch(kernel, programs, *own, *self._arguments, *sizes, self._scale, **constants)

    def output_tiles(self, queries: int, channels: int) -> int:
        """How many tiles of this size the output has."""
        per_head = ceil_div(self.queries, queries) * ceil_div(self.channels, channels)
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
    peaks: Tensor,
) -> None:
    if out.numel() == 0 or value.numel() == 0:
        out.zero_()
        return
    call = _Call(query, key, value, mask, seed, summary, stats, peaks, scale, dropout_p)
    strips = 1 if call.mask == "cells" else ceil_div(call.channels, CHUNK)
    launch(
        pack_kernel,
        call.batch * ceil_div(call.keys, CHUNK) * strips,
        *(value, mask, packed if call.on_tensor_cores else None, summary, *value.stride()),
        *(call.keys, call.fixed(call.channels)),
        MASK=call.mask,
        PIECES=call.pieces,
    )
    if call.on_tensor_cores:
        tile = call.tiles.tensor_forward
        programs = call.output_tiles(tile.queries, tile.channels)
        own: tuple[Any, ...] = out, packed, summary
        call.launch(
            tensor_forward_kernel,
            tile,
            programs,
            *own,
            BK=tile.keys,
            BC=tile.channels,
            PER_CHANNEL=call.on_cells,
        )
    if call.on_cells:
        tile = call.tiles.cell_forward
        few = call.output_tiles(16, 32) < 4 * call.card.processors
        if seed is not None and (call.small or (few and call.length != "short")):
            tile = FEW_WALKS
        programs = call.output_tiles(tile.queries, tile.channels)
        sizes = {"BQ": tile.queries, "BC": tile.channels}
        call.launch(cell_forward_kernel, tile, programs, out, *call.cell_arguments, **sizes)
    if mean and mask is not None:
        programs = call.batch * ceil_div(call.channels, means.BC.value)
        if seed is not None:
            programs *= call.heads * ceil_div(call.queries, means.BQ.value)
        own = out, value, *value.stride(), *call.mean_arguments
        launch(means.mean_forward_kernel, programs, *own, PER_CHANNEL=call.on_cells)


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
    peaks: Tensor,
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
    call = _Call(query, key, value, mask, seed, summary, stats, peaks, scale, dropout_p, for_value)
    lead = call.tiles.tensor_backward if call.on_tensor_cores else call.tiles.cell_backward
    heads, channel_tiles = call.batch * call.heads, ceil_div(call.channels, lead.channels)
    unsplit = heads * channel_tiles * max(ceil_div(call.head_dim, call.tiles.head_dim), 1)
    query_tiles, key_tiles = ceil_div(call.queries, lead.queries), ceil_div(call.keys, lead.keys)
    query_splits, key_splits = split_work(unsplit, query_tiles, key_tiles, call.tiles.programs)
    programs = unsplit * query_splits * key_splits

    query_parts = peaks.new_empty(key_splits * channel_tiles, heads, call.queries, call.head_dim)
    key_parts = peaks.new_empty(query_splits * channel_tiles, heads, call.keys, call.head_dim)
    value_parts = peaks.new_zeros(query_splits * call.heads, value.numel()) if for_value else None
    parts = grad, query_parts, key_parts, value_parts, call.batch, query_splits, key_splits
    if call.on_tensor_cores:
        sizes = {
            "BQ": lead.queries,
            "BK": lead.keys,
            "BC": lead.channels,
            "PER_CHANNEL": call.on_cells,
        }
        call.launch(tensor_backward_kernel, lead, programs, packed, summary, *parts, **sizes)
    if call.on_cells:
        tile = call.tiles.cell_backward
        words = ceil_div(lead.channels, CHUNK)
        slabs = peaks.new_empty(
            programs, min(words, ceil_div(call.channels, CHUNK)), 3, CHUNK, tile.queries
        )
        own = slabs, words, *call.cell_arguments, *parts
        call.launch(
            cell_backward_kernel,
            tile,
            programs,
            *own,
            BQ=tile.queries,
            BK=tile.keys,
            WALKERS=tile.walkers,
        )

    _sum_parts(call, query_parts, key_parts, query_grad, key_grad, summary)
    if value_parts is not None:
        add_parts(value_parts, value_grad)
        if mean and mask is not None:
            tiles = ceil_div(call.keys, means.BK.value) * ceil_div(call.channels, means.BC.value)
            own = grad, value_grad, *call.mean_arguments
            launch(means.mean_backward_kernel, call.batch * tiles, *own, PER_CHANNEL=call.on_cells)


def _sum_parts(
    call: _Call,
    query_parts: Tensor,
    key_parts: Tensor,
    query_grad: Tensor,
    key_grad: Tensor,
    summary: Tensor,
) -> None:
    """Both gradients in one launch. One that is not wanted has no elements, and so no programs."""
    strides, terms, programs, shared, rows = [], [], [], [], []
    columns = tile_size(call.head_dim, 4, 64)
    for parts, grad in ((query_parts, query_grad), (key_parts, key_grad)):
        count, _, length, head_dim = parts.shape
        samples = grad.shape[0] if grad.numel() else 0
        shared.append(samples == 1)
        many_terms = samples == 1 or call.length == "short"
        rows.append((64 if many_terms else ELEMENTS.value) // columns)
        strides += [stride // head_dim for stride in grad.stride()[1:3]] if samples else [0, 0]
        terms.append(count * call.batch if samples == 1 else count)
        programs.append(
            samples * call.heads * ceil_div(length, rows[-1]) * ceil_div(head_dim, columns)
        )
    launch(
        sum_parts_kernel,
        sum(programs),
        *(query_parts, key_parts, query_grad, key_grad, summary, *strides, *terms, programs[0]),
        *(call.batch, call.heads, call.queries, call.keys, call.channels),
        D=call.head_dim,
        SHARED_QUERY=shared[0],
        SHARED_KEY=shared[1],
        QUERY_ROWS=rows[0],
        KEY_ROWS=rows[1],
        BD=columns,
        warps=2,
    )


def _with_dense_rows(heads: Tensor) -> Tensor:
    return heads if heads.stride(3) == 1 else heads.contiguous()


def _strides(heads: Tensor) -> list[int]:
    """Of the batch, heads and rows. An axis of size 1 has stride 0, which is what shares it."""
    return [
        stride * (size > 1) for stride, size in zip(heads.stride()[:3], heads.shape, strict=False)
    ]
