"""The mixer step in plain PyTorch, with the dropout pattern of its kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype
from fusemoe_kernels.runtime.dropout import draw_seed, keep_mask, keep_scale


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
    dtype, (groups, tokens, _), (_, _, batch, width) = sum_dtype(x, weight), weight.shape, x.shape

    def norm(rows: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(rows, (width,), scale.to(dtype), shift.to(dtype), eps)

    with no_autocast(x.device):
        columns = (
            norm(x.to(dtype), before_scale, before_shift)
            .flatten()
            .view(groups, tokens, batch * width)
        )
        product = torch.bmm(weight.to(dtype), columns).view(x.shape)
        if (seed := draw_seed(dropout_p, x.device)) is not None:
            rows = torch.arange(groups * tokens * batch, device=x.device).view(*x.shape[:3], 1)
            keep = keep_mask(seed, dropout_p, rows, torch.arange(width, device=x.device))
            product = product * keep * keep_scale(dropout_p)
        mixed = x + product
        return mixed.to(x.dtype), norm(mixed, after_scale, after_shift).to(x.dtype)
