"""Mixtures of experts over one stream of tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import check_features, check_shaped_tokens, check_token_mask
from fusemoe_kernels.nn.gates.calls import call_gate, rule_of
from fusemoe_kernels.nn.gates.choices import ChoiceRule, log_scores
from fusemoe_kernels.nn.moe.balance import auxiliary_loss
from fusemoe_kernels.nn.moe.parts import build_gate
from fusemoe_kernels.nn.moe.planning import Choice, Routing, check_routing, plan_choices
from fusemoe_kernels.nn.moe.routed import RoutedLayer
from fusemoe_kernels.nn.moe.segments import Tokens
from fusemoe_kernels.nn.names import KEY
from fusemoe_kernels.nn.tensors import regroup
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.checks import check_int, python_arguments


class MoE(RoutedLayer):
    """Each token goes to its `top_k` of `num_experts` experts, and gets their weighted sum.

    The layer adds no residual connection. When rerouting, exploration or a minimum share moves a
    choice, the token's weights are computed again for the experts that it ends with. The balance
    loss sees the choices before any minimum share or capacity. All three apply to each call, and so
    to each micro-batch.

    Args:
        width: The size of a token. With an `ExpertList` it may be a shape, such as `(3, 32, 32)`:
            your own modules then get tokens of that shape, and a built-in gate gets them flat.
        hidden: The size of each expert's hidden layer. Unused if you pass `experts`.
        num_experts: The number of experts.
        top_k: How many experts a token chooses. With `num_experts`, it uses all.
        gate: A `kind` of `Gate` ("laplace", "laplace_l1", "gaussian", "softmax"), or "mlp",
            "attention" or "kmeans". Or a module called as `(x [T, width], token_mask) -> Gating`.
            One that does not weigh by a softmax should subclass `TopKGate`, so that moved choices
            and the losses follow its rule.
        temperature: For a gate given by name, as are the next eight. See `TopKGate`.
        normalize: "topk" makes a token's weights sum to 1; "all" and "none" do not.
        score: "softmax" or "sigmoid".
        scale: A factor on the routed experts' weights.
        bias_rate: The step of a selection bias that balances the load. Pass `balance=None` to rely
            on it alone.
        expert_groups: The number of groups of experts.
        top_groups: The number of groups that a token may use. Only `min_share` overrides it.
        noisy: In training, add noise of a learned scale to the logits.
        explore: In training, the probability that a token's last choice is random.
        experts: A module called as `(x [T, width], weights, plan) -> [T, out]` in place of
            `Experts`. Several layers may share one. If it sets `takes_capacity = True`, a layer
            with a capacity gives it a padded plan and the keyword `capacity`.
        shared_experts: How many more experts like the routed ones every token uses, with weight 1.
            Or a module from tokens `[T, width]` to `[T, out]`, such as `SharedExperts`.
        shared_gate: Weigh the shared experts by a learned sigmoid of the token, as Qwen2-MoE does.
        out_features: For the experts that the layer builds, as are the next three. See `Experts`.
        activation: "gelu", "gelu_tanh", "relu", "silu" or "swiglu".
        dropout: In training, the probability of dropping a hidden unit.
        bias: Whether the experts' layers have biases.
        capacity_factor: An expert takes at most `ceil(capacity_factor * tokens * top_k /
            num_experts)` choices, in eval mode too. Masked tokens count in `tokens`, but take no
            place. None sets no limit.
        overflow: "drop" lets a choice without a place add nothing, and the token's other weights
            stay. "reroute" gives it to the token's next-best expert that has room.
        priority: Who goes first at a full expert: the earlier token ("position"), or the one with
            the highest score ("score").
        min_share: In training, each expert gets at least this fraction of the unmasked tokens, at
            most `1 / num_experts`. The quota is rounded up, but not past `tokens // num_experts`.
            The tokens that lose least give up their last choice for it.
        balance: A `kind` of `fk.balance_loss` ("cv2", "switch", "usage", "cv"), a dict of their
            weights, or None. Sigmoid scores enter it divided by their sum.
        balance_coef: The factor on the auxiliary loss.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def forward(
        self, x: Tensor, token_mask: Tensor | None = None, *, routing: Routing | None = None
    ) -> tuple[Tensor, Tensor]:
        """Route the tokens, and mix their experts.

        Args:
            x: The tokens, `[..., width]`.
            token_mask: Non-zero for real tokens, `[...]`. The others may hold NaN, and give 0.
            routing: The result of `decide`, in place of the gate and the plan.

        Returns:
            The output `[..., out_features]`, and the auxiliary loss to add to yours: a float32
                scalar, already multiplied by `balance_coef`.
        """
        tokens = self._flatten(x, token_mask)
        if routing is None:
            routing = plan_choices(self, self._choose(tokens), tokens)
        else:
            check_routing(routing, tokens)
        y, axes = self._mix(tokens, routing), tokens.shapes[""]
        return y if len(axes) == 1 else y.reshape(*axes, *y.shape[1:]), routing.aux_loss

    @torch.no_grad()
    def decide(self, x: Tensor, token_mask: Tensor | None = None) -> Routing:
        """Run the gate and the plan alone. This is for inference: the gate gets no gradient.

        Args:
            x: The tokens, `[..., width]`.
            token_mask: Non-zero for real tokens, `[...]`.

        Returns:
            What later calls on inputs of the same shape take as `routing`, to run only the experts.
        """
        tokens = self._flatten(x, token_mask)
        return plan_choices(self, self._choose(tokens), tokens)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.pop(prefix + KEY, None)  # one router and pool may be cut out of a MultimodalMoE
        super()._load_from_state_dict(state, prefix, *rest)

    def _flatten(self, x: Tensor, token_mask: Tensor | None) -> Tokens:
        shape = self.token_shape
        if len(shape) == 1:
            check_features("x", x, self.width)
            check_token_mask("token_mask", token_mask, "x", x)
        else:
            check_shaped_tokens(x, token_mask, shape)
        axes = x.shape[: -len(shape)]
        if len(axes) != 1:
            x = regroup(x, -1, *shape)
            token_mask = None if token_mask is None else token_mask.flatten()
        return Tokens(x, token_mask, {"": axes}, (x.shape[0],))


class HierarchicalMoE(MoE):
    """Two levels: an outer gate picks groups, and each group's inner gate picks its experts.

    A choice weighs the product of its two weights, and the loss is the outer one plus the mean of
    the inner ones. Rerouting and a minimum share go by the product of the two levels' unbiased
    scores, and leave a token's total weight as it was. In a group that the token did not choose,
    all experts then count as equally good.

    Args:
        width: The size of a token.
        hidden: The size of each expert's hidden layer.
        num_experts: The number of groups, and of the experts in each.
        top_k: How many groups a token chooses, and how many experts in each.
        **options: Those of `MoE`, less `expert_groups` and `top_groups`. `gate` is one name, or a
            pair (outer, inner).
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
        if options.get("expert_groups", 1) != 1 or options.get("top_groups") is not None:
            raise ValueError(
                "HierarchicalMoE takes its groups from num_experts and top_k: "
                "leave out expert_groups and top_groups"
            )
        self.num_groups, self.group_size = num_experts
        self.outer_k, self.inner_k = top_k
        experts, choices = self.num_groups * self.group_size, self.outer_k * self.inner_k
        super().__init__(width, hidden, experts, choices, **options)

    @property
    def rule(self) -> ChoiceRule:
        return ChoiceRule(keeps_total=True)  # the product of two levels has no one normaliser

    def _build_gate(self, gate: Any, **options: Any) -> nn.Module:
        if not isinstance(gate, str) and (not isinstance(gate, tuple | list) or len(gate) != 2):
            raise TypeError(f"gate must be a name or a pair (outer, inner), got {gate!r}")
        outer, inner = (gate, gate) if isinstance(gate, str) else gate
        groups = [str(group) for group in range(self.num_groups)]
        outer = build_gate(outer, self.width, self.num_groups, self.outer_k, None, **options)
        options["scale"] = 1.0  # the outer weights carry it
        inner = build_gate(inner, self.width, self.group_size, self.inner_k, groups, **options)
        return nn.ModuleDict({"outer": outer, "inner": inner})

    def _choose(self, tokens: Tokens) -> Choice:
        outer_gate, inner_gate = self.gate["outer"], self.gate["inner"]
        x, terms, count = tokens.x.flatten(1), self.balance, self.num_groups
        outer, outer_noise = call_gate(outer_gate, x, tokens.mask)
        groups = torch.arange(count, device=x.device)
        members = (outer.indices == groups[:, None, None]).any(-1)  # [G, T]
        inner, inner_noise = call_gate(inner_gate, x.expand(count, *x.shape), members)
        aux_loss = auxiliary_loss(outer_gate, outer, outer_noise, terms, self.balance_coef)
        aux_loss = aux_loss + auxiliary_loss(
            inner_gate, inner, inner_noise, terms, self.balance_coef / count, count
        )

        chosen = outer.indices[..., None].expand(-1, -1, self.inner_k)  # [T, outer k, inner k]
        places = chosen.clamp_min(0)
        weights = outer.weights[..., None] * inner.weights.transpose(0, 1).gather(1, places)
        indices = chosen * self.group_size + inner.indices.transpose(0, 1).gather(1, places)
        indices = torch.where(chosen >= 0, indices, -1)
        # log P(group) + log P(expert | group); a group that was not chosen counts as uniform.
        of_group = log_scores(outer.logits, rule_of(outer_gate)).log_softmax(-1)
        within = log_scores(inner.logits, rule_of(inner_gate)).log_softmax(-1)
        logits = of_group[..., None] + within.transpose(0, 1)
        gating = Gating(weights.flatten(1), indices.flatten(1), logits.flatten(1))
        return Choice(gating, None, aux_loss)
