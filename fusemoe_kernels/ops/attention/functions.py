"""The public attention operation and its autograd.Function."""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.attention import operators, reference
from fusemoe_kernels.ops.attention.operators import ATTENTION
from fusemoe_kernels.runtime.autograd import apply, autocast_dtype, for_each_input, save, saved
from fusemoe_kernels.runtime.backend import choose_backend, exporting
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_same,
    check_same_device,
    check_tensor,
    to_python,
)
from fusemoe_kernels.runtime.dropout import draw_seed
from fusemoe_kernels.runtime.plain import once_per_signature

MAX_LENGTH = 2**24  # of queries and of keys
MAX_WIDTH = 2**16  # of channels, of heads and of the head dimension


def mtand_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    empty: str = "zero",
) -> Tensor:
    """Attention in which each channel has its own softmax, over the keys that observed it.

    This is the attention of mTAND (Shukla and Marlin, 2021), which turns a series with missing
    cells into values at the queries. `out[b, i, h, c]` is the average of `value[b, :, c]` over the
    keys that observed channel `c`, weighted by the softmax of `scale * query . key` over them.

    - Query, key and value share one dtype, may have any strides, and all get gradients.
    - NaN or inf in a masked value, or in a key at which no channel is observed, changes no output
      and no gradient. Only `empty="mean"` reads masked values.
    - The result is right however far one channel's scores lie below another's.
    - Nothing of size Lq x Lk is stored, in either direction.
    - The gradients of query and key are differences of two terms, which cancel where one key has
      nearly all of a channel's weight. As in PyTorch, their rounding error is that of the terms.
    - The kernels have no second derivative. Use `fk.use_backend("reference")` for one.

    Args:
        query: [B or 1, H, Lq, d], for B samples and H heads. Pass queries that the samples share
            with batch size 1: expanding them costs a gradient for each sample.
        key: [B or 1, H, Lk, d], one for each step of the series. It can be shared in the same way.
        value: [B, Lk, C], the series' C channels. All heads average the same values.
        mask: [B, Lk, C], or [B, Lk, 1] or [B, Lk] if the channels share it. It is boolean or
            numeric, and non-zero means observed. None means that everything is.
        scale: Multiplies `query . key`. None means `d ** -0.5`.
        dropout_p: The probability of dropping a weight, drawn for each (sample, head, query, key,
            channel) after the softmax. It applies whenever it is above 0, so pass 0 to evaluate.
        empty: What a channel with no observation gives. "zero" gives 0. "mean" gives the mean of
            all its Lk values, padding included, as the research code does. With Lk = 0 both give 0.

    Returns:
        [B, Lq, H, C], in the inputs' dtype or that of autocast.

    Raises:
        ValueError: If sizes do not match, if Lq or Lk is above 16,777,216, or if C, H or d is
            above 65,536.
    """
    scale, dropout_p = to_python(scale), to_python(dropout_p)
    _check_attention(query, key, value, mask, scale, dropout_p, empty)
    dtype = autocast_dtype(value)
    needs_cast = not (query.dtype == key.dtype == value.dtype == dtype)
    if needs_cast:
        check_same("dtype", "query", autocast_dtype(query), "value", dtype)
        check_same("dtype", "key", autocast_dtype(key), "value", dtype)

    backend = choose_backend(ATTENTION, value)
    if backend == "reference":
        return reference.mtand_attention(
            query, key, value, mask, scale=scale, dropout_p=dropout_p, empty=empty
        )
    if needs_cast:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    return apply(
        _Attend,
        backend,
        query,
        key,
        value,
        reference.boolean_mask(mask),
        draw_seed(dropout_p, value.device),
        float(reference.score_scale(scale, query)),
        float(dropout_p),
        empty == "mean",
    )


def check_mask(mask: Tensor | None, batch: int, keys: int, channels: int) -> None:
    if mask is None:
        return
    check_tensor("mask", mask, "B, Lk, ...", None)
    shape = mask.shape
    width = shape[2] if mask.ndim == 3 else 1
    if mask.ndim > 3 or shape[0] != batch or shape[1] != keys or (width != 1 and width != channels):
        raise ValueError(
            f"mask must have shape [{batch}, {keys}, {channels}], [{batch}, {keys}, 1] or "
            f"[{batch}, {keys}] to match the values, got {list(shape)}"
        )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        scale: float,
        dropout_p: float,
        mean: bool,
    ) -> Tensor:
        ctx.options = scale, dropout_p, mean
        out, *kept = operators.attend(
            backend, query, key, value, mask, seed, scale, dropout_p, mean
        )
        save(ctx, backend, query, key, value, mask, seed, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, for_query, for_key, for_value, *_ = ctx.needs_input_grad
        needed = [for_query, for_key, for_value]
        grads = operators.attend_backward(ctx.backend, grad, *saved(ctx), *ctx.options, *needed)
        return for_each_input(ctx, [None, *grads])


@once_per_signature
def _check_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    dropout_p: float,
    empty: str,
) -> None:
    check_tensor("query", query, "B or 1, H, Lq, d")
    check_tensor("key", key, "B or 1, H, Lk, d")
    check_tensor("value", value, "B, Lk, C")
    batch, keys, channels = value.shape
    query_batch, heads, queries, head_dim = query.shape
    key_batch, key_heads, key_length, key_dim = key.shape
    for name, size in (("query", query_batch), ("key", key_batch)):
        if size != 1 and size != batch:
            raise ValueError(f"{name} must have batch size 1 or that of value, {batch}, got {size}")
    check_same("number of heads", "query", heads, "key", key_heads)
    check_same("head dimension", "query", head_dim, "key", key_dim)
    check_same("number of keys", "key", key_length, "value", keys)
    check_mask(mask, batch, keys, channels)
    check_same_device(value=value, query=query, key=key, mask=mask)
    if scale is not None:
        check_number("scale", scale)
    check_number("dropout_p", dropout_p, 0, 1)
    check_choice("empty", empty, ("zero", "mean"))
    check_limits(queries, keys, channels, heads, head_dim)


def check_limits(queries: int, keys: int, channels: int, heads: int, head_dim: int) -> None:
    if not exporting():  # a bound would have to be declared with each dynamic size
        check_int("the number of queries", queries, 0, MAX_LENGTH)
        check_int("the number of keys", keys, 0, MAX_LENGTH)
        check_int("the number of channels", channels, 0, MAX_WIDTH)
        check_int("the number of heads", heads, 0, MAX_WIDTH)
        check_int("the head dimension", head_dim, 0, MAX_WIDTH)
