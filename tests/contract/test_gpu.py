"""Streams, devices, CUDA graphs and host synchronisation."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.contract.subjects import OPERATIONS, SUBJECTS, assert_close, assert_same_bits, step

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("subject", SUBJECTS, ids=str)]


@pytest.fixture(autouse=True)
def on_kernels(launches):
    yield
    assert launches


def test_no_host_synchronisation(subject):
    module, arguments = subject.make(device="cuda")
    expected = step(module, arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(module, arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(found, expected)


def test_a_side_stream(subject):
    module, arguments = subject.make(device="cuda")
    expected = step(module, arguments)
    originals = [x.detach().clone() for x in tree_leaves(arguments)]
    for x in tree_leaves(arguments):
        x.detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would run now, and read the zeros
        for x, original in zip(tree_leaves(arguments), originals, strict=True):
            x.detach().copy_(original)
        found = step(module, arguments)
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


def test_a_cuda_graph_replays_on_new_data_with_new_dropout(subject):
    module, arguments = subject.make(device="cuda")
    module.train(subject in OPERATIONS)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(module, arguments)
    with torch.cuda.graph(graph, stream=side):
        captured = step(module, arguments, seed=None)

    fresh = subject.arguments(9, "cuda")
    for x, new in zip(tree_leaves(arguments), tree_leaves(fresh), strict=True):
        x.detach().copy_(new.detach())
    torch.manual_seed(5)
    graph.replay()
    assert_close([x.clone() for x in captured], step(module, fresh, seed=5))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(subject):
    found = step(*subject.make(device="cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_same_bits([x.cuda(0) for x in found], step(*subject.make(device="cuda:0")))
