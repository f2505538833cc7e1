"""Scores of a binary classifier."""

import torch
from torch import Tensor


def auroc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive sample outscores a negative one; a tie counts half."""
    scores, positive = scores.cpu(), labels.cpu().bool()
    if positive.all() or not positive.any():
        raise ValueError("labels must hold both outcomes for an AUROC, got only one")
    if scores.isnan().any():
        raise ValueError("scores must be numbers, got NaN")
    negatives = scores[~positive].sort().values
    below = torch.searchsorted(negatives, scores[positive])
    up_to = torch.searchsorted(negatives, scores[positive], right=True)
    return float((below + up_to).double().mean() / (2 * len(negatives)))
