"""Keeps our kernels clear of known faults in Triton's tool chain, and leaves other kernels alone.

- ptxas 12.8, which Triton 3.6 and 3.7 use up to sm_90, can lift an addition to a `wgmma` descriptor
  out of a loop and above the descriptor's definition. Versions from 12.9 do not.
- On sm_100 and sm_103, their pipelined `tcgen05` loops race (Triton issues 9871 and 10590).
"""

import functools
import subprocess
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia import compiler as nvidia

OLDEST_SOUND_PTXAS = (12, 9)
# Triton then lowers a kernel as for an A100, with `mma.sync` products, and assembles it for the
# card that is there.
_AMPERE_PRODUCTS = {"arch": "sm80"}

_changing_assembler = threading.Lock()


class Toolchain(NamedTuple):
    options: dict[str, Any]  # for each launch
    assembler: str | None = None  # the path of a ptxas to use in place of Triton's choice


@functools.cache
def toolchain(device: int) -> Toolchain:
    """How to compile for the current device, whose index is given."""
    return choose_toolchain(triton.runtime.driver.active.get_current_target().arch)


def choose_toolchain(architecture: int) -> Toolchain:
    if architecture // 10 in (10, 11):  # the cards with tcgen05
        return Toolchain(_AMPERE_PRODUCTS)
    if architecture > 90 or _version(nvidia.get_ptxas(architecture)) >= OLDEST_SOUND_PTXAS:
        return Toolchain({})
    if newer := _newer_assembler():
        # Triton asks once for the version that goes into every kernel's cache key. Asking now
        # keeps that answer true of other kernels, and the option gives ours a key of their own.
        nvidia.get_ptxas_version(architecture)
        return Toolchain({"ptx_version": nvidia.ptx_get_version(newer.version)}, newer.path)
    return Toolchain(_AMPERE_PRODUCTS if architecture == 90 else {})


def use_assembler(kernel: triton.JITFunction) -> None:
    """From now on, this kernel compiles with the assembler of its device's toolchain."""
    if "_do_compile" not in vars(kernel):
        kernel._do_compile = functools.partial(_compile, kernel._do_compile)


def assembles_for(architecture: int) -> bool:
    """Whether Triton's ptxas knows this card."""
    name = nvidia.sm_arch_from_capability(architecture)
    command = [nvidia.get_ptxas(architecture).path, "--gpu-name", name, "--version"]
    return subprocess.run(command, capture_output=True).returncode == 0


def _compile(do_compile: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    assembler = toolchain(triton.runtime.driver.active.get_current_device()).assembler
    with _changing_assembler, triton.knobs.nvidia.scope():
        if assembler:
            triton.knobs.nvidia.ptxas = assembler
        return do_compile(*arguments, **options)


def _newer_assembler() -> Any:
    """The ptxas that Triton ships for Blackwell, if it is sound and the driver loads its code."""
    try:
        assembler = triton.knobs.nvidia.ptxas_blackwell
    except RuntimeError:  # builds of Triton that rely on a CUDA toolkit have none
        return None
    version = _version(assembler)
    # A driver that runs this torch loads whatever the same major version of CUDA assembles.
    loads = version[0] <= int((torch.version.cuda or "12").split(".")[0])
    return assembler if version >= OLDEST_SOUND_PTXAS and loads else None


def _version(tool: Any) -> tuple[int, ...]:
    return tuple(map(int, tool.version.split(".")))
