"""Everything that MultiTimeAttention derives from a series' times and mask, as one operation."""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.attention import operators, reference
from fusemoe_kernels.ops.attention.operators import ATTENTION
from fusemoe_kernels.runtime.autograd import apply, save, saved
from fusemoe_kernels.runtime.backend import choose_backend


def embed_series(
    times: Tensor,
    query_times: Tensor,
    frequencies: Tensor,
    phases: Tensor,
    value: Tensor,
    mask: Tensor | None,
    counts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The features of times [B, Lk] and of query_times [B or 1, Lq], and the channels' counts.

    Feature 0 is time * frequency + phase, and the others are the sines of such angles. A step that
    observes no channel gets zeros, whatever its time. The third result is [B, 1, 2 * C], each
    channel's presence and then log(1 + its count), or [B, 1, 0] without `counts`.

    `value` [B, Lk, C] gives only its shape, and the dtype of the results. `mask` is boolean,
    [B, Lk, C or 1]. The caller has checked the arguments.
    """
    backend = choose_backend(ATTENTION, value, times, frequencies)
    if backend == "reference" or times.requires_grad or query_times.requires_grad:
        return reference.embed_series(times, query_times, frequencies, phases, value, mask, counts)
    frequencies, phases = frequencies.float(), phases.float()
    return apply(
        _EmbedSeries, backend, times, query_times, frequencies, phases, value.detach(), mask, counts
    )


class _EmbedSeries(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        times: Tensor,
        query_times: Tensor,
        frequencies: Tensor,
        phases: Tensor,
        value: Tensor,
        mask: Tensor | None,
        counts: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        key_features, query_features, count_features, live = operators.embed_series(
            backend, times, query_times, frequencies, phases, value, mask, counts
        )
        save(ctx, backend, times, query_times, frequencies, phases, live)
        ctx.mark_non_differentiable(count_features)
        return key_features, query_features, count_features

    @staticmethod
    def backward(
        ctx: Any, key_grad: Tensor, query_grad: Tensor, _: Tensor
    ) -> tuple[Tensor | None, ...]:
        grads = operators.embed_series_backward(ctx.backend, key_grad, query_grad, *saved(ctx))
        return None, None, None, *grads.unbind(), None, None, None
