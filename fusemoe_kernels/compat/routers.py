"""FuseMoE's noisy routers, several to a launch."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.compat.state import State, warn_once_per_load
from fusemoe_kernels.nn.gates.top_k import MIN_NOISE_SCALE
from fusemoe_kernels.ops.experts.per_expert import is_on_host
from fusemoe_kernels.ops.gate.functions import balance_loss, topk_gate
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype

GATINGS = ("softmax", "laplace", "gaussian")
ROUTER_WEIGHTS = ("w_gate", "w_noise")

Noisy = Literal["all", "untrained", "none"]  # which routers add noise


class _ZerosOnMeta(nn.Parameter):
    """A router on the meta device, which is still 0 when it is given memory.

    The original's checkpoints lack most routers. transformers' `from_pretrained` fills what a
    checkpoint lacks with `empty_like`, and initialises only the modules that it knows.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = torch.zeros_like if func is torch.empty_like else func
        return super().__torch_function__(func, types, args, kwargs or {})


def as_router(zeros: Tensor) -> nn.Parameter:
    """A new `w_gate` or `w_noise`."""
    return _ZerosOnMeta(zeros) if zeros.is_meta else nn.Parameter(zeros)


class Router(nn.Module):
    """The `w_gate` and `w_noise` [D, E] of one router of a hierarchical mixture."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.w_gate = as_router(torch.zeros(width, count))
        self.w_noise = as_router(torch.zeros(width, count))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.w_gate)
        nn.init.zeros_(self.w_noise)


class RouterList(nn.ParameterList):
    """A `w_gate`, or a `w_noise`, for each modality."""

    def reset_parameters(self) -> None:
        for weight in self:
            nn.init.zeros_(weight)


def choose(
    x: Tensor,
    w_gate: Tensor,
    w_noise: Tensor,
    k: int,
    kind: str,
    noisy: Noisy,
    loss_coef: float,
    token_mask: Tensor | None = None,
) -> tuple[Gating, Tensor]:
    """Route x [B, D] by weights [D, E], or [G, B, D] by [G, D, E]. The routers' losses are summed.

    A router is untrained while its `w_gate` is 0. Only its noise tells the experts apart.
    """
    groups = 1 if x.ndim == 2 else x.shape[0]
    untrained = noise = scale = None
    if noisy == "untrained":
        untrained = w_gate.detach().abs().amax((-2, -1), keepdim=True) == 0
        if is_on_host(untrained) and not untrained.any():
            noisy, untrained = "none", None
    if noisy != "none":
        dtype = sum_dtype(x, w_noise)
        with no_autocast(x.device):
            scale = F.softplus(x.to(dtype) @ w_noise.to(dtype)) + MIN_NOISE_SCALE
        # One draw for each router, so that a seed gives the original's routing.
        shape = scale.shape[-2:]
        draws = [torch.randn(shape, dtype=dtype, device=x.device) for _ in range(groups)]
        noise = scale * (draws[0] if groups == 1 else torch.stack(draws))
        if untrained is not None:
            noise = torch.where(untrained, noise, 0)
    gating = topk_gate(
        x, w_gate.mT, k, kind=kind, noise=noise, normalize="topk", token_mask=token_mask
    )
    if noisy == "none" and torch.is_grad_enabled():
        unused = w_noise[..., :0].sum()  # a gradient of 0, and not None, as DDP needs
        gating = Gating(gating.weights + unused, gating.indices, gating.logits)
    if untrained is None:
        return gating, _loss(gating, groups, loss_coef, noise, scale)
    with_noise = _loss(_only(untrained, gating), groups, loss_coef, noise, scale)
    return gating, with_noise + _loss(_only(~untrained, gating), groups, loss_coef, None, None)


def _only(routers: Tensor, gating: Gating) -> Gating:
    """With the tokens of all other routers masked."""
    weights, indices, logits = gating
    return Gating(torch.where(routers, weights, 0), torch.where(routers, indices, -1), logits)


def _loss(
    gating: Gating, groups: int, coef: float, noise: Tensor | None, scale: Tensor | None
) -> Tensor:
    if isinstance(coef, Tensor):  # a schedule that lives on the device
        return coef * _loss(gating, groups, 1.0, noise, scale)
    return balance_loss(gating, "cv2", groups=groups, coef=coef, noise=noise, noise_scale=scale)


def supply_unsaved_routers(
    state: State, prefix: str, parameters: Iterable[tuple[str, Tensor]], error_msgs: list[str]
) -> None:
    """Complete a checkpoint of the original, whose routers were never saved and stayed 0.

    `parameters` are the layer's, by name. A partial checkpoint, without the layer's experts, leaves
    the routers as they are, and so does one of an adapter.
    """
    own = {prefix + name: weight for name, weight in parameters}
    first_expert = next(key for key in own if key.startswith(f"{prefix}experts."))
    routers = [key for key in own if any(name in key[len(prefix) :] for name in ROUTER_WEIGHTS)]
    saved = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    if any(name in key for key in saved for name in ROUTER_WEIGHTS) or first_expert not in state:
        return
    # With assign=True, these become the parameters, so they go where the experts go.
    state.update({key: state[first_expert].new_zeros(own[key].shape) for key in routers})
    warn_once_per_load(
        "this checkpoint has no permod, disjoint or hierarchical routers, which the original "
        "FuseMoE code neither trains nor saves. They are set to 0, as they were there: until they "
        "are trained, they route at random, in .eval() too",
        error_msgs,
    )
