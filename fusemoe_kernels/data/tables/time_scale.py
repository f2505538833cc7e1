"""Noticing that times come in another unit than a model was trained on."""

import dataclasses

import numpy as np

from fusemoe_kernels.data.samples import Samples, Steps
from fusemoe_kernels.data.schema import Modality

FACTOR = 10  # hours are 24 times as short as days, and 60 times as long as minutes
ENOUGH_SAMPLES = 10  # fewer may well be unusual, and must lie beyond every training sample too


def with_time_scale(modality: Modality, steps: Steps) -> Modality:
    """The modality, with the reach and spacing of these training samples."""
    if modality.static:
        return modality
    reach, spacing, _ = _measure(steps)
    return dataclasses.replace(modality, reach=_summary(reach), spacing=_summary(spacing))


def check_time_scale(modalities: dict[str, Modality], samples: Samples, report: list[str]) -> None:
    """Refuse times that are all stretched or shrunk. Shorter or longer histories alone are fine."""
    series = {name: samples.modalities[name] for name, own in modalities.items() if own.reach}
    if not series:
        return
    name = max(
        series, key=lambda name: (bool(modalities[name].spacing), series[name].lengths.sum())
    )
    modality, (reach, spacing, idle) = modalities[name], _measure(series[name])
    sparser = _departure(spacing, modality.spacing)
    if sparser and sparser == _departure(reach, modality.reach):
        raise ValueError(
            f"the times are on another scale than in training: the steps of {name!r} are "
            f"typically {np.median(spacing):.3g} apart and reach back {np.median(reach):.3g}, "
            f"against {modality.spacing[1]:.3g} and {modality.reach[1]:.3g}. Give times in the "
            "training's unit, which is hours if it had date-times or durations"
        )
    if len(idle) and np.median(idle) > FACTOR * modality.reach[2]:
        raise ValueError(
            f"the prediction times are on another scale than the events': the last step of "
            f"{name!r} is typically {np.median(idle):.3g} before them, and in training no step was "
            f"more than {modality.reach[2]:.3g} before. Give both one unit and origin"
        )
    if sparser:
        report.append(
            f"Check the unit of time: the steps of {name!r} are typically {np.median(spacing):.3g} "
            f"apart, against {modality.spacing[1]:.3g} in training."
        )


def _measure(steps: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the samples that have them: the first step's age, the mean gap, the last step's age."""
    rows = np.flatnonzero(steps.lengths)
    starts, gaps = steps.starts[rows], steps.lengths[rows] - 1
    first, last = (-steps.times_at(index, rows).numpy() for index in (starts, starts + gaps))
    return first[first > 0], (first - last)[gaps > 0] / gaps[gaps > 0], last


def _summary(numbers: np.ndarray) -> tuple[float, ...]:
    return tuple(np.quantile(numbers, [0, 0.5, 1]).tolist()) if len(numbers) else ()


def _departure(numbers: np.ndarray, trained: tuple[float, ...]) -> int:
    """1 if they are typically far above those of the training, -1 if far below, and otherwise 0."""
    if not len(numbers) or not trained:
        return 0
    (least, median, most), typical = trained, np.median(numbers)
    low, high = median / FACTOR, median * FACTOR
    if len(numbers) < ENOUGH_SAMPLES:
        low, high = min(low, least), max(high, most)
    return int(typical > high) - int(typical < low)
