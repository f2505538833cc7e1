"""A stand-in trains on two ranks, each with its own idle experts, as it does in one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.compat.cases import arguments, assert_close, make, randomize_routers, seeded_call
from tests.distributed.worlds import close_worlds, on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def worlds_are_closed():
    yield
    close_worlds()


@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2", "FSDP2 on each expert"])
@on_ranks(2)
def test_accumulated_steps(wrapper, huge):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    alone = randomize_routers(make("permod"))
    layer, mesh = copy.deepcopy(alone), dist.init_device_mesh("cpu", (2,))
    for expert in layer.experts if wrapper == "FSDP2 on each expert" else ():
        fully_shard(expert, mesh=mesh)
    model = DistributedDataParallel(layer) if wrapper == "DDP" else fully_shard(layer, mesh=mesh)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (alone, model)]

    def loss(model, args):
        y, aux = seeded_call(model, args)
        return y.square().mean() + aux

    threshold = 1 if huge else 2**25
    with (
        mock.patch("fusemoe_kernels.compat.experts.HUGE_LAYER", threshold),
        mock.patch("fusemoe_kernels.ops.experts.autograd.LARGE_WEIGHT", threshold),
    ):
        for _ in range(2):
            for call in range(3):
                by_rank = [arguments("permod", 1) for _ in range(2)]
                if wrapper == "DDP":
                    model.require_backward_grad_sync = call == 2
                else:
                    model.set_requires_gradient_sync(call == 2)
                loss(model, by_rank[dist.get_rank()]).backward()
                (sum(loss(alone, args) for args in by_rank) / 2).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    found = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_close([found[key] for key in alone.state_dict()], alone.state_dict())
