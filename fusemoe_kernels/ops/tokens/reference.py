"""The token operations in plain PyTorch, which is also how a GPU runs them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype
from fusemoe_kernels.runtime.dropout import draw_seed, keep_mask, keep_scale


def stack_tokens(
    encodings: Sequence[Tensor], masks: Sequence[Tensor], embeddings: Tensor, length: int
) -> Tensor:
    x = by_time(encodings, length)
    return fill_missing(x, presence(masks)[:, None], embeddings[:, None, None])


def fill_missing(x: Tensor, present: Tensor, embedding: Tensor) -> Tensor:
    """`present` runs along the leading axes of x."""
    present = present[(...,) + (None,) * (x.ndim - present.ndim)]
    return torch.where(present, x, embedding.to(x.dtype))


def by_time(encodings: Sequence[Tensor], length: int) -> Tensor:
    return torch.stack([own.transpose(0, 1).expand(length, -1, -1) for own in encodings])


def presence(masks: Sequence[Tensor]) -> Tensor:
    """[M, B]: whether each mask [B, ...] holds a True."""
    # `any` over no steps is True in ONNX, and a CPU reduces bytes far faster than bools.
    hidden = [mask.logical_not().byte() for mask in masks]
    absent = [own if own.ndim == 1 else own.flatten(1).all(1).byte() for own in hidden]
    return torch.stack(absent) == 0


def pool_tokens(x: Tensor, kinds: Sequence[str]) -> Tensor:
    pooled = [
        x[:, -1] if kind == "last" else x.mean(1) if kind == "mean" else x.amax(1) for kind in kinds
    ]
    return torch.cat([own.transpose(0, 1) for own in pooled], 2).flatten(1)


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
    dtype, (groups, tokens, _), (_, _, batch, width) = sum_dtype(x, weight), weight.shape, x.shape

    def norm(rows: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(rows, (width,), scale.to(dtype), shift.to(dtype), eps)

    with no_autocast(x.device):
        columns = norm(x.to(dtype), scale1, shift1).flatten().view(groups, tokens, batch * width)
        product = torch.bmm(weight.to(dtype), columns).view(x.shape)
        if (seed := draw_seed(dropout_p, x.device)) is not None:
            rows = torch.arange(groups * tokens * batch, device=x.device).view(*x.shape[:3], 1)
            keep = keep_mask(seed, dropout_p, rows, torch.arange(width, device=x.device))
            product = product * keep * keep_scale(dropout_p)
        mixed = x + product
        return mixed.to(x.dtype), norm(mixed, scale2, shift2).to(x.dtype)
