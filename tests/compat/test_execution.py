"""How the stand-ins run: launches, synchronisation, tracing, autocast and empty batches."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fusemoe_kernels import monitor
from fusemoe_kernels.accuracy import TOLERANCES
from fusemoe_kernels.compat import tutorial
from tests.compat.cases import (
    KINDS,
    arguments,
    assert_close,
    make,
    moved,
    randomize_routers,
    seeded_call,
)


def step(layer, args):
    outputs = seeded_call(layer, args)
    torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])
    return outputs


def many_modalities(kind, count):
    if kind != "separated":
        layer = make(kind, num_modalities=count, num_experts=8)
        return layer, (list(torch.randn(count, 5, 8 // count)),)
    layer = tutorial.SeparatedRouterMoELayer(8, 4)
    for m in range(count):
        layer.add_modal_router(f"m{m}")
    return layer, ({name: torch.randn(2, 3, 8) for name in layer.modal_routers},)


@pytest.mark.parametrize("kind", ["permod", "disjoint", "separated"])
def test_more_modalities_take_no_more_kernels(kind, launches):
    counts = []
    for modalities in (1, 4):
        launches.clear()
        step(*many_modalities(kind, modalities))
        counts.append(Counter(name for name, _ in launches))
    assert counts[0] == counts[1] and counts[1]["plan_routes"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_no_value_is_read_on_the_host(kind):
    """Fake tensors have no values, so whatever would wait for a GPU raises."""
    layer, args = make(kind), arguments(kind)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        args = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, args)
        outputs = tree_leaves(layer(*args))
        gradients = torch.autograd.grad(sum(x.sum() for x in outputs), list(layer.parameters()))
    assert [x.shape for x in gradients] == [x.shape for x in layer.parameters()]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_no_synchronisation_on_a_gpu(kind):
    layer, args = make(kind).cuda(), moved(arguments(kind), "cuda")
    expected = step(layer, args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(layer, args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected, 0)


SLOW_TO_TRACE = ["attention", "hierarchical", "separated", "encoder"]


@pytest.mark.parametrize(
    "kind", ["disjoint", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW_TO_TRACE)]
)
def test_one_graph_serves_every_batch_size(kind):
    torch.compiler.reset()
    layer = randomize_routers(make(kind))
    if kind == "disjoint":
        layer.experts[1][0] = layer.experts[0][0]  # tied
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in ((7, "default"), (19, "fail_on_recompile")):
        args, results = arguments(kind, batch), []
        for run in (compiled, layer):
            layer.zero_grad()
            with torch.compiler.set_stance(stance):
                outputs = step(run, args)
            results.append([outputs, torch.cat([p.grad.flatten() for p in layer.parameters()])])
        assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_with_float32_parameters(kind, dtype):
    layer, args = randomize_routers(make(kind)), arguments(kind)
    expected = seeded_call(layer, args)
    with torch.autocast("cpu", dtype):
        found = seeded_call(layer, args)
    sum(x.float().sum() for x in found).backward()
    assert_close(found, expected, TOLERANCES[dtype])
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in layer.parameters()
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch_gives_zero_gradients(kind):
    layer = make(kind)
    outputs = step(layer, arguments(kind, 0))
    assert len(outputs[0]) == 0 and not any(x.any() for x in outputs)
    assert not any(p.grad.any() for p in layer.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_copies_and_pickles(kind):
    layer, args = randomize_routers(make(kind)), arguments(kind)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(seeded_call(twin, args), seeded_call(layer, args), 0)


@pytest.mark.parametrize(
    "kind, modalities, choices",
    [
        ("joint", [""], 6 * 2),
        ("disjoint", ["0", "1"], 6 * 2),
        ("hierarchical", [""], 6 * 4),
        ("separated", ["vitals", "labs"], 6 * 3 * 2),
    ],
)
def test_the_monitor_sees_the_routing(kind, modalities, choices):
    layer = make(kind)
    with monitor.record(layer) as recording:
        layer(*arguments(kind))
    (tallies,) = recording.layers.values()
    assert {name: tally.served.sum() for name, tally in tallies.items()} == dict.fromkeys(
        modalities, choices
    )
