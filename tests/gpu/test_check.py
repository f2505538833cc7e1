"""`fusemoe-kernels check` on the Triton kernels."""

import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels import accuracy, check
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
def test_tf32_is_within_twice_pytorchs_error(target, tf32):
    probes = check.probes(torch.float32, torch.device(target.device))
    worst = check.worst(next(probe for probe in probes if probe.name == "expert_ffn, few rows"))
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


def launch_cases(everything):
    """Nothing is computed, so the reference is left out."""
    for dtype in TOLERANCES:
        for probe in check.probes(dtype, torch.device("cpu")):
            if everything or dtype in probe.quick:
                list(accuracy._results(probe.function, probe.inputs, None, []))


def test_the_quick_cases_cost_few_compiles():
    launches = compile_offline(functools.partial(launch_cases, False), [90], "variants")
    assert len({launch.variant for launch in launches}) < 80


def test_all_cases_reach_every_kernel():
    launches = compile_offline(functools.partial(launch_cases, True), [90], "variants")
    sources = "".join(path.read_text() for path in Path(fk.__file__).parent.rglob("*.py"))
    kernels = set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))
    # That one stands in for the extension, and runs in test_missing_parts.py.
    assert kernels - {launch.kernel for launch in launches} == {"_sum_choices_kernel"}


def run_check(precision):
    with float32_products(precision):
        return check.run("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_it_passes_on_the_compiled_kernels(precision):
    run = run_simulated(run_check, precision)
    assert run.launches
    assert run.result == 0
