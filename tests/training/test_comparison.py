import pytest
import torch
from torch.testing import assert_close

from fusemoe_kernels.data import collate
from fusemoe_kernels.training.baselines import Boosting, EarlyFusion, LateFusion, summaries
from fusemoe_kernels.training.tasks import Task

NAN = torch.nan
RECORDS = [{"x": ([0, 1, 2, 3], [2.0, 5.0, -1.0, 4.0]), "age": [60.0]}, {"age": [NAN]}]


def test_summaries():
    inputs = collate(RECORDS)
    expected = [[2.5, 4, 5.25**0.5, -1, 5, 2, 4, 2, 60], [NAN, 0, *[NAN] * 7]]
    found = summaries({name: inputs[name] for name in ("x", "age")})
    assert_close(found, torch.tensor(expected), equal_nan=True)


def test_early_fusion_keeps_each_value_in_its_own_channel():
    values, times, mask = EarlyFusion(lambda x: x, {"x": 1, "age": 1})(collate(RECORDS))["all"]
    assert values[0].tolist() == [[2, 0], [5, 0], [-1, 0], [4, 0], [0, 60]]
    assert times[0].tolist() == [0, 1, 2, 3, 1]
    assert torch.equal(mask, values != 0)


def test_late_fusion_weighs_each_model_by_what_it_knows():
    outputs = torch.randn(3000, 1, 2)
    labels = torch.bernoulli((2 * outputs[..., 0]).sigmoid())
    fusion = LateFusion(outputs, labels, Task.fit(labels))
    assert fusion.weight.tolist() == pytest.approx([2, 0], abs=0.2)


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_boosting_gives_the_raw_outputs_of_its_task(kind, monkeypatch):
    monkeypatch.setattr("fusemoe_kernels.training.baselines.TREES", 60)
    labels = torch.arange(120.0)[:, None] % 3
    features = torch.cat([labels, torch.full_like(labels, NAN)], 1)
    task = Task.fit(labels, kind, classes="0123" if kind == "multiclass" else ())
    found = task.predictions(Boosting(features, task.training_targets(labels), task, 0)(features))
    assert_close(found, task.targets(labels).double(), atol=0.3, rtol=0)
