"""What a gate returns, and the kinds of gates and losses."""

from typing import NamedTuple

from torch import Tensor

# The kernels take a kind as its place here.
GATES = ("laplace", "laplace_l1", "gaussian", "softmax")
LOSSES = ("cv2", "switch", "usage", "cv", "entropy")
MAX_EXPERTS = 4096  # a GPU program holds all of a token's logits in registers
MAX_WIDTH = 2**30  # and counts columns in 32 bits


class Gating(NamedTuple):
    """Each token's experts, best first. A masked token has indices -1, weights 0 and logits 0."""

    weights: Tensor  # [..., k], float32
    indices: Tensor  # [..., k], int64
    logits: Tensor  # [..., E], float32, without the noise


def softmax_over_all(normalize: str | None, k: int) -> bool:
    """Whether weights come from a softmax over all experts. Over one choice, it has no gradient."""
    return k == 1 if normalize is None else normalize == "all"
