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
    _, heads, queries, head_dim = query.shape
    seen = torch.ones_like(value, dtype=torch.bool) if mask is None else mask != 0
    seen = (seen[..., None] if seen.ndim == 2 else seen).expand(batch, keys, channels)
    unobserved = ~seen.any(1, keepdim=True)  # [B, 1, C]
    averaged = seen | unobserved

    with no_autocast(value.device):
        key = torch.where(seen.any(2)[:, None, :, None], key.to(dtype), 0)
        value = torch.where(averaged if empty == "mean" else seen, value.to(dtype), 0)
        scores = query.to(dtype) @ key.mT * (head_dim**-0.5 if scale is None else scale)
        filler = torch.where(averaged, 0.0, -torch.inf).to(dtype)[:, None, None]
        weights = torch.where(seen[:, None, None], scores[..., None], filler).softmax(3)
        if (seed := draw_seed(dropout_p, value.device)) is not None:
            rows = torch.arange(batch * heads * keys * channels, device=value.device)
            columns = torch.arange(queries, device=value.device)[:, None, None]
            keep = keep_mask(seed, dropout_p, rows.view(batch, heads, 1, keys, channels), columns)
            weights = weights * keep * keep_scale(dropout_p)
        return (weights * value[:, None, None]).sum(3).transpose(1, 2).to(out_dtype)


def observed_cells(mask: Tensor | None, value: Tensor) -> Tensor:
    """The mask as booleans of value's shape."""
    seen = torch.ones_like(value, dtype=torch.bool) if mask is None else mask != 0
    return (seen[..., None] if seen.ndim == 2 else seen).expand(value.shape)


def embed_times(times: Tensor, frequencies: Tensor, phases: Tensor) -> Tensor:
    angles = times[..., None] * frequencies + phases
    return torch.cat([angles[..., :1], angles[..., 1:].sin()], -1)
