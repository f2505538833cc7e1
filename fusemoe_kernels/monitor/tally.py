"""Sums over a layer's calls. Adding to them never waits for the device."""

import math

import torch
from torch import Tensor

from fusemoe_kernels.nn.moe.observation import Observation


class Tally:
    """One modality in one layer. Experts are numbered within the modality's pool."""

    def __init__(self, num_experts: int, pool: str) -> None:
        self.num_experts = num_experts
        self.pool = pool  # the modality's name if the pool is its own, or ""
        # These become tensors with the first call.
        self.tokens: Tensor | int = 0  # unmasked
        self.asked: Tensor | int = 0  # [E] choices, before the capacity
        self.served: Tensor | int = 0  # [E] choices, after it
        self.weight: Tensor | int = 0  # [E] of the served choices
        self.samples: list[Tensor] = []  # [B, E] for each call: each sample's weight

    def add(self, asked: Tensor, served: Tensor, weights: Tensor, per_sample: bool) -> None:
        """Each is [B, tokens of a sample, k]."""
        by_sample = self._by_expert(served, weights.detach().float())
        self.tokens = self.tokens + (asked >= 0).any(-1).sum()
        self.asked = self.asked + self._by_expert(asked, torch.ones_like(asked)).sum(0)
        self.served = self.served + self._by_expert(served, torch.ones_like(served)).sum(0)
        # float32 would stop growing in a long recording; Apple's GPUs have nothing wider.
        wide = torch.float32 if by_sample.device.type == "mps" else torch.float64
        self.weight = self.weight + by_sample.sum(0, dtype=wide)
        if per_sample:
            self.samples.append(by_sample)

    def _by_expert(self, experts: Tensor, amounts: Tensor) -> Tensor:
        sums = amounts.new_zeros(experts.shape[0], self.num_experts + 1)
        return sums.scatter_add(1, experts.flatten(1) + 1, amounts.flatten(1))[:, 1:]


def add_observation(tallies: dict[str, Tally], seen: Observation, per_sample: bool) -> None:
    """Add one call to its layer's tallies, which are kept by modality."""
    pool_size = seen.num_experts // seen.pools
    sizes = [math.prod(shape) for shape in seen.shapes.values()]
    pieces = zip(*(x.split(sizes) for x in (seen.asked, seen.served, seen.weights)), strict=True)
    for g, ((name, shape), fields) in enumerate(zip(seen.shapes.items(), pieces, strict=True)):
        asked, served, weights = (_by_sample(x, tuple(shape), seen.batch_dim) for x in fields)
        if seen.pools > 1:
            asked, served = ((x - g * pool_size).clamp_min(-1) for x in (asked, served))
        if name not in tallies:
            tallies[name] = Tally(pool_size, name if seen.pools > 1 else "")
        tallies[name].add(asked, served, weights, per_sample)


def _by_sample(x: Tensor, shape: tuple[int, ...], batch_dim: int) -> Tensor:
    """[T, k] -> [B, tokens of a sample, k]."""
    axes = shape or (1,)
    x = x.reshape(*axes, x.shape[-1]).movedim(min(batch_dim, len(axes) - 1), 0)
    return x.reshape(x.shape[0], x.shape[1:-1].numel(), x.shape[-1])
