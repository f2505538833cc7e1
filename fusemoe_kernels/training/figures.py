"""What a trained model's gates do, on samples that it did not train on."""

import io
from pathlib import Path

import torch
from torch import Tensor

from fusemoe_kernels import monitor
from fusemoe_kernels.training.files import write_whole
from fusemoe_kernels.training.fitting import Fit
from fusemoe_kernels.training.predictor import INFERENCE_BATCH

FIGURES = ("routing_usage.png", "routing_classes.png", "routing_missing.png")
MOST_SAMPLES = 2048
MOST_CLASSES = 20


@torch.no_grad()
def record_routing(fit: Fit) -> monitor.Recording:
    """The first member's routing of its validation fold."""
    model = fit.predictor.members[0]
    with monitor.record(model) as recording:
        for rows in _shown_rows(fit):
            model(fit.samples.batch(rows))
    return recording


def save_figures(fit: Fit, recording: monitor.Recording, folder: Path) -> None:
    """Write those of `FIGURES` that the task has, from `record_routing(fit)`. Needs matplotlib."""
    task, parts = fit.predictor.task, _shown_rows(fit)
    usage, classes, missing = FIGURES
    figures = {usage: monitor.plot_usage(recording.usage())}
    if task.kind in ("binary", "multiclass") and len(task.classes) <= MOST_CLASSES:
        names = task.classes or [f"{task.names[0]} = {value}" for value in (0, 1)]
        by_class = recording.by_class(fit.labels[torch.cat(parts)], names=names)
        figures[classes] = monitor.plot_classes(by_class)
    if len(fit.samples.channels) > 1:
        shift = monitor.missing_shift(fit.predictor.members[0], map(fit.samples.batch, parts))
        figures[missing] = monitor.plot_shift(shift)
    for name, figure in figures.items():
        image = io.BytesIO()
        figure.savefig(image, format="png")
        write_whole(folder / name, image.getvalue())


def _shown_rows(fit: Fit) -> list[Tensor]:
    """The rows of each batch."""
    fold = fit.folds[0]
    return fit.samples.split(fold[:: -(-len(fold) // MOST_SAMPLES)], INFERENCE_BATCH)
