"""The attention operators. Masks are boolean here, [B, Lk, C] or [B, Lk, 1]."""

import torch
from torch import Tensor

from fusemoe_kernels.ops.attention.layout import empty_buffers
from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.kernel_op import kernel_op

ATTENTION = Family("attention", "triton", "fusemoe_kernels.ops.attention.gpu.launchers")
_STRIDED = ("query", "key", "value")


@kernel_op(ATTENTION, strided=_STRIDED)
def attend(
    backend: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    dropout_p: float,
    mean: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output [B, Lq, H, C], and for Triton the buffers that layout.py describes."""
    batch, _, channels = value.shape
    _, heads, queries, _ = query.shape
    out = value.new_empty(batch, queries, heads, channels)
    if backend == "triton":
        return out, *empty_buffers(query, value, mask, seed)
    return out, value.new_empty(0), value.new_empty(0), value.new_empty(0), value.new_empty(0)


@kernel_op(ATTENTION, strided=_STRIDED)
def attend_backward(
    backend: str,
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
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value; those not asked for have no elements."""
    return (
        _empty_heads(query) if for_query else query.new_empty(0),
        _empty_heads(key) if for_key else key.new_empty(0),
        value.new_empty(value.shape if for_value else 0),
    )


@kernel_op(ATTENTION, strided=("value",))
def embed_series(
    backend: str,
    times: Tensor,
    query_times: Tensor,
    frequencies: Tensor,
    phases: Tensor,
    value: Tensor,
    mask: Tensor | None,
    counts: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three results of embedding.py's operation, and which steps observe a channel [B, Lk]."""
    batch, keys, channels = value.shape
    return (
        value.new_empty(batch, keys, phases.shape[0]),
        value.new_empty(*query_times.shape, phases.shape[0]),
        value.new_empty(batch, 1, 2 * channels if counts else 0),
        value.new_empty(batch, keys, dtype=torch.bool),
    )


@kernel_op(ATTENTION)
def embed_series_backward(
    backend: str,
    key_grad: Tensor,
    query_grad: Tensor,
    times: Tensor,
    query_times: Tensor,
    frequencies: Tensor,
    phases: Tensor,
    live: Tensor,
) -> Tensor:
    """The gradients of the frequencies and of the phases, stacked."""
    return phases.new_empty(2, phases.shape[0])


def _empty_heads(like: Tensor) -> Tensor:
    """Heads split from one projection stay side by side, which saves that projection a copy."""
    batch, heads, length, head_dim = like.shape
    if like.stride(1) == head_dim:
        return like.new_empty(batch, length, heads, head_dim).transpose(1, 2)
    return like.new_empty(batch, heads, length, head_dim)
