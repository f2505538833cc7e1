"""The public gate operations and their autograd.Functions."""

import math
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate import operators, reference
from fusemoe_kernels.ops.gate.checks import check_balance, check_gate, check_select
from fusemoe_kernels.ops.gate.gating import LOSSES, Gating, Rule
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
    score: str = "softmax",
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    expert_groups: int = 1,
    top_groups: int | None = None,
) -> Gating:
    """Choose k experts for each token by its likeness to their centroids.

    | `kind` | The logit, before it is divided by `temperature` |
    |---|---|
    | `"laplace"` | minus the Euclidean distance, as in the FuseMoE paper |
    | `"laplace_l1"` | minus the Manhattan distance |
    | `"gaussian"` | minus the squared Euclidean distance |
    | `"softmax"` | the dot product, as in a linear router without a bias |

    The rest is `topk_select`, in the same kernel. Distances keep their digits when a token is close
    to a centroid and far from the origin. At distance 0, that pair's gradient is 0. Autocast
    rounds nothing here.

    Args:
        x: `[..., D]`, the tokens, with D at most 2³⁰. With G routers it is `[G, ..., D]`: expand
            it to show the same tokens to each.
        centroids: `[E, D]`, with at most 4,096 experts, in any floating dtype. The transpose of a
            `[D, E]` parameter needs no copy. `[G, E, D]` holds G routers, and g serves `x[g]`.
        k: The number of choices for each token, from 1 to E.
        kind: The logit, from the table above.
        temperature: A positive divisor of the logits.
        noise: `[..., E]`. See `topk_select`, as for all that follow.
        normalize: `"topk"`, `"all"` or `"none"`.
        token_mask: `[...]`, False for padding.
        score: `"softmax"` or `"sigmoid"`.
        scale: A positive factor of the weights.
        selection_bias: `[E]` or `[G, E]`, which affects only the choice.
        expert_groups: The number of equal groups of consecutive experts.
        top_groups: The number of groups that a token may choose from.

    Returns:
        The choices. Weights and logits are differentiable in `x`, `centroids` and `noise`.
    """
    temperature = to_python(temperature)
    options = k, normalize, score, scale, expert_groups, top_groups
    rule = check_gate(x, centroids, kind, temperature, noise, token_mask, selection_bias, options)
    backend = choose_backend(GATE, x, centroids, noise, selection_bias)
    if backend == "reference":
        return reference.topk_gate(
            x,
            centroids,
            rule.k,
            kind=kind,
            temperature=temperature,
            noise=noise,
            normalize=normalize,
            token_mask=token_mask,
            score=score,
            scale=rule.scale,
            selection_bias=selection_bias,
            expert_groups=rule.expert_groups,
            top_groups=rule.top_groups,
        )
    outputs = apply(
        _Gate,
        backend,
        _with_rank(x, centroids.ndim),
        centroids,
        None if noise is None else _with_rank(noise, centroids.ndim),
        None if token_mask is None else token_mask.bool().reshape(-1),
        None if selection_bias is None else selection_bias.detach().float(),
        str(kind),
        float(temperature),
        rule,
    )
    return _shaped_like(x, outputs)


def topk_select(
    logits: Tensor,
    k: int,
    *,
    noise: Tensor | None = None,
    normalize: str | None = None,
    token_mask: Tensor | None = None,
    score: str = "softmax",
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    expert_groups: int = 1,
    top_groups: int | None = None,
) -> Gating:
    """Choose each token's k best experts from the logits of any gate, and weigh them.

    The scores are the softmax, or the sigmoids, of `logits + noise`. The highest are chosen, with
    NaN first and a tie going to the lower index. A logit of `-inf` gives its expert weight 0. A
    token whose scores are NaN gets NaN weights, and leaves the other tokens as they are.

    DeepSeek-V3's router is `score="sigmoid"` with a `scale`, a `selection_bias`, `expert_groups`
    and `top_groups`.

    Args:
        logits: `[..., E]`, with at most 4,096 experts.
        k: The number of choices for each token, from 1 to the number of experts it may choose from.
            A GPU compiles a kernel for each k, which takes k passes over the logits.
        noise: `[..., E]`, added to the logits before the choice and the weights.
        normalize: `"topk"` divides the chosen scores by their sum. `"all"` for softmax scores, and
            `"none"` for sigmoids, leave them as they are. None means `"topk"`, except at k = 1,
            where that would leave the gate without a gradient.
        token_mask: `[...]`. A token that is False or 0 here gets indices -1, weights 0 and logits
            0, whatever it holds.
        score: `"softmax"` over all experts, or a `"sigmoid"` of each logit.
        scale: A positive factor of the weights, applied last.
        selection_bias: `[E]`, or `[G, E]` with row g for `logits[g]`. It is added to the scores for
            the choice and its order, but not for the weights, so that it can balance the load
            without a loss. It gets no gradient, and may be updated before the backward pass.
        expert_groups: The number of equal groups of consecutive experts. It must divide E.
        top_groups: A token chooses only among this many groups: those whose two best scores, with
            their bias, have the highest sum. None admits all.

    Returns:
        The choices. Weights and logits are differentiable in `logits` and `noise`.
    """
    options = k, normalize, score, scale, expert_groups, top_groups
    rule = check_select(logits, noise, token_mask, selection_bias, options)
    backend = choose_backend(GATE, logits, noise, selection_bias)
    if backend == "reference":
        return reference.topk_select(
            logits,
            rule.k,
            noise=noise,
            normalize=normalize,
            token_mask=token_mask,
            score=score,
            scale=rule.scale,
            selection_bias=selection_bias,
            expert_groups=rule.expert_groups,
            top_groups=rule.top_groups,
        )
    outputs = apply(
        _Select,
        backend,
        _with_rank(logits, 2),
        None if noise is None else _with_rank(noise, 2),
        None if token_mask is None else token_mask.bool().reshape(-1),
        None if selection_bias is None else selection_bias.detach().float(),
        rule,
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
    """A loss on how evenly a gate uses its experts.

    An expert's importance is the sum of its weights, its load is the number of choices that name
    it, and its usage is the tokens' mean of `softmax(logits)`. CV² is the unbiased variance over
    the experts, divided by their squared mean plus 1e-10. Masked tokens count nowhere, and with no
    tokens the loss is 0.

    | `kind` | The loss | When balanced |
    |---|---|---|
    | `"cv2"` | CV²(importance) + CV²(load) | 0 |
    | `"switch"` | E · Σ usage · share of the load, as in the Switch Transformer | 1 |
    | `"usage"` | Σ usage² | 1 / E |
    | `"cv"` | √CV²(usage) | 0 |
    | `"entropy"` | the groups' mean entropy of usage, minus the entropy of their mean usage | |

    `"entropy"` is 0 when all groups use the experts alike, and so always for one group. It falls
    towards `-ln(groups)` as each group takes experts of its own.

    Args:
        gating: The output of `topk_gate` or `topk_select`. An index out of range raises ValueError
            on a CPU, and trips a device assertion on a GPU.
        kind: The loss, from the table above.
        groups: The tokens form this many equal runs, one for each router. Their losses are added,
            except that `"entropy"` compares those that have tokens.
        coef: A factor of the loss.
        noise: `[..., E]`, the noise that the gate added. With it, and k below E, `"cv2"` takes a
            load that has a gradient: the sum of each token's chance of having the expert among its
            k highest logits, if that expert's noise were drawn again. Other kinds ignore it.
        noise_scale: `[..., E]`, the standard deviation of the normal `noise`. Give both or neither.

    Returns:
        A float32 scalar.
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


def _logits_grad(
    ctx: Any,
    gating: Gating,
    noise: Tensor | None,
    weights_grad: Tensor | None,
    logits_grad: Tensor | None,
) -> Tensor:
    rule: Rule = ctx.rule
    return operators.select_backward(
        ctx.backend,
        *gating,
        noise,
        weights_grad,
        logits_grad,
        rule.sigmoid,
        rule.renormalize,
        rule.scale,
    )


def _noise_grad(ctx: Any, gating: Gating, noise: Tensor, grad: Tensor | None) -> Tensor | None:
    """`grad` is that of the weights, which alone depend on the noise."""
    return None if grad is None else _logits_grad(ctx, gating, noise, grad, None).to(noise.dtype)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        centroids: Tensor,
        noise: Tensor | None,
        token_mask: Tensor | None,
        selection_bias: Tensor | None,
        kind: str,
        temperature: float,
        rule: Rule,
    ) -> tuple[Tensor, Tensor, Tensor]:
        outputs = operators.gate_forward(
            backend, x, centroids, noise, token_mask, selection_bias, kind, temperature, *rule
        )
        save(ctx, backend, x, centroids, *outputs, noise)
        ctx.kind, ctx.temperature, ctx.masked = kind, temperature, token_mask is not None
        ctx.rule = rule
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(
        ctx: Any, weights_grad: Tensor | None, indices_grad: None, logits_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, centroids, weights, indices, logits, noise = saved(ctx)
        _, wants_x, wants_centroids, wants_noise, *_ = ctx.needs_input_grad
        x_grad = centroids_grad = noise_grad = None
        rule: Rule = ctx.rule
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
                ctx.kind,
                ctx.temperature,
                rule.sigmoid,
                rule.renormalize,
                rule.scale,
                ctx.masked,
                wants_x,
                wants_centroids,
                # In the parameter's own layout, it spares autograd a slow, transposing copy.
                centroids.stride(-1) > centroids.stride(-2),
            )
        if wants_noise:
            noise_grad = _noise_grad(ctx, Gating(weights, indices, logits), noise, weights_grad)
        return (
            None,
            x_grad if wants_x else None,
            centroids_grad if wants_centroids else None,
            noise_grad,
            *[None] * 5,
        )


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        given: Tensor,
        noise: Tensor | None,
        token_mask: Tensor | None,
        selection_bias: Tensor | None,
        rule: Rule,
    ) -> tuple[Tensor, Tensor, Tensor]:
        outputs = operators.select_forward(backend, given, noise, token_mask, selection_bias, *rule)
        save(ctx, backend, *outputs, noise)
        ctx.dtype, ctx.rule = given.dtype, rule
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(
        ctx: Any, weights_grad: Tensor | None, indices_grad: None, logits_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        weights, indices, logits, noise = saved(ctx)
        _, wants_given, wants_noise, *_ = ctx.needs_input_grad
        gating, given_grad = Gating(weights, indices, logits), None
        if wants_given:
            given_grad = _logits_grad(ctx, gating, noise, weights_grad, logits_grad).to(ctx.dtype)
        noise_grad = _noise_grad(ctx, gating, noise, weights_grad) if wants_noise else None
        return None, given_grad, noise_grad, None, None, None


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
