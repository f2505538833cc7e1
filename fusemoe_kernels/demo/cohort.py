"""The data of a run: a simulated cohort, or PhysioNet 2012."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.data.physionet import read_physionet
from fusemoe_kernels.runtime.checks import python_arguments
from fusemoe_kernels.training.problem import Labelled

# By modality: channels, mean number of times, share of cells observed, noise.
SIMULATED = {"vitals": (6, 40, 0.5, 2.0), "labs": (8, 6, 0.6, 1.0), "notes": (12, 3, 1.0, 1.5)}
MISSING_SHARE = 0.3
HOURS = 48


class Cohort(NamedTuple):
    """`train` is for training and validation, and `test` is scored once."""

    name: str
    train: Labelled
    test: Labelled


def physionet_cohort(folder: str | os.PathLike[str]) -> Cohort:
    """Set-a to train on and set-b to score."""
    train, test = (read_physionet(folder, subset) for subset in "ab")
    for subset, stays in (("a", train), ("b", test)):
        if len(stays.labels.unique()) < 2:
            raise ValueError(f"Outcomes-{subset} in {folder} must hold both deaths and survivals")
    return Cohort("physionet", Labelled(*train[:2]), Labelled(*test[:2]))


@python_arguments
def simulated_cohort(train_size: int = 2000, test_size: int = 1000) -> Cohort:
    """Patients whose three organs each drift over 48 hours. It is the same cohort every time.

    Each modality sees mostly one organ, through noise, at irregular times and in units of its own,
    and is missing for 30% of the patients. The odds of death follow the organs' final state.
    """
    generator = torch.Generator().manual_seed(0)
    size = train_size + test_size

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    start, drift = (0.7 * normal(2, size, len(SIMULATED)) + 0.7 * normal(2, size, 1)).unbind()
    labels = (uniform(size) < torch.sigmoid(2.5 * (start + drift).mean(1) - 2)).float()
    records: list[dict[str, Any]] = [{} for _ in range(size)]
    for organ, (name, (channels, mean_length, observed, noise)) in enumerate(SIMULATED.items()):
        longest = 2 * mean_length
        times = uniform(size, longest)
        state = start[:, organ, None] + drift[:, organ, None] * times
        signal = state[..., None] * normal(channels) * 0.5 + noise * normal(size, longest, channels)
        values = (0.1 * signal + 2 * normal(channels)).exp()
        values[uniform(size, longest, channels) >= observed] = torch.nan
        lengths = (1 + (longest - 1) * uniform(size)).long().tolist()
        for patient in (uniform(size) >= MISSING_SHARE).nonzero()[:, 0].tolist():
            hours, order = (HOURS * times[patient, : lengths[patient]]).sort()
            records[patient][name] = (hours, values[patient, order])
    return Cohort(
        "simulated",
        Labelled(records[:train_size], labels[:train_size]),
        Labelled(records[train_size:], labels[train_size:]),
    )
