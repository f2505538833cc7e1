"""The token operations and their autograd.Functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.tokens import operators, reference
from fusemoe_kernels.ops.tokens.operators import TOKENS
from fusemoe_kernels.runtime.autograd import apply, for_each_input, save, saved
from fusemoe_kernels.runtime.backend import choose_backend
from fusemoe_kernels.runtime.checks import (
    check_int,
    check_number,
    check_same,
    check_same_device,
    check_tensor,
)
from fusemoe_kernels.runtime.dropout import draw_seed
from fusemoe_kernels.runtime.plain import once_per_signature


def stack_tokens(
    encodings: Sequence[Tensor], masks: Sequence[Tensor], embeddings: Tensor, length: int
) -> Tensor:
    """The M encodings [B, Lq or 1, D] as [M, Lq, B, D], with Lq = `length`.

    Where a sample's boolean mask [B, ...] is all False, that modality's row of `embeddings` [M, D]
    stands in for its encoding.
    """
    _check_stack(tuple(encodings), tuple(masks), embeddings, length)
    dtype = encodings[0].dtype
    backend = choose_backend(TOKENS, embeddings, *encodings)
    if backend == "reference" or any([own.dtype != dtype for own in encodings]):
        return reference.stack_tokens(encodings, masks, embeddings, length)
    return apply(_Stack, backend, length, embeddings.to(dtype), *encodings, *masks)


def pool_tokens(x: Tensor, kinds: Sequence[str]) -> Tensor:
    """[M, Lq, B, D] -> [B, M * len(kinds) * D]: the "mean", "last" or "max" over Lq > 0 times."""
    _check_tokens(x)
    backend = choose_backend(TOKENS, x)
    if backend == "reference" or "max" in kinds:
        return reference.pool_tokens(x, kinds)
    return apply(_Pool, backend, x, [kind == "mean" for kind in kinds])


def mix_tokens(
    x: Tensor,
    weight: Tensor,
    scale1: Tensor,
    shift1: Tensor,
    scale2: Tensor,
    shift2: Tensor,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """mixed = x + dropout(weight @ norm1(x)), and norm2(mixed), both of x's shape and dtype.

    x is [M, Lq, B, D]. A sample's M * Lq tokens form G groups of T, and `weight` [G, T, T] mixes
    each group. The norms' scales and shifts are [D].
    """
    parameters = weight, scale1, shift1, scale2, shift2
    _check_mix(x, dropout_p, *parameters)
    backend = choose_backend(TOKENS, x, *parameters)
    if backend == "reference":
        return reference.mix_tokens(x, *parameters, eps=eps, dropout_p=dropout_p)
    seed = draw_seed(dropout_p, x.device)
    return apply(_Mix, x, *parameters, seed, float(eps), float(dropout_p), backend)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, length: int, embeddings: Tensor, *rest: Tensor) -> Tensor:
        encodings, masks = list(rest[: len(rest) // 2]), list(rest[len(rest) // 2 :])
        x, present = operators.stack(backend, embeddings, encodings, masks, length)
        save(ctx, backend, present)
        ctx.lengths = [own.shape[1] for own in encodings]
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (present,) = saved(ctx)
        grads = operators.stack_backward(ctx.backend, grad, present, ctx.lengths)
        return for_each_input(ctx, [None, None, *grads])


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, means: list[bool]) -> Tensor:
        save(ctx, backend)
        ctx.options = means, list(x.shape)
        return operators.pool(backend, x, means)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, operators.pool_backward(ctx.backend, grad, *saved(ctx), *ctx.options), None


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, eps, dropout_p, backend = arguments
        mixed, normed = operators.mix(backend, *arguments[:-1])
        save(ctx, backend, mixed, *tensors)
        ctx.options = eps, dropout_p
        return mixed, normed

    @staticmethod
    def backward(ctx: Any, mixed_grad: Tensor, normed_grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [*saved(ctx), *ctx.options]
        grads = operators.mix_backward(ctx.backend, mixed_grad, normed_grad, *arguments)
        return for_each_input(ctx, grads)


@once_per_signature
def _check_stack(
    encodings: tuple[Tensor, ...], masks: tuple[Tensor, ...], embeddings: Tensor, length: int
) -> None:
    check_tensor("embeddings", embeddings, "M, D")
    check_int("the width of embeddings", embeddings.shape[1], 1)
    check_int("length", length, 1)
    check_same("number of modalities", "encodings", len(encodings), "embeddings", len(embeddings))
    for own, mask in zip(encodings, masks, strict=True):
        check_tensor("an encoding", own, "B, Lq or 1, D")
        check_tensor("a mask", mask, "B, ...", (torch.bool,))
        shape = encodings[0].shape[0], 1 if own.shape[1] == 1 else length, embeddings.shape[1]
        check_same("shape", "an encoding", own.shape, "the tokens", shape)
        check_same("batch size", "a mask", mask.shape[0], "the tokens", shape[0])
        check_same_device(embeddings=embeddings, encoding=own, mask=mask)


@once_per_signature
def _check_tokens(x: Tensor) -> None:
    check_tensor("x", x, "M, Lq, B, D")
    check_int("the number of times in x", x.shape[1], 1)
    check_int("the width of x", x.shape[3], 1)


@once_per_signature
def _check_mix(x: Tensor, dropout_p: float, weight: Tensor, *norms: Tensor) -> None:
    _check_tokens(x)
    check_number("dropout_p", dropout_p, 0, 1)
    check_tensor("weight", weight, "G, T, T")
    groups, tokens, columns = weight.shape
    check_int("the tokens of weight", groups * tokens, 1)
    check_same("length", "weight's rows", tokens, "its columns", columns)
    check_same("number of tokens", "weight", groups * tokens, "x", x.shape[0] * x.shape[1])
    check_same("device", "weight", weight.device, "x", x.device)
    for norm in norms:
        check_tensor("a norm's parameter", norm, "D")
        check_same("width", "a norm", norm.shape[0], "x", x.shape[3])
        check_same("device", "a norm", norm.device, "x", x.device)
