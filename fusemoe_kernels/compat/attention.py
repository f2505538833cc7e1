"""What the stand-ins for mTAN's and FuseMoE's `multiTimeAttention` have in common."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fusemoe_kernels.ops.attention.functions import check_mask, mtand_attention
from fusemoe_kernels.ops.attention.reference import observed_cells
from fusemoe_kernels.runtime.autograd import autocast_dtype
from fusemoe_kernels.runtime.checks import (
    check_int,
    check_same,
    check_same_device,
    check_tensor,
    python_arguments,
)


class ProjectedAttention(nn.Module):
    """`linears` project the queries, the keys and the result of `mtand_attention`."""

    @python_arguments
    def __init__(
        self, input_dim: int, nhidden: int = 16, embed_time: int = 16, num_heads: int = 1
    ) -> None:
        super().__init__()
        check_int("input_dim", input_dim, 1)
        check_int("nhidden", nhidden, 1)
        check_int("embed_time", embed_time, 1)
        check_int("num_heads", num_heads, 1)
        if embed_time % num_heads:
            raise ValueError(f"num_heads must divide embed_time, got {num_heads} and {embed_time}")
        self.embed_time, self.embed_time_k = embed_time, embed_time // num_heads
        self.h, self.dim, self.nhidden = num_heads, input_dim, nhidden
        self.linears = nn.ModuleList(
            [
                nn.Linear(embed_time, embed_time),
                nn.Linear(embed_time, embed_time),
                nn.Linear(num_heads * input_dim, nhidden),
            ]
        )

    def extra_repr(self) -> str:
        return f"num_heads={self.h}"

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout: float | Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`dropout` is a probability, or anything else to apply to the attention weights."""
        self._check(query, key, value)
        if mask is not None:
            mask = _batch_mask(mask, value)
            # A NaN in a padded step's key would still reach the gradient of its projection.
            steps = mask.any(2, keepdim=True)
            if key.shape[0] == 1:
                steps = steps.any(0, keepdim=True)
            key = torch.where(steps, key, 0)
        project_query, project_key, project_result = self.linears
        heads = (self.h, self.embed_time_k)
        query = project_query(query).unflatten(2, heads).transpose(1, 2)
        key = project_key(key).unflatten(2, heads).transpose(1, 2)
        if autocast_dtype(value) != query.dtype:
            value = value.to(query.dtype)
        if callable(dropout):
            attended = _attend_through(dropout, query, key, value, mask)
        else:
            attended = mtand_attention(query, key, value, mask, dropout_p=dropout, empty="mean")
        return project_result(attended.flatten(2))

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        check_tensor("value", value, "B, Lk, input_dim", None)
        check_same("channels", "value", value.shape[2], "the layer", self.dim)
        for name, embedded in (("query", query), ("key", key)):
            check_tensor(name, embedded, "B or 1, L, embed_time")
            check_same("embed_time", name, embedded.shape[2], "the layer", self.embed_time)
            if embedded.shape[0] != 1:
                check_same("batch size", name, embedded.shape[0], "value", value.shape[0])
        check_same("number of keys", "key", key.shape[1], "value", value.shape[1])


def _batch_mask(mask: Tensor, value: Tensor) -> Tensor:
    """The mask as bool [B, Lk, C or 1]. Like the originals, this takes one shared by the batch."""
    batch, keys, channels = value.shape
    check_tensor("mask", mask, "B, Lk, ...", None)
    check_mask(mask, 1 if mask.shape[0] == 1 else batch, keys, channels)
    check_same_device(value=value, mask=mask)
    return (mask[..., None] if mask.ndim == 2 else mask).bool().expand(batch, -1, -1)


def _attend_through(
    dropout: Callable[[Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """No kernel can run a module of the user's, so it gets the weights [B, H, Lq, Lk, C] whole."""
    seen = observed_cells(mask, value)
    value = torch.where(seen | ~seen.any(1, keepdim=True), value, 0)
    scores = (query @ key.mT * query.shape[3] ** -0.5)[..., None]
    weights = torch.where(seen[:, None, None], scores, torch.finfo(scores.dtype).min).softmax(3)
    return (dropout(weights) * value[:, None, None]).sum(3).transpose(1, 2)
