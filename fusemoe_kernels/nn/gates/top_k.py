"""The base of all gates, and the gate of learned centroids."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import check_features, check_token_mask, refuse_per_sample_gradients
from fusemoe_kernels.nn.gates.choices import ChoiceRule, count_choices, explore_last_choice
from fusemoe_kernels.nn.gates.clustering import cluster
from fusemoe_kernels.nn.gates.running import RunningBuffers
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device, new_parameter
from fusemoe_kernels.ops.gate.checks import check_rule
from fusemoe_kernels.ops.gate.functions import topk_gate, topk_select
from fusemoe_kernels.ops.gate.gating import GATES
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

# The options that a layer passes on to a gate given by name, with their defaults.
GATE_DEFAULTS: dict[str, Any] = {
    "temperature": 1.0,
    "normalize": None,
    "score": "softmax",
    "scale": 1.0,
    "bias_rate": None,
    "expert_groups": 1,
    "top_groups": None,
    "noisy": False,
    "explore": 0.0,
}


class Noise(NamedTuple):
    """What a noisy gate added to its logits. Both are [..., E]."""

    values: Tensor
    scale: Tensor


class TopKGate(RunningBuffers):
    """The base of all built-in gates: from a token's logits to its experts and their weights.

    A subclass that defines `compute_logits` gets all of these options.

    With a `bias_rate`, the gate balances the load without a loss, as DeepSeek-V3 does. The buffer
    `selection_bias` is added to the scores for the choice, but not for the weights. Training calls
    count each expert's unmasked tokens, and each step of the optimiser raises the bias of experts
    below the mean count and lowers that of those above it. The counts span all micro-batches, and
    all ranks of DDP, FSDP2 or expert parallelism. The bias stays float32 in a 16-bit model, applies
    in eval mode too, and stands still while the gate and its layer's experts are frozen. A state
    dict without it loads as a bias of 0. If your optimiser holds only copies of the weights, call
    the gate's `update()` after each step.

    Args:
        width: The size of a token.
        num_experts: The number of experts, E.
        top_k: How many experts a token chooses.
        temperature: What the logits are divided by.
        normalize: "topk" divides the chosen scores by their sum. To leave them as they are, pass
            "all" with softmax scores and "none" with sigmoid scores. None means "topk", except at
            `top_k=1`, where that would leave the gate without a gradient.
        score: "softmax" or "sigmoid": how logits become scores.
        scale: A factor on the weights.
        bias_rate: How far the selection bias moves in each step; DeepSeek-V3 took 0.001. With 0 it
            keeps the values that you load, and with None there is no bias.
        expert_groups: Into how many equal groups of consecutive experts the pool is split.
        top_groups: A token chooses only within this many groups: those whose two best biased scores
            have the largest sum. None means all.
        noisy: In training, add normal noise of scale `softplus(x @ noise_weight.T) + 0.01` to the
            logits.
        explore: In training, the probability that a token's last choice is drawn evenly from the
            experts of its groups, less its earlier choices.
        routers: Hold G independent routers. Each tensor then has G as its first axis.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    kind = "softmax"  # how `_features_and_centroids` are compared
    selection_bias: Tensor | None  # [E], or [G, E]

    @python_arguments
    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        temperature: float = 1.0,
        normalize: str | None = None,
        score: str = "softmax",
        scale: float = 1.0,
        bias_rate: float | None = None,
        expert_groups: int = 1,
        top_groups: int | None = None,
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
        check_rule(num_experts, top_k, normalize, score, scale, expert_groups, top_groups)
        check_number("explore", explore, 0, 1)
        if routers is not None:
            check_int("routers", routers, 1)
        self.width, self.num_experts, self.top_k = width, num_experts, top_k
        self.temperature, self.normalize = temperature, normalize
        self.score, self.scale, self.bias_rate = score, scale, bias_rate
        self.expert_groups, self.top_groups = expert_groups, top_groups
        self.noisy, self.explore, self.routers = noisy, explore, routers
        self.noise_weight = (
            self._router_parameter(num_experts, width, device=device, dtype=dtype)
            if noisy
            else None
        )
        if bias_rate is None:
            self.selection_bias = None
        else:
            check_number("bias_rate", bias_rate, 0)
            shape = (num_experts,) if routers is None else (routers, num_experts)
            zeros = torch.zeros(shape, device=device, dtype=dtype)
            self._register_running("selection_bias", zeros, shape)  # pending: each expert's load
        TopKGate.reset_parameters(self)

    @property
    def rule(self) -> ChoiceRule:
        return ChoiceRule(**self._rule_options())

    def reset_parameters(self) -> None:
        """Draw the weights anew, and set the selection bias to 0."""
        for tensor in (self.noise_weight, self.selection_bias):
            if tensor is not None:
                nn.init.zeros_(tensor)
        self._forget()

    def forward(
        self, x: Tensor, token_mask: Tensor | None = None, *, return_noise: bool = False
    ) -> Any:
        """Choose each token's experts.

        Args:
            x: The tokens, `[..., width]`; with `routers=G`, `[G, ..., width]`.
            token_mask: Non-zero for real tokens, `[...]`.
            return_noise: Whether to return the noise too, as `fk.balance_loss` takes it.

        Returns:
            An `fk.Gating`. With `return_noise`, also `(values, scale)`, both `[..., E]`, or None if
                no noise was added.
        """
        refuse_per_sample_gradients(self)
        self._check_tokens(x, token_mask)
        noise = self._draw_noise(x, token_mask) if self.noisy and self.training else None
        added = None if noise is None else noise.values
        if (fused := self._features_and_centroids(x, token_mask)) is not None:
            features, centroids = fused
            gating = topk_gate(  # spelt out, since a call on one token would feel a `**`
                features,
                centroids,
                self.top_k,
                kind=self.kind,
                temperature=self.temperature,
                noise=added,
                token_mask=token_mask,
                normalize=self.normalize,
                score=self.score,
                scale=self.scale,
                selection_bias=self.selection_bias,
                expert_groups=self.expert_groups,
                top_groups=self.top_groups,
            )
        else:
            logits = self.compute_logits(zero_masked(x, token_mask)) / self.temperature
            gating = topk_select(
                logits, self.top_k, noise=added, token_mask=token_mask, **self._rule_options()
            )

        if self.pending and self._learns_from(x):
            self._observe(x, token_mask, gating.indices)
        if self.explore > 0 and self.training:
            noisy_logits = gating.logits if added is None else gating.logits + added
            gating = explore_last_choice(gating, noisy_logits, self.explore, self.rule)
        if torch.is_grad_enabled():
            for unused in self._unused_weights():  # a gradient of 0, and not None
                gating = gating._replace(weights=gating.weights + unused[..., :0].sum())
        return (gating, noise) if return_noise else gating

    def compute_logits(self, x: Tensor) -> Tensor:
        """Rate the experts. A subclass of your own defines this.

        Args:
            x: The tokens, `[..., width]`. Masked ones are 0.

        Returns:
            The logits before the temperature, `[..., E]`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define compute_logits")

    def extra_repr(self) -> str:
        shown = f"width={self.width}, num_experts={self.num_experts}, top_k={self.top_k}"
        for name, default in (GATE_DEFAULTS | {"routers": None}).items():
            if getattr(self, name) != default:
                shown += f", {name}={getattr(self, name)!r}"
        return shown

    def _rule_options(self) -> dict[str, Any]:
        return {
            "normalize": self.normalize,
            "score": self.score,
            "scale": self.scale,
            "selection_bias": self.selection_bias,
            "expert_groups": self.expert_groups,
            "top_groups": self.top_groups,
        }

    def _features_and_centroids(
        self, x: Tensor, token_mask: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """The operands of `topk_gate`, for a gate whose logits that kernel can compute."""
        return None

    def _unused_weights(self) -> list[Tensor]:
        return (
            []
            if self.noise_weight is None or (self.noisy and self.training)
            else [self.noise_weight]
        )

    def _observe(self, x: Tensor, token_mask: Tensor | None, indices: Tensor) -> None:
        """Add a training call to the pending statistics."""
        if self.bias_rate:
            self._collect("selection_bias", count_choices(indices, self.num_experts, self.routers))

    def _advance(self, name: str, pending: Tensor) -> None:
        assert self.selection_bias is not None and self.bias_rate is not None
        # E times (mean load - load). A division would round an even load away from the mean.
        shortfall = pending.sum(-1, keepdim=True).sub(pending, alpha=self.num_experts)
        self.selection_bias.add_(shortfall.sign_(), alpha=self.bias_rate)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        bias, key = self.selection_bias, prefix + "selection_bias"
        if bias is not None and key not in state:
            saved = [state[own] for own in self.state_dict(prefix=prefix) if own in state]
            if saved:  # by a gate without a bias
                state[key] = torch.zeros_like(
                    bias, device=saved[0].device if bias.is_meta else None
                )
        super()._load_from_state_dict(state, prefix, *rest)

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


class Gate(TopKGate):
    """Sends each token to the experts whose learned `centroids` `[E, width]` are nearest.

    Args:
        width: The size of a token.
        num_experts: The number of experts, E.
        top_k: How many experts a token chooses.
        kind: A logit is minus the Euclidean ("laplace"), Manhattan ("laplace_l1") or squared
            ("gaussian") distance to a centroid, or the dot product with it ("softmax").
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        **options: Those of `TopKGate`.
    """

    @python_arguments
    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        kind: str = "laplace",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, num_experts, top_k, device=device, dtype=dtype, **options)
        check_choice("kind", kind, GATES)
        if self.score == "sigmoid" and self.bias_rate and kind != "softmax":
            raise ValueError(
                f'score="sigmoid" with a bias_rate needs the dot-product gate "softmax", got '
                f"{kind!r}: the sigmoid of minus a distance is so near 0 that the bias alone "
                "would choose the experts"
            )
        self.kind = kind
        self.centroids: Tensor = self._router_parameter(
            num_experts, width, device=device, dtype=dtype
        )
        Gate.reset_parameters(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw random directions of one length, so that no expert starts nearer to everything.

        The length gives logits that differ by about 1 on tokens of unit variance.
        """
        super().reset_parameters()
        length = {"laplace": self.width**0.5 / 2, "gaussian": 0.5}.get(self.kind, 1.0)
        nn.init.normal_(self.centroids)
        self.centroids.mul_(length / self.centroids.norm(dim=-1, keepdim=True).clamp_min(1e-4))

    @torch.no_grad()
    def init_from_data(self, x: Tensor, token_mask: Tensor | None = None) -> None:
        """Put the centroids at the k-means of these tokens.

        A router with fewer distinct tokens than experts keeps the centroids left over.

        Args:
            x: The tokens, as `forward` takes them.
            token_mask: Non-zero for real tokens, `[...]`.
        """
        self._check_tokens(x, token_mask)
        centroids = self.centroids.view(-1, self.num_experts, self.width)
        real = torch.ones_like(x[..., 0]) if token_mask is None else token_mask
        if self.routers is None:
            x, real = x[None], real[None]
        for own, tokens, kept in zip(centroids, x, real.bool(), strict=True):
            means = cluster(tokens[kept], self.num_experts)
            own[: len(means)] = means
        self._forget()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind!r}"

    def _features_and_centroids(
        self, x: Tensor, token_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (centroids,) = members(self, "centroids")
        return x, centroids
