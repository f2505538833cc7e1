"""topk_select: the order of the choices, and their weights."""

import math

import pytest
import torch

import fusemoe_kernels as fk
from tests.gate.cases import MAIN_TARGETS, assert_gate_is_right, leaf
from tests.support.targets import KERNEL_TARGETS, REFERENCE, on_targets


@pytest.mark.parametrize(("k", "normalize"), [(1, None), (2, None), (2, "all"), (7, None)])
def test_outputs_and_gradients(target, dtype, k, normalize):
    assert_gate_is_right(
        fk.topk_select,
        logits=leaf(2, 21, 7, device=target.device, dtype=dtype),
        noise=leaf(2, 21, 7, device=target.device, dtype=dtype),
        token_mask=torch.rand(2, 21, device=target.device) < 0.8,
        k=k,
        normalize=normalize,
    )


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize(("tokens", "experts", "k"), [(2, 4096, 3), (2, 50, 50), (300, 1, 1)])
def test_sizes(target, tokens, experts, k):
    logits = leaf(tokens, experts, device=target.device)
    assert_gate_is_right(fk.topk_select, ("weights",), logits=logits, k=k)


@on_targets(KERNEL_TARGETS + REFERENCE)
@pytest.mark.parametrize("k", [3, 170])  # the CPU scans for a few places, and sorts for many
def test_nan_infinities_and_ties_give_distinct_indices_and_spare_other_rows(target, k):
    logits = torch.randn(7, 250, device=target.device)
    for row, value in enumerate([math.nan, -math.inf, 1.5, 0.0]):
        logits[row] = value
    logits[3, ::2] = -0.0
    logits[4, 7], logits[4, 5], logits[4, 9] = -math.nan, math.inf, math.nan
    found = fk.topk_select(logits, k)
    assert found.indices[:4].tolist() == [list(range(k))] * 4
    assert found.indices[4, :3].tolist() == [7, 9, 5]
    assert found.indices[4].unique().numel() == k
    expected = fk.reference.topk_select(logits[5:], k)
    assert torch.equal(found.indices[5:], expected.indices)
    torch.testing.assert_close(found.weights[5:], expected.weights)


@pytest.mark.parametrize("normalize", ["topk", "all"])
def test_an_expert_barred_by_minus_infinity_gets_no_weight_or_gradient(target, normalize):
    logits = torch.tensor([[0.0, -math.inf, 1.0]], device=target.device, requires_grad=True)
    weights, indices, _ = fk.topk_select(logits, 3, normalize=normalize)
    weights[0, 0].backward()
    top = 1 / (1 + math.exp(-1))
    assert indices.tolist() == [[2, 0, 1]]
    assert weights[0].tolist() == pytest.approx([top, 1 - top, 0], abs=1e-6)
    assert logits.grad[0].tolist() == pytest.approx(
        [-top * (1 - top), 0, top * (1 - top)], abs=1e-6
    )
