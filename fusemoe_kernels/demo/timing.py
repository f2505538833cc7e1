"""The time of a training step on the kernels, beside that on the plain PyTorch references."""

import itertools
import statistics
import time

from fusemoe_kernels.runtime.backend import use_backend
from fusemoe_kernels.training.fitting import Fit, Trainer

WARMUP_STEPS = 4  # enough to capture a CUDA graph
TIMED_STEPS = 10


def step_milliseconds(trainer: Trainer, fit: Fit, backend: str) -> float:
    """The median wall time of a step of a fresh model. Every call trains on the same batches."""
    task = fit.predictor.task
    epoch = trainer.epochs(fit, task.training_targets(fit.labels), number=0, seed=0)
    step = trainer.new_step(fit.predictor.new_member(), task)
    seconds = []
    with use_backend(backend):
        for parts in itertools.islice(itertools.cycle(epoch), WARMUP_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            step.in_parts(parts).item()  # waits for the device
            seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[WARMUP_STEPS:])
