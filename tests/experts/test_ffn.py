"""expert_ffn on every backend."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from fusemoe_kernels.ops.experts import functions
from fusemoe_kernels.ops.experts.functions import ACTIVATIONS
from fusemoe_kernels.ops.experts.reference import activate
from tests.experts.cases import (
    PARAMETERS,
    assert_same_bits,
    ffn_inputs,
    plan_with_counts,
    random_plan,
    results,
    under_autocast,
)
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, OLDER_CPUS, REFERENCE, TRITON, on_targets

EACH_BACKEND = on_targets(CPU + TRITON)
WITH_REFERENCE = on_targets(CPU + TRITON + REFERENCE)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_backend_has_every_activation(target, dtype, activation):
    plan = random_plan(target.device, 40, 3, 2)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 37, 41, 19, dtype, activation))


@on_targets(CPU)
def test_an_activation_that_the_cpu_kernels_lack_is_refused(target, monkeypatch):
    monkeypatch.setattr(functions, "ACTIVATIONS", (*ACTIVATIONS, "mish"))
    inputs = ffn_inputs(plan_with_counts("cpu", [3]), 8, 8, 8, activation="mish")
    with pytest.raises(ValueError, match="unknown activation mish"):
        fk.expert_ffn(**inputs)


@EACH_BACKEND
@pytest.mark.parametrize(("width", "biases"), [(1, ()), (8, ("b1",)), (260, ("b2",))])
def test_biases_are_optional(target, width, biases):
    inputs = ffn_inputs(random_plan(target.device, 9, 2, 2), width, 7, width)
    inputs |= {name: None for name in ("b1", "b2") if name not in biases}
    assert_matches_reference(fk.expert_ffn, **inputs)


@WITH_REFERENCE
@pytest.mark.parametrize("width", [8, 260])
def test_idle_experts_are_never_read_and_get_zero_gradients(target, width):
    inputs = ffn_inputs(plan_with_counts(target.device, [5, 0, 3, 0]), width, 12, 6)
    expected = results(fk.expert_ffn, inputs)
    for name in PARAMETERS:
        inputs[name].detach()[1::2] = math.nan
    found = results(fk.expert_ffn, inputs)
    assert_same_bits(found, expected)
    for name in PARAMETERS:
        assert found[name][::2].all()
        assert not found[name][1::2].any()


@WITH_REFERENCE
@pytest.mark.parametrize("padded", [False, True])
def test_dropped_tokens_give_zero_whatever_they_hold(target, padded):
    indices = torch.tensor([[0, 1], [0, -1], [0, 2], [-1, -1], [0, -1]], device=target.device)
    plan = fk.route(indices, 3, capacity=2, padded=padded)
    inputs = ffn_inputs(plan, 8, 12, 6)
    inputs["x"].detach()[3:] = math.nan
    inputs["weights"].detach()[plan.slots < 0] = math.nan
    grad = torch.randn(5, 6, device=target.device)
    grad[3:] = math.nan
    found = results(fk.expert_ffn, inputs, grad)
    assert all(x.isfinite().all() for x in found.values())
    assert not found["output"][3:].any()
    assert not found["x"][3:].any()
    assert torch.equal(found["weights"] != 0, plan.slots >= 0)
    assert_matches_reference(fk.expert_ffn, **inputs)


@WITH_REFERENCE
@pytest.mark.parametrize(("tokens", "capacity"), [(0, None), (4, 0)])
def test_nothing_to_do(target, tokens, capacity):
    inputs = ffn_inputs(random_plan(target.device, tokens, 3, 2, capacity=capacity), 16, 8, 5)
    found = results(fk.expert_ffn, inputs)
    assert found["output"].shape == (tokens, 5)
    assert not any(x.any() for x in found.values())


@EACH_BACKEND
def test_a_token_may_choose_one_expert_twice(target):
    plan = fk.route(torch.tensor([[1, 1], [0, 0], [1, 0]], device=target.device), 2)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 8, 12, 6))


@EACH_BACKEND
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_a_nan_token_spoils_its_own_output_alone(target, activation):
    inputs = ffn_inputs(random_plan(target.device, 9, 2, 2), 8, 12, 6, activation=activation)
    expected = fk.expert_ffn(**inputs)
    inputs["x"].detach()[0, 3] = math.nan
    found = fk.expert_ffn(**inputs)
    assert found[0].isnan().all()
    assert_same_bits(found[1:], expected[1:])


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_activations_and_slopes_are_right_at_every_point(target, activation):
    z = torch.cat([torch.linspace(-15, 15, 121), torch.tensor([-3e4, -100, 1e-20, 100, 3e4])])
    x = z[:, None].to(target.device).requires_grad_()
    plan, one = plan_with_counts(target.device, [len(z)]), x.new_ones(1, 1, 1)
    found = fk.expert_ffn(x, torch.ones_like(x), plan, one, None, one, None, activation=activation)
    expected = activate(x.double(), activation)
    torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=3e-7)
    slopes = [torch.autograd.grad(y.sum(), x) for y in (found, expected)]
    torch.testing.assert_close(*slopes, rtol=0, atol=2e-6)


@pytest.mark.parametrize("activation", ["relu", "swiglu"])
def test_dropout_drops_what_the_reference_does(target, activation):
    plan = random_plan(target.device, 30, 3, 2, capacity=25, padded=True)
    inputs = ffn_inputs(plan, 8, 70, 6, activation=activation)
    assert_matches_reference(fk.expert_ffn, **inputs, dropout_p=0.3)


@WITH_REFERENCE
def test_dropout_keeps_its_share_and_follows_the_generator(target):
    plan, identity = plan_with_counts(target.device, [64]), torch.eye(64, device=target.device)

    def kept(p):
        x, w = torch.ones_like(identity), identity[None]
        return fk.expert_ffn(x, x[:, :1], plan, w, None, w, None, activation="relu", dropout_p=p)

    torch.manual_seed(3)
    first, second = kept(0.75), kept(0.75)
    torch.manual_seed(3)
    assert_same_bits(kept(0.75), first)
    assert not torch.equal(first, second)
    assert first.unique().tolist() == [0, 4]
    assert first.mean().item() == pytest.approx(1, abs=0.1)
    assert not kept(1).any()


@EACH_BACKEND
def test_any_layout(target):
    inputs = ffn_inputs(random_plan(target.device, 9, 2, 2), 8, 12, 6)
    grad = torch.randn(1, 6, device=target.device).expand(9, 6)
    expected = results(fk.expert_ffn, inputs, grad.contiguous())
    for name in ("x", "w2", "b2"):
        inputs[name] = inputs[name].mT.contiguous().mT
    for name in ("weights", "w1", "b1"):  # dense, but off every alignment
        flat = inputs[name].flatten()
        inputs[name] = torch.cat([flat[:1], flat])[1:].view_as(inputs[name])
    for name, found in results(fk.expert_ffn, inputs, grad).items():
        assert relative_error(found, expected[name]) <= TOLERANCES[torch.float32], name


@WITH_REFERENCE
@pytest.mark.parametrize(
    ("x_dtype", "narrow", "width"),
    [
        (torch.float32, torch.bfloat16, 24),
        (torch.float16, torch.float16, 24),
        (torch.bfloat16, torch.bfloat16, 260),
        (torch.bfloat16, torch.float16, 260),
    ],
    ids=str,
)
def test_autocast_takes_float32_parameters(target, x_dtype, narrow, width):
    inputs = ffn_inputs(plan_with_counts(target.device, [30, 2]), width, 20, 12)
    inputs["x"] = inputs["x"].detach().to(x_dtype).requires_grad_()
    function, narrowest = (
        under_autocast(fk.expert_ffn, narrow),
        inputs["x"].new_empty(0, dtype=narrow),
    )
    assert function(narrowest, **inputs).dtype == narrow
    assert_matches_reference(function, narrowest=narrowest, **inputs)


@WITH_REFERENCE
def test_an_overflow_reaches_the_gradient_scaler(target):
    inputs = ffn_inputs(random_plan(target.device, 4, 2, 2), 8, 12, 6)
    with torch.autocast(target.device, torch.float16):
        out = fk.expert_ffn(**inputs)
    (out.float() * 1e6).sum().backward()
    assert not any(inputs[name].grad.isfinite().all() for name in PARAMETERS)


@EACH_BACKEND
def test_float16_values_near_30000(target):
    inputs = ffn_inputs(random_plan(target.device, 6, 2, 2), 16, 16, 16, torch.float16)
    inputs["x"].detach().uniform_(29000, 31000)
    for name in ("weights", "w1", "w2"):
        inputs[name].detach().mul_(0.1)
    assert_matches_reference(fk.expert_ffn, **inputs)


@EACH_BACKEND
@pytest.mark.parametrize(("extra_width", "expected_rows"), [(0, 0), (1, 10)])
def test_only_wide_layers_keep_anything_for_the_backward(target, extra_width, expected_rows):
    width = {"native": 48, "triton": 256}[target.backend] + extra_width
    inputs = ffn_inputs(random_plan(target.device, 5, 2, 2), width, 12, 6)
    given = {x.data_ptr() for x in (*inputs.values(), *inputs["plan"]) if torch.is_tensor(x)}
    with torch.autocast(target.device, torch.bfloat16):
        out = fk.expert_ffn(**inputs)
    kept = [x for x in out.grad_fn.saved_tensors if x is not None and x.data_ptr() not in given]
    assert sum(x.nbytes for x in kept) == expected_rows * 12 * 2


@on_targets(CPU)
@pytest.mark.parametrize("width", [pytest.param(8, marks=pytest.mark.slow), 260])
def test_compiles_as_one_graph_for_any_number_of_tokens(target, width):
    torch._dynamo.reset()
    compiled = torch.compile(fk.expert_ffn, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 19):
            inputs = ffn_inputs(random_plan(target.device, tokens, 3, 2), width, 12, 5)
            inputs |= {"b1": None, "dropout_p": 0.5}
            assert_same_bits(results(compiled, inputs), results(fk.expert_ffn, inputs))


@on_targets(CPU + OLDER_CPUS)
def test_random_problems(target):
    sizes = st.sampled_from([0, 1, 3, 16, 33, 70, 270])

    @given(
        tokens=st.sampled_from([0, 1, 5, 23, 150]),
        experts=st.integers(2, 6),
        sizes=st.tuples(sizes, sizes, sizes),
        options=st.sampled_from([{}, {"capacity": 4}, {"capacity": 30, "padded": True}]),
        dtype=st.sampled_from(list(TOLERANCES)),
        activation=st.sampled_from(ACTIVATIONS),
        dropout_p=st.sampled_from([0, 0.4]),
        frozen=st.sets(st.sampled_from(["x", "weights", *PARAMETERS])),
    )
    def check(tokens, experts, sizes, options, dtype, activation, dropout_p, frozen):
        torch.manual_seed(0)
        plan = random_plan(target.device, tokens, experts, 2, **options)
        inputs = ffn_inputs(plan, *sizes, dtype, activation)
        for name in frozen:
            inputs[name].requires_grad_(False)
        assert_matches_reference(fk.expert_ffn, **inputs, dropout_p=dropout_p)

    check()
