"""The attention operators of kernels.py on Triton: tiles, grids and scratch memory."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fusemoe_kernels.ops.attention.gpu.embedding import embed_series, embed_series_backward
from fusemoe_kernels.ops.attention.gpu.forward import forward_kernel
from fusemoe_kernels.ops.attention.gpu.key_grad import key_grad_kernel
from fusemoe_kernels.ops.attention.gpu.pack import CHANNELS, pack_kernel
from fusemoe_kernels.ops.attention.gpu.query_grad import query_grad_kernel
from fusemoe_kernels.ops.attention.gpu.value_grad import value_grad_kernel
from fusemoe_kernels.ops.attention.layout import SEGMENT, padded
from fusemoe_kernels.runtime.dropout import keep_scale, keep_threshold
from fusemoe_kernels.runtime.triton_launch import (
    card,
    ceil_div,
    float32_precision,
    launch,
    tile_size,
)
from fusemoe_kernels.runtime.triton_parts import add_parts

__all__ = ["attend", "attend_backward", "embed_series", "embed_series_backward"]


class Tile(NamedTuple):
    queries: int
    keys: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    query_grad: Tile
    key_grad: Tile
    value_grad: Tile


# All on four warps. float16 multiplies in tf32, and so takes the tiles of float32.
_BFLOAT16_TILES = Tiles(Tile(64, 64, 2), Tile(64, 32, 2), Tile(32, 64, 2), Tile(32, 64, 2))
_FLOAT32_TILES = Tiles(Tile(32, 32, 2), Tile(32, 32, 1), Tile(32, 32, 1), Tile(32, 32, 1))
# For sm_90, whose products of 64 rows need no registers for operands.
_SMALL_HEAD_TILES = _FLOAT32_TILES._replace(query_grad=Tile(64, 32, 1), key_grad=Tile(32, 64, 1))
_WIDEST = 128  # of head dimensions and of channels
_ROOMY_BYTES = 160 * 1024  # cards with less shared memory take half as many channels
# Under dropout a program takes its channels one by one, so few of them make for more programs.
_DROPOUT_CHANNELS = 4


class _Call:
    """The arguments that the forward kernel and the three backward kernels share."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        seed: Tensor | None,
        buffers: tuple[Tensor, Tensor, Tensor],
        scale: float,
        dropout_p: float,
    ) -> None:
        self.batch, self.keys, self.channels = value.shape
        _, self.heads, self.queries, self.head_dim = query.shape
        self.tile_dimensions = tile_size(self.head_dim, 16, _WIDEST)
        gpu = card(value.device)
        roomy = gpu.shared_bytes >= _ROOMY_BYTES
        self.tile_channels = tile_size(self.channels, 16, _WIDEST if roomy else _WIDEST // 2)
        if seed is not None:
            self.tile_channels = _DROPOUT_CHANNELS
        self.channel_tiles = ceil_div(self.channels, self.tile_channels)
        self.tiles = _BFLOAT16_TILES if value.dtype == torch.bfloat16 else _FLOAT32_TILES
        small = self.tile_dimensions == 16 and self.tile_channels == 64
        if small and value.dtype == torch.float32 and gpu.architecture == 90:
            self.tiles = _SMALL_HEAD_TILES

        query, key = _with_dense_rows(query), _with_dense_rows(key)
        strides = (*_strides(query), *_strides(key))
        unit = 1 if self.head_dim % 8 or any(stride % 8 for stride in strides) else 8
        self.arguments = (
            *(query, key, seed, *buffers),
            *[stride // unit for stride in strides],
            *(self.queries, self.keys, scale, keep_threshold(dropout_p), keep_scale(dropout_p)),
        )
        self.constants = {
            "H": self.heads,
            "D": self.head_dim,
            "C": self.channels,
            "CP": padded(self.channels, seed),
            "PACKED": buffers[0].shape[2],
            "UNIT": unit,
            "PRECISION": float32_precision() if value.dtype == torch.float32 else "tf32",
            "BD": self.tile_dimensions,
            "BC": self.tile_channels,
        }

    def launch(
        self, kernel: triton.JITFunction, tile: Tile, programs: int, *own: Any, **constants: Any
    ) -> None:
        constants.update(self.constants, BQ=tile.queries, BK=tile.keys)
        launch(kernel, programs, *own, *self.arguments, stages=tile.stages, **constants)

    def head_grad(
        self,
        kernel: triton.JITFunction,
        tile: Tile,
        row_tiles: int,
        out: Tensor,
        *own: Any,
        **constants: Any,
    ) -> None:
        """The gradient of the queries or the keys. A small call spreads its channels out too."""
        pieces = max(ceil_div(self.head_dim, self.tile_dimensions), 1)
        programs = self.batch * self.heads * row_tiles * pieces
        span = ceil_div(self.channel_tiles, ceil_div(4 * card(out.device).processors, programs))
        splits = ceil_div(self.channel_tiles, span)
        parts, strides = None, [0, 0]
        if out.numel():
            count = splits * self.batch // out.shape[0]
            parts = out if count == 1 else out.new_empty(count, out.numel(), dtype=torch.float32)
            strides = [stride // self.head_dim for stride in out.stride()[1:3]]
        self.launch(
            kernel,
            tile,
            programs * splits,
            parts,
            *strides,
            self.batch,
            splits,
            span,
            *own,
            **constants,
        )
        if parts is not None and parts is not out:
            add_parts(parts, out)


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
) -> None:
    if out.numel() == 0:
        return
    call = _Call(query, key, value, seed, (packed, summary, stats), scale, dropout_p)
    launch(
        pack_kernel,
        call.batch * (ceil_div(call.channels, CHANNELS.value) + ceil_div(call.keys, SEGMENT)),
        *(value, mask, packed, summary, *value.stride(), call.keys),
        C=call.channels,
        CP=call.constants["CP"],
        PACKED=packed.shape[2],
        MASK=0 if mask is None else mask.shape[2],
        MEAN=mean,
        DROPOUT=seed is not None,
    )
    tile = call.tiles.forward
    tiles = ceil_div(call.queries, tile.queries) * call.channel_tiles
    call.launch(forward_kernel, tile, call.batch * call.heads * tiles, out, MEAN=mean)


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
    call = _Call(query, key, value, seed, (packed, summary, stats), scale, dropout_p)
    width, half = packed.shape[2], padded(call.channels, seed)
    if width > half and value.dtype != torch.float32:
        width += half  # the mask's half comes in two pieces
    rows = call.batch * call.heads * call.queries
    sums_grad = packed.new_empty(rows, width) if seed is None else None
    notes = stats.new_empty(rows * call.channel_tiles * (3 + call.tile_channels))
    own = (grad, sums_grad, notes)

    if query_grad.numel() or key_grad.numel() or seed is None:
        tile = call.tiles.query_grad
        query_tiles, scores = ceil_div(call.queries, tile.queries), for_query or for_key
        call.head_grad(
            query_grad_kernel, tile, query_tiles, query_grad, *own, SUMS=width, SCORES=scores
        )
    if key_grad.numel():
        tile = call.tiles.key_grad
        key_tiles = ceil_div(call.keys, tile.keys)
        call.head_grad(key_grad_kernel, tile, key_tiles, key_grad, *own, SUMS=width)
    if value_grad.numel():
        tile = call.tiles.value_grad
        programs = call.batch * ceil_div(call.keys, tile.keys) * call.channel_tiles
        call.launch(value_grad_kernel, tile, programs, value_grad, *own, SUMS=width, MEAN=mean)


def _with_dense_rows(heads: Tensor) -> Tensor:
    return heads if heads.stride(3) == 1 else heads.contiguous()


def _strides(heads: Tensor) -> list[int]:
    """Of the batch, heads and rows. An axis of size 1 has stride 0, which is what shares it."""
    return [
        stride * (size > 1) for stride, size in zip(heads.stride()[:3], heads.shape, strict=False)
    ]
