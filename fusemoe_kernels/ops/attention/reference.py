"""mTAND attention in plain PyTorch, with every channel's softmax stored whole."""

import torch
from torch import Tensor

from fusemoe_kernels.runtime.autograd import autocast_dtype, no_autocast, sum_dtype
from fusemoe_kernels.runtime.dropout import draw_seed, keep_mask, keep_scale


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
    out_dtype, dtype = autocast_dtype(value), sum_dtype(query, key, value)
    batch, keys, channels = value.shape
    _, heads, queries, _ = query.shape
    seen = observed_cells(mask, value)
    unobserved = ~seen.any(1, keepdim=True)  # [B, 1, C]
    averaged = seen | unobserved

    with no_autocast(value.device):
        key = torch.where(seen.any(2)[:, None, :, None], key.to(dtype), 0)
        value = torch.where(averaged if empty == "mean" else seen, value.to(dtype), 0)
        scores = query.to(dtype) @ key.mT * score_scale(scale, query)
        filler = torch.where(averaged, 0.0, -torch.inf).to(dtype)[:, None, None]
        weights = torch.where(seen[:, None, None], scores[..., None], filler).softmax(3)
        if (seed := draw_seed(dropout_p, value.device)) is not None:
            rows = torch.arange(batch * heads * keys * channels, device=value.device)
            columns = torch.arange(queries, device=value.device)[:, None, None]
            keep = keep_mask(seed, dropout_p, rows.view(batch, heads, 1, keys, channels), columns)
            weights = weights * keep * keep_scale(dropout_p)
        return (weights * value[:, None, None]).sum(3).transpose(1, 2).to(out_dtype)


def score_scale(scale: float | None, query: Tensor) -> float:
    return max(query.shape[3], 1) ** -0.5 if scale is None else scale


def boolean_mask(mask: Tensor | None) -> Tensor | None:
    """The mask as booleans [B, Lk, C or 1]."""
    if mask is None:
        return None
    mask = mask if mask.dtype == torch.bool else mask != 0
    return mask if mask.ndim == 3 else mask[..., None]


def observed_cells(mask: Tensor | None, value: Tensor) -> Tensor:
    """The mask as booleans of value's shape."""
    seen = boolean_mask(mask)
    return torch.ones_like(value, dtype=torch.bool) if seen is None else seen.expand(value.shape)


def embed_series(
    times: Tensor,
    query_times: Tensor,
    frequencies: Tensor,
    phases: Tensor,
    value: Tensor,
    mask: Tensor | None,
    counts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    def embed(times: Tensor) -> Tensor:
        angles = times[..., None] * frequencies + phases
        return torch.cat([angles[..., :1], angles[..., 1:].sin()], 2).to(value.dtype)

    seen = observed_cells(mask, value)
    live = seen.sum(2) > 0
    key_features = torch.where(live[..., None], embed(torch.where(live, times, 0)), 0)
    count = seen.to(times.dtype).sum(1, keepdim=True)
    count_features = torch.cat([count.clamp(max=1), count.log1p()], 2).to(value.dtype)
    return key_features, embed(query_times), count_features if counts else count_features[..., :0]
