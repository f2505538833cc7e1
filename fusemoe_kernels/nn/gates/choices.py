"""Changes to a gate's choices: exploration, a minimum share, and rerouting.

`noisy_logits` [..., E] are the logits with their noise, if any. Nothing here waits for the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.ops.gate.functions import topk_select
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.ops.gate.reference import choice_weights
from fusemoe_kernels.ops.routing.functions import route


class ChoiceRule(NamedTuple):
    """How a gate gets from logits to choices and weights. Moved choices follow it too."""

    normalize: str | None = None
    score: str = "softmax"
    scale: float = 1.0
    selection_bias: Tensor | None = None  # [E], or [G, E] with row g for the logits [g, ..., E]
    expert_groups: int = 1
    top_groups: int | None = None
    keeps_total: bool = False  # moved choices share out the weight that the token had before

    @property
    def limits_groups(self) -> bool:
        return self.top_groups is not None and self.top_groups < self.expert_groups

    @property
    def follows_logits(self) -> bool:
        """Whether the chosen experts are simply those with the largest logits."""
        return self.selection_bias is None and not self.limits_groups


def log_scores(logits: Tensor, rule: ChoiceRule) -> Tensor:
    """Logits whose softmax is each score over the sum of the token's scores."""
    return F.logsigmoid(logits) if rule.score == "sigmoid" else logits


def count_choices(indices: Tensor, experts: int, routers: int | None) -> Tensor:
    """Each expert's number of choices: [..., k] -> [E], or with routers [G, ..., k] -> [G, E]."""
    if routers is None:
        return route(indices.reshape(-1, 1), experts).counts
    by_router = indices.flatten(1)
    firsts = torch.arange(0, routers * experts, experts, device=indices.device)[:, None]
    return count_choices(offset_experts(by_router, firsts), routers * experts, None).view(
        routers, -1
    )


def offset_experts(indices: Tensor, firsts: Tensor) -> Tensor:
    """Experts' numbers within their pool, as numbers in a stack of pools. -1 stays -1."""
    return torch.where(indices >= 0, indices + firsts, -1)


def move_choices(gating: Gating, noisy_logits: Tensor, indices: Tensor, rule: ChoiceRule) -> Gating:
    """The gating with these `indices`. A token whose choices changed is weighed anew."""
    places = indices.clamp_min(0)
    if rule.keeps_total:
        weights = noisy_logits.gather(-1, places).softmax(-1) * gating.weights.sum(-1, keepdim=True)
    else:
        weights = choice_weights(noisy_logits, places, rule.score, rule.normalize, rule.scale)
    changed = (indices != gating.indices).any(-1, keepdim=True)
    return Gating(torch.where(changed, weights, gating.weights), indices, gating.logits)


def explore_last_choice(
    gating: Gating, noisy_logits: Tensor, probability: float, rule: ChoiceRule
) -> Gating:
    """With this probability, a token's last choice is drawn from the rest of its groups."""
    earlier, last = gating.indices[..., :-1], gating.indices[..., -1:]
    lots = torch.rand_like(noisy_logits).scatter(-1, earlier.clamp_min(0), -1.0)
    if rule.limits_groups:
        admitted = _chosen(_admitted(noisy_logits, rule), noisy_logits.shape[-1])
        lots = lots.masked_fill(~admitted, -1.0)
    explores = (torch.rand_like(noisy_logits[..., :1]) < probability) & (last >= 0)
    last = torch.where(explores, lots.argmax(-1, keepdim=True), last)
    return move_choices(gating, noisy_logits, torch.cat([earlier, last], -1), rule)


def next_best(indices: Tensor, noisy_logits: Tensor, rule: ChoiceRule) -> Tensor:
    """Each token's other experts [T, m] within its groups, best first. -1 stands for none."""
    experts = noisy_logits.shape[-1]
    chosen = _chosen(indices, experts)
    if rule.follows_logits:
        others = noisy_logits.detach().masked_fill(chosen, -torch.inf)
        ranked = topk_select(others, experts - indices.shape[-1]).indices
    else:
        ranked = _admitted(noisy_logits, rule)
    return ranked.masked_fill(chosen.gather(-1, ranked), -1)  # a logit of -inf ties with those


def with_min_share(indices: Tensor, scores: Tensor, share: float) -> Tensor:
    """Choices [P, T, k] in which each of a pool's experts has `share` of its unmasked tokens.

    `scores` [P, T, E] say how well each token likes each expert. The quota is rounded up, but not
    past tokens // E. A token may give up its last choice if it holds no expert that is short, and
    that choice is beyond its expert's quota. Each expert thus holds back at most a quota of
    tokens, which leaves enough to fill every gap.
    """
    scores, experts = scores.detach(), scores.shape[-1]
    last = indices[..., -1:]
    tokens = (last >= 0).sum(1, keepdim=True)  # [P, 1, 1]
    quota = ((tokens * int(share * 2**31) + 2**31 - 1) // 2**31).minimum(tokens // experts)
    chosen = _chosen(indices, experts)  # [P, T, E]
    counts = chosen.sum(1, keepdim=True)
    gaps = (quota - counts).clamp_min(0)  # [P, 1, E]
    short = gaps > 0

    # Tokens that lose least by moving come first.
    best, wish = scores.masked_fill(~short, -torch.inf).max(-1, keepdim=True)
    order = (scores.gather(-1, last.clamp_min(0)) - best).argsort(dim=1, stable=True)
    able = (last >= 0) & ~(chosen & short).any(-1, keepdim=True)
    held = last.masked_fill(~able, -1).gather(1, order)
    offers = _chosen(held, experts)
    spare = (offers & (offers.cumsum(1) <= counts - quota)).any(-1, keepdim=True)
    moves = spare & (spare.cumsum(1) <= gaps.sum(-1, keepdim=True))
    moves = torch.zeros_like(moves).scatter(1, order, moves)

    # Line the movers up by the expert that they like best, and deal them out to the gaps.
    places = wish.masked_fill(~moves, experts).argsort(dim=1, stable=True).argsort(dim=1)
    given = (places >= gaps.cumsum(-1)).sum(-1, keepdim=True)
    return torch.cat([indices[..., :-1], torch.where(moves, given, last)], -1)


def _admitted(noisy_logits: Tensor, rule: ChoiceRule) -> Tensor:
    """The experts of each token's groups, in the gate's order of preference."""
    experts, groups = noisy_logits.shape[-1], rule.expert_groups
    return topk_select(
        noisy_logits.detach(),
        experts // groups * (rule.top_groups or groups),
        score=rule.score,
        selection_bias=rule.selection_bias,
        expert_groups=groups,
        top_groups=rule.top_groups,
    ).indices


def _chosen(indices: Tensor, experts: int) -> Tensor:
    """Choices [..., k] as a mask [..., E]."""
    mask = indices.new_zeros((*indices.shape[:-1], experts + 1), dtype=torch.bool)
    return mask.scatter(-1, indices + 1, True)[..., 1:]
