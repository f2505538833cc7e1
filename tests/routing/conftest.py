import sys

import pytest

from tests.support.emulated_cuda import emulate_cuda
from tests.support.targets import HAS_GPU


@pytest.fixture(params=["cpu", "emulated-cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs the test on each set of routing kernels, and fails it if none of them ran."""
    if request.param != "emulated-cuda":
        launches = request.getfixturevalue("launches")
        yield request.param
        assert launches
        return
    if HAS_GPU or sys.platform != "linux":
        pytest.skip("the emulator stands in for a GPU, on Linux")
    module = emulate_cuda(monkeypatch)
    before = module.launches()
    yield "cpu"
    assert module.launches() > before
