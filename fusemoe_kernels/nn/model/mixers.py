"""The mixers of `FuseMoE`, from tokens [M, Lq, B, width] (modality, time, sample) to the same."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.tensors import regroup
from fusemoe_kernels.nn.weights import Device, init_linear, new_parameter
from fusemoe_kernels.runtime.checks import check_int
from fusemoe_kernels.runtime.plain import members


class LinearMixer(nn.Module):
    """Each of a sample's tokens becomes a learned sum of the `tokens` in its group."""

    def __init__(
        self, groups: int, tokens: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.weight = new_parameter(groups, tokens, tokens, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_linear(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        (weight,) = members(self, "weight")  # [groups, tokens, tokens]
        columns = regroup(x, *weight.shape[:2], x.shape[2] * x.shape[3])
        return torch.bmm(weight, columns).view(x.shape)

    def resize_like(self, state: Mapping[str, Tensor], prefix: str) -> int | None:
        """Make room for the weights saved under `prefix`, and return their number of tokens."""
        if (saved := state.get(prefix + "weight")) is None or saved.ndim != 3:
            return None
        groups, tokens = self.weight.shape[0], saved.shape[1]
        _resize(self.weight, groups, tokens, tokens)
        return groups * tokens

    def extra_repr(self) -> str:
        return f"groups={self.weight.shape[0]}, tokens={self.weight.shape[1]}"


class AttentionMixer(nn.Module):
    """Self-attention among all of a sample's tokens, with a learned position for each."""

    def __init__(
        self,
        tokens: int,
        width: int,
        num_heads: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("num_heads", num_heads, 1)
        if width % num_heads:
            raise ValueError(f"num_heads must divide width = {width}, got {num_heads}")
        self.num_heads = num_heads
        self.positions = new_parameter(tokens, width, device=device, dtype=dtype)
        self.input = nn.Linear(width, 3 * width, device=device, dtype=dtype)
        self.output = nn.Linear(width, width, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.positions, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.input(x.flatten(0, 1) + self.positions[:, None])
        heads = projected.unflatten(-1, (3, self.num_heads, x.shape[-1] // self.num_heads))
        query, key, value = heads.permute(2, 1, 3, 0, 4).unbind()  # [B, H, tokens, d]
        mixed = F.scaled_dot_product_attention(query, key, value)
        return self.output(mixed.permute(2, 0, 1, 3).reshape(x.shape))

    def resize_like(self, state: Mapping[str, Tensor], prefix: str) -> int | None:
        """Make room for the weights saved under `prefix`, and return their number of tokens."""
        if (saved := state.get(prefix + "positions")) is None or saved.ndim != 2:
            return None
        _resize(self.positions, saved.shape[0], self.positions.shape[1])
        return saved.shape[0]

    def extra_repr(self) -> str:
        return f"tokens={self.positions.shape[0]}, num_heads={self.num_heads}"


def _resize(parameter: nn.Parameter, *shape: int) -> None:
    """In place, since an optimiser may hold the parameter already."""
    if parameter.shape != shape:
        parameter.data, parameter.grad = parameter.data.new_zeros(shape), None
