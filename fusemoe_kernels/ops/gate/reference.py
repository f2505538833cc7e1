"""The gates and their balance losses in plain PyTorch."""

import math

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate.gating import GATES, LOSSES, Gating, softmax_over_all
from fusemoe_kernels.ops.routing.reference import best_first
from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype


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
    dtype = sum_dtype(x, centroids, noise)
    x, centroids = x.to(dtype), centroids.to(dtype)
    if token_mask is not None:
        x = torch.where(token_mask[..., None] != 0, x, 0)
    if centroids.ndim == 3:  # one router for each x[g]
        centroids = centroids[(slice(None),) + (None,) * (x.ndim - 2)]
    with no_autocast(x.device):
        logits = _logits(x[..., None, :], centroids, kind) / temperature
    return topk_select(logits, k, noise=noise, normalize=normalize, token_mask=token_mask)


def topk_select(
    logits: Tensor,
    k: int,
    *,
    noise: Tensor | None = None,
    normalize: str | None = None,
    token_mask: Tensor | None = None,
) -> Gating:
    logits = logits.to(sum_dtype(logits, noise))
    real = torch.ones_like(logits[..., 0]) if token_mask is None else token_mask
    real = real[..., None] != 0
    logits = torch.where(real, logits, 0)
    noisy = logits if noise is None else logits + torch.where(real, noise, 0)
    indices = best_first(noisy)[..., :k]
    if softmax_over_all(normalize, k):
        weights = noisy.softmax(-1).gather(-1, indices)
    else:
        weights = noisy.gather(-1, indices).softmax(-1)
    return Gating(torch.where(real, weights, 0), torch.where(real, indices, -1), logits)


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
    else:
        _check_known(kind, "entropy", LOSSES)
        present = (tokens > 0).sum().clamp_min(1)
        losses = _entropy(usage).sum() / present - _entropy(usage.sum(0) / present)
    return coef * losses.sum()


def _logits(x: Tensor, centroids: Tensor, kind: str) -> Tensor:
    if kind == "softmax":
        return (x * centroids).sum(-1)
    if kind == "laplace_l1":
        return -(x - centroids).abs().sum(-1)
    squared = (x - centroids).square().sum(-1)
    if kind == "gaussian":
        return -squared
    _check_known(kind, "laplace", GATES)
    return -_root(squared)


def _check_known(kind: str, last: str, kinds: tuple[str, ...]) -> None:
    """A kind that no earlier branch took must not pass for the last."""
    if kind != last:
        raise ValueError(f"kind must be one of {kinds}, got {kind!r}")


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
