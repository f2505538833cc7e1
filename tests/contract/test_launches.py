"""What a step would launch on a GPU, counted without one."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusemoe_kernels as fk
from fusemoe_kernels.runtime import kernel_op
from tests.contract.subjects import SUBJECTS, step
from tests.support.emulated_cuda import emulate_cuda
from tests.support.targets import HAS_GPU, HAS_TRITON

# Each of these makes the host wait for the device.
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "bincount", "equal")

pytestmark = pytest.mark.skipif(
    HAS_GPU or not HAS_TRITON or sys.platform != "linux", reason="for the interpreter and emulator"
)


class TorchKernels(TorchDispatchMode):
    """Lists the torch operations that do work on the device."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function._schema.name.split("::")[1]
        free = function.is_view or "empty" in name or name == "_unsafe_view"
        if function.namespace == "aten" and not free:
            self.names.append(name)
        return function(*args, **kwargs or {})


@pytest.fixture
def launched(monkeypatch):
    """The name of each launch. Triton kernels are not run, and their outputs are zeros."""
    from triton.runtime.interpreter import InterpretedFunction

    names, emulator = [], emulate_cuda(monkeypatch)
    launch = kernel_op.launch

    def counting(family, name, backend, device, arguments):
        before = emulator.launches()
        with TorchKernels(names):  # an operator runs outside its caller's modes
            launch(family, name, backend, device, arguments)
        if backend == "native":
            names.extend([name] * (emulator.launches() - before))

    monkeypatch.setattr(kernel_op, "launch", counting)
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda kernel, *_, **__: names.append(kernel.__name__)
    )
    allocate = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: _zeroed(allocate(*a, **k)))
    with fk.use_backend("triton"):
        yield names


def _zeroed(x):
    with torch.utils._python_dispatch._disable_current_modes():
        return x.zero_()


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True), (torch.float32, False)]
)
def test_an_moe_step_takes_at_most_14_launches(launched, dtype, autocast):
    layer = fk.nn.MoE(128, 512, 16, 4, dtype=dtype)
    x = torch.randn(3072, 128, dtype=dtype, requires_grad=True)
    grads = torch.randn(x.shape, dtype=torch.bfloat16 if autocast else dtype), torch.ones(())
    with TorchKernels(launched):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outputs = layer(x)
        torch.autograd.grad(outputs, [x, *layer.parameters()], grads)
    assert 8 <= len(launched) <= 14, launched


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_nothing_waits_for_the_device(launched, subject):
    module, arguments = subject.make()
    with TorchKernels(launched):
        step(module, arguments)
    assert launched
    assert [name for name in launched if name.startswith(WAITS)] == []
