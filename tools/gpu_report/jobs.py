"""The report's jobs. Each imports what it needs, since only its own process may start CUDA."""

import importlib.machinery
import importlib.util
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from tools.gpu_report.scheduler import Job, Outcome, wait_for_quiet

ROOT = Path(__file__).parents[2]
CHECKED_DTYPES = ("float32", "bfloat16", "float16", "tf32")


def stand_in_for_missing_packages():
    """The GPU tests share files with property tests, and training draws a progress bar."""
    for name in "hypothesis", "tqdm":
        if importlib.util.find_spec(name) is None:
            module = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
            module.given.return_value = pytest.mark.skip
            module.settings.return_value = module.example.return_value = lambda test: test
            sys.modules[name] = module
            for part in "strategies", "auto":
                sys.modules[f"{name}.{part}"] = getattr(module, part)


def describe_machine():
    import triton

    about = {"hardware": "CPU rehearsal", "gibibytes": None}
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties()
        about = {"hardware": card.name, "gibibytes": card.total_memory // 2**30}
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    return Outcome("passed", f"{about['hardware']}, {versions}", about)


def build(cores):
    """As setup.py does, but with make for ninja, and with the pybind11 that torch includes."""
    folder = ROOT / "build" / "gpu-report-cmake"
    configure = [
        *("cmake", "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"),
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'fusemoe_kernels'}",
        f"-DFUSEMOE_PYBIND11_INCLUDE={Path(torch.__file__).parent / 'include'}",
    ]

    def errors_of(*options):
        for command in [*configure, *options], ["cmake", "--build", folder, "-j", str(cores)]:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            if done.returncode:
                return done.stdout.decode(errors="replace")
        return ""

    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    errors = "There is no nvcc on PATH."
    if nvcc and not (errors := errors_of("-DFUSEMOE_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}")):
        return Outcome("passed")
    without = errors_of("-DFUSEMOE_CUDA=OFF")  # the Triton kernels can still be tried
    return Outcome("failed", without or f"{errors}\nBuilt without the CUDA routing kernels.")


def list_checks():
    """Also fails if a family has fallen back to its reference, which would pass every check."""
    from fusemoe_kernels import check

    names = [probe.name for probe in check.probes(torch.float32, _device())]
    jobs = [Job(f"check {n}, {t}", run_check, (n, t)) for t in CHECKED_DTYPES for n in names]
    families = [family for family in check.OPERATIONS if family.gpu_backend != "reference"]
    backends = {family.name: check.explain_backend(family, _device()) for family in families}
    lines = [f"{name}: {backend} ({reason})" for name, (backend, reason) in backends.items()]
    fell_back = any(backend == "reference" for backend, _ in backends.values())
    return Outcome("failed" if fell_back else "passed", "; ".join(lines), jobs)


def run_check(name, dtype):
    from fusemoe_kernels import check

    _refuse_fallbacks()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    probes = check.probes(torch.float32 if dtype == "tf32" else getattr(torch, dtype), _device())
    worst = check.worst(next(probe for probe in probes if probe.name == name))
    detail = f"{worst.name}: error {worst.error:.1e}, tolerance {worst.tolerance:.1e}"
    return Outcome("passed" if worst.passed else "failed", detail)


def list_tests():
    """Only the files that mention the mark are collected, since others import more packages."""
    marked = [path for path in ROOT.glob("tests/**/*.py") if "mark.gpu" in path.read_text()]
    paths = sorted({path.parent if path.name == "conftest.py" else path for path in marked})
    paths = [path for path in paths if path.parent not in paths]
    options = "--collect-only", "--continue-on-collection-errors", "-m", "gpu and not slow"
    session = _PytestSession(*paths, *options)
    jobs = [Job(f"test {name}", run_test, (name,)) for name in session.collected]
    failed = session.failures or not jobs
    return Outcome("failed" if failed else "passed", session.failures or f"{len(jobs)} tests", jobs)


def run_test(name):
    session = _PytestSession(f"{ROOT}/{name}")
    if session.failures:
        return Outcome("failed", session.failures)
    return Outcome("skipped", session.skips) if session.skips else Outcome("passed")


def list_races(results_folder):
    from benchmarks import catalog

    names = [str(entry) for entry in catalog.named_workloads()]
    jobs = [Job(f"time {name}", run_race, (name, results_folder)) for name in names]
    return Outcome("passed", f"{len(jobs)} workloads", jobs)


def run_race(name, results_folder):
    from benchmarks import catalog, racing, results

    _refuse_fallbacks()
    entry = next(entry for entry in catalog.named_workloads() if str(entry) == name)
    case, runners = racing.prepare(entry)
    torch.cuda.empty_cache()  # the others may need it while this one waits
    wait_for_quiet()
    for runner in runners:  # the samples so far were taken among other jobs
        runner()
        runner.samples.clear()
        runner.sample()
    rows = racing.race(entry, case, runners)
    results.FOLDER = results_folder
    results.record(rows, seed=None)
    return Outcome("passed", results.verdict(results.races(rows)[0]))


def _device():
    return torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device


def _refuse_fallbacks():
    warnings.filterwarnings("error", ".* runs on the slow reference")


class _PytestSession:
    """Runs pytest in this process, and keeps what it collected and what went wrong."""

    def __init__(self, *arguments):
        self.collected, self.failures, self.skips = [], "", ""
        options = ["--disable-warnings", "--tb=short", "-p", "no:cacheprovider"]
        status = pytest.main([*options, *map(str, arguments)], [self])
        if status != pytest.ExitCode.OK and not self.failures:
            self.failures = f"pytest ended with {pytest.ExitCode(status).name}"

    def pytest_collection_finish(self, session):
        self.collected = [item.nodeid for item in session.items]

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failures += report.longreprtext
        elif report.skipped:
            self.skips += report.longreprtext.rpartition("Skipped: ")[2].rstrip("')")

    def pytest_collectreport(self, report):
        if report.failed:
            self.failures += report.longreprtext
