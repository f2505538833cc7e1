"""What was made from a model before `accelerate` saw it."""

import contextlib
import copy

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
    randomize_routers,
    seeded_call,
)


def train_step(layer, kind, optimizer):
    """The names of the parameters that the step left as they were."""
    before = {name: parameter.clone() for name, parameter in layer.named_parameters()}
    sum((x * torch.randn_like(x)).sum() for x in seeded_call(layer, arguments(kind))).backward()
    optimizer.step()
    return [name for name, x in layer.named_parameters() if torch.equal(x, before[name])]


@pytest.mark.filterwarnings("ignore:this checkpoint has no")
@pytest.mark.parametrize("kind", ["mtan", "encoder", "joint", "permod", "separated"])
def test_an_earlier_optimizer_and_its_checkpoint_go_on_as_in_the_original(kind):
    old = original(kind)
    new, steps = copy.deepcopy(old), [arguments(kind, 30) for _ in range(3)]
    optimizers = {x: torch.optim.SGD(x.parameters(), 0.1, momentum=0.9) for x in (old, new)}

    def step(layer, args):
        optimizers[layer].zero_grad()
        sum(x.square().sum() for x in seeded_call(layer, args)).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
        optimizers[layer].step()

    step(old, steps[0])
    assert accelerate(new).swapped
    new.load_state_dict(old.state_dict(), strict=False)
    optimizers[new].load_state_dict(copy.deepcopy(optimizers[old].state_dict()))
    for args in steps[1:]:
        step(old, args)
        step(new, args)
    found, expected = (
        nn.utils.parameters_to_vector(optimizers[x].param_groups[0]["params"]) for x in (new, old)
    )
    assert_close(found, expected)


def test_listed_routers_train_if_an_earlier_optimizer_was_given_them():
    layer = original("permod", gating="softmax")
    routers = [*layer.w_gate, *layer.w_noise]
    optimizer = torch.optim.SGD([*layer.parameters(), *routers], 0.1)
    assert accelerate(layer).swapped
    assert all(a is b for a, b in zip(routers, [*layer.w_gate, *layer.w_noise], strict=True))
    assert train_step(layer, "permod", optimizer) == []


def test_an_optimizer_that_was_let_go_does_not_freeze_the_routers():
    layer = original("hierarchical")
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    optimizer.cycle = optimizer
    del optimizer
    assert accelerate(layer).swapped and all(x.requires_grad for x in layer.parameters())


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
    assert type(model[0]) is type(original("joint"))


def test_ddp_works_after_the_swap(one_rank):
    layer = original("permod")
    assert accelerate(layer).swapped
    wrapped = DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    assert [train_step(wrapped, "permod", optimizer) for _ in range(2)] == [[], []]


@pytest.mark.parametrize("huge", [False, True])
def test_ddp_reduces_what_an_idle_expert_had_accumulated(one_rank, huge, request):
    if huge:
        request.getfixturevalue("as_if_huge")

    def doubling(_, bucket):
        done = torch.futures.Future()
        done.set_result(2 * bucket.buffer())
        return done

    layer, args = randomize_routers(make("joint")), [arguments("joint", n) for n in (30, 1)]
    plain, wrapped = copy.deepcopy(layer), DistributedDataParallel(layer)
    wrapped.register_comm_hook(None, doubling)
    for _ in range(2):
        for model, waiting in ((plain, contextlib.nullcontext), (wrapped, wrapped.no_sync)):
            model.zero_grad()
            with waiting():
                seeded_call(model, args[0])[0].sum().backward()
            seeded_call(model, args[1])[0].sum().backward()
        assert_close([x.grad for x in layer.parameters()], [2 * x.grad for x in plain.parameters()])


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
def test_fsdp_after_the_swap_saves_what_a_plain_stand_in_loads(one_rank, generation, launches):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    layer, plain, args = randomize_routers(original("permod")), make("permod"), arguments("permod")
    accelerate(layer)
    sharded = shard(layer, generation)
    outputs = seeded_call(sharded, args)
    outputs[0].sum().backward()
    assert ("ffn_backward", "native") in launches
    torch.optim.SGD(sharded.parameters(), 0.1).step()
    plain.load_state_dict(
        get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True))
    )
    assert not torch.equal(seeded_call(plain, args)[0], outputs[0])
    assert_close(seeded_call(plain, args), seeded_call(sharded, args), 0)
