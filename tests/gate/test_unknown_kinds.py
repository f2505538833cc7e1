"""A kind that has a name but no code is an error in every backend, and never another kind."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.ops.gate import checks, functions
from fusemoe_kernels.ops.gate.gating import GATES
from tests.support.targets import CPU, REFERENCE, TRITON, on_targets

pytestmark = on_targets(REFERENCE + CPU + TRITON)


@pytest.fixture(autouse=True)
def one_more_kind(monkeypatch):
    for module, name in (checks, "GATES"), (checks, "LOSSES"), (functions, "LOSSES"):
        monkeypatch.setattr(module, name, (*getattr(module, name), "new"))


def assert_refused(call):
    with pytest.raises(Exception) as caught:  # Triton wraps the cause in errors of its own
        call()
    causes = str(caught.getrepr(style="native"))
    assert any(words in causes for words in ("unknown gate", "unknown loss", "got 'new'"))


def test_every_kind_with_a_name_has_code(target):
    x, centroids = torch.randn(2, 3, 4, device=target.device)
    logits = {tuple(fk.topk_gate(x, centroids, 2, kind=kind).logits[0].tolist()) for kind in GATES}
    assert len(logits) == len(GATES)


def test_a_gate(target):
    x, centroids = torch.randn(2, 3, 4, device=target.device)
    assert_refused(lambda: fk.topk_gate(x, centroids, 2, kind="new"))


def test_a_loss(target):
    gating = fk.topk_select(torch.randn(3, 4, device=target.device), 2)
    assert_refused(lambda: fk.balance_loss(gating, "new"))
