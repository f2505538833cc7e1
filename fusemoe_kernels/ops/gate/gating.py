"""What a gate returns."""

from typing import NamedTuple

from torch import Tensor


class Gating(NamedTuple):
    """Each token's experts, best first. A masked token has indices -1, weights 0 and logits 0."""

    weights: Tensor  # [..., k], float32
    indices: Tensor  # [..., k], int64
    logits: Tensor  # [..., E], float32, without the noise
