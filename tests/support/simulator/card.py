"""Puts the package's Triton backend on the simulator."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch

import fusemoe_kernels as fk
from tests.support.offline import CARDS, Launch, in_compiler_process, posing_as
from tests.support.simulator import machine


class Run(NamedTuple):
    result: Any
    launches: list[Launch]


def run_simulated(function, *arguments, architecture=90, backwards=False):
    """Calls a module-level function under use_backend("triton"), on CPU tensors and this card.

    It runs in the process that has left Triton's interpreter, with torch's generator seeded.
    """
    return in_compiler_process(_call, function, arguments, architecture, backwards)


def _call(function, arguments, architecture, backwards):
    torch.manual_seed(0)
    with simulated_gpu(architecture, backwards) as launches, fk.use_backend("triton"):
        return Run(function(*arguments), launches)


@contextlib.contextmanager
def simulated_gpu(architecture=90, backwards=False):
    """Inside, Triton compiles for this card, and its kernels run here. Yields the launches.

    `backwards` reverses the order of blocks and warps: a result that changes with it is a race.
    Triton must not have started its interpreter.
    """
    import triton
    from triton.compiler import CompiledKernel

    launches = []

    def launch(kernel, blocks, height, depth, *rest):
        assert height == depth == 1
        needed, available = kernel.metadata.shared, CARDS[architecture][0]
        if needed > available:
            raise triton.OutOfResources(needed, available, "shared memory")
        arguments = rest[6:]  # after the stream, the function, its metadata and the hooks
        machine.run(kernel, blocks, arguments, backwards)
        launches.append(Launch(architecture, kernel.name, kernel.hash, needed))

    with (
        posing_as(architecture),
        mock.patch.object(CompiledKernel, "run", launch),
        mock.patch.object(CompiledKernel, "_init_handles", lambda kernel: None),
    ):
        yield launches
