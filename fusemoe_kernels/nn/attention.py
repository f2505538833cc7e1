"""The mTAND layer: from an irregular series to features on a regular grid of times."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn import cpu_shortcuts
from fusemoe_kernels.nn.checks import refuse_per_sample_gradients
from fusemoe_kernels.nn.tensors import widest
from fusemoe_kernels.ops.attention.embedding import embed_series
from fusemoe_kernels.ops.attention.functions import check_mask, mtand_attention
from fusemoe_kernels.ops.attention.reference import boolean_mask, observed_cells
from fusemoe_kernels.runtime.autograd import autocast_dtype, sum_dtype
from fusemoe_kernels.runtime.checks import (
    FLOATS,
    INTEGERS,
    check_int,
    check_number,
    check_same,
    check_same_device,
    check_tensor,
    python_arguments,
)
from fusemoe_kernels.runtime.plain import members, once_per_signature


class MultiTimeAttention(nn.Module):
    """Multi-time attention (mTAND; Shukla and Marlin, 2021) with its own time embedding.

    Each head interpolates every channel at the query times, by attending from their embeddings to
    those of the times at which the channel was observed. A linear map mixes heads and channels.

    Args:
        channels: C, the number of variables in the series.
        out_features: The width of the result.
        embed_time: The number of time features: one affine in time, the others sines.
        num_heads: Must divide `embed_time`.
        num_queries: The default queries are this many evenly spaced times over `time_range`.
        time_range: The times, in your own unit, that are mapped to 0 and 1. Times in a dtype that
            is too coarse for it, such as a day of Unix times in float32, are refused: pass float64
            or int64. Under FSDP2's mixed precision, keep them so with `cast_forward_inputs=False`.
        counts: Also feed each channel's presence and log count to the output projection, since
            an average cannot tell "never measured" from "typical".
        dropout: The probability of dropping an attention weight in training.
        device: Where the parameters are made.
        dtype: Their dtype.
    """

    @python_arguments
    def __init__(
        self,
        channels: int,
        out_features: int,
        *,
        embed_time: int = 64,
        num_heads: int = 8,
        num_queries: int = 48,
        time_range: tuple[float, float] = (0.0, 1.0),
        counts: bool = False,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("channels", channels, 1)
        check_int("out_features", out_features, 1)
        check_int("embed_time", embed_time, 1)
        check_int("num_heads", num_heads, 1)
        check_int("num_queries", num_queries, 1)
        check_number("dropout", dropout, 0, 1)
        _check_time_range(time_range)
        if embed_time % num_heads:
            raise ValueError(f"num_heads must divide embed_time, got {num_heads} and {embed_time}")
        self.channels, self.out_features = channels, out_features
        self.embed_time, self.num_heads, self.num_queries = embed_time, num_heads, num_queries
        self.time_range, self.counts, self.dropout = tuple(time_range), counts, dropout

        def linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias, device=device, dtype=dtype)

        self.frequencies = nn.Parameter(torch.empty(embed_time, device=device, dtype=dtype))
        self.phases = nn.Parameter(torch.empty(embed_time, device=device, dtype=dtype))
        self.query_proj = linear(embed_time, embed_time, bias=True)
        # A bias would add the same to every key's score, which a softmax ignores.
        self.key_weight = nn.Parameter(
            torch.empty(embed_time, embed_time, device=device, dtype=dtype)
        )
        self.output_proj = linear(num_heads * channels, out_features, bias=True)
        self.count_proj = linear(2 * channels, out_features, bias=False) if counts else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start every map as the nn.Linear that stands in its place in mTAN would."""
        nn.init.uniform_(self.frequencies, -1, 1)
        nn.init.uniform_(self.phases, -1, 1)
        self.query_proj.reset_parameters()
        nn.init.uniform_(self.key_weight, -(self.embed_time**-0.5), self.embed_time**-0.5)
        bound = ((self.num_heads + 2 * self.counts) * self.channels) ** -0.5
        for projection in (self.output_proj, self.count_proj):
            for parameter in () if projection is None else projection.parameters():
                nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self,
        values: Tensor,
        times: Tensor,
        mask: Tensor | None = None,
        query_times: Tensor | None = None,
    ) -> Tensor:
        """Interpolate a batch of series.

        Args:
            values: [B, Lk, C], where Lk may be 0.
            times: [B, Lk], in the unit of `time_range` and in any order.
            mask: [B, Lk, C], [B, Lk, 1] or [B, Lk], non-zero where a value was observed. Masked
                values, and the times of wholly masked steps, may hold anything.
            query_times: [Lq] or [B, Lq] in the unit of `times`, in place of the even grid.

        Returns:
            The features at the query times, [B, Lq, out_features].
        """
        refuse_per_sample_gradients(self)
        own = members(self, "frequencies", "phases", "key_weight")
        _check_series(values, times, mask, query_times, self.channels, self.time_range, *own)
        dtype = autocast_dtype(own[2])
        if values.dtype != dtype:
            check_same("dtype", "values", autocast_dtype(values), "the layer", dtype)
            values = values.to(dtype)
        mask, dropout_p = boolean_mask(mask), self.dropout if self.training else 0.0
        times = self._to_unit(times)
        if query_times is None:
            output = cpu_shortcuts.time_attention(self, values, times, mask, dropout_p)
            if output is not None:
                return output

        query, key, count_features = self._embed(values, times, mask, query_times)
        attended = mtand_attention(query, key, values, mask, dropout_p=dropout_p)  # [B, Lq, H, C]
        output_proj, count_proj = members(self, "output_proj", "count_proj")
        output = output_proj(attended.flatten(2))
        return output if count_proj is None else output + count_proj(count_features)

    def attention_weights(
        self, times: Tensor, mask: Tensor | None, channel: int, query_times: Tensor | None = None
    ) -> Tensor:
        """One channel's attention weights, without dropout, for plotting.

        Args:
            times: As in `forward`.
            mask: As in `forward`.
            channel: The channel's index.
            query_times: As in `forward`.

        Returns:
            [B, num_heads, Lq, Lk]. Each row sums to 1 over the steps that observed the channel, or
                is 0 if none did.
        """
        check_int("channel", channel, 0, self.channels - 1)
        check_tensor("times", times, "B, Lk", FLOATS + INTEGERS)
        values = times.new_zeros((), dtype=autocast_dtype(self.key_weight))
        values = values.expand(*times.shape, self.channels)
        own = self.frequencies, self.phases, self.key_weight
        _check_series(values, times, mask, query_times, self.channels, self.time_range, *own)
        query, key, _ = self._embed(values, self._to_unit(times), boolean_mask(mask), query_times)
        scores = (query @ key.mT).to(sum_dtype(query)) * query.shape[3] ** -0.5
        hidden = ~observed_cells(mask, values)[:, None, None, :, channel]
        lowest = torch.finfo(scores.dtype).min
        return scores.masked_fill(hidden, lowest).softmax(3).masked_fill(hidden, 0)

    def extra_repr(self) -> str:
        return (
            f"{self.channels}, {self.out_features}, embed_time={self.embed_time}, "
            f"num_heads={self.num_heads}, num_queries={self.num_queries}, "
            f"time_range={self.time_range}, counts={self.counts}, dropout={self.dropout}"
        )

    def _embed(
        self, values: Tensor, times: Tensor, mask: Tensor | None, query_times: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries [B or 1, H, Lq, d], the keys [B, H, Lk, d] and the counts' features.

        `times` are mapped to [0, 1] already, and `query_times` are not.
        """
        if query_times is None:
            grid = torch.linspace(0, 1, self.num_queries, dtype=times.dtype, device=times.device)
        else:
            grid = self._to_unit(query_times)
        frequencies, phases, query_proj, key_weight = members(
            self, "frequencies", "phases", "query_proj", "key_weight"
        )
        key, query, count_features = embed_series(
            times, torch.atleast_2d(grid), frequencies, phases, values, mask, self.counts
        )
        query, key = query_proj(query), F.linear(key, key_weight)
        return self._split_heads(query), self._split_heads(key), count_features

    def _split_heads(self, x: Tensor) -> Tensor:
        """[B, L, embed_time] -> [B, H, L, d]."""
        if self.num_heads == 1:
            return x.unsqueeze(1)
        return x.unflatten(2, (self.num_heads, self.embed_time // self.num_heads)).transpose(1, 2)

    def _to_unit(self, times: Tensor) -> Tensor:
        """Times mapped to [0, 1]. Timestamps keep their digits until the start is taken off."""
        (start, end), dtype = self.time_range, sum_dtype(*members(self, "frequencies"))
        if times.dtype == dtype and (start, end) == (0, 1):
            return times
        wide = times.to(sum_dtype(times)) if times.is_floating_point() else widest(times)
        unit = wide if (start, end) == (0, 1) else (wide - start) / (end - start)
        return unit.to(dtype).to(times.device)


@once_per_signature
def _check_series(
    values: Tensor,
    times: Tensor,
    mask: Tensor | None,
    query_times: Tensor | None,
    channels: int,
    time_range: tuple[float, ...],
    *weights: Tensor,
) -> None:
    check_tensor("values", values, "B, Lk, C")
    check_same("channels", "values", values.shape[2], "the layer", channels)
    check_tensor("times", times, "B, Lk", FLOATS + INTEGERS)
    check_same("batch and length", "times", times.shape, "values", values.shape[:2])
    check_mask(mask, *values.shape)
    if query_times is not None:
        check_tensor("query_times", query_times, "..., Lq", FLOATS + INTEGERS)
        if query_times.ndim > 2 or query_times.shape[:-1] not in ((), (1,), times.shape[:1]):
            raise ValueError(
                f"query_times must have shape [Lq] or [{times.shape[0]}, Lq], "
                f"got {list(query_times.shape)}"
            )
    check_same_device(times=times, values=values, mask=mask, query_times=query_times)
    check_same("device", "times", times.device, "the layer", weights[0].device)
    _check_resolution("times", times, time_range)
    if query_times is not None:
        _check_resolution("query_times", query_times, time_range)


def _check_resolution(name: str, times: Tensor, time_range: tuple[float, ...]) -> None:
    """Far from 0, a float's steps may be so long that the times of a short range run together."""
    if not times.is_floating_point():
        return
    (start, end), limits = time_range, torch.finfo(times.dtype)
    farthest = max(abs(start), abs(end))
    # 16 bits resolve about 1 / 128 of a range that starts at 0, and may lose one more bit. Wider
    # types must resolve it as well as float16 resolves [0, 1].
    coarsest = 1 / 64 if limits.bits == 16 else 1 / 2048
    too_coarse = farthest > limits.max or farthest * limits.eps > coarsest * (end - start)
    if too_coarse and times.shape[-1] > 0:
        raise ValueError(
            f"{name} of dtype {times.dtype} cannot resolve time_range={time_range}. Pass float64 "
            "or int64 times, or subtract the start first and let the range begin at 0. FSDP2 casts "
            "inputs unless its MixedPrecisionPolicy has cast_forward_inputs=False"
        )


def _check_time_range(time_range: tuple[float, float]) -> None:
    if not isinstance(time_range, tuple | list) or len(time_range) != 2:
        raise TypeError(f"time_range must be a pair (start, end), got {time_range!r}")
    for time in time_range:
        check_number("time_range", time)
    if time_range[0] >= time_range[1]:
        raise ValueError(f"time_range must start before it ends, got {time_range}")
