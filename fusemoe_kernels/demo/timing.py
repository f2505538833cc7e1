"""The time of a training step on the kernels, beside that on the plain PyTorch references."""

import itertools
import statistics
import time

import torch
from torch import Tensor

from fusemoe_kernels.runtime.backend import use_backend
from fusemoe_kernels.training.fitting import Fit, shuffled_batches
from fusemoe_kernels.training.step import GraphedStep, TrainingStep

WARMUP_STEPS = 4  # enough to capture a CUDA graph
TIMED_STEPS = 10


def step_milliseconds(fit: Fit, labels: Tensor, backend: str, cuda_graph: bool = False) -> float:
    """The median wall time of a step of a fresh model. Every call trains on the same batches."""
    recipe, samples = fit.predictor.recipe, fit.samples
    order, rows = torch.Generator().manual_seed(0), torch.arange(samples.count)
    epoch = shuffled_batches(samples, labels, rows, recipe, order, cuda_graph)
    step = (GraphedStep if cuda_graph else TrainingStep)(fit.predictor.new_member(), recipe)
    seconds = []
    with use_backend(backend):
        for batch in itertools.islice(itertools.cycle(epoch), WARMUP_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            step(*batch).item()  # waits for the device
            seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[WARMUP_STEPS:])
