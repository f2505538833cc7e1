"""Bad arguments are refused with their name, what came and what was expected."""

import pytest
import torch

import fusemoe_kernels as fk
from tests.experts.cases import ffn_inputs, linear_inputs, random_plan


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(1, 5, 4)}, ValueError, r"x must have shape \[T, D\], got \[1, 5, 4\]"),
        ({"x": torch.ones(6, 4)}, ValueError, "x and plan .* tokens, got 6 and 5"),
        ({"x": torch.ones(5, 9)}, ValueError, "w1 and x .* input width, got 4 and 9"),
        ({"x": torch.ones(5, 4).half()}, TypeError, "w1 and x .*float32 and torch.float16"),
        ({"weights": torch.ones(5, 3)}, ValueError, r"weights and plan.* \[5, 3\] and \[5, 2\]"),
        ({"plan": torch.ones(5, 2)}, TypeError, "plan must be the RoutingPlan .* got Tensor"),
        ({"w1": torch.ones(6, 4)}, ValueError, r"w1 must have shape \[E, out, in\]"),
        ({"w1": torch.ones(2, 6, 4)}, ValueError, "w1 and plan .* experts, got 2 and 3"),
        ({"w1": torch.ones(3, 6, 4, device="meta")}, ValueError, "w1 and x .* meta and cpu"),
        ({"w2": None}, TypeError, "w2 must be a tensor .* got NoneType"),
        ({"w2": torch.ones(3, 7, 8)}, ValueError, "w1 and w2 .* hidden size, got 6 and 8"),
        ({"w2": torch.ones(3, 7, 6).long()}, TypeError, "w2 must have dtype .* got torch.int64"),
        ({"b1": torch.ones(3, 5)}, ValueError, r"b1 and w1 .* got \[3, 5\] and \[3, 6\]"),
        ({"b2": torch.ones(3, 7).double()}, TypeError, "b2 and x .*float64 and torch.float32"),
        ({"activation": "tanh"}, ValueError, "activation must be one of .*swiglu.* got 'tanh'"),
        ({"activation": "swiglu"}, ValueError, "w1 must have twice .* w2, got 6 and 6"),
        ({"dropout_p": 1.5}, ValueError, r"dropout_p .* \[0, 1\], got 1.5"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a number, got NoneType"),
    ],
)
def test_expert_ffn(changes, error, message):
    with pytest.raises(error, match=message):
        fk.expert_ffn(**ffn_inputs(random_plan("cpu", 5, 3, 2), 4, 6, 7) | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rows": torch.ones(5, 4)}, ValueError, "rows and plan .* rows, got 5 and 10"),
        ({"weight": torch.ones(3, 6, 5)}, ValueError, "weight and rows .* width, got 5 and 4"),
        ({"bias": torch.ones(6)}, ValueError, r"bias must have shape \[E, out\], got \[6\]"),
        ({"bias": torch.ones(3, 6).half()}, TypeError, "bias and rows .* dtype"),
    ],
)
def test_grouped_linear(changes, error, message):
    with pytest.raises(error, match=message):
        fk.grouped_linear(**linear_inputs(random_plan("cpu", 5, 3, 2), 4, 6) | changes)


def test_autocast_does_not_excuse_float64_parameters():
    inputs = linear_inputs(random_plan("cpu", 5, 3, 2), 4, 6)
    inputs["weight"] = inputs["weight"].double()
    with torch.autocast("cpu"), pytest.raises(TypeError, match=r"weight and rows .*float64"):
        fk.grouped_linear(**inputs)


def test_a_slot_that_leads_to_an_unused_row_is_refused_however_it_was_written():
    plan = fk.route(torch.tensor([[0], [-1], [1]]), 2)
    plan.slots.numpy()[1] = 2
    with pytest.raises(ValueError, match="plan must pair each slot"):
        fk.expert_ffn(**ffn_inputs(plan, 4, 6, 7))
