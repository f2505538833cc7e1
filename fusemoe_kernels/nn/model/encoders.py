"""The encoders of `FuseMoE` besides `MultiTimeAttention`: for static values, and the user's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.weights import Device, dtype_of
from fusemoe_kernels.runtime.checks import check_int, check_same, check_tensor
from fusemoe_kernels.runtime.plain import members, once_per_signature


class StaticEncoder(nn.Module):
    """One token [B, 1, width] from values [B, C] and from which of them are known."""

    def __init__(
        self, channels: int, width: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        check_int("channels", channels, 1)
        self.channels = channels
        self.output = nn.Linear(2 * channels, width, device=device, dtype=dtype)

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        _check_static(values, mask, self.channels)
        known = torch.ones_like(values, dtype=torch.bool) if mask is None else mask.bool()
        if known.ndim == 1 or known.shape[1] != self.channels:
            known = (known[:, None] if known.ndim == 1 else known).expand_as(values)
        features = torch.cat([torch.where(known, values, 0), known], 1)
        (output,) = members(self, "output")
        weight = getattr(output, "weight", None)  # a method, once it is quantised
        dtype = weight.dtype if type(weight) is nn.Parameter else dtype_of(output)
        return output(features.to(dtype)).unsqueeze(1)


def run_own_encoder(
    encoder: nn.Module, given: Sequence[Any], num_queries: int, width: int
) -> Tensor:
    """The tokens [B, num_queries or 1, width] that a user's module makes of one entry of a batch.

    The module is shielded from NaN under the mask, and from samples with nothing to average. Its
    result for those is discarded, but a NaN in it would still reach the gradients.
    """
    values, *times, mask = given
    leading = values.shape[: 1 + len(times)]  # [B] or [B, Lk]
    _check_own_input(values, times[0] if times else None, mask)
    if mask is None:
        mask = values.new_ones(leading, dtype=torch.bool)
    else:
        mask = mask.bool()
        values = values.masked_fill(~_with_axes(mask, values.ndim), 0)
    if times:
        steps = mask.flatten(2).any(2) if mask.ndim > 2 else mask
        empty = ~steps.any(1)
        tokens = encoder(
            values, times[0].masked_fill(~steps, 0), mask | _with_axes(empty, mask.ndim)
        )
    else:
        tokens = encoder(values)
    _check_own_tokens(tokens, leading[0], num_queries, width)
    return tokens.unsqueeze(1) if tokens.ndim == 2 else tokens


def depend_on(x: Tensor, module: nn.Module) -> Tensor:
    """The same numbers, whose backward pass gives the module's parameters gradients of 0."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            x = x + parameter.flatten()[:0].sum().to(x)
    return x


def _with_axes(mask: Tensor, ndim: int) -> Tensor:
    return mask[(...,) + (None,) * (ndim - mask.ndim)]


@once_per_signature
def _check_static(values: Tensor, mask: Tensor | None, channels: int) -> None:
    check_tensor("values", values, "B, C")
    batch = values.shape[0]
    if values.shape[1] != channels:
        raise ValueError(f"values must have shape [B, {channels}], got {list(values.shape)}")
    if mask is None:
        return
    check_tensor("mask", mask, "B, ...", None)
    if mask.shape[0] != batch or mask.shape[1:] not in ((channels,), (1,), ()):
        raise ValueError(
            f"mask must have shape {list(values.shape)}, [{batch}, 1] or [{batch}] "
            f"to match values, got {list(mask.shape)}"
        )


@once_per_signature
def _check_own_input(values: Tensor, times: Tensor | None, mask: Tensor | None) -> None:
    if times is not None:
        check_tensor("times", times, "B, Lk", None)
        check_same("batch and length", "times", times.shape, "values", values.shape[:2])
    if mask is None:
        return
    check_tensor("mask", mask, "B, ...", None)
    leading = 1 if times is None else 2
    further = zip(mask.shape[leading:], values.shape[leading:], strict=False)
    fits = mask.ndim <= values.ndim and all([own == full or own == 1 for own, full in further])
    if mask.shape[:leading] != values.shape[:leading] or not fits:
        raise ValueError(
            f"mask must have the first {leading} or more axes of values, whose shape is "
            f"{list(values.shape)}, got {list(mask.shape)}"
        )


def _check_own_tokens(tokens: object, batch: int, num_queries: int, width: int) -> None:
    expected = "the encoder must return a tensor [B, width] or [B, num_queries, width]"
    if not isinstance(tokens, Tensor):
        raise TypeError(f"{expected}, got {type(tokens).__name__}")
    if tokens.shape not in ((batch, width), (batch, 1, width), (batch, num_queries, width)):
        raise ValueError(
            f"{expected}, here [{batch}, {width}] or [{batch}, {num_queries}, {width}], "
            f"got {list(tokens.shape)}"
        )
