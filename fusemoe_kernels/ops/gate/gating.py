"""What a gate returns, how it chooses, and the kinds of gates and losses."""

from typing import NamedTuple

from torch import Tensor

GATES = ("laplace", "laplace_l1", "gaussian", "softmax")
# For each score, the value of `normalize` that leaves the chosen scores as they are.
UNNORMALIZED = {"softmax": "all", "sigmoid": "none"}
SCORES = tuple(UNNORMALIZED)
LOSSES = ("cv2", "switch", "usage", "cv", "entropy")  # the kernels take a loss as its place here
MAX_EXPERTS = 4096  # a GPU program holds all of a token's logits in registers
MAX_WIDTH = 2**30  # and counts columns in 32 bits


class Gating(NamedTuple):
    """Each token's experts, best first. A masked token has indices -1, weights 0 and logits 0.

    Attributes:
        weights: `[..., k]`, float32 unless an input is float64. The weight of each choice.
        indices: `[..., k]`, int64. The chosen experts, always distinct and in range, NaN or not.
        logits: `[..., E]`, in the weights' dtype. Every expert's logit, without noise or bias.
    """

    weights: Tensor
    indices: Tensor
    logits: Tensor


class Rule(NamedTuple):
    """How the kernels turn logits into choices: `topk_select`'s options, with defaults resolved."""

    k: int
    sigmoid: bool  # or softmax scores
    renormalize: bool  # divide the chosen scores by their sum
    scale: float
    expert_groups: int  # 1 if no group is barred
    top_groups: int


def renormalizes(normalize: str | None, k: int) -> bool:
    """Whether the chosen scores are divided by their sum. For one choice, that has no gradient."""
    return k > 1 if normalize is None else normalize == "topk"
