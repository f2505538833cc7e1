"""FuseMoE's noisy routers, several to a launch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.compat.state import SavedInPieces, State, warn_once_per_load
from fusemoe_kernels.nn.gates import MIN_NOISE_SCALE
from fusemoe_kernels.ops.gate.functions import balance_loss, topk_gate
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype

GATINGS = ("softmax", "laplace", "gaussian")
ROUTER_WEIGHTS = ("w_gate", "w_noise")


class Routers(SavedInPieces):
    """Holds `w_gate` and `w_noise`: [D, E] for one router, or [G, D, E] for a stack of them."""

    w_gate: nn.Parameter
    w_noise: nn.Parameter
    piece_key = "{router}.{name}"

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.w_gate = nn.Parameter(torch.zeros(shape))
        self.w_noise = nn.Parameter(torch.zeros(shape))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.w_gate)
        nn.init.zeros_(self.w_noise)

    def piece_keys(self) -> dict[str, list[str]]:
        if self.w_gate.ndim == 2:
            return {}
        routers = range(self.w_gate.shape[0])
        return {
            name: [self.piece_key.format(router=router, name=name) for router in routers]
            for name in ROUTER_WEIGHTS
        }

    def choose(
        self,
        x: Tensor,
        k: int,
        kind: str,
        noisy: bool,
        loss_coef: float,
        token_mask: Tensor | None = None,
    ) -> tuple[Gating, Tensor]:
        """Route x [B, D], or [G, B, D] with a stack. The loss is summed over the routers."""
        groups = 1 if x.ndim == 2 else x.shape[0]
        noise = scale = None
        if noisy:
            dtype = sum_dtype(x, self.w_noise)
            with no_autocast(x.device):
                scale = F.softplus(x.to(dtype) @ self.w_noise.to(dtype)) + MIN_NOISE_SCALE
            # One draw for each router, so that a seed gives the original's routing.
            shape = scale.shape[-2:]
            draws = [torch.randn(shape, dtype=dtype, device=x.device) for _ in range(groups)]
            noise = scale * (draws[0] if groups == 1 else torch.stack(draws))
        gating = topk_gate(
            x, self.w_gate.mT, k, kind=kind, noise=noise, normalize="topk", token_mask=token_mask
        )
        if not noisy and torch.is_grad_enabled():
            unused = self.w_noise[..., :0].sum()  # a gradient of 0, and not None, as DDP needs
            gating = Gating(gating.weights + unused, gating.indices, gating.logits)
        options: dict[str, Any] = {"groups": groups, "noise": noise, "noise_scale": scale}
        if isinstance(loss_coef, Tensor):  # a schedule that lives on the device
            return gating, loss_coef * balance_loss(gating, "cv2", **options)
        return gating, balance_loss(gating, "cv2", coef=loss_coef, **options)


def supply_unsaved_routers(
    state: State, prefix: str, routers: dict[str, Routers], error_msgs: list[str]
) -> None:
    """Complete a checkpoint of the original, whose `routers` were never saved and stayed 0.

    A partial checkpoint, without this layer's experts, leaves the routers as they are.
    """
    weights = {
        prefix + path + name: getattr(module, name)
        for path, module in routers.items()
        for name in ROUTER_WEIGHTS
    }
    own = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    experts = [state[prefix + key] for key in own if key.startswith("experts.")]
    if not experts or any(name in key for key in own for name in ROUTER_WEIGHTS):
        return
    # With assign=True, these become the parameters, so they go where the experts go.
    state.update({key: experts[0].new_zeros(weight.shape) for key, weight in weights.items()})
    warn_once_per_load(
        "this checkpoint has no permod, disjoint or hierarchical routers, which the original "
        "FuseMoE code neither trains nor saves. They are set to 0, as they were there: until they "
        "are trained, every row goes to the same experts in .eval()",
        error_msgs,
    )
