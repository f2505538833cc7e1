"""From a gate's choices to a routing plan: the minimum share, pools, capacity and rerouting."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.nn.gates.choices import (
    ChoiceRule,
    move_choices,
    next_best,
    offset_experts,
    with_min_share,
)
from fusemoe_kernels.nn.moe import segments
from fusemoe_kernels.nn.moe.segments import Tokens
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.ops.routing.functions import route
from fusemoe_kernels.ops.routing.plan import RoutingPlan, expert_capacity
from fusemoe_kernels.runtime.checks import check_same
from fusemoe_kernels.runtime.sizes import largest

if TYPE_CHECKING:
    from fusemoe_kernels.nn.moe.routed import RoutedLayer


class Choice(NamedTuple):
    """What a layer's gate wants for its T tokens. Experts are numbered within their pool."""

    gating: Gating
    noise: Tensor | None  # [T, E], as it was added to the logits
    aux_loss: Tensor


class Routing(NamedTuple):
    """A layer's decision for one input, which later inputs of the same shape may reuse.

    The T tokens of all modalities lie end to end, and experts are numbered across all pools.

    Attributes:
        weights: The weight of each choice, `[T, k]`.
        asked: The chosen experts before the capacity, `[T, k]`. `plan.indices` has them after it.
        plan: The row that each choice got.
        aux_loss: The balance loss of the input that was decided on.
        sizes: Each modality's number of tokens.
        padded_to: The capacity, if the plan is padded to it.
        token_mask: The mask that came with that input, `[T]`, or None.
    """

    weights: Tensor
    asked: Tensor
    plan: RoutingPlan
    aux_loss: Tensor
    sizes: tuple[int, ...]
    padded_to: int | None
    token_mask: Tensor | None


def plan_choices(layer: "RoutedLayer", choice: Choice, tokens: Tokens) -> Routing:
    """Give each choice a row at an expert, within the layer's limits."""
    gating, sizes, experts = choice.gating, tokens.sizes, layer.num_experts
    if layer.min_share > 0 and layer.training:
        gating = _give_min_share(layer, choice, sizes)
    asked, firsts = gating.indices, None
    if layer.pools > 1:
        firsts = segments.owners(sizes, asked.device) * experts  # [T, 1]: each token's pool starts
        asked = offset_experts(asked, firsts)
    if layer.capacity_factor is None:
        plan = route(asked, layer.pools * experts)
        return Routing(gating.weights, asked, plan, choice.aux_loss, sizes, None, tokens.mask)

    priority = fallback = None
    if layer.priority == "score":
        logits = _noisy_logits(choice).detach()
        # A sigmoid rises with its own logit alone, and the logit does not saturate.
        priority = (logits if layer.rule.score == "sigmoid" else logits.softmax(-1)).amax(-1)
    if reroutes := layer.overflow == "reroute" and asked.shape[1] < experts:
        logits, rule = _noisy_logits(choice), _rule_by_token(layer, sizes)
        fallback = next_best(gating.indices, logits, rule)
        fallback = fallback if firsts is None else offset_experts(fallback, firsts)
    plan, padded_to = _plan_with_capacity(layer, asked, priority, fallback, sizes)
    if reroutes:
        ended = torch.where(plan.indices >= 0, plan.indices % experts, gating.indices)
        gating = move_choices(gating, logits, ended, rule)
    return Routing(gating.weights, asked, plan, choice.aux_loss, sizes, padded_to, tokens.mask)


def check_routing(routing: Routing, tokens: Tokens) -> None:
    """An earlier decision fits these tokens."""
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must come from decide(), got {type(routing).__name__}")
    if tokens.mask is not None:
        raise ValueError("a routing already holds its mask: pass token_mask to decide()")
    check_same("numbers of tokens", "routing", routing.sizes, "the input", tokens.sizes)


def _noisy_logits(choice: Choice) -> Tensor:
    return choice.gating.logits if choice.noise is None else choice.gating.logits + choice.noise


def _rule_by_token(layer: "RoutedLayer", sizes: tuple[int, ...]) -> ChoiceRule:
    """The gate's rule for tokens that lie end to end: a bias [G, E] becomes [T, E]."""
    rule = layer.rule
    bias = rule.selection_bias
    if bias is None or bias.ndim == 1:
        return rule
    return rule._replace(selection_bias=bias[segments.owners(sizes, bias.device)[:, 0]])


def _give_min_share(layer: "RoutedLayer", choice: Choice, sizes: tuple[int, ...]) -> Gating:
    gating, logits = choice.gating, _noisy_logits(choice)
    pools = sizes if layer.pools > 1 else (logits.shape[0],)
    indices, scores = segments.stack(gating.indices, pools, -1), segments.stack(logits, pools)
    shared = segments.unstack(with_min_share(indices, scores, layer.min_share), pools)
    return move_choices(gating, logits, shared, layer.rule)


def _plan_with_capacity(
    layer: "RoutedLayer",
    asked: Tensor,
    priority: Tensor | None,
    fallback: Tensor | None,
    sizes: tuple[int, ...],
) -> tuple[RoutingPlan, int | None]:
    """The plan, and the capacity if the experts want the plan padded to it."""
    assert layer.capacity_factor is not None
    experts = layer.pools * layer.num_experts
    capacities = [
        expert_capacity(tokens, layer.num_experts, layer.top_k, layer.capacity_factor)
        for tokens in (sizes if layer.pools > 1 else (asked.shape[0],))
    ]
    capacity = capacities[0]
    if layer.pools > 1 and not segments.even(sizes):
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
    padded = getattr(layer.experts, "takes_capacity", False)
    plan = route(
        asked, experts, capacity=capacity, priority=priority, fallback=fallback, padded=padded
    )
    return plan, capacity if padded else None
