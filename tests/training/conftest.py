import pytest

from fusemoe_kernels.training import metrics


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 2)
