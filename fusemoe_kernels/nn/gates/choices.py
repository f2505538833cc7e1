"""Changes to a gate's choices: exploration, a minimum share, and rerouting.

`scores` [..., E] are the logits with their noise. Nothing here waits for the device.
"""

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate.functions import topk_select
from fusemoe_kernels.ops.gate.gating import Gating, softmax_over_all


def move_choices(gating: Gating, scores: Tensor, indices: Tensor, normalize: str | None) -> Gating:
    """The gating with these `indices`. A token whose choices changed is weighed anew."""
    places = indices.clamp_min(0)
    if softmax_over_all(normalize, indices.shape[-1]):
        weights = scores.softmax(-1).gather(-1, places)
    else:
        weights = scores.gather(-1, places).softmax(-1)
    changed = (indices != gating.indices).any(-1, keepdim=True)
    return Gating(torch.where(changed, weights, gating.weights), indices, gating.logits)


def explore_last_choice(
    gating: Gating, scores: Tensor, probability: float, normalize: str | None
) -> Gating:
    """With this probability, a token's last choice is any expert but its earlier choices."""
    earlier, last = gating.indices[..., :-1], gating.indices[..., -1:]
    lots = torch.rand_like(scores).scatter(-1, earlier.clamp_min(0), -1.0)
    explores = (torch.rand_like(scores[..., :1]) < probability) & (last >= 0)
    last = torch.where(explores, lots.argmax(-1, keepdim=True), last)
    return move_choices(gating, scores, torch.cat([earlier, last], -1), normalize)


def next_best(indices: Tensor, scores: Tensor) -> Tensor:
    """Each token's other experts [T, E - k], best first."""
    chosen = _chosen(indices, scores.shape[-1])
    others = scores.detach().masked_fill(chosen, -torch.inf)
    ranked = topk_select(others, scores.shape[-1] - indices.shape[-1]).indices
    return ranked.masked_fill(chosen.gather(-1, ranked), -1)  # a score of -inf ties with those


def with_min_share(indices: Tensor, scores: Tensor, share: float) -> Tensor:
    """Choices [P, T, k] in which each of a pool's experts has `share` of its unmasked tokens.

    The quota is rounded up, but not past tokens // E. A token may give up its last choice if it
    holds no expert that is short, and that choice is beyond its expert's quota. Each expert thus
    holds back at most a quota of tokens, which leaves enough to fill every gap.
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


def _chosen(indices: Tensor, experts: int) -> Tensor:
    """Choices [..., k] as a mask [..., E]."""
    mask = indices.new_zeros((*indices.shape[:-1], experts + 1), dtype=torch.bool)
    return mask.scatter(-1, indices + 1, True)[..., 1:]
