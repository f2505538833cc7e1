import json
import math

import pytest
import torch

from fusemoe_kernels.training import metrics
from fusemoe_kernels.training.tasks import Task


def evaluate(predictions, labels, subjects=None, **task):
    predictions, labels = (torch.as_tensor(x).reshape(len(x), -1) for x in (predictions, labels))
    subjects = torch.arange(len(labels)) if subjects is None else subjects
    report = metrics.evaluate(Task(**task), predictions.double(), labels.float(), subjects)
    json.dumps(report, allow_nan=False)
    return report


def values(report, *names):
    return [report[name]["value"] for name in names]


def test_binary_scores_leave_out_a_missing_label():
    report = evaluate([0.1, 0.4, 0.3, 0.8, 0.9], [0, 0, 1, 1, torch.nan])
    found = values(report, "auroc", "auprc", "brier", "observed_to_expected")
    assert found == pytest.approx([3 / 4, (1 + 2 / 3) / 2, 0.7 / 4, 2 / 1.6])
    assert report["samples"] == 4


def test_multiclass_scores():
    predictions = [[0.7, 0.2, 0.1], [0.5, 0.4, 0.1], [0.2, 0.6, 0.2]]
    report = evaluate(predictions, [0, 1, 1], kind="multiclass", classes=("a", "b", "unseen"))
    expected = [2 / 3, -math.log(0.7 * 0.4 * 0.6) / 3, 1]
    assert values(report, "accuracy", "log_loss", "auroc") == pytest.approx(expected)
    assert report["outputs"]["unseen"]["auroc"] == {"value": None, "low": None, "high": None}


def test_regression_scores():
    report = evaluate([1.0, 2.0, 6.0], [1, 3, 2], kind="regression")
    expected = [1 - 17 / 2, math.sqrt(17 / 3), 5 / 3]
    assert values(report, "r2", "rmse", "mae") == pytest.approx(expected)


def test_risks_that_are_twice_too_extreme_have_half_the_slope():
    logits = torch.randn(5000)
    labels = torch.bernoulli(logits.sigmoid())
    right, extreme = (evaluate((scale * logits).sigmoid(), labels) for scale in (1, 2))
    [slope] = values(right, "calibration_slope")
    assert slope == pytest.approx(1, abs=0.1)
    assert values(extreme, "calibration_slope") == pytest.approx([slope / 2], rel=1e-3)
    curve = right["calibration"]
    assert curve["observed"] == pytest.approx(curve["predicted"], abs=0.06)


def test_an_interval_is_that_of_the_subjects_however_often_they_repeat(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 100)
    errors = torch.rand(100)
    once, thrice = (
        evaluate(
            errors.repeat(n), torch.zeros(100 * n), torch.arange(100).repeat(n), kind="regression"
        )
        for n in (1, 3)
    )
    assert thrice["mae"] == pytest.approx(once["mae"])
    width = once["mae"]["high"] - once["mae"]["low"]
    assert width == pytest.approx(2 * 1.96 * errors.std() / 10, rel=0.25)


@pytest.mark.parametrize("labels", [[1], [0, 0], [0, 1], [torch.nan]])
def test_what_the_labels_leave_undefined_is_none(labels):
    report = evaluate([0.2, 0.7][: len(labels)], labels)
    assert values(report, "auroc", "calibration_slope") == [1 if labels == [0, 1] else None, None]
    assert "undefined" in "".join(metrics.describe(report))
