"""Several ranks train as one process does on all their batches."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import fusemoe_kernels as fk
from tests.distributed import cases
from tests.distributed.cases import MODELS, assert_trains_like, build
from tests.distributed.worlds import on_ranks, run_on_ranks, square_mesh
from tests.support.marks import slow_except

QUICK = "rerouted", "uneven", "hierarchical", "disjoint", "dense", "deepseek", "fusemoe"


@pytest.mark.parametrize("kind", slow_except(MODELS, *QUICK))
@on_ranks(2)
def test_two_ranks_built_with_different_seeds(kind):
    model = fk.distributed.expert_parallel(build(kind, seed=dist.get_rank()))
    assert_trains_like(DDP(model), build(kind))


@pytest.mark.parametrize("kind", slow_except(MODELS, "uneven_capacity", "kmeans"))
@on_ranks(4)
def test_two_by_two_mesh(kind):
    model = fk.distributed.expert_parallel(build(kind, seed=dist.get_rank()), square_mesh()["ep"])
    assert_trains_like(DDP(model), build(kind))


@pytest.mark.parametrize("kind", slow_except(["moe", "uneven", "uneven_capacity"], "uneven"))
@on_ranks(4)
def test_four_ranks(kind):
    assert_trains_like(DDP(fk.distributed.expert_parallel(build(kind))), build(kind))


@on_ranks(4)
def test_process_groups_of_ranks_that_are_not_neighbours():
    model = build("capacity", seed=dist.get_rank())
    fk.distributed.expert_parallel(model, square_mesh().get_group("dp"))
    assert_trains_like(DDP(model), build("capacity"))


@on_ranks(2)
def test_groups_of_one_rank():
    alone, _ = dist.new_subgroups(1)
    model = fk.distributed.expert_parallel(build("moe", seed=dist.get_rank()), alone)
    assert_trains_like(DDP(model), build("moe"))


@pytest.mark.parametrize("kind", ["rerouted", "disjoint", "dense", "shared_pool"])
@on_ranks(2)
def test_max_tokens_changes_no_result(kind):
    assert_trains_like(DDP(fk.distributed.expert_parallel(build(kind), max_tokens=40)), build(kind))


@pytest.mark.parametrize("parts", [["first"], ["first", "second"]])
@pytest.mark.parametrize("shared", [False, True])
@on_ranks(4)
def test_ddp_around_a_model_that_was_sharded_layer_by_layer(parts, shared):
    def make():
        torch.manual_seed(0)
        return build("shared_pool") if shared else cases.Stack()

    model = make()
    for name in parts:
        fk.distributed.expert_parallel(getattr(model, name), square_mesh()["ep"])
    assert_trains_like(DDP(model), make())


@on_ranks(2)
def test_tied_expert_weights_stay_tied():
    def make():
        torch.manual_seed(0)
        model = cases.Stack()
        model.second.experts.w1 = model.first.experts.w1
        return model

    model = fk.distributed.expert_parallel(make())
    assert model.second.experts.w1 is model.first.experts.w1
    assert_trains_like(DDP(model), make())


@on_ranks(2)
def test_gradients_averaged_by_hand():
    model = fk.distributed.expert_parallel(build("moe"))

    def average(parameter):
        dist.all_reduce(parameter.grad.div_(2))

    model.gate.centroids.register_post_accumulate_grad_hook(average)
    assert_trains_like(model, build("moe"))


@on_ranks(4)
def test_gradient_accumulation():
    plain = build("fusemoe")
    model = DDP(fk.distributed.expert_parallel(build("fusemoe"), square_mesh()["ep"]))
    with model.no_sync():
        cases.run(model, cases.batch(plain, dist.get_rank(), 0))[1].backward()
    cases.run(model, cases.batch(plain, dist.get_rank(), 1))[1].backward()
    for step in range(2):
        cases.run_all_ranks(plain, step)
    cases.assert_same_gradients(model, plain)


@on_ranks(4)
def test_frozen_experts():
    plain, model = build("moe"), build("moe")
    for own in (plain, model):
        own.experts.requires_grad_(False)
    assert_trains_like(DDP(fk.distributed.expert_parallel(model, square_mesh()["ep"])), plain)


@on_ranks(4)
def test_training_the_experts_alone():
    plain, model = build("moe"), build("moe")
    for own in (plain, model):
        own.gate.requires_grad_(False)
    fk.distributed.expert_parallel(model, square_mesh()["ep"])
    with pytest.raises(ValueError, match="besides the sharded experts"):
        DDP(model)
    fully_shard(model.experts, mesh=square_mesh()["dp"])
    assert_trains_like(model, plain)


@pytest.mark.parametrize("kind", slow_except(["fusemoe", "uneven_capacity", "kmeans"], "kmeans"))
@on_ranks(4)
def test_fsdp_over_sharded_experts(kind):
    mesh = square_mesh()
    model = fk.distributed.expert_parallel(build(kind), mesh["ep"])
    for module in model.modules():
        if isinstance(module, fk.distributed.ShardedExperts):
            fully_shard(module, mesh=mesh["dp"])
    assert_trains_like(fully_shard(model, mesh=init_device_mesh("cpu", (4,))), build(kind))


@on_ranks(2)
def test_fsdp_beside_sharded_experts():
    model = fk.distributed.expert_parallel(build("moe"))
    experts = set(model.experts.parameters())
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params=experts)
    assert_trains_like(model, build("moe"))


@pytest.mark.parametrize("kind", slow_except(MODELS, "multimodal", "kmeans"))
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_plain_layers(kind, wrapper):
    """With idle experts and missing modalities, and without find_unused_parameters."""
    model = build(kind)
    if wrapper == "ddp":
        return assert_trains_like(DDP(model), build(kind))
    mesh = init_device_mesh("cpu", (2,))
    for block in getattr(model, "blocks", []):
        fully_shard(block, mesh=mesh)
    assert_trains_like(fully_shard(model, mesh=mesh), build(kind))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fusemoe", "rerouted", "uneven_capacity"])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_on_nccl(kind, ranks):
    run_on_ranks(ranks, train_on_gpus, "cuda", kind=kind)


def train_on_gpus(kind):
    group = square_mesh("cuda")["ep"] if dist.get_world_size() == 4 else None
    model = fk.distributed.expert_parallel(build(kind).cuda(), group)
    assert_trains_like(DDP(model), build(kind).cuda())
