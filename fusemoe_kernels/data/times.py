"""The choice of a dtype for times, so that none are merged."""

import torch
from torch import Tensor

# The share of a record's duration by which float32 may move one of its times.
MOST_ROUNDING = 1e-2


def narrow_times(times: Tensor, observed: Tensor) -> Tensor:
    """float64 times [B, L], with 0 where nothing is `observed`, in float32 if that resolves them.

    It does not if it merges two times of a record, or moves one by much of the record's duration.
    """
    times = times.where(observed, 0)
    if not times.numel():
        return times.float()
    moved, duration = rounding_and_duration(times, observed)
    if not moved.any():
        return times.float()
    ordered = times.where(observed, torch.nan).sort().values
    merged = (ordered.diff() > 0) & (ordered.float().diff() == 0)
    blurred = (duration > 0) & (moved > MOST_ROUNDING * duration)
    return times if merged.any() or blurred.any() else times.float()


def rounding_and_duration(times: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """For each record [B]: the most that float32 moves a time, and its last time less its first."""
    moved = (times.float() - times).where(observed, 0).abs().amax(1)
    first, last = (
        times.where(observed, torch.inf).amin(1),
        times.where(observed, -torch.inf).amax(1),
    )
    return moved, last - first
