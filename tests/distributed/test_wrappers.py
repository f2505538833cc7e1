"""Weight averages and adapters around a model with sharded experts."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import swa_utils

import fusemoe_kernels as fk
from tests.distributed import cases
from tests.distributed.cases import assert_trains_like, build
from tests.distributed.worlds import on_ranks

AVERAGES = {
    "swa": {},
    "ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7), "use_buffers": True},
    "one_by_one": {"avg_fn": swa_utils.get_ema_avg_fn(0.7)},
}


@pytest.mark.parametrize("name", AVERAGES)
@on_ranks(2)
def test_an_averaged_model(name):
    plain, model = build("kmeans"), fk.distributed.expert_parallel(build("kmeans"))
    ours, theirs = (swa_utils.AveragedModel(own, **AVERAGES[name]) for own in (model, plain))
    ours, replicated = copy.deepcopy(ours), DDP(model)
    for _ in range(3):
        assert_trains_like(replicated, plain, steps=1)
        ours.update_parameters(model)
        theirs.update_parameters(plain)
    cases.assert_same_state(ours, theirs)


@pytest.mark.slow
@on_ranks(2)
def test_lora():
    import peft

    def adapted(model, **targets):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **targets)).base_model.model

    sharded = fk.distributed.expert_parallel(build("fusemoe"))
    with pytest.raises(TypeError, match="LoRA and other adapters"):
        adapted(copy.deepcopy(sharded), target_modules=[], target_parameters=["experts.w1"])
    targets = {"target_modules": ["head", "output_proj"], "target_parameters": ["mixer.weight"]}
    assert_trains_like(DDP(adapted(sharded, **targets)), adapted(build("fusemoe"), **targets))
