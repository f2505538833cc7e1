"""A stand-in for the attention of mTAN (reml-lab/mTAN)."""

from torch import Tensor, nn

from fusemoe_kernels.compat.attention import ProjectedAttention

__all__ = ["multiTimeAttention"]


class multiTimeAttention(ProjectedAttention):
    """mTAN's class of this name, on `fk.mtand_attention`.

    Unlike the original, it works in float16, gives a masked cell no weight at all, and keeps NaN
    under the mask from the channels that have observations. As in the original, a channel with no
    observation gives the mean of all its values, so keep their padding finite.

    Args:
        input_dim: The number of channels.
        nhidden: The width of the output.
        embed_time: The width of the embedded times.
        num_heads: The number of heads, which must divide `embed_time`.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: nn.Module | None = None,
    ) -> Tensor:
        """Interpolate each channel at the query times.

        Args:
            query: The embedded query times, `[B or 1, Lq, embed_time]`.
            key: The embedded times of the observations, `[B or 1, Lk, embed_time]`.
            value: The observations, `[B, Lk, input_dim]`.
            mask: Non-zero where observed, `[B, Lk, input_dim]` or `[B, Lk, 1]`.
            dropout: A module for the attention weights. An `nn.Dropout` runs inside the kernel,
                which draws another pattern and skips its hooks. Any other takes the original's slow
                path.

        Returns:
            `[B, Lq, nhidden]`.
        """
        if dropout is None or type(dropout) is nn.Identity:
            return self._attend(query, key, value, mask, 0.0)
        if type(dropout) is nn.Dropout:
            return self._attend(query, key, value, mask, dropout.p if dropout.training else 0.0)
        if not callable(dropout):
            raise TypeError(f"dropout must be a module or None, got {dropout!r}")
        return self._attend(query, key, value, mask, dropout)
