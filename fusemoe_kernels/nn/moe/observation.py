"""How layers report their routing to `fk.monitor`. The layers themselves keep nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fusemoe_kernels.nn.modes import recomputing


class Observation(NamedTuple):
    """One call of a layer. The choices are [T, k], with the modalities' tokens end to end."""

    shapes: Mapping[str, Sequence[int]]  # each modality's token axes, in that order
    asked: Tensor  # the chosen experts, or -1 for a masked token
    served: Tensor  # the experts that the choices ended at, or -1
    weights: Tensor
    num_experts: int  # of all pools together
    tokens: Tensor  # [T, ...], as the experts get them
    run_expert: Callable[[int, Tensor], Tensor]  # (expert, tokens) -> that expert's outputs
    pools: int = 1  # above 1, modality g owns the g-th run of experts
    batch_dim: int = 0  # the token axis that runs over samples


def dropless_observation(
    shapes: Mapping[str, Sequence[int]],
    indices: Tensor,
    weights: Tensor,
    tokens: Tensor,
    experts: Sequence[Callable[[Tensor], Tensor]],
    pools: int = 1,
) -> Observation:
    """A call in which every choice is served, by experts that can be called one by one."""
    return Observation(
        shapes, indices, indices, weights, len(experts), tokens, lambda e, x: experts[e](x), pools
    )


# Empty unless something records, so a layer tests it before it builds an Observation.
observers: list[Callable[[nn.Module, Observation], None]] = []


def report(layer: nn.Module, observation: Observation) -> None:
    if not recomputing():
        for observer in tuple(observers):
            observer(layer, observation)
