"""A stand-in for the attention of mTAN (reml-lab/mTAN)."""

from torch import Tensor, nn

from fusemoe_kernels.compat.attention import ProjectedAttention

__all__ = ["multiTimeAttention"]


class multiTimeAttention(ProjectedAttention):
    """mTAN's class of this name, on `mtand_attention`."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: nn.Module | None = None,
    ) -> Tensor:
        """Attend from query [B or 1, Lq, embed_time] to key [B or 1, Lk, embed_time].

        `value` is [B, Lk, input_dim], and `mask` the same or [B, Lk, 1]. Gives [B, Lq, nhidden].
        An `nn.Dropout` runs inside the kernel. Any other module takes the original's slow path.
        """
        if dropout is None or type(dropout) is nn.Identity:
            return self._attend(query, key, value, mask, 0.0)
        if type(dropout) is nn.Dropout:
            return self._attend(query, key, value, mask, dropout.p if dropout.training else 0.0)
        if not callable(dropout):
            raise TypeError(f"dropout must be a module or None, got {dropout!r}")
        return self._attend(query, key, value, mask, dropout)
