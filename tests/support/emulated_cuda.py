"""Builds csrc/cuda against the emulator, and runs the routing operators of CPU tensors on it."""

import functools
import importlib.util
import sysconfig
from pathlib import Path

import torch

from fusemoe_kernels.runtime import kernel_op
from tests.support.building import ROOT, build_library

EMULATOR = Path(__file__).parent / "emulator"


@functools.cache
def emulated_module():
    bindings = [ROOT / "python" / name for name in ("cuda.cpp", "tensor.cpp")]
    sources = [EMULATOR / "emulator.cpp", *bindings, *ROOT.glob("csrc/cuda/*.cu")]
    watched = [
        *ROOT.glob("python/*"),
        *EMULATOR.iterdir(),
        *ROOT.glob("csrc/*.h"),
        *ROOT.glob("csrc/cuda/*"),
    ]
    includes = [EMULATOR, ROOT / "csrc", ROOT / "python"]
    includes += [Path(torch.__file__).parent / "include", sysconfig.get_path("include")]  # pybind11
    flags = ["-std=c++17", "-O1", "-fvisibility=hidden", "-DFK_WITH_CUDA"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as on a GPU
    flags += [f"-I{path}" for path in includes]
    library = build_library("emulated_cuda", sources, watched, flags)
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
