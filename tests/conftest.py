import os
import sys

import pytest
import torch

# Triton reads this when it is imported.
if not (torch.cuda.is_available() or "FUSEMOE_SIMULATE" in os.environ):
    os.environ["TRITON_INTERPRET"] = "1"

import hypothesis

import fusemoe_kernels as fk
from fusemoe_kernels.runtime import kernel_op
from fusemoe_kernels.runtime.availability import native_module
from tests.support.guard import Launches, assert_kernels_ran, choices_of_backend
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.simulator.card import simulated_gpu
from tests.support.targets import KERNEL_TARGETS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("FUSEMOE_EXAMPLES", 25)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
torch.backends.cuda.matmul.allow_tf32 = False  # NVIDIA's containers allow TF32 by default


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded_with_poisoned_memory():
    """Deterministic mode fills every torch.empty with NaN, so memory never written shows."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(autouse="FUSEMOE_SIMULATE" in os.environ)
def on_the_simulator():
    """FUSEMOE_SIMULATE=90 runs every Triton kernel as compiled for sm_90, not interpreted."""
    with simulated_gpu(
        int(os.environ["FUSEMOE_SIMULATE"]), backwards="FUSEMOE_BACKWARDS" in os.environ
    ):
        yield


@pytest.fixture(autouse=True)
def no_earlier_recordings():
    """A test that changes the tiles must not replay another test's launches."""
    if module := sys.modules.get("fusemoe_kernels.runtime.triton_launch"):
        module._recordings.clear()


@pytest.fixture
def launches(monkeypatch):
    """The (operator, backend) of each kernel operator that runs during the test."""
    record, launch = Launches(), kernel_op.launch

    def recording(family, name, backend, device, arguments):
        record.append((name, backend))
        record.by_family.add((family.name, backend))
        launch(family, name, backend, device, arguments)

    monkeypatch.setattr(kernel_op, "launch", recording)
    return record


@pytest.fixture(params=KERNEL_TARGETS, ids=str)
def target(request, launches):
    """Runs the test on each kernel backend, and fails it if no kernel of that backend ran.

    In a family's own folder it must be a kernel of that family: a test's `fk.route` proves nothing
    about the experts. Elsewhere, every family that was given kernels must have launched one.
    Make tensors on `target.device`. Choose others with `@on_targets(...)`.
    """
    chosen, native = request.param, native_module()
    before = native.instruction_set()
    native.use_instruction_set(chosen.instruction_set or before)
    with fk.use_backend(chosen.backend), choices_of_backend() as choices:
        yield chosen
    native.use_instruction_set(before)
    assert_kernels_ran(chosen.backend, request.path.parent.name, choices, launches.by_family)


@pytest.fixture
def set_threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=lambda t: str(t)[6:])
def dtype(request):
    return request.param
