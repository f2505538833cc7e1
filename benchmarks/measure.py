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
TURN_SECONDS = 0.02  # shorter calls are repeated within one turn


class Runner:
    """Calls one contender, with the backward pass or without."""

    def __init__(self, contender, backward, accumulate, device):
        self.contender, self.backward, self.accumulate = contender, backward, accumulate
        self.on_gpu, self.output_grad = device == "cuda", None
        self.samples = []

    def __call__(self):
        with torch.set_grad_enabled(self.backward):
            output = self.contender.forward()
        if not output.requires_grad:
            return [output]
        if self.output_grad is None:
            generator = torch.Generator().manual_seed(0)
            self.output_grad = torch.randn(output.shape, generator=generator).to(output)
        if self.accumulate:
            output.backward(self.output_grad)
            return [output]
        return [output, *torch.autograd.grad(output, self.contender.leaves, self.output_grad)]

    def sample(self):
        start = time.perf_counter()
        self()
        if self.on_gpu:
            torch.cuda.synchronize()
        self.samples.append(time.perf_counter() - start)

    @property
    def calls_per_turn(self):
        return max(1, min(50, int(TURN_SECONDS / self.seconds)))

    @property
    def seconds(self):
        return statistics.median(self.samples[1:] or self.samples)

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
        """The most memory in use during a call, above what was in use before it."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self()
            return torch.cuda.max_memory_allocated() - before
        if sys.platform != "linux":
            return None
        # Resident pages, so that the C++ kernels' own scratch counts too.
        gc.collect(0)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        self()
        return max(0, _resident("VmHWM") - before)


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def check(ours, rivals, tolerance):
    """Warm everyone up. Exact rivals must match our output and gradients, the rest its shape."""
    found = ours()
    for rival in rivals:
        expected, name = rival(), rival.contender.name
        if not rival.contender.exact:
            assert found[0].shape == expected[0].shape, name
            assert all(x.isfinite().all() for x in found), name
            continue
        # A layer's parameters are laid out differently from its rival's; its inputs come first.
        for i, (x, y) in enumerate(zip(found, expected, strict=False)):
            if i and ours.contender.leaves[i - 1] is not rival.contender.leaves[i - 1]:
                break
            error = _error(x, y)
            assert error <= tolerance, f"result {i} differs from that of {name} by {error:.1e}"


def _error(x, y):
    """On an even sample of very large tensors, whose float64 copies would not fit."""
    step = x.numel() // 2**22 | 1
    return relative_error(x.flatten()[::step], y.flatten()[::step])
