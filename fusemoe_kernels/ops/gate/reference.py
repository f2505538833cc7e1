"""The gates and their balance losses in plain PyTorch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.ops.gate.gating import LOSSES, Gating, renormalizes
from fusemoe_kernels.ops.routing.reference import best_first
from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype
from fusemoe_kernels.runtime.checks import check_choice

# Each kind's logits, from tokens and centroids that broadcast against each other.
KINDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "laplace": lambda x, centroids: -_root((x - centroids).square().sum(-1)),
    "laplace_l1": lambda x, centroids: -(x - centroids).abs().sum(-1),
    "gaussian": lambda x, centroids: -(x - centroids).square().sum(-1),
    "softmax": lambda x, centroids: (x * centroids).sum(-1),
}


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
    check_choice("kind", kind, KINDS)
    dtype = sum_dtype(x, centroids, noise)
    x, centroids = x.to(dtype), centroids.to(dtype)
    if token_mask is not None:
        x = torch.where(token_mask[..., None] != 0, x, 0)
    if centroids.ndim == 3:  # one router for each x[g]
        centroids = centroids[(slice(None),) + (None,) * (x.ndim - 2)]
    with no_autocast(x.device):
        logits = KINDS[kind](x[..., None, :], centroids) / temperature
    return topk_select(
        logits,
        k,
        noise=noise,
        normalize=normalize,
        token_mask=token_mask,
        score=score,
        scale=scale,
        selection_bias=selection_bias,
        expert_groups=expert_groups,
        top_groups=top_groups,
    )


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
    logits = logits.to(sum_dtype(logits, noise))
    real = torch.ones_like(logits[..., 0]) if token_mask is None else token_mask
    real = real[..., None] != 0
    logits = torch.where(real, logits, 0)
    noisy = logits if noise is None else logits + torch.where(real, noise, 0)
    indices = preference(noisy, score, selection_bias, expert_groups, top_groups)[..., :k]
    weights = choice_weights(noisy, indices, score, normalize, scale)
    return Gating(torch.where(real, weights, 0), torch.where(real, indices, -1), logits)


def preference(
    noisy: Tensor,
    score: str,
    selection_bias: Tensor | None,
    expert_groups: int,
    top_groups: int | None,
) -> Tensor:
    """All experts [..., E], best first. Those outside a token's best groups come last."""
    keys = noisy  # in the scores' order, without their ties where they round to 0 or 1
    if selection_bias is not None:
        if selection_bias.ndim == 2:  # one row for each noisy[g]
            selection_bias = selection_bias[(slice(None),) + (None,) * (noisy.ndim - 2)]
        keys = _scores(noisy, score) + selection_bias.to(noisy.dtype)
    order = best_first(keys)
    if top_groups is None or top_groups == expert_groups:
        return order
    size = noisy.shape[-1] // expert_groups
    biased = _scores(noisy, score) if selection_bias is None else keys
    groups = biased.unflatten(-1, (expert_groups, size))
    ratings = groups.gather(-1, best_first(groups)[..., :2]).sum(-1)
    group_ranks = best_first(ratings).argsort(dim=-1)
    admitted = group_ranks.gather(-1, order // size) < top_groups
    return order.gather(-1, best_first(admitted.to(keys.dtype)))


def choice_weights(
    noisy: Tensor, indices: Tensor, score: str, normalize: str | None, scale: float
) -> Tensor:
    """The weights [..., k] of any choices, from the noisy logits [..., E]."""
    if renormalizes(normalize, indices.shape[-1]):
        # In log space, since every chosen score may underflow.
        chosen = noisy.gather(-1, indices)
        weights = (-F.softplus(-chosen, threshold=40) if score == "sigmoid" else chosen).softmax(-1)
    else:
        weights = _scores(noisy, score).gather(-1, indices)
    return weights if scale == 1 else scale * weights


def balance_loss(
    gating: Gating,
    kind: str = "cv2",
    *,
    groups: int = 1,
    coef: float = 1.0,
    noise: Tensor | None = None,
    noise_scale: Tensor | None = None,
) -> Tensor:
    weights, indices, logits = (x.reshape(groups, -1, x.shape[-1]) for x in gating)
    k, experts = indices.shape[-1], logits.shape[-1]
    real = indices[..., :1] >= 0  # [G, T, 1]
    dtype = sum_dtype(weights, logits, noise, noise_scale)
    weights = torch.where(indices >= 0, weights.to(dtype), 0)
    logits = torch.where(real, logits.to(dtype), 0)
    tokens = real.sum(1)
    chosen = indices[..., None] == torch.arange(experts, device=logits.device)  # [G, T, k, E]
    load = chosen.sum((1, 2)).to(logits.dtype)
    usage = (logits.softmax(-1) * real).sum(1) / tokens.clamp_min(1)  # [G, E]

    if kind == "cv2":
        if noise is not None and noise_scale is not None and k < experts:
            noisy = logits + torch.where(real, noise.reshape(logits.shape), 0)
            scale = torch.where(real, noise_scale.reshape(logits.shape), 1)
            last_in, first_out = noisy.gather(-1, best_first(noisy)[..., k - 1 : k + 1]).split(
                1, -1
            )
            margin = (logits - torch.where(noisy > first_out, first_out, last_in)) / scale
            load = (0.5 * (1 + torch.erf(margin / math.sqrt(2))) * real).sum(1)
        losses = _squared_variation((chosen * weights[..., None]).sum((1, 2)))
        losses = losses + _squared_variation(load)
    elif kind == "switch":
        losses = experts * (load / (k * tokens.clamp_min(1)) * usage).sum(-1)
    elif kind == "usage":
        losses = usage.square().sum(-1)
    elif kind == "cv":
        losses = _root(_squared_variation(usage))
    elif kind == "entropy":
        present = (tokens > 0).sum().clamp_min(1)
        losses = _entropy(usage).sum() / present - _entropy(usage.sum(0) / present)
    else:
        raise ValueError(f"kind must be one of {LOSSES}, got {kind!r}")
    return coef * losses.sum()


def _scores(noisy: Tensor, score: str) -> Tensor:
    return noisy.sigmoid() if score == "sigmoid" else noisy.softmax(-1)


def _root(x: Tensor) -> Tensor:
    """The square root, with a gradient of 0 at 0."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def _squared_variation(v: Tensor) -> Tensor:
    mean = v.mean(-1, keepdim=True)
    variance = (v - mean).square().sum(-1) / max(v.shape[-1] - 1, 1)
    # The ONNX optimiser takes the addition for one of 0, but keeps the clamp.
    return variance / (mean[..., 0].square() + 1e-10).clamp_min(1e-10)


def _entropy(p: Tensor) -> Tensor:
    return -(p * torch.where(p > 0, p, 1).log()).sum(-1)
