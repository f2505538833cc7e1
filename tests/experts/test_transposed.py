"""`grouped_linear` on weights stored as [E, in, out], and large weights on the CPU."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.runtime import kernel_op
from tests.experts.cases import (
    assert_same_bits,
    linear_inputs,
    plan_with_counts,
    random_plan,
    results,
)
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, OLDER_CPUS, TRITON, on_targets


def stored_transposed(inputs):
    return inputs | {"weight": inputs["weight"].detach().mT.contiguous().mT.requires_grad_()}


@on_targets(CPU + TRITON)
def test_it_matches_float64_and_copies_no_weight(target, dtype, monkeypatch):
    plan = random_plan(target.device, 9, 3, 2, capacity=7, padded=True)
    inputs = stored_transposed(linear_inputs(plan, 10, 12, dtype))
    inputs["rows"].detach()[plan.choices < 0] = torch.nan
    assert_matches_reference(fk.grouped_linear, **inputs)

    read, launch = set(), kernel_op.launch

    def recording(*arguments):
        lists = [x for x in arguments[-1] if isinstance(x, list) and x and torch.is_tensor(x[0])]
        read.update(own[0].data_ptr() for own in lists)
        launch(*arguments)

    monkeypatch.setattr(kernel_op, "launch", recording)
    fk.grouped_linear(**inputs | {"bias": None}).sum().backward()
    assert read == {inputs["weight"].data_ptr()}


@on_targets(CPU)
def test_a_list_of_biases(target):
    inputs = stored_transposed(linear_inputs(plan_with_counts("cpu", [2, 0, 3]), 4, 5))
    listed = inputs | {"bias": list(inputs["bias"])}
    assert torch.equal(fk.grouped_linear(**listed), fk.grouped_linear(**inputs))


@on_targets(CPU + OLDER_CPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_large_weights_that_are_fetched_ahead(target, set_threads, dtype):
    plan = plan_with_counts("cpu", [1, 7, 40])
    inputs = stored_transposed(linear_inputs(plan, 531, 525, dtype))
    set_threads(1)
    assert_matches_reference(fk.grouped_linear, **inputs)
    # More threads take parts too narrow to be fetched ahead, which must change no bit.
    expected = results(fk.grouped_linear, inputs)
    set_threads(3)
    assert_same_bits(results(fk.grouped_linear, inputs), expected)
