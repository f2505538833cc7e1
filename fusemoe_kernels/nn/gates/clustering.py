"""k-means, for gates whose centroids come from data."""

import torch
from torch import Tensor

from fusemoe_kernels.nn.tensors import widest
from fusemoe_kernels.ops.gate.functions import topk_gate
from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype

MAX_ITERATIONS = 25
SEED_TRIALS = 8


def cluster(tokens: Tensor, count: int) -> Tensor:
    """The k-means [count, D] of tokens [T, D]; fewer if there are too few distinct tokens."""
    tokens = tokens.to(sum_dtype(tokens))
    if not tokens.isfinite().all():
        raise ValueError("x must be finite where it is not masked, got NaN or inf")
    if len(tokens) == 0:
        return tokens
    means = _spread_seeds(tokens, count)
    for _ in range(MAX_ITERATIONS):
        nearest = topk_gate(tokens, means, 1, kind="gaussian").indices[:, 0]
        sums, counts = cluster_sums(tokens, nearest, len(means))
        means, before = torch.where(counts > 0, sums / counts, means), means
        if torch.equal(means, before):
            break
    return means


def cluster_sums(tokens: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each cluster's sum [..., count, D] and size [..., count, 1]. `owners` [..., T] may be -1."""
    members = owners[..., None, :] == torch.arange(count, device=owners.device)[:, None]
    members = members.to(tokens.dtype)
    with no_autocast(tokens.device):
        return members @ tokens, members.sum(-1, keepdim=True)


def _spread_seeds(tokens: Tensor, count: int) -> Tensor:
    """Greedy k-means++: of a few tokens drawn far from the seeds, take the one that helps most."""
    seeds = tokens[torch.randint(len(tokens), (1,), device=tokens.device)]
    distances = _squared_distances(tokens, seeds)  # [T, 1], to the nearest seed
    while len(seeds) < count and distances.any():
        cumulative = widest(distances[:, 0]).cumsum(0)
        draws = cumulative[-1] * (1 - cumulative.new_empty(SEED_TRIALS).uniform_())
        trials = tokens[torch.searchsorted(cumulative, draws).to(tokens.device)]
        outcomes = _squared_distances(tokens, trials).minimum(distances)
        best = outcomes.sum(0).argmin(0, keepdim=True)
        seeds, distances = torch.cat([seeds, trials[best]]), outcomes[:, best]
    return seeds


def _squared_distances(tokens: Tensor, centres: Tensor) -> Tensor:
    return -topk_gate(tokens, centres, 1, kind="gaussian").logits
