"""Builds fusemoe_kernels._native with CMake and ninja. The metadata is in pyproject.toml."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
WANTS_CUDA = os.environ.get("FUSEMOE_CUDA") != "0"
# The five wheels only work together at one version.
NVCC_WHEELS = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-runtime", "cuda-crt", "cuda-cccl", "nvvm")
]


def toolkit_nvcc() -> str | None:
    """The user's own nvcc, if it is version 12 or later."""
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    if nvcc is None:
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)", banner)
    return nvcc if release and int(release[1]) >= 12 else None


def needs_nvcc_wheels() -> bool:
    has_wheels = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return WANTS_CUDA and has_wheels and toolkit_nvcc() is None


def cuda_options() -> list[str]:
    """CMake's options for the nvcc to use, or none if there is no such nvcc."""
    if not WANTS_CUDA:
        return []
    if nvcc := toolkit_nvcc():
        return [f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    for entry in sys.path:
        home = Path(entry) / "nvidia" / "cu13"
        if (home / "bin" / "nvcc").exists():
            return [f"-DCMAKE_CUDA_COMPILER={home}/bin/nvcc", f"-DCMAKE_CUDA_FLAGS=-L{home}/lib"]
    return []


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        configure = [
            *("cmake", "-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja"),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        cuda = cuda_options()
        # An nvcc that rejects this machine's C++ compiler fails here; the rest can still be built.
        if not cuda or subprocess.run([*configure, "-DFUSEMOE_CUDA=ON", *cuda]).returncode:
            self.warn("no usable nvcc: building without the CUDA routing kernels")
            subprocess.run([*configure, "--fresh"], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[Extension("fusemoe_kernels._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=NVCC_WHEELS if needs_nvcc_wheels() else [],
)
