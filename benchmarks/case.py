"""One piece of work, and everyone who can do it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Contender(NamedTuple):
    name: str
    forward: Callable[[], torch.Tensor]
    leaves: Sequence[torch.Tensor] = ()  # what gets a gradient
    exact: bool = True  # False if it computes less, or draws other random numbers

    @property
    def compiled(self):
        return self.name.endswith(", compiled")


@dataclass
class Case:
    ours: Contender
    # The first is what our result is checked against. Names starting "published" are the research
    # code's formulation.
    rivals: list[Contender]
    # The least arithmetic and memory traffic, as (forward, forward and backward).
    flops: tuple[float, float] = (0, 0)
    traffic: tuple[float, float] = (0, 0)
    tolerance: float = 0  # where the rival is itself less exact than its dtype
    # Checks our gradients against float64, where the rivals' are too rough or drawn otherwise.
    verify: Callable[[], None] | None = None
    accumulate: bool = False  # add into .grad, as gradient accumulation does


def eager_and_compiled(name, function, *arguments, leaves, exact=True, eager=True):
    """A formulation as it stands and under torch.compile."""
    compiled = torch.compile(function, dynamic=False)
    both = [
        Contender(name, lambda: function(*arguments), leaves, exact),
        Contender(f"{name}, compiled", lambda: compiled(*arguments), leaves, exact),
    ]
    return both if eager else both[1:]


def leaf(*shape, dtype, device, scale=1.0):
    return torch.randn(shape, dtype=dtype, device=device).mul_(scale).requires_grad_()


def size_of(*tensors):
    return sum(x.numel() * x.element_size() for x in tensors)
