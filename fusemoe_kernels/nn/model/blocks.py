"""The parts of `FuseMoE`.

Its tokens are laid out as [M, Lq, B, width]: modality, time, sample. Mixing over time is then one
product, and each modality's tokens lie together for its router, so neither needs a copy.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.dropout import Dropout
from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.nn.moe.multimodal import MultimodalMoE
from fusemoe_kernels.nn.moe.planning import Routing
from fusemoe_kernels.nn.tensors import regroup
from fusemoe_kernels.nn.weights import Device, dtype_of, init_linear, new_parameter
from fusemoe_kernels.ops.tokens.functions import mix_tokens
from fusemoe_kernels.runtime.checks import check_int, check_tensor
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
        output = self.output
        weight = getattr(output, "weight", None)  # a method, once it is quantised
        dtype = weight.dtype if type(weight) is nn.Parameter else dtype_of(output)
        return output(features.to(dtype)).unsqueeze(1)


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
        columns = regroup(x, *self.weight.shape[:2], x.shape[2] * x.shape[3])
        return torch.bmm(self.weight, columns).view(x.shape)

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

    def extra_repr(self) -> str:
        return f"tokens={self.positions.shape[0]}, num_heads={self.num_heads}"


class FusionBlock(nn.Module):
    """Two residual steps, each after a LayerNorm: the mixer, then the experts."""

    def __init__(
        self,
        mixer: nn.Module,
        moe: MultimodalMoE,
        dropout: float,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.mixer_norm = nn.LayerNorm(moe.width, device=device, dtype=dtype)
        self.mixer = mixer
        self.moe_norm = nn.LayerNorm(moe.width, device=device, dtype=dtype)
        self.moe = moe
        self.moe.batch_dim = 1
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, routing: Routing | None = None) -> tuple[Tensor, Tensor]:
        x, normed = self._mix(x)
        y, aux_loss = self.moe(normed, routing=routing)
        return x + y, aux_loss

    def decide(self, x: Tensor) -> Routing:
        return self.moe.decide(self._mix(x)[1])

    def _mix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens after the first step, and the same as the experts get them."""
        before, mixer, dropout, after = members(self, "mixer_norm", "mixer", "dropout", "moe_norm")
        if x.is_cpu and _can_fuse(before, mixer, dropout, after):
            norms = members(before, "weight", "bias") + members(after, "weight", "bias")
            if norms[1] is not None and norms[3] is not None:
                dropout_p = dropout.p if dropout.training else 0.0
                return mix_tokens(x, mixer.weight, *norms, eps=before.eps, dropout_p=dropout_p)
        x = x + dropout(mixer(before(x)))
        return x, after(x)


def _can_fuse(
    before: nn.LayerNorm, mixer: nn.Module, dropout: Dropout, after: nn.LayerNorm
) -> bool:
    return (
        is_stock(before, nn.LayerNorm)
        and is_stock(mixer, LinearMixer)
        and is_stock(dropout, Dropout)
        and is_stock(after, nn.LayerNorm)
        and before.eps == after.eps
    )
