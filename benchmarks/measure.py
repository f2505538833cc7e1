"""Checking a case, and taking its wall time, GPU time and peak memory."""

import ctypes
import gc
import re
import statistics
import sys
import time
from pathlib import Path

import torch

from fusemoe_kernels.accuracy import relative_error

# Both sides round, and the rivals also round between their steps.
AGREEMENT = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
TURN_SECONDS = 0.05  # shorter calls are repeated within one turn
VERY_SLOW_SECONDS = 3


class Runner:
    """Calls one contender, with the backward pass or without."""

    def __init__(self, contender, backward, accumulate, device):
        self.contender, self.backward, self.accumulate = contender, backward, accumulate
        self.on_gpu, self.output_grads = device == "cuda", None
        self.samples, self.peak = [], None

    def __call__(self):
        """The outputs, and the gradient of each leaf."""
        with torch.set_grad_enabled(self.backward):
            result = self.contender.forward()
        outputs = result if isinstance(result, tuple) else (result,)
        if not outputs[0].requires_grad:
            return outputs, ()
        if self.output_grads is None:
            generator = torch.Generator().manual_seed(0)
            self.output_grads = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
        if self.accumulate:
            torch.autograd.backward(outputs, self.output_grads)
            return outputs, ()
        leaves = self.contender.leaves
        return outputs, torch.autograd.grad(outputs, leaves, self.output_grads, allow_unused=True)

    def sample(self):
        start = time.perf_counter()
        self()
        if self.on_gpu:
            torch.cuda.synchronize()
        self.samples.append(time.perf_counter() - start)

    def warm_up(self):
        """Take the peak memory and a first sample, and return a result to check.

        A very slow call gives all three in one run.
        """
        # The first calls may compile or capture, and `.grad` is first added to by the second.
        may_compile = self.contender.compiled or self.contender.name == "fused"
        for _ in range(4 if self.on_gpu else may_compile or self.accumulate):
            self()
        start = time.perf_counter()
        self.peak, result = self.peak_bytes()
        if (seconds := time.perf_counter() - start) > VERY_SLOW_SECONDS:
            self.samples.append(seconds)
        else:
            self.peak, result = self.peak_bytes()  # without what only a first call allocates
            self.sample()
        return result

    @property
    def calls_per_turn(self):
        """Several, as in a training loop: the first after a rival's finds caches and pages cold."""
        return 1 if self.seconds > 1.5 else max(3, min(50, int(TURN_SECONDS / self.seconds)))

    @property
    def seconds(self):
        return statistics.median(self.samples)

    def gpu_seconds(self):
        """Time on the GPU with the host out of the way, as under a CUDA graph.

        The GPU is kept busy while the host queues the call. A contender that waits for the GPU
        keeps the host's time after that wait.
        """
        if not self.on_gpu:
            return None
        times = []
        for _ in range(7):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(int(4e9 * self.seconds) + 10**6)
            start.record()
            self()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        return statistics.median(times)

    def peak_bytes(self):
        """The most memory in use during a call, above what was in use before it, and its result."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before, result = torch.cuda.memory_allocated(), self()
            return torch.cuda.max_memory_allocated() - before, result
        if sys.platform != "linux":
            return None, self()
        # Resident pages, so that the C++ kernels' own scratch counts too.
        gc.collect(0)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, result = _resident("VmRSS"), self()
        return max(0, _resident("VmHWM") - before), result


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def warm_up_and_check(ours, rivals, tolerance, gradients=True):
    """An exact rival must match our outputs, and the gradients of the leaves that we share."""
    outputs, grads = ours.warm_up()
    assert all(x.isfinite().all() for x in outputs)
    by_leaf = dict(zip(ours.contender.leaves, grads if gradients else (), strict=False))
    for rival in rivals:
        (their_outputs, their_grads), (name, _, leaves, exact) = rival.warm_up(), rival.contender
        pairs = list(zip(outputs, their_outputs, strict=True))
        pairs += [
            (by_leaf[x], y) for x, y in zip(leaves, their_grads, strict=False) if x in by_leaf
        ]
        for i, (x, y) in enumerate(pairs):
            assert x.shape == y.shape, name
            assert not exact or _error(x, y) <= tolerance, f"result {i} differs from {name}'s"


def _error(x, y):
    """On an even sample of very large tensors, whose float64 copies would not fit."""
    if not x.any():  # as lone observations give; a rival leaves roundings of its unit-sized inputs
        return y.abs().max().item()
    step = x.numel() // 2**22 | 1
    return relative_error(x.flatten()[::step], y.flatten()[::step])
