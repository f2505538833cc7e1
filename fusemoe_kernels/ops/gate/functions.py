"""The public gate operations and their autograd.Functions."""

import math
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate import operators, reference
from fusemoe_kernels.ops.gate.checks import check_balance, check_gate, check_select
from fusemoe_kernels.ops.gate.gating import GATES, LOSSES, Gating, softmax_over_all
from fusemoe_kernels.ops.gate.operators import CV2, GATE
from fusemoe_kernels.runtime.autograd import apply, save, saved
from fusemoe_kernels.runtime.backend import choose_backend
from fusemoe_kernels.runtime.checks import to_python


def topk_gate(
    x: Tensor,
    centroids: Tensor,
    k: int,
    *,
    kind: str = "laplace",
    temperature: float = 1.0,
    noise: Tensor | None = None,
    normalize: str | None = None,
    token_mask: Tensor | None = None,
) -> Gating:
    """Choose k experts for each token of x [..., D] by its likeness to their centroids [E, D].

    A logit is minus the Euclidean ("laplace"), Manhattan ("laplace_l1") or squared ("gaussian")
    distance, or the dot product ("softmax"), over `temperature`. The rest is `topk_select`.

    Centroids [G, E, D] are G routers, of which router g serves x[g].
    """
    k, temperature = to_python(k), to_python(temperature)
    check_gate(x, centroids, kind, temperature, k, noise, normalize, token_mask)
    backend = choose_backend(GATE, x, centroids, noise)
    if backend == "reference":
        return reference.topk_gate(
            x,
            centroids,
            k,
            kind=kind,
            temperature=temperature,
            noise=noise,
            normalize=normalize,
            token_mask=token_mask,
        )
    outputs = apply(
        _Gate,
        backend,
        _with_rank(x, centroids.ndim),
        centroids,
        None if noise is None else _with_rank(noise, centroids.ndim),
        None if token_mask is None else token_mask.bool().reshape(-1),
        k,
        GATES.index(kind),
        float(temperature),
        softmax_over_all(normalize, k),
    )
    return _shaped_like(x, outputs)


def topk_select(
    logits: Tensor,
    k: int,
    *,
    noise: Tensor | None = None,
    normalize: str | None = None,
    token_mask: Tensor | None = None,
) -> Gating:
    """Choose the k largest of `logits` [..., E] plus `noise`, and weigh them by a softmax.

    The softmax is over the chosen experts (`normalize="topk"`, the default) or over all of them
    ("all", the default at k = 1). A tie goes to the lower index. A token whose `token_mask` [...]
    is False gets indices -1, weights 0 and logits 0, whatever it holds.
    """
    k = to_python(k)
    check_select(logits, k, noise, normalize, token_mask)
    backend = choose_backend(GATE, logits, noise)
    if backend == "reference":
        return reference.topk_select(
            logits, k, noise=noise, normalize=normalize, token_mask=token_mask
        )
    outputs = apply(
        _Select,
        backend,
        _with_rank(logits, 2),
        None if noise is None else _with_rank(noise, 2),
        None if token_mask is None else token_mask.bool().reshape(-1),
        k,
        softmax_over_all(normalize, k),
    )
    return _shaped_like(logits, outputs)


def balance_loss(
    gating: Gating,
    kind: str = "cv2",
    *,
    groups: int = 1,
    coef: float = 1.0,
    noise: Tensor | None = None,
    noise_scale: Tensor | None = None,
) -> Tensor:
    """`coef` times a loss on how evenly `gating` uses its experts, as a float32 scalar.

    `kind` is "cv2", "switch", "usage", "cv" or "entropy". The tokens form `groups` equal runs, one
    for each router, whose losses are added; "entropy" compares them. Masked tokens count nowhere.
    Given the `noise` that the gate added and its deviation `noise_scale`, both shaped like the
    logits, "cv2" takes a differentiable estimate of each expert's load in place of the count.
    """
    groups, coef = to_python(groups), to_python(coef)
    check_balance(gating, kind, groups, coef, noise, noise_scale)
    weights, indices, logits = gating
    backend = choose_backend(GATE, weights, logits, noise, noise_scale)
    if backend == "reference":
        return reference.balance_loss(
            gating, kind, groups=groups, coef=coef, noise=noise, noise_scale=noise_scale
        )
    smooth = kind == "cv2" and indices.shape[-1] < logits.shape[-1]
    return apply(
        _Balance,
        backend,
        _with_rank(weights.float(), 2),
        _with_rank(indices.long(), 2),
        _with_rank(logits, 2),
        _with_rank(noise, 2) if smooth and noise is not None else None,
        _with_rank(noise_scale, 2) if smooth and noise_scale is not None else None,
        LOSSES.index(kind),
        groups,
        float(coef),
    )


def _with_rank(tokens: Tensor, rank: int) -> Tensor:
    """[..., n] as [T, n], or [G, ..., n] as [G, T, n]."""
    if tokens.ndim == rank:
        return tokens
    shape = tokens.shape
    return tokens.reshape(*shape[: rank - 2], math.prod(shape[rank - 2 : -1]), shape[-1])


def _shaped_like(tokens: Tensor, outputs: tuple[Tensor, Tensor, Tensor]) -> Gating:
    if outputs[0].ndim == tokens.ndim:
        return Gating(*outputs)
    return Gating(*[output.view(*tokens.shape[:-1], output.shape[-1]) for output in outputs])


def _noise_grad(ctx: Any, choice: list[Any], weights_grad: Tensor | None) -> Tensor | None:
    """`choice` is the weights, indices, logits and noise. Only the weights depend on the noise."""
    if weights_grad is None:
        return None
    weights, indices, logits, noise = choice
    return operators.select_backward(
        ctx.backend, weights, indices, logits, noise, weights_grad, None, ctx.over_all
    ).to(noise.dtype)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        centroids: Tensor,
        noise: Tensor | None,
        token_mask: Tensor | None,
        k: int,
        gate: int,
        temperature: float,
        over_all: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        outputs = operators.gate_forward(
            backend, x, centroids, noise, token_mask, k, gate, temperature, over_all
        )
        save(ctx, backend, x, centroids, *outputs, noise)
        ctx.gate, ctx.temperature, ctx.over_all = gate, temperature, over_all
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(
        ctx: Any, weights_grad: Tensor | None, _: Any, logits_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, centroids, weights, indices, logits, noise = saved(ctx)
        wants_x, wants_centroids, wants_noise = ctx.needs_input_grad[1:4]
        x_grad = centroids_grad = None
        if wants_x or wants_centroids:
            x_grad, centroids_grad = operators.gate_backward(
                ctx.backend,
                x,
                centroids,
                weights,
                indices,
                logits,
                noise,
                weights_grad,
                logits_grad,
                ctx.gate,
                ctx.temperature,
                ctx.over_all,
                wants_x,
                wants_centroids,
                # In the parameter's own layout, it spares autograd a slow, transposing copy.
                centroids.stride(-1) > centroids.stride(-2),
            )
        choice = [weights, indices, logits, noise]
        return (
            None,
            x_grad if wants_x else None,
            centroids_grad if wants_centroids else None,
            _noise_grad(ctx, choice, weights_grad) if wants_noise else None,
            *[None] * 5,
        )


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        scores: Tensor,
        noise: Tensor | None,
        token_mask: Tensor | None,
        k: int,
        over_all: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        outputs = operators.select_forward(backend, scores, noise, token_mask, k, over_all)
        save(ctx, backend, *outputs, noise)
        ctx.dtype, ctx.over_all = scores.dtype, over_all
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(
        ctx: Any, weights_grad: Tensor | None, _: Any, logits_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        weights, indices, logits, noise = choice = saved(ctx)
        scores_grad = None
        if ctx.needs_input_grad[1]:
            scores_grad = operators.select_backward(
                ctx.backend,
                weights,
                indices,
                logits,
                noise,
                weights_grad,
                logits_grad,
                ctx.over_all,
            ).to(ctx.dtype)
        noise_grad = _noise_grad(ctx, choice, weights_grad) if ctx.needs_input_grad[2] else None
        return None, scores_grad, noise_grad, None, None, None


class _Balance(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        weights: Tensor,
        indices: Tensor,
        logits: Tensor,
        noise: Tensor | None,
        noise_scale: Tensor | None,
        loss: int,
        groups: int,
        coef: float,
    ) -> Tensor:
        total, slopes = operators.balance_forward(
            backend, weights, indices, logits, noise, noise_scale, loss, groups, coef
        )
        save(ctx, backend, slopes, indices, logits, noise, noise_scale)
        ctx.loss = loss
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes, indices, logits, noise, noise_scale = saved(ctx)
        weights_grad, logits_grad, noise_grad, scale_grad = operators.balance_backward(
            ctx.backend, grad, slopes, indices, logits, noise, noise_scale, ctx.loss
        )
        if ctx.loss != CV2:
            return None, None, None, logits_grad, *[None] * 5
        if noise is None:
            return None, weights_grad, *[None] * 7
        return None, weights_grad, None, logits_grad, noise_grad, scale_grad, None, None, None
