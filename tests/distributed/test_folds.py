"""The ranks of a group share the folds of a training."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fusemoe_kernels import demo
from fusemoe_kernels.training.fitting import Trainer
from tests.distributed.worlds import on_ranks


@on_ranks(2)
def test_each_rank_trains_its_share_and_gets_the_ensemble_of_one_process():
    data, recipe = demo.simulated_cohort(24, 0).train, demo.Recipe(folds=3, epochs=1)
    options = {"progress": False, "group": dist.group.WORLD}
    with mock.patch.object(
        Trainer, "new_step", autospec=True, side_effect=Trainer.new_step
    ) as steps:
        shared = demo.cross_fit(data, recipe, **options)
    assert steps.call_count == 2 - dist.get_rank()
    alone = demo.cross_fit(data, recipe, progress=False)
    assert torch.equal(shared.held_out, alone.held_out)
    assert torch.equal(
        shared.predictor.predict(data.records), alone.predictor.predict(data.records)
    )
    with pytest.raises(ValueError, match="same data, recipe and seed"):
        demo.cross_fit(data, recipe, seed=dist.get_rank(), **options)
