"""Builds csrc/cuda against the emulator, and runs the routing operators of CPU tensors on it."""

import functools
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11

from fusemoe_kernels.runtime import kernel_op

ROOT = Path(__file__).parents[2]
EMULATOR = Path(__file__).parent / "emulator"


@functools.cache
def emulated_module():
    import fcntl

    library = ROOT / "build" / "emulated_cuda.so"
    library.parent.mkdir(exist_ok=True)
    bindings = [ROOT / "python" / name for name in ("cuda.cpp", "tensor.cpp")]
    sources = [EMULATOR / "emulator.cpp", *bindings, *ROOT.glob("csrc/cuda/*.cu")]
    watched = [
        *ROOT.glob("python/*"),
        *EMULATOR.iterdir(),
        *ROOT.glob("csrc/*.h"),
        *ROOT.glob("csrc/cuda/*"),
    ]
    includes = [EMULATOR, ROOT / "csrc", ROOT / "python"]
    includes += [pybind11.get_include(), sysconfig.get_path("include")]
    # One translation unit, so that pybind11 is read once. Misaligned packs trap, as on a GPU.
    command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += [
        "-fno-strict-aliasing",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]
    command += ["-DFK_WITH_CUDA", *(f"-I{path}" for path in includes), "-xc++", "-", "-o", library]
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists() or any(
            p.stat().st_mtime > library.stat().st_mtime for p in watched
        ):
            unit = "".join(f'#include "{path}"\n' for path in sources)
            subprocess.run(command, input=unit, text=True, check=True)
    spec = importlib.util.spec_from_file_location("emulated_cuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def emulate_cuda(monkeypatch):
    module, launch = emulated_module(), kernel_op.launch

    def emulating(family, name, backend, device, arguments):
        if family.gpu_backend == "native":
            getattr(module, name)(0, 0, *arguments)
        else:
            launch(family, name, backend, device, arguments)

    monkeypatch.setattr(kernel_op, "launch", emulating)
    return module
