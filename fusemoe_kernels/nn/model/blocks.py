"""A block of `FuseMoE`, from tokens [M, Lq, B, width] (modality, time, sample) to the same."""

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn import cpu_shortcuts
from fusemoe_kernels.nn.dropout import Dropout
from fusemoe_kernels.nn.moe.multimodal import MultimodalMoE
from fusemoe_kernels.nn.moe.planning import Routing
from fusemoe_kernels.nn.weights import Device
from fusemoe_kernels.runtime.plain import members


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
        (moe,) = members(self, "moe")
        y, aux_loss = moe(normed, routing=routing)
        return x + y, aux_loss

    def decide(self, x: Tensor) -> Routing:
        return self.moe.decide(self._mix(x)[1])

    def _mix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens after the first step, and the same as the experts get them."""
        before, mixer, dropout, after = members(self, "mixer_norm", "mixer", "dropout", "moe_norm")
        if (both := cpu_shortcuts.mixer_step(x, before, mixer, dropout, after)) is not None:
            return both
        x = x + dropout(mixer(before(x)))
        return x, after(x)
