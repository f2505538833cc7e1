"""Compiles the Triton kernels that a piece of code would launch, for a GPU that is not there.

The code runs on CPU tensors in a process of its own, since the interpreter cannot be switched off.
Triton specialises on the real arguments, as it would in a launch. Nothing is computed.

    python -m tests.support.offline MODULE FUNCTION ARCHITECTURE...
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# architecture: (shared memory that one program may use, multiprocessors)
CARDS = {
    80: (163 * 1024, 108),
    86: (99 * 1024, 84),
    90: (227 * 1024, 132),
    100: (227 * 1024, 148),
    120: (99 * 1024, 170),
}


class Launch(NamedTuple):
    architecture: int
    kernel: str
    variant: str  # one for each compile
    constants: dict
    programs: int
    shared_bytes: int
    registers: int
    spill_bytes: int


def compile_offline(scenario, architectures=(80, 86, 90)):
    """Every launch that the module-level function `scenario` makes under use_backend("triton")."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, scenario.__module__, scenario.__name__]
    done = subprocess.run(
        [*command, *map(str, architectures)],
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [Launch(**json.loads(line)) for line in done.stdout.splitlines() if line[:1] == "{"]


def assert_fits_shared_memory(launches):
    too_big = [found for found in launches if found.shared_bytes > CARDS[found.architecture][0]]
    assert launches
    assert not too_big, too_big


def _registers_and_spills(compiled):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.check_output(command, text=True)
    return [int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK")]


def _report(scenario, architecture):
    from unittest import mock

    import triton
    from triton.backends.compiler import GPUTarget

    import fusemoe_kernels as fk
    from fusemoe_kernels.runtime import backend, triton_launch

    driver = mock.Mock()
    driver.get_current_device.return_value = architecture  # Triton keeps a cache for each device
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    run, usage = triton.JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        if compiled.hash not in usage:
            usage[compiled.hash] = _registers_and_spills(compiled)
        constants = {name: str(value) for name, value in options.items()}
        found = (compiled.hash, constants, grid[0], compiled.metadata.shared, *usage[compiled.hash])
        print(json.dumps(Launch(architecture, compiled.name, *found)._asdict()))

    card = triton_launch.Card(architecture, *CARDS[architecture])
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton_launch, "_properties", lambda device: card),
        mock.patch.object(backend, "obstacle", lambda *_: None),
        fk.use_backend("triton"),
    ):
        scenario()


if __name__ == "__main__":
    module, function, *architectures = sys.argv[1:]
    for architecture in architectures:
        _report(getattr(importlib.import_module(module), function), int(architecture))
