"""Scores of a binary classifier."""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.data.cells import read_numbers


def binary_labels(labels: Any, count: int) -> Tensor:
    """`count` labels of 0 and 1, in float32 on the CPU."""
    labels = read_numbers("labels", labels, torch.float32, "cpu")
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"labels must have shape [{count}], one for each record, got {list(labels.shape)}"
        )
    if (found := labels.unique().tolist()) != [0, 1]:
        raise ValueError(f"labels must be 0 and 1, and hold both outcomes, got {found[:5]}")
    return labels.flatten()


def auroc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a sample with label 1 outscores one with label 0; a tie counts half."""
    scores = read_numbers("scores", scores, torch.float64, "cpu")
    if scores.ndim == 0 or scores.shape[1:] not in ((), (1,)):
        raise ValueError(f"scores must have shape [N] or [N, 1], got {list(scores.shape)}")
    scores, positive = scores.flatten(), binary_labels(labels, len(scores)).bool()
    if scores.isnan().any():
        raise ValueError("scores must be numbers, got NaN")
    negatives = scores[~positive].sort().values
    below = torch.searchsorted(negatives, scores[positive])
    up_to = torch.searchsorted(negatives, scores[positive], right=True)
    return float((below + up_to).double().mean() / (2 * len(negatives)))
