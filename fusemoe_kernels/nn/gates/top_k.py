"""The base of all gates, and the gate of learned centroids."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import check_features, check_token_mask, refuse_per_sample_gradients
from fusemoe_kernels.nn.gates.choices import explore_last_choice
from fusemoe_kernels.nn.gates.clustering import cluster
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device, new_parameter
from fusemoe_kernels.ops.gate.functions import topk_gate
from fusemoe_kernels.ops.gate.gating import GATES, Gating
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_positive,
    python_arguments,
)
from fusemoe_kernels.runtime.plain import members

MIN_NOISE_SCALE = 0.01


class Noise(NamedTuple):
    """What a noisy gate added to its logits. Both are [..., E]."""

    values: Tensor
    scale: Tensor


class TopKGate(nn.Module):
    """What all built-in gates share: the options, noise, exploration and several routers.

    `noisy` adds normal noise of a learned scale to the logits, and `explore` is the probability
    that a token's last choice is a random expert; both stop in `.eval()`. With `routers=G` the
    gate holds G routers and takes x [G, ..., width], one slice for each.
    """

    @python_arguments
    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        temperature: float = 1.0,
        normalize: str | None = None,
        noisy: bool = False,
        explore: float = 0.0,
        routers: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("width", width, 1)
        check_int("num_experts", num_experts, 1)
        check_int("top_k", top_k, 1, num_experts)
        check_positive("temperature", temperature)
        check_choice("normalize", normalize, (None, "topk", "all"))
        check_number("explore", explore, 0, 1)
        if routers is not None:
            check_int("routers", routers, 1)
        self.width, self.num_experts, self.top_k = width, num_experts, top_k
        self.temperature, self.normalize = temperature, normalize
        self.noisy, self.explore, self.routers = noisy, explore, routers
        self.noise_weight = (
            self._router_parameter(num_experts, width, device=device, dtype=dtype)
            if noisy
            else None
        )

    def reset_parameters(self) -> None:
        if self.noise_weight is not None:
            nn.init.zeros_(self.noise_weight)

    def forward(
        self, x: Tensor, token_mask: Tensor | None = None, *, return_noise: bool = False
    ) -> Any:
        """The Gating of x [..., width]; with `return_noise`, also the Noise or None."""
        refuse_per_sample_gradients(self)
        self._check_tokens(x, token_mask)
        noise = self._draw_noise(x, token_mask) if self.noisy and self.training else None
        gating = self.select(x, None if noise is None else noise.values, token_mask)
        if self.explore > 0 and self.training:
            scores = gating.logits if noise is None else gating.logits + noise.values
            gating = explore_last_choice(gating, scores, self.explore, self.normalize)
        if noise is None and self.noise_weight is not None and torch.is_grad_enabled():
            unused = self.noise_weight[..., :0].sum()  # a gradient of 0, and not None
            gating = Gating(gating.weights + unused, gating.indices, gating.logits)
        return (gating, noise) if return_noise else gating

    def select(self, x: Tensor, noise: Tensor | None, token_mask: Tensor | None) -> Gating:
        """Score the experts and take the best. Each kind of gate defines this."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        options = {
            "temperature": self.temperature if self.temperature != 1 else None,
            "normalize": self.normalize,
            "noisy": self.noisy,
            "explore": self.explore,
            "routers": self.routers,
        }
        sizes = f"width={self.width}, num_experts={self.num_experts}, top_k={self.top_k}"
        return sizes + "".join(f", {name}={value!r}" for name, value in options.items() if value)

    def _router_parameter(self, *shape: int, **placement: Any) -> nn.Parameter:
        leading = () if self.routers is None else (self.routers,)
        return new_parameter(*leading, *shape, **placement)

    def _check_tokens(self, x: Tensor, token_mask: Tensor | None) -> None:
        check_features("x", x, self.width)
        check_token_mask("token_mask", token_mask, "x", x)
        if self.routers is not None and (x.ndim < 2 or x.shape[0] != self.routers):
            raise ValueError(
                f"x must have shape [{self.routers}, ..., {self.width}], a slice for each router, "
                f"got {list(x.shape)}"
            )

    def _project(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each router's linear map of its tokens."""
        if self.routers is None:
            return F.linear(x, weight, bias)
        rows = x.reshape(self.routers, math.prod(x.shape[1:-1]), x.shape[-1])
        y = rows @ weight.mT if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)
        return y.view(*x.shape[:-1], weight.shape[-2])

    def _draw_noise(self, x: Tensor, token_mask: Tensor | None) -> Noise:
        assert self.noise_weight is not None
        raw = self._project(zero_masked(x, token_mask), self.noise_weight)
        scale = F.softplus(raw.to(sum_dtype(raw))) + MIN_NOISE_SCALE
        return Noise(torch.randn_like(scale) * scale, scale)

    def _nearest(
        self, x: Tensor, centroids: Tensor, kind: str, noise: Tensor | None, mask: Tensor | None
    ) -> Gating:
        return topk_gate(
            x,
            centroids,
            self.top_k,
            kind=kind,
            temperature=self.temperature,
            noise=noise,
            normalize=self.normalize,
            token_mask=mask,
        )


class Gate(TopKGate):
    """Sends each token to the experts whose learned `centroids` [E, width] are nearest.

    `kind` is "laplace", "laplace_l1", "gaussian" or "softmax", as in `fk.topk_gate`.
    """

    @python_arguments
    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        kind: str = "laplace",
        temperature: float = 1.0,
        normalize: str | None = None,
        noisy: bool = False,
        explore: float = 0.0,
        routers: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            width,
            num_experts,
            top_k,
            temperature=temperature,
            normalize=normalize,
            noisy=noisy,
            explore=explore,
            routers=routers,
            device=device,
            dtype=dtype,
        )
        check_choice("kind", kind, GATES)
        self.kind = kind
        self.centroids: Tensor = self._router_parameter(
            num_experts, width, device=device, dtype=dtype
        )
        Gate.reset_parameters(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Random directions of one length, so that no expert starts nearer to everything.

        The length gives logits that differ by about 1 on tokens of unit variance.
        """
        super().reset_parameters()
        length = {"laplace": self.width**0.5 / 2, "gaussian": 0.5}.get(self.kind, 1.0)
        nn.init.normal_(self.centroids)
        self.centroids.mul_(length / self.centroids.norm(dim=-1, keepdim=True).clamp_min(1e-4))

    def select(self, x: Tensor, noise: Tensor | None, token_mask: Tensor | None) -> Gating:
        (centroids,) = members(self, "centroids")
        return self._nearest(x, centroids, self.kind, noise, token_mask)

    @torch.no_grad()
    def init_from_data(self, x: Tensor, token_mask: Tensor | None = None) -> None:
        """Put the centroids at the k-means of these tokens.

        A router with fewer distinct tokens than experts keeps the centroids left over.
        """
        self._check_tokens(x, token_mask)
        centroids = self.centroids.view(-1, self.num_experts, self.width)
        real = torch.ones_like(x[..., 0]) if token_mask is None else token_mask
        if self.routers is None:
            x, real = x[None], real[None]
        for own, tokens, kept in zip(centroids, x, real.bool(), strict=True):
            means = cluster(tokens[kept], self.num_experts)
            own[: len(means)] = means

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind!r}"
