"""Compiles the Triton kernels that a piece of code would launch, for a GPU that is not there.

The code runs on CPU tensors in a process of its own, since the interpreter cannot be switched off.
Triton specialises on the real arguments, as it would in a launch. Nothing is computed.
"""

import contextlib
import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from tests.support.simulator.miscompilation import inspect_binary

# architecture: (shared memory that one program may use, multiprocessors)
CARDS = {
    80: (163 * 1024, 108),
    86: (99 * 1024, 84),
    89: (99 * 1024, 128),
    90: (227 * 1024, 132),
    100: (227 * 1024, 148),
    103: (227 * 1024, 148),
    120: (99 * 1024, 170),
}


class Launch(NamedTuple):
    architecture: int
    kernel: str
    variant: str  # one for each compile
    shared_bytes: int | None = None  # this and the rest are None if the compiler stopped earlier
    registers: int | None = None
    spill_bytes: int | None = None  # of each thread


def compile_offline(scenario, architectures=(80, 86, 90), until="machine code"):
    """Every launch that the module-level function `scenario` makes under use_backend("triton").

    Stopping at "shared memory" takes a quarter of the time, and at "variants" next to none.
    """
    return in_compiler_process(_collect, scenario, architectures, until)


def in_compiler_process(function, *arguments):
    return _compiler_process().submit(function, *arguments).result()


@functools.cache
def _compiler_process():
    """One serves every test, since importing torch and Triton takes seconds."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_the_interpreter)


def _leave_the_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN


def _collect(scenario, architectures, until):
    found = []
    for architecture in architectures:
        with absent_gpu(architecture, until) as launches:
            scenario()
        found += launches
    return found


def assert_fits_shared_memory(launches):
    too_big = [found for found in launches if found.shared_bytes > CARDS[found.architecture][0]]
    assert launches
    assert not too_big, too_big


@contextlib.contextmanager
def posing_as(architecture):
    """Inside, Triton and the package take CPU tensors to be on such a card."""
    import triton
    from triton.backends.compiler import GPUTarget

    from fusemoe_kernels.runtime import availability, triton_launch

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    card = triton_launch.Card(architecture, *CARDS[architecture])
    with (
        mock.patch.object(triton_launch, "_properties", lambda device: card),
        mock.patch.object(availability, "_triton_obstacle", lambda device: None),
    ):
        yield


@contextlib.contextmanager
def absent_gpu(architecture, until="machine code"):
    """Yields a list that collects the launches. Triton must not have started its interpreter."""
    import triton

    import fusemoe_kernels as fk

    run, launches, measured = triton.JITFunction.run, [], {}

    def before_compiling(*, key, fn, **_):
        launches.append(Launch(architecture, fn.jit_function.__name__, f"{fn.name} {key}"))
        return until == "variants" or launches[-1].variant in measured  # which stops Triton

    def compile_only(kernel, *arguments, grid, warmup, **options):
        kernel.device_caches[architecture][0].clear()  # so that the hook sees every launch
        try:
            if compiled := run(kernel, *arguments, grid=grid, warmup=True, **options):
                usage = compiled.metadata.shared, *_registers_and_spills(compiled.asm["cubin"])
                launches[-1] = Launch(*launches[-1][:3], *usage)
        except _Allocated as allocated:
            launches[-1] = launches[-1]._replace(shared_bytes=allocated.args[0])
        launches[-1] = measured.setdefault(launches[-1].variant, launches[-1])

    with (
        posing_as(architecture),
        triton.knobs.compilation.scope(),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", before_compiling),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        _stop_after_allocation() if until == "shared memory" else contextlib.nullcontext(),
        fk.use_backend("triton"),
    ):
        # Both save time, and neither changes the machine code.
        triton.knobs.compilation.disable_line_info = True
        triton.knobs.compilation.store_binary_only = True
        yield launches


class _Allocated(Exception):
    """Carries a kernel's bytes of shared memory out of the compiler."""


def _stop_after_allocation():
    """Runs Triton's own passes, up to the one that translates to LLVM."""
    from triton.backends.nvidia.compiler import CUDABackend, nvidia

    make_llir = CUDABackend.make_llir

    def allocate(backend, module, *rest):
        def stop(passes, *_):
            passes.run(module, "allocate")
            raise _Allocated(module.get_int_attr("ttg.shared"))

        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            make_llir(backend, module, *rest)

    return mock.patch.object(CUDABackend, "make_llir", allocate)


def _registers_and_spills(cubin):
    report = inspect_binary(cubin, "cuobjdump", "--dump-resource-usage")
    return [int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK")]
