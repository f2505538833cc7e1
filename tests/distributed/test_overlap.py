"""Chunks of experts: the same results, and rows that travel while other chunks work."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

import fusemoe_kernels as fk
from fixtures.slow_link import slow_link
from fusemoe_kernels.runtime import kernel_op
from tests.distributed import cases
from tests.distributed.cases import WIDTH, assert_close
from tests.distributed.test_exchange import assert_one_step_matches
from tests.distributed.worlds import on_ranks


def sharded(plain, **options):
    return fk.distributed.expert_parallel(copy.deepcopy(plain), **options)


@settings(max_examples=settings().max_examples // 2)
@given(
    tokens=st.lists(st.integers(0, 20), min_size=2, max_size=2),
    experts=st.integers(4, 13),
    chunks=st.integers(2, 5),
    factor=st.sampled_from([None, 0.0, 0.5, 1.25]),
)
@example(tokens=[0, 0], experts=4, chunks=2, factor=None)
@example(tokens=[9, 20], experts=13, chunks=4, factor=None)
@example(tokens=[20, 0], experts=7, chunks=5, factor=1.25)
@on_ranks(2)
def test_any_sizes(tokens, experts, chunks, factor):
    plain = cases.moe(experts, capacity_factor=factor)
    inputs = [torch.randn(n, WIDTH, requires_grad=rank == 0) for rank, n in enumerate(tokens)]
    model = sharded(plain, chunks=chunks)
    assert model.experts.chunks == min(chunks, experts // 2)
    assert_one_step_matches(model, plain, inputs)


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind == "fusemoe_checkpointed" else pytest.param(kind, marks=pytest.mark.slow)
        for kind in cases.MODELS
    ],
)
@on_ranks(2)
def test_training(kind):
    plain = cases.build(kind)
    cases.assert_trains_like(DistributedDataParallel(sharded(plain, chunks=2)), plain)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [None, 1.0])
@on_ranks(4)
def test_four_ranks_with_uneven_shares(factor):
    plain = cases.moe(15, capacity_factor=factor)
    cases.assert_trains_like(DistributedDataParallel(sharded(plain, chunks=3)), plain)


@on_ranks(2)
def test_rows_travel_while_other_chunks_work_in_both_passes():
    """In the trace, an exchange starts at `(` and is awaited at `)`, and `E` is expert work."""
    plain, trace, launch = cases.moe(6), [], kernel_op.launch
    inputs = [torch.randn(count, WIDTH, requires_grad=True) for count in (30, 17)]
    model = sharded(plain, chunks=3)

    def record_work(family, name, *rest):
        trace.append("E" * name.startswith("ffn_"))
        launch(family, name, *rest)

    with slow_link(1e5):  # so slow that rows read before their wait would still be NaN
        start = dist.all_to_all_single

        def record_exchange(*arguments, **options):
            trace.append("(")
            work = start(*arguments, **options)
            return mock.Mock(wait=lambda: (trace.append(")"), work.wait()))

        with (
            mock.patch.object(dist, "all_to_all_single", record_exchange),
            mock.patch.object(kernel_op, "launch", record_work),
        ):
            assert_one_step_matches(model, plain, inputs)
    counts, one_pass = "()", "(((" + ")E(" * 3 + ")))"
    assert "".join(trace).startswith(counts + 2 * one_pass)


@on_ranks(2)
def test_a_second_derivative_on_the_reference():
    plain = cases.moe(4)
    x = torch.randn(2, 9, WIDTH)[dist.get_rank()].requires_grad_()

    def second(model):
        with fk.use_backend("reference"):
            (first,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
            return torch.autograd.grad(first.square().sum(), x)

    assert_close(second(sharded(plain, chunks=2)), second(plain))


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "max_tokens"), [(1.0, 30), (None, None)])
@on_ranks(2)
def test_a_compiled_rank_keeps_in_step_with_an_eager_one(factor, max_tokens):
    plain = cases.moe(5, capacity_factor=factor)
    model = sharded(plain, max_tokens=max_tokens, chunks=2)
    torch.compiler.reset()
    if dist.get_rank() == 0:
        model.compile(fullgraph=max_tokens is not None, dynamic=True, backend="aot_eager")
    inputs = [torch.randn(count, WIDTH, requires_grad=True) for count in (7, 19)]
    assert_one_step_matches(model, plain, inputs)


@on_ranks(2)
def test_bad_numbers_of_chunks():
    for chunks, error in [(0, ValueError), (math.pi, TypeError), (1 + dist.get_rank(), ValueError)]:
        with pytest.raises(error, match="chunks"):
            sharded(cases.moe(), chunks=chunks)
