"""What holds for every layer, whatever its options."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import fusemoe_kernels as fk
from tests.nn.cases import CASES, step
from tests.support.targets import TRITON, on_targets


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("batch", [5, 0])
def test_every_parameter_gets_a_finite_gradient(case, training, batch):
    result, grads = step(case.build().train(training), case.inputs(batch))
    assert all(x.isfinite().all() for x in tree_leaves(result))
    assert [name for name, grad in grads.items() if grad is None or not grad.isfinite().all()] == []
    if batch == 0 and case is not CASES["missing"]:  # its penalty needs no tokens
        assert result[1] == 0
        assert not any(grad.any() for grad in grads.values())


def test_kernels_agree_with_the_references(case):
    layer, inputs = case.build(), case.inputs()
    found = step(layer, inputs)
    with fk.use_backend("reference"):
        assert_close(found, step(layer, inputs), rtol=1e-4, atol=1e-5)


@on_targets(TRITON)
@pytest.mark.parametrize("name", ["disjoint", "hierarchical", "model"])
def test_on_the_gpu_kernels(name, target):
    layer = CASES[name].build().to(target.device)
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(target.device), CASES[name].inputs(3, 2))
    found = step(layer, inputs)
    with fk.use_backend("reference"):
        assert_close(found, step(layer, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["everything", "joint", "hierarchical", "dense"])
def test_gradients_match_finite_differences(name):
    layer = CASES[name].build().double()
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, CASES[name].inputs()
    )
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def call(*values):
        torch.manual_seed(1)
        given = dict(zip(names, values, strict=True))
        return tuple(tree_leaves(torch.func.functional_call(layer, given, inputs)))

    assert torch.autograd.gradcheck(call, parameters, fast_mode=True)


def test_eval_mode_draws_no_random_numbers(case):
    layer, inputs = case.build().eval(), case.inputs()
    state = torch.get_rng_state()
    layer(*inputs)
    assert torch.equal(torch.get_rng_state(), state)


def test_copies_and_checkpointing_change_nothing(case):
    layer, inputs = case.build(), case.inputs()
    expected = step(layer, inputs)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(step(twin, inputs), expected, rtol=0, atol=0)
    recomputed = step(layer, inputs, lambda *x: checkpoint(layer, *x, use_reentrant=False))
    assert_close(recomputed, expected, rtol=0, atol=0)


def test_meta_construction(case):
    with torch.device("meta"):
        layer, twin = case.build(), case.build()
    layer.to_empty(device="cpu")  # full of NaN, in these tests
    for module in layer.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert all(x.isfinite().all() for x in (*layer.parameters(), *layer.buffers()))
    twin.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    inputs = case.inputs()
    assert_close(step(twin, inputs), step(layer, inputs))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_autocast_and_narrow_weights(case, narrow):
    layer, inputs = case.build(), case.inputs()
    autocast = step(layer, inputs, torch.autocast("cpu", dtype=narrow)(layer.__call__))
    cast = tree_map_only(
        torch.Tensor, lambda x: x.to(narrow) if x.is_floating_point() else x, inputs
    )
    narrowed = step(copy.deepcopy(layer).to(narrow), cast)
    for ((_, aux_loss), grads), dtype in ((autocast, torch.float32), (narrowed, narrow)):
        assert aux_loss.dtype == torch.float32
        assert all(grad.dtype == dtype and grad.isfinite().all() for grad in grads.values())
    assert all(x.dtype == narrow for x in tree_leaves(narrowed[0][0]))


def test_device_and_dtype_reach_every_tensor():
    from_options = [
        fk.nn.FuseMoE({"a": 2, "s": 1}, 1, static=["s"], device="meta", dtype=torch.half, **options)
        for options in (
            dict(gate="gaussian", noisy=True),
            dict(gate="mlp", mixer="attention"),
            dict(gate="attention", counts=True),
        )
    ]
    from_options.append(fk.nn.DenseFusion(["a"], 4, 4, device="meta", dtype=torch.half))
    from_options.append(fk.nn.HierarchicalMoE(4, 4, (2, 2), device="meta", dtype=torch.half))
    for layer in from_options:
        assert {(x.device.type, x.dtype) for x in layer.state_dict().values()} == {
            ("meta", torch.half)
        }


@pytest.mark.gpu
def test_no_host_synchronisation(case):
    layer = case.build().cuda()
    inputs = tree_map_only(torch.Tensor, torch.Tensor.cuda, case.inputs())
    step(layer, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with fk.monitor.record(layer):
            _, grads = step(layer, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(grad.isfinite().all() for grad in grads.values())
