"""Set-ups that cannot train rightly are refused, on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import fusemoe_kernels as fk
from tests.distributed import cases
from tests.distributed.cases import HIDDEN, WIDTH, adam, build
from tests.distributed.worlds import on_ranks, square_mesh


def step(model, optimizer):
    model(torch.randn(8 + dist.get_rank(), WIDTH))[0].sum().backward()
    optimizer.step()


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        fk.distributed.expert_parallel(build("moe"))


@pytest.mark.parametrize("options", [{"max_norm": -1}, {"max_norm": 1, "norm_type": 0}])
def test_bad_norms(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        fk.distributed.clip_grad_norm_([], **options)


@on_ranks(4)
def test_bad_arguments_leave_the_layer_as_it_was():
    layer, shard = build("moe", seed=dist.get_rank()), fk.distributed.expert_parallel
    listed = fk.nn.ExpertList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
    shared = fk.nn.SharedLayerExperts(WIDTH, HIDDEN, 4)
    for error, message, call in [
        (TypeError, "layer must be a module", lambda: shard("moe")),
        (TypeError, "group must be a process group", lambda: shard(layer, [0, 1])),
        (ValueError, r"mesh of shape \[2, 2\]", lambda: shard(layer, square_mesh())),
        (ValueError, "Linear without any", lambda: shard(nn.Linear(2, 2))),
        (ValueError, "max_tokens must be at least 1", lambda: shard(layer, max_tokens=0)),
        (ValueError, "needs a layer with a capacity", lambda: shard(layer, max_tokens=5)),
        (ValueError, r"as \[1, 1, 1, 0\]", lambda: shard(nn.Sequential(layer, cases.moe(3)))),
        (ValueError, r"as \[2, 2, 1, 0\]", lambda: shard(cases.moe(5))),
        (
            TypeError,
            "1 has ExpertList",
            lambda: shard(nn.Sequential(layer, cases.moe(experts=listed))),
        ),
        (TypeError, "has SharedLayerExperts", lambda: shard(cases.moe(experts=shared))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert type(layer.experts) is fk.nn.Experts
    cases.assert_same_state(layer, build("moe", seed=dist.get_rank()))


@pytest.mark.parametrize("odd", [{"num_experts": 6}, {"capacity_factor": 1.0}, {"bias": False}])
@on_ranks(2)
def test_layers_that_differ_between_ranks(odd):
    with pytest.raises(ValueError, match="alike on all ranks"):
        fk.distributed.expert_parallel(cases.moe(**odd if dist.get_rank() else {}))


@on_ranks(4)
def test_sharding_again_over_other_ranks():
    model = fk.distributed.expert_parallel(build("moe"), square_mesh()["ep"])
    with pytest.raises(ValueError, match="already share these experts"):
        fk.distributed.expert_parallel(model)


@on_ranks(2)
def test_sharding_after_wrapping():
    for model in (DDP(build("moe")), fully_shard(build("moe"), mesh=init_device_mesh("cpu", (2,)))):
        with pytest.raises(ValueError, match="must come before"):
            fk.distributed.expert_parallel(model)


@on_ranks(2)
def test_more_than_max_tokens():
    model = fk.distributed.expert_parallel(cases.moe(capacity_factor=1.0), max_tokens=8)
    with pytest.raises(ValueError, match="9 tokens, more than the max_tokens"):
        model(torch.randn(9, WIDTH))


@on_ranks(2)
def test_an_optimizer_from_before_the_sharding():
    model = build("moe")
    optimizer = adam(model.parameters())
    with pytest.raises(RuntimeError, match="made before expert_parallel"):
        step(DDP(fk.distributed.expert_parallel(model)), optimizer)


@on_ranks(2)
def test_gates_that_nothing_averages():
    model = fk.distributed.expert_parallel(build("moe"))
    optimizer = adam(model.parameters())
    model.gate.centroids.grad = torch.zeros_like(model.gate.centroids)
    optimizer.step()
    with pytest.raises(RuntimeError, match="wrap the model in DistributedDataParallel"):
        step(model, optimizer)


@pytest.mark.parametrize("argument", ["process_group", "device_mesh"])
@on_ranks(4)
def test_ddp_over_the_data_dimension_alone(argument):
    model = fk.distributed.expert_parallel(build("moe"), square_mesh()["ep"])
    group = {"process_group": square_mesh().get_group("dp"), "device_mesh": square_mesh()["dp"]}
    with pytest.raises(ValueError, match="must span all ranks"):
        DDP(model, **{argument: group[argument]})


@pytest.mark.parametrize("forgotten", ["gates", "experts"])
@on_ranks(4)
def test_fsdp_that_averages_some_gradients_over_too_few_ranks(forgotten):
    model = fk.distributed.expert_parallel(build("moe"), square_mesh()["ep"])
    if forgotten == "gates":
        fully_shard(model, mesh=square_mesh()["dp"])
    else:
        everyone = init_device_mesh("cpu", (4,))
        fully_shard(model, mesh=everyone, ignored_params=set(model.experts.parameters()))
    with pytest.raises(RuntimeError, match="averaged over ranks"):
        step(model, adam(model.parameters()))


@pytest.mark.parametrize("layout", ["world", "one_mesh", "square"])
@on_ranks(4)
def test_fsdp_over_the_ranks_that_share_the_experts(layout):
    """FSDP would take the shards of different experts for copies of one."""
    everyone = init_device_mesh("cpu", (4,), mesh_dim_names=("all",))
    group = {"world": None, "one_mesh": everyone, "square": square_mesh()["ep"]}[layout]
    model = fk.distributed.expert_parallel(build("moe"), group)
    with pytest.raises(RuntimeError, match="overlapping meshes"):
        fully_shard(model, mesh=everyone)


@on_ranks(2)
def test_modalities_in_another_order_on_one_rank():
    names = ["a", "b"][:: 1 - 2 * dist.get_rank()]
    with pytest.raises(ValueError, match="alike on all ranks"):
        fk.distributed.expert_parallel(fk.nn.MultimodalMoE(names, WIDTH, HIDDEN, 4))


@on_ranks(2)
def test_torchs_own_clipping_and_scaling_do_not_pass_in_silence():
    model = DDP(fk.distributed.expert_parallel(build("moe")))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.randn(8, WIDTH))[0].sum()).backward()
    with pytest.raises(RuntimeError, match="DTensor"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="DTensor"):
        scaler.unscale_(adam(model.parameters()))


@on_ranks(2)
def test_export():
    model = fk.distributed.expert_parallel(build("moe"))
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(model, (torch.randn(4, WIDTH),))
