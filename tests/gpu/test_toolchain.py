"""Which assembler and which products our kernels get, and that other kernels keep theirs."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from fusemoe_kernels.runtime import availability
from tests.support.offline import in_compiler_process
from tests.support.simulator.card import simulated_gpu

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from fusemoe_kernels.runtime import triton_compiler  # noqa: E402
from fusemoe_kernels.runtime.triton_launch import launch  # noqa: E402

VARIABLES = {"ptxas": "TRITON_PTXAS_PATH", "ptxas-blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}


def install_assemblers(folder, *versions):
    """Scripts that claim these versions, log their use and run the real tool, by variable."""
    real = triton.knobs.nvidia.ptxas_blackwell.path  # the newer one reads every PTX version
    for name, version in zip(VARIABLES, versions, strict=True):
        (folder / name).write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo "release {version}," && exit\n'
            f'echo {version} >> {folder}/log\nexec {real} "$@"\n'
        )
        (folder / name).chmod(0o755)
    return {variable: str(folder / name) for name, variable in VARIABLES.items()}


@triton.jit
def ours(out):
    tl.store(out, 1.0)


@triton.jit
def theirs(out):
    tl.store(out, 2.0)


def launch_ours_then_theirs(variables):
    out, caches = (
        torch.zeros(2),
        (triton_compiler.toolchain, triton_compiler.nvidia.get_ptxas_version),
    )
    with mock.patch.dict(os.environ, variables), simulated_gpu(80), contextlib.ExitStack() as stack:
        for cache in caches:
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        launch(ours, 1, out)
        theirs[(1,)](out[1:])
        assert {name: os.environ[name] for name in variables} == variables
    return out.tolist()


def test_only_our_kernels_leave_ptxas_12_8(tmp_path):
    variables = install_assemblers(tmp_path, "12.8", "12.9") | {"TRITON_CACHE_DIR": str(tmp_path)}
    assert in_compiler_process(launch_ours_then_theirs, variables) == [1, 2]
    assert (tmp_path / "log").read_text().split() == ["12.9", "12.8"]


@pytest.mark.parametrize(
    ("architecture", "versions", "torch_cuda", "newer", "ampere_products"),
    [
        (90, ("12.9", "13.3"), "13.0", False, False),
        (90, ("12.8", "13.1"), "13.0", True, False),
        (90, ("12.8", "13.1"), "12.8", False, True),  # the driver may not load CUDA 13's code
        (90, ("12.8", "12.8"), "12.8", False, True),
        (86, ("12.8", "12.9"), "12.8", True, False),
        (86, ("12.8", "13.1"), "12.8", False, False),  # it has no wgmma to miscompile
        (100, ("12.9", "13.3"), "13.0", False, True),
        (103, ("12.8", "12.9"), "13.0", False, True),
        (120, ("12.8", "12.9"), "12.8", False, False),
    ],
    ids=str,
)
def test_the_choice(
    monkeypatch, tmp_path, architecture, versions, torch_cuda, newer, ampere_products
):
    for variable, path in install_assemblers(tmp_path, *versions).items():
        monkeypatch.setenv(variable, path)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(triton_compiler.nvidia, "get_ptxas_version", lambda architecture: None)
    tools = triton.knobs.nvidia  # Triton 3.6 and 3.7, whose ptxas is at fault, choose like this
    default = tools.ptxas if architecture < 100 else tools.ptxas_blackwell
    monkeypatch.setattr(triton_compiler.nvidia, "get_ptxas", lambda architecture: default)
    options, assembler = triton_compiler.choose_toolchain(architecture)
    assert assembler == (str(tmp_path / "ptxas-blackwell") if newer else None)
    assert (options.get("arch") == "sm80") == ampere_products


def test_a_card_that_triton_cannot_compile_for_is_an_obstacle(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock())

    def obstacle(*capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return availability.obstacle.__wrapped__("triton", torch.device("cuda:0"))

    assert obstacle(9, 0) is obstacle(12, 0) is None
    assert "cannot compile for sm_990; upgrade torch and Triton" in obstacle(99, 0)
