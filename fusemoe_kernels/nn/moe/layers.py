"""Mixtures of experts over one stream of tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import check_features, check_token_mask
from fusemoe_kernels.nn.gates.calls import call_gate
from fusemoe_kernels.nn.moe.balance import auxiliary_loss
from fusemoe_kernels.nn.moe.parts import build_gate
from fusemoe_kernels.nn.moe.routed import RoutedLayer, Routing
from fusemoe_kernels.nn.names import KEY
from fusemoe_kernels.nn.tensors import regroup
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.checks import check_int, python_arguments


class MoE(RoutedLayer):
    """Each token goes to its `top_k` of `num_experts` experts, and gets their weighted sum.

    gate             "laplace", "laplace_l1", "gaussian", "softmax", "mlp", "attention", "kmeans",
                     or a module called as `(x [T, width], token_mask) -> Gating`. `temperature`,
                     `normalize`, `noisy` and `explore` go to a named gate.
    experts          a module called as `(x, weights, plan) -> [T, out]`, or None for `Experts`,
                     which takes `hidden`, `out_features`, `activation`, `dropout` and `bias`
    capacity_factor  an expert takes at most this multiple of an even share; None has no limit
    overflow         "drop" the other choices, or "reroute" them to the next-best experts
    priority         who goes first at a full expert: by "position", or by the gate's "score"
    min_share        in training, every expert gets at least this fraction of the tokens
    balance          "cv2", "switch", "usage", "cv", a dict of their weights, or None
    balance_coef     the factor on the auxiliary loss
    """

    def forward(
        self, x: Tensor, token_mask: Tensor | None = None, *, routing: Routing | None = None
    ) -> tuple[Tensor, Tensor]:
        """x [..., width] -> (output [..., out], aux_loss). A masked token gives 0."""
        tokens, mask = self._flatten(x, token_mask)
        y, aux_loss = self._mix(tokens, mask, {"": x.shape[:-1]}, (tokens.shape[0],), routing)
        return y if x.ndim == 2 else y.reshape(*x.shape[:-1], y.shape[-1]), aux_loss

    @torch.no_grad()
    def decide(self, x: Tensor, token_mask: Tensor | None = None) -> Routing:
        """Run the gate and the plan alone. Calls given the result as `routing=` skip both."""
        tokens, mask = self._flatten(x, token_mask)
        return self._decide(tokens, mask, (tokens.shape[0],))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.pop(prefix + KEY, None)  # one router and pool may be cut out of a MultimodalMoE
        super()._load_from_state_dict(state, prefix, *rest)

    def _flatten(self, x: Tensor, token_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        check_features("x", x, self.width)
        check_token_mask("token_mask", token_mask, "x", x)
        if x.ndim == 2:
            return x, token_mask
        return regroup(x, -1, self.width), None if token_mask is None else token_mask.flatten()


class HierarchicalMoE(MoE):
    """Two levels: an outer gate picks groups, and each group's inner gate picks its experts.

    `num_experts` is (groups, experts in each) and `top_k` (groups chosen, experts chosen in each).
    `gate` is one name or a pair (outer, inner). A choice weighs the product of its two weights, and
    the loss is the outer one plus the mean of the inner ones. Other options are those of `MoE`.
    """

    gate: nn.ModuleDict

    @python_arguments
    def __init__(
        self,
        width: int,
        hidden: int,
        num_experts: tuple[int, int],
        top_k: tuple[int, int] = (1, 2),
        **options: Any,
    ) -> None:
        for name, pair in (("num_experts", num_experts), ("top_k", top_k)):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{name} must be a pair (outer, inner), got {pair!r}")
        for level in range(2):
            check_int(f"num_experts[{level}]", num_experts[level], 1)
            check_int(f"top_k[{level}]", top_k[level], 1, num_experts[level])
        self.num_groups, self.group_size = num_experts
        self.outer_k, self.inner_k = top_k
        experts, choices = self.num_groups * self.group_size, self.outer_k * self.inner_k
        super().__init__(width, hidden, experts, choices, **options)

    def _build_gate(self, gate: Any, **options: Any) -> nn.Module:
        if not isinstance(gate, str) and (not isinstance(gate, tuple | list) or len(gate) != 2):
            raise TypeError(f"gate must be a name or a pair (outer, inner), got {gate!r}")
        outer, inner = (gate, gate) if isinstance(gate, str) else gate
        groups = [str(group) for group in range(self.num_groups)]
        outer = build_gate(outer, self.width, self.num_groups, self.outer_k, None, **options)
        inner = build_gate(inner, self.width, self.group_size, self.inner_k, groups, **options)
        return nn.ModuleDict({"outer": outer, "inner": inner})

    def _choose(
        self, x: Tensor, mask: Tensor | None, sizes: tuple[int, ...]
    ) -> tuple[Gating, Tensor | None, Tensor]:
        outer, outer_noise = call_gate(self.gate["outer"], x, mask)
        groups = torch.arange(self.num_groups, device=x.device)
        members = (outer.indices == groups[:, None, None]).any(-1)  # [G, T]
        every = x.expand(self.num_groups, *x.shape)
        inner, inner_noise = call_gate(self.gate["inner"], every, members)
        aux_loss = auxiliary_loss(outer, outer_noise, self.balance, self.balance_coef)
        aux_loss = aux_loss + auxiliary_loss(
            inner, inner_noise, self.balance, self.balance_coef / self.num_groups, self.num_groups
        )

        chosen = outer.indices[..., None].expand(-1, -1, self.inner_k)  # [T, outer k, inner k]
        places = chosen.clamp_min(0)
        weights = outer.weights[..., None] * inner.weights.transpose(0, 1).gather(1, places)
        indices = chosen * self.group_size + inner.indices.transpose(0, 1).gather(1, places)
        indices = torch.where(chosen >= 0, indices, -1)
        # log P(group) + log P(expert | group); a group that was not chosen counts as uniform.
        logits = outer.logits.log_softmax(-1)[..., None]
        logits = logits + inner.logits.log_softmax(-1).transpose(0, 1)
        return Gating(weights.flatten(1), indices.flatten(1), logits.flatten(1)), None, aux_loss

    def _moved(self, gating: Gating, scores: Tensor, indices: Tensor) -> Gating:
        # The product of two levels has no one normaliser, so a token keeps its total weight.
        shares = scores.gather(-1, indices.clamp_min(0)).softmax(-1)
        changed = (indices != gating.indices).any(-1, keepdim=True)
        weights = shares * gating.weights.sum(-1, keepdim=True)
        return Gating(torch.where(changed, weights, gating.weights), indices, gating.logits)
