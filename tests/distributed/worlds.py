"""Runs a test on every rank of a group of local processes, which later tests reuse."""

import datetime
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

TIMEOUT_SECONDS = 180

_worlds = {}


def on_ranks(size, device="cpu"):
    """The test's body runs on `size` ranks, and fails if any of them raises or hangs."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            run_on_ranks(size, test, device, **arguments)

        return run

    return decorate


def run_on_ranks(size, function, device="cpu", **arguments):
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    if (size, device) not in _worlds:
        _worlds[size, device] = _World(size, device)
    failure = _worlds[size, device].run((function.__module__, function.__name__, arguments))
    if failure:
        _worlds.pop((size, device)).close()  # the other ranks may be inside a collective
        pytest.fail(failure, pytrace=False)


def close_worlds():
    while _worlds:
        _worlds.popitem()[1].close()


@functools.cache
def square_mesh(device="cpu"):
    return init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "ep"))


class _World:
    def __init__(self, size, device):
        context = multiprocessing.get_context("forkserver")  # torch is imported once for all ranks
        context.set_forkserver_preload([__name__, "fusemoe_kernels.distributed.sharding"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, device, self.folder.name, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, job):
        """What went wrong first, or None."""
        for pipe in self.pipes:
            pipe.send(job)
        waiting = list(self.pipes)
        while waiting:
            if not (ready := wait(waiting, TIMEOUT_SECONDS)):
                return f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    return f"on rank {self.pipes.index(pipe)}: {failure}"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, size, device, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN
    warnings.filterwarnings("error", module="fusemoe_kernels")
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS),
    )
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            function = getattr(importlib.import_module(module), name)
            function = getattr(getattr(function, "hypothesis", None), "inner_test", function)
            getattr(function, "__wrapped__", function)(**arguments)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(traceback.format_exc())
