"""What a trained model's gates do, on records that it did not train on."""

import io
from pathlib import Path

from torch import Tensor

from fusemoe_kernels import monitor
from fusemoe_kernels.training.files import write_whole
from fusemoe_kernels.training.fitting import Fit
from fusemoe_kernels.training.predictor import INFERENCE_BATCH, mean_logits

FIGURES = ("routing_usage.png", "routing_classes.png", "routing_missing.png")


def record_routing(fit: Fit) -> monitor.Recording:
    """The first member's routing of its validation fold."""
    model = fit.predictor.members[0]
    with monitor.record(model) as recording:
        mean_logits([model], fit.samples, fit.folds[0])
    return recording


def save_figures(fit: Fit, recording: monitor.Recording, labels: Tensor, folder: Path) -> None:
    """Write `FIGURES`, from `record_routing(fit)`. Needs matplotlib."""
    by_class = recording.by_class(labels[fit.folds[0]], names=["survived", "died"])
    figures = [monitor.plot_usage(recording.usage()), monitor.plot_classes(by_class)]
    if len(fit.samples.inputs) > 1:
        batches = [inputs for inputs, _ in fit.samples.batches(fit.folds[0], INFERENCE_BATCH)]
        figures.append(monitor.plot_shift(monitor.missing_shift(fit.predictor.members[0], batches)))
    for name, figure in zip(FIGURES, figures, strict=False):
        image = io.BytesIO()
        figure.savefig(image, format="png")
        write_whole(folder / name, image.getvalue())
