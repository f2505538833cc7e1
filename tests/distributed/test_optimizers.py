"""Optimisers, clipping and loss scaling on a mix of sharded and plain parameters."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import fusemoe_kernels as fk
from tests.distributed import cases
from tests.distributed.cases import adam, assert_close, assert_trains_like, build
from tests.distributed.worlds import on_ranks, square_mesh

OPTIMIZERS = {
    "adam_foreach": functools.partial(adam, foreach=True),
    "adam_fused": functools.partial(adam, fused=True),
    "sgd_foreach": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "rmsprop_foreach": functools.partial(torch.optim.RMSprop, eps=0.01, foreach=True),
}


def backward_on_both(model, plain, step=0):
    cases.run(model, cases.batch(plain, dist.get_rank(), step))[1].backward()
    cases.run_all_ranks(plain, step)


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(2)
def test_one_group_may_hold_both_kinds(name):
    model = DDP(fk.distributed.expert_parallel(build("uneven")))
    optimizer, _ = assert_trains_like(model, build("uneven"), OPTIMIZERS[name])
    [group] = optimizer.param_groups
    assert list(map(id, group["params"])) == list(map(id, model.parameters()))


@on_ranks(2)
def test_parameter_groups_and_a_schedule_survive_a_step_that_raises():
    plain, model = build("fusemoe"), DDP(fk.distributed.expert_parallel(build("fusemoe")))
    optimizers = [adam(fk.nn.parameter_groups(own, 0.1), foreach=True) for own in (model, plain)]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(own, 0.5) for own in optimizers]
    with pytest.raises(ZeroDivisionError):
        optimizers[0].step(lambda: 1 / 0)
    for step in range(2):
        backward_on_both(model, plain, step)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    cases.assert_same_state(model, plain)


@pytest.mark.parametrize("norm_type", [1, 3.0, math.inf, "inf"])
@pytest.mark.parametrize("max_norm", [0.01, math.inf])
@on_ranks(4)
def test_clipping_by_any_norm(norm_type, max_norm):
    plain = build("uneven")
    model = DDP(fk.distributed.expert_parallel(build("uneven"), square_mesh()["ep"]))
    backward_on_both(model, plain)
    norm = fk.distributed.clip_grad_norm_(model.parameters(), max_norm, norm_type)
    assert type(norm) is torch.Tensor
    assert_close(norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), max_norm, norm_type))
    cases.assert_same_gradients(model, plain)


@on_ranks(2)
def test_every_rank_hears_of_a_gradient_that_is_not_finite():
    plain, model = build("moe"), DDP(fk.distributed.expert_parallel(build("moe")))
    assert fk.distributed.clip_grad_norm_(model.parameters(), 1.0) == 0
    backward_on_both(model, plain)
    if dist.get_rank() == 1:
        model.module.experts.w1.grad.to_local()[0, 0, 0] = math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        fk.distributed.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("name", ["adam_foreach", "adam_fused"])
@on_ranks(2)
def test_an_overflow_in_one_expert_makes_every_rank_skip_the_step(name):
    plain, model = build("moe"), DDP(fk.distributed.expert_parallel(build("moe")))
    optimizer, scaler = OPTIMIZERS[name](model.parameters()), fk.distributed.GradScaler("cpu")
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(cases.run(model, cases.batch(plain, dist.get_rank(), 0))[1]).backward()
        if overflows and dist.get_rank() == 1:
            model.module.experts.w1.grad.to_local()[0, 0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            cases.run_all_ranks(plain, 0)
            OPTIMIZERS[name](plain.parameters()).step()
        assert scaler.get_scale() == 2.0**15
        cases.assert_same_state(model, plain)


@on_ranks(2)
def test_a_deep_copy_trains_by_itself():
    model = fk.distributed.expert_parallel(build("kmeans"))
    assert_trains_like(DDP(copy.deepcopy(model)), build("kmeans"), OPTIMIZERS["adam_foreach"])
    cases.assert_same_state(model, build("kmeans"))
