"""What every mixture-of-experts layer does: gate, loss, plan, experts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import refuse_per_sample_gradients
from fusemoe_kernels.nn.gates.calls import call_gate
from fusemoe_kernels.nn.gates.choices import move_choices, next_best, with_min_share
from fusemoe_kernels.nn.gates.kmeans import GatedLayer
from fusemoe_kernels.nn.moe import segments
from fusemoe_kernels.nn.moe.balance import Balance, auxiliary_loss, balance_terms
from fusemoe_kernels.nn.moe.observation import Observation, observers, report
from fusemoe_kernels.nn.moe.parts import GateArgument, build_experts, build_gate
from fusemoe_kernels.nn.weights import Device
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.ops.routing.functions import route
from fusemoe_kernels.ops.routing.plan import MAX_EXPERTS, RoutingPlan, expert_capacity
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_same,
    python_arguments,
)
from fusemoe_kernels.runtime.plain import members
from fusemoe_kernels.runtime.sizes import largest

Shapes = Mapping[str, Sequence[int]]  # each modality's token axes


class Routing(NamedTuple):
    """A layer's decision for one input, which later inputs of the same shape may reuse."""

    weights: Tensor  # [T, k], with the modalities' tokens end to end
    asked: Tensor  # [T, k], the experts before the capacity; `plan.indices` has them after it
    plan: RoutingPlan
    aux_loss: Tensor
    sizes: tuple[int, ...]  # each modality's number of tokens
    padded_to: int | None  # the capacity, if the plan is padded to it


class RoutedLayer(GatedLayer):
    """The base of `MoE` and its relatives. It works on tokens [T, width], in one or more segments.

    The options are described under `MoE`.
    """

    # Subclasses with several modalities set these before they call __init__.
    modalities: tuple[str, ...] = ()
    router = "joint"
    batch_dim = 0  # tells fk.monitor which token axis runs over samples

    @python_arguments
    def __init__(
        self,
        width: int,
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        *,
        gate: GateArgument = "laplace",
        temperature: float = 1.0,
        normalize: str | None = None,
        noisy: bool = False,
        explore: float = 0.0,
        experts: nn.Module | None = None,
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
        self.width, self.num_experts, self.top_k = width, num_experts, top_k
        self.capacity_factor, self.overflow, self.priority = capacity_factor, overflow, priority
        self.min_share, self.balance_coef = min_share, balance_coef
        shares_pool = len(self.modalities) > 0 and self.router != "disjoint"
        self.balance = balance_terms(balance, compares_modalities=shares_pool)
        self.gate = self._build_gate(
            gate,
            temperature=temperature,
            normalize=normalize,
            noisy=noisy,
            explore=explore,
            device=device,
            dtype=dtype,
        )
        self.experts = build_experts(
            experts,
            width,
            hidden,
            self.pools * num_experts,
            out_features=out_features,
            activation=activation,
            dropout=dropout,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self._tie_gates_to_experts()

    def extra_repr(self) -> str:
        shown = f"width={self.width}, num_experts={self.num_experts}, top_k={self.top_k}"
        if self.capacity_factor is not None:
            shown += f", capacity_factor={self.capacity_factor}"
            shown += f", overflow={self.overflow!r}, priority={self.priority!r}"
        if self.min_share > 0:
            shown += f", min_share={self.min_share}"
        return f"{shown}, balance={self.balance}, balance_coef={self.balance_coef}"

    def _build_gate(self, gate: Any, **options: Any) -> nn.Module:
        routers = None if self.router == "joint" else self.modalities
        return build_gate(gate, self.width, self.num_experts, self.top_k, routers, **options)

    def _mix(
        self,
        x: Tensor,
        mask: Tensor | None,
        shapes: Shapes,
        sizes: tuple[int, ...],
        routing: Routing | None,
    ) -> tuple[Tensor, Tensor]:
        """The experts' output [T, out] and the auxiliary loss."""
        refuse_per_sample_gradients(self)
        if routing is None:
            routing = self._decide(x, mask, sizes)
        elif not isinstance(routing, Routing):
            raise TypeError(f"routing must come from decide(), got {type(routing).__name__}")
        elif mask is not None:
            raise ValueError("a routing already holds its mask: pass token_mask to decide()")
        else:
            check_same("numbers of tokens", "routing", routing.sizes, "the input", sizes)
        weights, asked, plan, aux_loss, _, padded_to = routing
        if observers:
            experts = self.pools * self.num_experts
            seen = (shapes, asked, plan.indices, weights, experts, self.pools, self.batch_dim)
            report(self, Observation(*seen))
        (pool,) = members(self, "experts")
        if padded_to is None:
            return pool(x, weights, plan), aux_loss
        return pool(x, weights, plan, capacity=padded_to), aux_loss

    def _decide(self, x: Tensor, mask: Tensor | None, sizes: tuple[int, ...]) -> Routing:
        gating, noise, aux_loss = self._choose(x, mask, sizes)
        adjusted = self.min_share > 0 or self.capacity_factor is not None
        scores = gating.logits + noise if adjusted and noise is not None else gating.logits
        if self.min_share > 0 and self.training:
            pools = sizes if self.pools > 1 else (x.shape[0],)
            stacked = segments.stack(gating.indices, pools, -1), segments.stack(scores, pools)
            shared = segments.unstack(with_min_share(*stacked, self.min_share), pools)
            gating = self._moved(gating, scores, shared)

        asked = gating.indices
        first = None  # each token's first expert in the stack of all pools
        if self.pools > 1:
            first = segments.owners(sizes, x.device) * self.num_experts
            asked = _in_stack(asked, first)
        if self.capacity_factor is None:
            plan = route(asked, self.pools * self.num_experts)
            return Routing(gating.weights, asked, plan, aux_loss, sizes, None)

        reroutes = self.overflow == "reroute" and asked.shape[1] < self.num_experts
        fallback = _in_stack(next_best(gating.indices, scores), first) if reroutes else None
        priority = scores.detach().softmax(-1).amax(-1) if self.priority == "score" else None
        plan, padded_to = self._plan_with_capacity(asked, priority, fallback, sizes)
        if reroutes:
            ended = torch.where(plan.indices >= 0, plan.indices % self.num_experts, gating.indices)
            gating = self._moved(gating, scores, ended)
        return Routing(gating.weights, asked, plan, aux_loss, sizes, padded_to)

    def _choose(
        self, x: Tensor, mask: Tensor | None, sizes: tuple[int, ...]
    ) -> tuple[Gating, Tensor | None, Tensor]:
        """The gating of x [T, width], its noise [T, E] or None, and the auxiliary loss."""
        (gate,) = members(self, "gate")
        gating, noise = call_gate(gate, x, mask)
        self._check_gating(gating, x)
        aux_loss = auxiliary_loss(gating, noise, self.balance, self.balance_coef)
        return gating, None if noise is None else noise.values, aux_loss

    def _check_gating(self, gating: Gating, x: Tensor) -> None:
        tokens = x.shape[:-1]
        expected = ((*tokens, self.top_k), (*tokens, self.num_experts))
        if (gating.indices.shape, gating.logits.shape) != expected:
            raise ValueError(
                f"gate must return indices {list(expected[0])} and logits {list(expected[1])}, "
                f"got {list(gating.indices.shape)} and {list(gating.logits.shape)}"
            )

    def _moved(self, gating: Gating, scores: Tensor, indices: Tensor) -> Gating:
        return move_choices(gating, scores, indices, getattr(self.gate, "normalize", None))

    def _plan_with_capacity(
        self,
        asked: Tensor,
        priority: Tensor | None,
        fallback: Tensor | None,
        sizes: tuple[int, ...],
    ) -> tuple[RoutingPlan, int | None]:
        assert self.capacity_factor is not None
        experts = self.pools * self.num_experts
        capacities = [
            expert_capacity(tokens, self.num_experts, self.top_k, self.capacity_factor)
            for tokens in (sizes if self.pools > 1 else (asked.shape[0],))
        ]
        capacity = capacities[0]
        if self.pools > 1 and not segments.even(sizes):
            # A plan has one capacity, so each pool first settles its own overflow.
            ended, start = [], 0
            for size, own in zip(sizes, capacities, strict=True):
                pool = route(
                    asked.narrow(0, start, size),
                    experts,
                    capacity=own,
                    priority=None if priority is None else priority.narrow(0, start, size),
                    fallback=None if fallback is None else fallback.narrow(0, start, size),
                )
                ended.append(pool.indices)
                start = start + size
            asked, priority, fallback = torch.cat(ended), None, None
            capacity = largest(capacities)
        padded = getattr(self.experts, "takes_capacity", False)
        plan = route(
            asked, experts, capacity=capacity, priority=priority, fallback=fallback, padded=padded
        )
        return plan, capacity if padded else None


def _in_stack(indices: Tensor, first: Tensor | None) -> Tensor:
    return indices if first is None else torch.where(indices >= 0, indices + first, -1)
