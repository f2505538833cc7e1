"""The base of the mixture-of-experts layers: their options and parts, and two of a call's steps.

A layer's `forward` flattens its input to `Tokens`, and takes three steps:

1. `_choose` calls the gate and computes the balance loss, which gives a `Choice`.
2. `planning.plan_choices` applies the minimum share and the capacity, which gives a `Routing`.
3. `_mix` calls the experts.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import refuse_per_sample_gradients
from fusemoe_kernels.nn.gates.calls import call_gate, rule_of
from fusemoe_kernels.nn.gates.choices import ChoiceRule
from fusemoe_kernels.nn.gates.running import GatedLayer
from fusemoe_kernels.nn.gates.top_k import TopKGate
from fusemoe_kernels.nn.moe.balance import Balance, auxiliary_loss, balance_terms
from fusemoe_kernels.nn.moe.experts import SharedExperts, run_one_expert
from fusemoe_kernels.nn.moe.observation import Observation, observers, report
from fusemoe_kernels.nn.moe.parts import (
    GateArgument,
    build_experts,
    build_gate,
    build_shared_experts,
)
from fusemoe_kernels.nn.moe.planning import Choice, Routing
from fusemoe_kernels.nn.moe.segments import Tokens
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.ops.routing.plan import MAX_EXPERTS
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_same,
    python_arguments,
)
from fusemoe_kernels.runtime.plain import members


class RoutedLayer(GatedLayer):
    """The base of `MoE` and its relatives. The options are described under `MoE`."""

    # Subclasses with several modalities set these before they call __init__.
    modalities: tuple[str, ...] = ()
    router = "joint"
    batch_dim = 0  # tells fk.monitor which token axis runs over samples

    @python_arguments
    def __init__(
        self,
        width: int | tuple[int, ...],
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        *,
        gate: GateArgument = "laplace",
        temperature: float = 1.0,
        normalize: str | None = None,
        score: str = "softmax",
        scale: float = 1.0,
        bias_rate: float | None = None,
        expert_groups: int = 1,
        top_groups: int | None = None,
        noisy: bool = False,
        explore: float = 0.0,
        experts: nn.Module | None = None,
        shared_experts: int | nn.Module = 0,
        shared_gate: bool = False,
        out_features: int | None = None,
        activation: str = "gelu",
        dropout: float = 0.0,
        bias: bool = True,
        capacity_factor: float | None = None,
        overflow: str = "drop",
        priority: str = "position",
        min_share: float = 0.0,
        balance: Balance = "cv2",
        balance_coef: float = 0.01,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.pools = len(self.modalities) if self.router == "disjoint" else 1
        check_int("num_experts", num_experts, 1, MAX_EXPERTS // self.pools)
        check_int("top_k", top_k, 1, num_experts)
        if capacity_factor is not None:
            check_number("capacity_factor", capacity_factor, 0)
        check_choice("overflow", overflow, ("drop", "reroute"))
        check_choice("priority", priority, ("position", "score"))
        check_number("min_share", min_share, 0, 1 / num_experts)
        check_number("balance_coef", balance_coef, 0)
        if capacity_factor is not None and capacity_factor * top_k < min_share * num_experts:
            raise ValueError(
                f"capacity_factor={capacity_factor} leaves no room for min_share={min_share}: "
                f"it must be at least {min_share * num_experts / top_k:g}"
            )
        self.token_shape = _token_shape(width)
        if len(self.token_shape) > 1 and experts is None:
            raise ValueError(
                f"tokens of shape {width} need experts of your own: pass "
                "experts=fk.nn.ExpertList(modules)"
            )
        self.width, self.num_experts, self.top_k = math.prod(self.token_shape), num_experts, top_k
        self.capacity_factor, self.overflow, self.priority = capacity_factor, overflow, priority
        self.min_share, self.balance_coef = min_share, balance_coef
        shares_pool = len(self.modalities) > 0 and self.router != "disjoint"
        self.balance = balance_terms(balance, compares_modalities=shares_pool)
        self.gate = self._build_gate(
            gate,
            temperature=temperature,
            normalize=normalize,
            score=score,
            scale=scale,
            bias_rate=bias_rate,
            expert_groups=expert_groups,
            top_groups=top_groups,
            noisy=noisy,
            explore=explore,
            device=device,
            dtype=dtype,
        )
        self.experts = build_experts(
            experts,
            self.width,
            hidden,
            self.pools * num_experts,
            out_features=out_features,
            activation=activation,
            dropout=dropout,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.shared_experts = build_shared_experts(shared_experts, shared_gate, self.experts)
        self._tie_gates_to_experts()

    @property
    def rule(self) -> ChoiceRule:
        return rule_of(self.gate)

    def extra_repr(self) -> str:
        width = self.width if len(self.token_shape) == 1 else self.token_shape
        shown = f"width={width}, num_experts={self.num_experts}, top_k={self.top_k}"
        if self.capacity_factor is not None:
            shown += f", capacity_factor={self.capacity_factor}"
            shown += f", overflow={self.overflow!r}, priority={self.priority!r}"
        if self.min_share > 0:
            shown += f", min_share={self.min_share}"
        return f"{shown}, balance={self.balance}, balance_coef={self.balance_coef}"

    def _build_gate(self, gate: Any, **options: Any) -> nn.Module:
        routers = None if self.router == "joint" else self.modalities
        return build_gate(gate, self.width, self.num_experts, self.top_k, routers, **options)

    def _choose(self, tokens: Tokens) -> Choice:
        (gate,) = members(self, "gate")
        flattens = len(self.token_shape) > 1 and isinstance(gate, TopKGate)
        x = tokens.x.flatten(1) if flattens else tokens.x
        gating, noise = call_gate(gate, x, tokens.mask)
        self._check_gating(gating, (x.shape[0],))
        aux_loss = auxiliary_loss(gate, gating, noise, self.balance, self.balance_coef)
        return Choice(gating, None if noise is None else noise.values, aux_loss)

    def _mix(self, tokens: Tokens, routing: Routing) -> Tensor:
        """The output of the routed and the shared experts, [T, out]."""
        refuse_per_sample_gradients(self)
        if observers:
            report(self, self._observation(tokens, routing))
        pool, shared = members(self, "experts", "shared_experts")
        if routing.padded_to is None:
            y = pool(tokens.x, routing.weights, routing.plan)
        else:
            y = pool(tokens.x, routing.weights, routing.plan, capacity=routing.padded_to)
        if shared is None:
            return y
        mask = routing.token_mask
        if isinstance(shared, SharedExperts):
            common = shared(tokens.x, mask)
        else:
            common = zero_masked(shared(zero_masked(tokens.x, mask)), mask)
        check_same("output shape", "shared_experts", common.shape, "experts", y.shape)
        return y + common

    def _observation(self, tokens: Tokens, routing: Routing) -> Observation:
        experts = self.pools * self.num_experts
        return Observation(
            shapes=tokens.shapes,
            asked=routing.asked,
            served=routing.plan.indices,
            weights=routing.weights,
            num_experts=experts,
            tokens=tokens.x,
            run_expert=functools.partial(run_one_expert, self.experts, experts),
            pools=self.pools,
            batch_dim=self.batch_dim,
        )

    def _check_gating(self, gating: Gating, token_axes: tuple[int, ...]) -> None:
        expected = ((*token_axes, self.top_k), (*token_axes, self.num_experts))
        if (gating.indices.shape, gating.logits.shape) != expected:
            raise ValueError(
                f"gate must return indices {list(expected[0])} and logits {list(expected[1])}, "
                f"got {list(gating.indices.shape)} and {list(gating.logits.shape)}"
            )


def _token_shape(width: int | tuple[int, ...]) -> tuple[int, ...]:
    shape = tuple(width) if isinstance(width, tuple | list) else (width,)
    check_int("the number of axes in width", len(shape), 1)
    for size in shape:
        check_int("width", size, 1)
    return shape
