"""`fusemoe-kernels check` on the Triton kernels."""

import contextlib

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels import check
from fusemoe_kernels.accuracy import TOLERANCES
from tests.support.offline import compile_offline
from tests.support.simulator.card import run_simulated
from tests.support.targets import TRITON, on_targets

pytest.importorskip("triton")


@contextlib.contextmanager
def float32_products(precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


@pytest.fixture
def tf32():
    with float32_products("tf32"):
        yield


@on_targets(TRITON)
@pytest.mark.parametrize("name", ["mtand_attention", "expert_ffn, few rows"])
def test_tf32_is_within_twice_pytorchs_error(target, tf32, name):
    probes = check.probes(torch.float32, torch.device(target.device))
    worst = check.worst(next(probe for probe in probes if probe.name == name))
    assert worst.passed, worst


def test_tf32_does_not_excuse_the_cpu_kernels(tf32):
    probes = check.probes(torch.float32, torch.device("cpu"))
    probe = next(probe for probe in probes if probe.function is fk.grouped_linear)
    slightly_wrong = probe._replace(
        function=lambda **inputs: fk.grouped_linear(**inputs) + 1e-4 * is_on_kernels()
    )
    assert not check.worst(slightly_wrong).passed


def is_on_kernels():
    return check.explain_backend(check.EXPERTS, torch.device("cpu"))[0] != "reference"


def quick_cases():
    for dtype in TOLERANCES:
        for probe in check.probes(dtype, torch.device("cpu")):
            if dtype in probe.quick:
                check.worst(probe)


@pytest.mark.slow
def test_the_quick_cases_take_every_main_kernel_in_few_compiles():
    launches = compile_offline(quick_cases, [90], "variants")
    assert len({launch.variant for launch in launches}) < 80
    assert len({launch.kernel for launch in launches}) >= 18


def run_check(precision):
    with float32_products(precision):
        return check.run("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_it_passes_on_the_compiled_kernels(precision):
    run = run_simulated(run_check, precision)
    assert run.launches
    assert run.result == 0
