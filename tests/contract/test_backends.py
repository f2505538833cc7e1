"""The choice of backend, and what happens when a kernel cannot be used."""

import warnings

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels import check
from fusemoe_kernels.runtime import availability, backend, kernel_op
from fusemoe_kernels.runtime.dropout import keep_mask
from tests.contract.subjects import MODEL, OPERATIONS, assert_close, step
from tests.support.targets import TRITON, on_targets


@pytest.fixture
def without_extension(monkeypatch):
    def missing():
        raise ImportError("no module named _native")

    caches = availability.obstacle, backend._resolve_once
    monkeypatch.setattr(availability, "native_module", missing)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_a_missing_kernel_warns_once_with_cause_and_cure(without_extension, launches):
    module, arguments = OPERATIONS[0].make()
    with pytest.warns(
        UserWarning, match="reference on cpu: .*no module named _native.*pip install"
    ):
        module(*arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module(*arguments)
    assert not launches


def test_an_old_card_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    assert "T4 is older than sm_80" in availability.obstacle.__wrapped__(
        "triton", torch.device("cuda:0")
    )


def test_use_backend_nests_and_survives_errors(launches):
    indices = torch.zeros(3, 1, dtype=torch.int64)
    with fk.use_backend("reference"):
        with pytest.raises(KeyError), fk.use_backend("native"):
            fk.route(indices, 2)
            raise KeyError
        fk.route(indices, 2)
    assert len(launches) == 1
    with (
        pytest.raises(ValueError, match=r"backend must be one of .* got 'cuda'"),
        fk.use_backend("cuda"),
    ):
        pass


@on_targets(TRITON)
def test_the_model_on_triton_with_routing_on_its_own_kernels(target, launches):
    module, arguments = MODEL.make(device=target.device)
    found = step(module, arguments)
    assert ("plan_routes", "native") in launches
    with fk.use_backend("reference"):
        assert_close(found, step(module, arguments))


def test_dropout_is_uniform_and_uncorrelated():
    rows, columns = torch.arange(600)[:, None], torch.arange(600)
    kept = keep_mask(torch.tensor([1]), 0.3, rows, columns).float()
    assert kept.mean().item() == pytest.approx(0.7, abs=0.003)
    for other in (
        kept.roll(1, 0),
        kept.roll(1, 1),
        keep_mask(torch.tensor([1 + 2**40]), 0.3, rows, columns),
        keep_mask(torch.tensor([1]), 0.3, rows + 2**32, columns),
    ):
        assert (kept * other).mean().item() == pytest.approx(0.49, abs=0.004)


def test_check_passes_and_names_the_backends(capsys):
    assert check.run("cpu") == 0
    report = capsys.readouterr().out
    assert report.count("C++ kernels serve CPU tensors") == 5
    assert "MultiTimeAttention" in report and "FAIL" not in report


def test_check_fails_on_a_slightly_wrong_gradient(monkeypatch, capsys):
    launch = kernel_op.launch

    def faulty(family, name, backend, device, arguments):
        launch(family, name, backend, device, arguments)
        if name == "sum_choices_backward":
            arguments[-1].mul_(1.0001)

    monkeypatch.setattr(kernel_op, "launch", faulty)
    assert check.run("cpu") == 1
    assert "FAIL weights.grad" in capsys.readouterr().out
