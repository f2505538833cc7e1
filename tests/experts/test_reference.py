"""The references, against a loop over choices and against finite differences."""

import pytest
import torch
import torch.nn.functional as F

import fusemoe_kernels as fk
from fusemoe_kernels.ops.experts.functions import ACTIVATIONS
from tests.experts.cases import ffn_inputs, linear_inputs, random_plan

FORMULAS = {
    "gelu": lambda z: z * torch.special.ndtr(z),
    "gelu_tanh": lambda z: z / 2 * (1 + ((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)).tanh()),
    "relu": lambda z: z.clamp_min(0),
    "silu": lambda z: z * z.sigmoid(),
    "swiglu": lambda z: F.silu(z[:4]) * z[4:],
}


@pytest.fixture
def plan():
    return random_plan("cpu", 5, 3, 2, capacity=3, padded=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_expert_ffn_is_the_weighted_sum_of_its_experts(plan, activation):
    inputs = ffn_inputs(plan, 3, 4, 2, torch.float64, activation)
    x, weights, _, w1, b1, w2, b2, _ = inputs.values()
    expected = torch.zeros(5, 2, dtype=torch.float64)
    for token, j in (plan.slots >= 0).nonzero():
        e = plan.indices[token, j]
        hidden = FORMULAS[activation](w1[e] @ x[token] + b1[e])
        expected[token] += weights[token, j] * (w2[e] @ hidden + b2[e])
    torch.testing.assert_close(fk.reference.expert_ffn(**inputs), expected)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, None])
def test_first_and_second_derivatives(plan, activation):
    if activation is None:
        function, inputs = fk.reference.grouped_linear, linear_inputs(plan, 3, 2, torch.float64)
    else:
        function = fk.reference.expert_ffn
        inputs = ffn_inputs(plan, 3, 4, 2, torch.float64, activation) | {"dropout_p": 0.3}
    leaves = {name: x for name, x in inputs.items() if torch.is_tensor(x)}

    def seeded(*values):
        torch.manual_seed(0)
        return function(**inputs | dict(zip(leaves, values, strict=True)))

    assert torch.autograd.gradcheck(seeded, tuple(leaves.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(seeded, tuple(leaves.values()), fast_mode=True)


def test_meta_tensors_give_the_shape():
    out = fk.expert_ffn(**ffn_inputs(random_plan("meta", 5, 3, 2), 3, 4, 2))
    assert (out.shape, out.device.type) == ((5, 2), "meta")
