"""Checkpoints move between world sizes, and to and from the plain model."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import fusemoe_kernels as fk
from tests.distributed import cases
from tests.distributed.cases import adam, assert_close, assert_same_state, build
from tests.distributed.worlds import on_ranks, run_on_ranks, square_mesh


def distributed(kind, seed, square):
    group = square_mesh()["ep"] if square else None
    return DDP(fk.distributed.expert_parallel(build(kind, seed), group))


def train_and_save(kind, square, folder):
    model, plain = distributed(kind, 0, square), build(kind)
    optimizer, plain_optimizer = cases.assert_trains_like(model, plain, steps=2)
    weights, moments = get_state_dict(model.module, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "sharded")
    if dist.get_rank() == 0:
        torch.save((plain.state_dict(), plain_optimizer.state_dict()), folder / "expected.pt")


def load_and_go_on(kind, square, folder):
    model, plain = distributed(kind, 1, square), build(kind, 2)
    optimizer, plain_optimizer = adam(model.parameters()), adam(plain.parameters())
    weights, moments = get_state_dict(model.module, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / "sharded")
    set_state_dict(model.module, optimizer, model_state_dict=weights, optim_state_dict=moments)
    expected = torch.load(folder / "expected.pt")
    for own, state in zip((plain, plain_optimizer), expected, strict=True):
        own.load_state_dict(state)
    assert_same_state(model, plain)

    cases.run(model, cases.batch(plain, dist.get_rank(), 3))[1].backward()
    cases.run_all_ranks(plain, 3)
    optimizer.step()
    plain_optimizer.step()
    assert_same_state(model, plain)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("kind", "saved", "loaded"),
    [
        ("fusemoe", (2, False), (4, False)),
        pytest.param("shared_pool", (4, True), (2, False), marks=pytest.mark.slow),
        ("uneven", (4, False), (4, True)),
    ],
)
def test_weights_and_moments_load_on_other_ranks_and_in_one_process(kind, saved, loaded, tmp_path):
    for function, (ranks, square) in ((train_and_save, saved), (load_and_go_on, loaded)):
        run_on_ranks(ranks, function, kind=kind, square=square, folder=tmp_path)
    plain = build(kind, seed=3)
    dcp.load({"model": plain.state_dict()}, checkpoint_id=tmp_path / "sharded")
    assert_close(plain.state_dict(), torch.load(tmp_path / "expected.pt")[0])


@on_ranks(2)
def test_one_ranks_shards_do_not_load_on_another():
    model, file = fk.distributed.expert_parallel(build("moe")), io.BytesIO()
    torch.save(model.state_dict(), file)
    files = [None, None]
    dist.all_gather_object(files, file)
    own, other = (torch.load(io.BytesIO(files[dist.get_rank() - i].getvalue())) for i in range(2))
    model.load_state_dict(own)
    with pytest.raises(RuntimeError, match="another rank's experts"):
        model.load_state_dict(other)
    assert_same_state(model, build("moe"))


@pytest.mark.parametrize("kind", ["uneven", "disjoint"])
@on_ranks(2)
def test_whole_state_dicts_go_in_and_out(kind):
    plain, model = build(kind), distributed(kind, 1, square=False)
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, plain.state_dict(), options=options)
    assert_close(get_model_state_dict(model, options=options), dict(plain.state_dict()))


@on_ranks(2)
def test_a_model_built_on_the_meta_device_gets_distinct_experts():
    with torch.device("meta"):
        model = cases.moe(5)
    fk.distributed.expert_parallel(model).to_empty(device="cpu")
    for part in (model.gate, model.experts):
        part.reset_parameters()
    for name, parameter in model.experts.named_parameters():
        values = parameter.full_tensor()
        assert len(values.unique(dim=0)) == 5
        assert values.abs().max() <= (cases.WIDTH if "1" in name else cases.HIDDEN) ** -0.5
    plain = cases.moe(5)
    plain.load_state_dict({name: cases.whole(own) for name, own in model.state_dict().items()})
    cases.assert_trains_like(DDP(model), plain, steps=1)
