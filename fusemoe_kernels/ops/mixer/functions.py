"""The mixer step and its autograd.Function."""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.mixer import operators, reference
from fusemoe_kernels.ops.mixer.operators import MIXER
from fusemoe_kernels.runtime.autograd import apply, for_each_input, save, saved
from fusemoe_kernels.runtime.backend import choose_backend
from fusemoe_kernels.runtime.checks import (
    check_int,
    check_number,
    check_same,
    check_tensor,
)
from fusemoe_kernels.runtime.dropout import draw_seed
from fusemoe_kernels.runtime.plain import once_per_signature


def mix_tokens(
    x: Tensor,
    weight: Tensor,
    before_scale: Tensor,
    before_shift: Tensor,
    after_scale: Tensor,
    after_shift: Tensor,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """mixed = x + dropout(weight @ before(x)), and after(mixed), both of x's shape and dtype.

    x is [M, Lq, B, D]. A sample's M * Lq tokens form G groups of T, and `weight` [G, T, T] mixes
    each group. `before` and `after` are LayerNorms, whose scales and shifts are [D].
    """
    parameters = weight, before_scale, before_shift, after_scale, after_shift
    _check_mix(x, dropout_p, *parameters)
    backend = choose_backend(MIXER, x, *parameters)
    if backend == "reference":
        return reference.mix_tokens(x, *parameters, eps=eps, dropout_p=dropout_p)
    seed = draw_seed(dropout_p, x.device)
    return apply(_Mix, backend, float(eps), float(dropout_p), seed, x, *parameters)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        eps: float,
        dropout_p: float,
        seed: Tensor | None,
        x: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        inputs: tuple[Any, ...] = x, *parameters, seed
        options: tuple[Any, ...] = eps, dropout_p
        mixed, normed = operators.mix(backend, *inputs, *options)
        save(ctx, backend, mixed, *inputs)
        ctx.options = options
        return mixed, normed

    @staticmethod
    def backward(ctx: Any, mixed_grad: Tensor, normed_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = operators.mix_backward(
            ctx.backend, mixed_grad, normed_grad, *saved(ctx), *ctx.options
        )
        return for_each_input(ctx, [None, None, None, None, *grads])


@once_per_signature
def _check_mix(x: Tensor, dropout_p: float, weight: Tensor, *norms: Tensor) -> None:
    check_tensor("x", x, "M, Lq, B, D")
    check_int("the width of x", x.shape[3], 1)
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
