"""grouped_linear on every backend."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES
from tests.experts.cases import (
    assert_same_bits,
    linear_inputs,
    plan_with_counts,
    random_plan,
    results,
    under_autocast,
)
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, OLDER_CPUS, REFERENCE, TRITON, on_targets


@pytest.mark.parametrize("bias", [True, False])
def test_matches_float64_at_odd_sizes(target, dtype, bias):
    plan = random_plan(target.device, 40, 3, 2)
    assert_matches_reference(fk.grouped_linear, **linear_inputs(plan, 37, 41, dtype, bias))


@on_targets(CPU + TRITON + REFERENCE)
@pytest.mark.parametrize("padded", [False, True])
def test_unused_rows_and_idle_experts_are_never_read_and_give_zero(target, padded):
    plan = plan_with_counts(target.device, [7, 0, 3, 0], capacity=5, padded=padded)
    inputs, unused = linear_inputs(plan, 9, 6), plan.choices < 0
    grad = torch.randn(plan.num_rows, 6, device=target.device)
    expected = results(fk.grouped_linear, inputs, grad)
    inputs["rows"].detach()[unused] = grad[unused] = math.nan
    inputs["weight"].detach()[1::2] = inputs["bias"].detach()[1::2] = math.nan
    found = results(fk.grouped_linear, inputs, grad)
    assert_same_bits(found, expected)
    for name in ("output", "rows"):
        assert torch.equal(found[name].any(1), ~unused)
    for name in ("weight", "bias"):
        assert found[name].flatten(1).any(1).tolist() == [True, False, True, False]


@on_targets(CPU + TRITON + REFERENCE)
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_takes_float32_parameters(target, narrow):
    inputs = linear_inputs(plan_with_counts(target.device, [30, 2]), 24, 12)
    function = under_autocast(fk.grouped_linear, narrow)
    narrowest = inputs["rows"].new_empty(0, dtype=narrow)
    assert function(narrowest, **inputs).dtype == narrow
    assert_matches_reference(function, narrowest=narrowest, **inputs)


@on_targets(CPU + TRITON)
@pytest.mark.parametrize("wanted", ["rows", "weight", "bias"])
def test_one_gradient_alone(target, wanted):
    inputs = linear_inputs(random_plan(target.device, 9, 3, 2), 5, 7)
    for name in ("rows", "weight", "bias"):
        inputs[name].requires_grad_(name == wanted)
    assert_matches_reference(fk.grouped_linear, **inputs)


@on_targets(CPU)
def test_compiles_as_one_graph_for_any_number_of_rows(target):
    torch._dynamo.reset()
    compiled = torch.compile(fk.grouped_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 19):
            inputs = linear_inputs(random_plan(target.device, tokens, 3, 2), 8, 5)
            assert_same_bits(results(compiled, inputs), results(fk.grouped_linear, inputs))


@on_targets(CPU + OLDER_CPUS)
def test_random_problems(target):
    sizes = st.sampled_from([0, 1, 3, 16, 33, 70, 270, 530])

    @given(
        counts=st.lists(st.sampled_from([0, 1, 6, 17, 19, 100]), min_size=1, max_size=4),
        sizes=st.tuples(sizes, sizes),
        options=st.sampled_from([{}, {"capacity": 4}, {"capacity": 30, "padded": True}]),
        dtype=st.sampled_from(list(TOLERANCES)),
        bias=st.booleans(),
    )
    def check(counts, sizes, options, dtype, bias):
        torch.manual_seed(0)
        plan = plan_with_counts(target.device, counts, **options)
        assert_matches_reference(fk.grouped_linear, **linear_inputs(plan, *sizes, dtype, bias))

    check()
