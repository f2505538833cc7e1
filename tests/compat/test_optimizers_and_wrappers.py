"""What was made from a model before `accelerate` saw it."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusemoe_kernels.compat import accelerate
from tests.compat.cases import (
    arguments,
    assert_close,
    make,
    original,
    pair,
    randomize_routers,
    seeded_call,
)


def train_step(layer, kind, optimizer):
    """The names of the parameters that the step left as they were."""
    before = {name: parameter.clone() for name, parameter in layer.named_parameters()}
    sum((x * torch.randn_like(x)).sum() for x in seeded_call(layer, arguments(kind))).backward()
    optimizer.step()
    return [name for name, x in layer.named_parameters() if torch.equal(x, before[name])]


@pytest.mark.parametrize("kind", ["mtan", "gate", "encoder"])
def test_an_earlier_optimizer_keeps_training_what_is_not_stacked(kind):
    layer = original(kind)
    optimizer = torch.optim.AdamW(layer.parameters(), weight_decay=0.1)
    assert accelerate(layer).swapped
    assert train_step(layer, kind, optimizer) == []


@pytest.mark.parametrize("kind", ["joint", "permod", "hierarchical", "separated"])
def test_an_earlier_optimizer_fails_loudly_on_stacked_experts(kind):
    model = nn.ModuleDict({"moe": original(kind)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    accelerate(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"SGD holds parameters of 'moe'.*after calling"):
            train_step(model.moe, kind, optimizer)
    assert train_step(model.moe, kind, torch.optim.SGD(model.parameters(), 0.1)) == []


def test_so_does_a_later_one_on_an_earlier_list_behind_a_scaler_and_a_schedule():
    layer = original("joint")
    parameters = list(layer.parameters())
    accelerate(layer)
    optimizer, scaler = torch.optim.Adam(parameters), torch.amp.GradScaler("cpu")
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scaler.scale(layer(*arguments("joint"))[0].mean()).backward()
    with pytest.raises(RuntimeError, match="Adam holds parameters of the model"):
        scaler.step(optimizer)


def test_an_optimizer_of_other_parameters_is_not_stopped():
    model = nn.ModuleList([original("joint"), original("mtan")])
    held, optimizer = list(model.parameters()), torch.optim.AdamW(model[1].parameters())
    accelerate(model)
    assert held and train_step(model[1], "mtan", optimizer) == []


@pytest.mark.parametrize("kind", ["attention", "encoder", "joint", "separated"])
def test_an_old_optimizer_checkpoint_loads_or_is_refused(kind):
    old, new = pair(kind)
    saved, resumed = (torch.optim.Adam(layer.parameters()) for layer in (old, new))
    train_step(old, kind, saved)
    if kind in ("joint", "separated"):
        with pytest.raises(ValueError, match="doesn't match the size"):
            resumed.load_state_dict(saved.state_dict())
        return
    resumed.load_state_dict(saved.state_dict())
    for name, parameter in old.named_parameters():
        assert_close(resumed.state[new.get_parameter(name)], saved.state[parameter], 0)


def test_the_replaced_parameters_are_freed():
    layer = original("permod")
    replaced = [weakref.ref(x) for x in (layer.experts[0].fc1.weight, layer.w_gate[0])]
    accelerate(layer)
    gc.collect()
    assert [reference() for reference in replaced] == [None, None]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_is_refused_from_outside_and_inside(one_rank):
    model = nn.ModuleList([original("joint")])
    wrapped = DistributedDataParallel(model)
    for given in (wrapped, nn.Sequential(wrapped), wrapped.module, model[0]):
        with pytest.raises(ValueError, match="under DistributedDataParallel"):
            accelerate(given)
    assert isinstance(model[0].experts, nn.ModuleList)


def test_ddp_works_after_the_swap(one_rank):
    layer = original("permod")
    assert accelerate(layer).swapped
    wrapped = DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    assert [train_step(wrapped, "permod", optimizer) for _ in range(2)] == [[], []]


def shard(model, generation):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    if generation == 2:
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
    with pytest.warns(UserWarning, match="NO_SHARD"):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


@pytest.mark.parametrize("generation", [1, 2])
def test_fsdp_is_refused_from_outside_and_inside(one_rank, generation):
    layer = original("joint")
    for given in (shard(nn.Sequential(layer), generation), layer):
        with pytest.raises(ValueError, match="under FSDP"):
            accelerate(given)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("generation", [1, 2])
def test_fsdp_after_the_swap_saves_what_a_plain_stand_in_loads(one_rank, generation):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    layer, plain, args = randomize_routers(original("permod")), make("permod"), arguments("permod")
    accelerate(layer)
    sharded = shard(layer, generation)
    outputs = seeded_call(sharded, args)
    outputs[0].sum().backward()
    torch.optim.SGD(sharded.parameters(), 0.1).step()
    plain.load_state_dict(
        get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True))
    )
    assert not torch.equal(seeded_call(plain, args)[0], outputs[0])
    assert_close(seeded_call(plain, args), seeded_call(sharded, args), 0)
