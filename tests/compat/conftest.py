import pytest


@pytest.fixture
def as_if_huge(monkeypatch):
    """Small experts take the way of the paper's: layer by layer, with deferred gradients."""
    monkeypatch.setattr("fusemoe_kernels.compat.experts.HUGE_LAYER", 1)
    monkeypatch.setattr("fusemoe_kernels.ops.experts.autograd.LARGE_WEIGHT", 1)
