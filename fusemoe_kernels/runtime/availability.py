"""Whether a set of kernels can run on a device and, if not, the cause and the cure."""

import functools
import importlib
import os
import shutil
from types import ModuleType

import torch

OLDEST_GPU = (8, 0)
OLDEST_TRITON = (3, 6)


@functools.cache
def native_module() -> ModuleType:
    return importlib.import_module("fusemoe_kernels._native")


@functools.cache
def obstacle(backend: str, device: torch.device) -> str | None:
    """What keeps `backend` from running on `device`, or None."""
    if device.type == "cuda":
        if torch.version.hip:
            return "the GPU kernels are written for NVIDIA cards"
        if torch.cuda.get_device_capability(device) < OLDEST_GPU:
            return f"{torch.cuda.get_device_name(device)} is older than sm_80; use a newer card"
    return _native_obstacle(device) if backend == "native" else _triton_obstacle(device)


def _native_obstacle(device: torch.device) -> str | None:
    try:
        native = native_module()
    except ImportError as error:
        return f"the extension does not load ({error}); run `pip install .` in the source folder"
    if device.type == "cpu":
        return None
    if not hasattr(native, "cuda"):
        return "the extension was built without nvcc; reinstall with nvcc 12 or later on PATH"
    with torch.cuda.device(device):
        error_text = native.cuda.probe(torch.cuda.current_device())
    if error_text:
        return f"{error_text}; update the driver, or reinstall with an nvcc that it supports"
    return None


def _triton_obstacle(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed; run `pip install triton`"
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than 3.6; upgrade torch and Triton"
    if triton.knobs.runtime.interpret:
        return None
    if device.type == "cpu":
        return "Triton runs on CPU tensors only in its interpreter; set TRITON_INTERPRET=1"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc, or set CC"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's own C helper
    except Exception as error:
        return f"Triton cannot start ({error}); install Python's headers and check the driver"
    major, minor = torch.cuda.get_device_capability(device)
    return compiler_obstacle(10 * major + minor)


def compiler_obstacle(architecture: int) -> str | None:
    """What keeps Triton from compiling for such a card, or None."""
    import triton

    from fusemoe_kernels.runtime.triton_compiler import assembles_for

    try:
        if assembles_for(architecture):
            return None
    except RuntimeError as error:
        return f"Triton has no assembler ({error}); reinstall Triton"
    return (
        f"Triton {triton.__version__} cannot compile for sm_{architecture}; "
        "upgrade torch and Triton"
    )
