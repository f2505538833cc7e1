"""k-means gates follow the tokens of all ranks, and agree on all of them."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import fusemoe_kernels as fk
from tests.distributed import cases
from tests.distributed.cases import WIDTH, adam, assert_close, build
from tests.distributed.worlds import on_ranks


def backward(model, plain, rank, step):
    cases.run(model, cases.batch(plain, rank, step, size=6))[1].backward()


@pytest.mark.filterwarnings("ignore:.*broadcast_buffers")
@pytest.mark.parametrize("sharded_state", [False, True])
@on_ranks(2)
def test_ranks_with_their_own_seeds_and_numbers_of_micro_batches(sharded_state):
    plain, rank = build("kmeans"), dist.get_rank()
    model = DDP(build("kmeans", seed=rank), broadcast_buffers=sharded_state)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    if sharded_state:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.0)
    for step in (0, 10):
        if rank == 1:
            with model.no_sync():
                backward(model, plain, 1, step + 2)
        for micro in range(2):
            backward(model, plain, rank, step + micro)
        optimizer.step()
        for own, micro in ((0, 0), (0, 1), (1, 0), (1, 1), (1, 2)):
            backward(plain, plain, own, step + micro)
        plain.first.gate.update()
        cases.assert_same_state(model, plain)


@on_ranks(2)
def test_ranks_may_run_out_of_batches_under_join():
    plain, model = build("kmeans"), DDP(build("kmeans"))
    optimizer = adam(model.parameters())
    with model.join():
        for step in range(1 + 2 * dist.get_rank()):
            backward(model, plain, dist.get_rank(), step)
            optimizer.step()
    assert_all_ranks_agree(model.module.first.gate.centroids)


@on_ranks(2)
def test_fsdp_of_ranks_with_their_own_seeds():
    model = fully_shard(build("kmeans", dist.get_rank()), mesh=init_device_mesh("cpu", (2,)))
    backward(model, build("kmeans"), dist.get_rank(), 0)
    adam(model.parameters()).step()
    assert_all_ranks_agree(model.first.gate.centroids)


@on_ranks(2)
def test_sharing_without_a_wrapper():
    gate, tokens = fk.nn.KMeansGate(WIDTH, 1, 1, momentum=1), torch.randn(2, 5, WIDTH)
    fk.distributed.share_centroids(gate)
    gate(tokens[dist.get_rank()])
    gate.update()
    assert_close(gate.centroids[0], tokens.mean((0, 1)))


@pytest.mark.slow
@on_ranks(2)
def test_compiled_ddp():
    model = DDP(build("kmeans"))
    model.compile(backend="aot_eager")
    cases.assert_trains_like(model, build("kmeans"))


def assert_all_ranks_agree(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert torch.equal(tensor, first)
