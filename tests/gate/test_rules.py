"""Sigmoid scores, the scale, the selection bias and the limit to the best groups."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusemoe_kernels as fk
from tests.gate.cases import MAIN_TARGETS, assert_gate_is_right, gate_inputs, leaf
from tests.support.targets import KERNEL_TARGETS, REFERENCE, on_targets

WEIGHTINGS = [("softmax", "topk"), ("softmax", "all"), ("sigmoid", "topk"), ("sigmoid", "none")]
each_weighting = pytest.mark.parametrize(("score", "normalize"), WEIGHTINGS)


@on_targets(KERNEL_TARGETS + REFERENCE)
@pytest.mark.parametrize(("normalize", "total"), [("topk", 0.5 + 0.6), ("none", 1)])
def test_a_choice_worked_out_on_paper(target, normalize, total):
    """The first group has the best expert, but the second the best two, once they are biased."""
    scores = torch.tensor([0.9, 0.2, 0.2, 0.6, 0.1, 0.5, 0.3, 0.3, 0.3], device=target.device)
    bias = 0.2 * (torch.arange(9, device=target.device) == 5)
    rule = {"score": "sigmoid", "scale": 2.5, "expert_groups": 3, "top_groups": 1}
    found = fk.topk_select(scores.logit(), 2, normalize=normalize, selection_bias=bias, **rule)
    assert found.indices.tolist() == [5, 3]
    assert found.weights.tolist() == pytest.approx([2.5 * 0.5 / total, 2.5 * 0.6 / total])
    assert torch.equal(found.logits, scores.logit())


@on_targets(MAIN_TARGETS + REFERENCE)
def test_numpy_scalars_mean_what_python_numbers_do(target):
    logits = torch.randn(5, 6, device=target.device)
    rule = {"k": 2, "scale": 1.1, "expert_groups": 3, "top_groups": 2}
    scalars = {name: np.array(x, "f4" if name == "scale" else "i1")[()] for name, x in rule.items()}
    found, expected = fk.topk_select(logits, **scalars), fk.topk_select(logits, **rule)
    assert all(map(torch.equal, found, expected, strict=True))


@each_weighting
def test_outputs_and_gradients_with_every_option(target, score, normalize):
    assert_gate_is_right(
        fk.topk_gate,
        x=leaf(2, 19, 10, device=target.device),
        centroids=leaf(2, 12, 10, device=target.device),
        noise=leaf(2, 19, 12, device=target.device),
        token_mask=torch.rand(2, 19, device=target.device) < 0.8,
        selection_bias=0.1 * torch.randn(2, 12, device=target.device),
        **{"k": 3, "score": score, "normalize": normalize, "scale": 2.5},
        **{"expert_groups": 3, "top_groups": 2},
    )


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize(
    ("dtype", "kind", "experts"),
    [(torch.bfloat16, "softmax", 256), (torch.float16, "laplace_l1", 40)],
)
def test_many_experts_as_in_deepseek_v3(target, dtype, kind, experts):
    assert_gate_is_right(
        fk.topk_gate,
        ("weights",),
        **gate_inputs(9, 24, experts, target.device, dtype),
        selection_bias=0.01 * torch.randn(experts, device=target.device),
        **{"k": 8, "kind": kind, "score": "sigmoid", "scale": 2.5},
        **{"expert_groups": 8, "top_groups": 4},
    )


@on_targets(MAIN_TARGETS)
def test_any_rule(target):
    @settings(max_examples=settings().max_examples * (1 if target.backend == "triton" else 8) // 2)
    @given(
        tokens=st.integers(8, 40),
        groups=st.integers(2, 5),
        size=st.integers(1, 6),
        weighting=st.sampled_from(WEIGHTINGS),
        biased=st.booleans(),
        data=st.data(),
    )
    def check(tokens, groups, size, weighting, biased, data):
        torch.manual_seed(tokens)
        top_groups = data.draw(st.integers(1, groups))
        bias = 0.3 * torch.randn(groups * size, device=target.device)
        assert_gate_is_right(
            fk.topk_select,
            logits=leaf(tokens, groups * size, device=target.device, scale=2),
            k=data.draw(st.integers(1, min(top_groups * size, 9))),
            selection_bias=bias if biased else None,
            **dict(zip(("score", "normalize"), weighting, strict=True)),
            **{"expert_groups": groups, "top_groups": top_groups, "scale": 0.7},
        )

    check()


@on_targets(MAIN_TARGETS + REFERENCE)
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
def test_ties_nan_and_infinities_stay_inside_the_best_groups(target, score, biased):
    logits = torch.zeros(4, 9, device=target.device)
    logits[1], logits[1, 7] = -math.inf, 0
    logits[2, 4] = math.nan
    logits[3, 6:8], logits[3, 3] = 1, 1.1  # the two best of a group tie
    bias = torch.zeros(9, device=target.device) if biased else None
    found = fk.topk_select(
        logits, 3, score=score, selection_bias=bias, expert_groups=3, top_groups=1
    )
    with_nan = [4, 3, 5] if score == "sigmoid" else [0, 1, 2]  # a softmax spreads it to all
    assert found.indices.tolist() == [[0, 1, 2], [7, 6, 8], with_nan, [6, 7, 8]]
    assert found.weights[1].tolist() == [1, 0, 0]


@on_targets(MAIN_TARGETS + REFERENCE)
@pytest.mark.parametrize("offset", [-300, 30])
def test_sigmoids_that_round_to_0_or_1_keep_their_order_and_ratios(target, offset):
    logits = (offset + torch.tensor([0.0, 2.0, 1.0], device=target.device)).requires_grad_()
    weights, indices, _ = fk.topk_select(logits, 2, score="sigmoid")
    top = 1 / (1 + math.exp(-1)) if offset < 0 else 0.5
    assert indices.tolist() == [1, 2]
    assert weights.tolist() == pytest.approx([top, 1 - top])
    weights[0].backward()
    assert logits.grad[1].item() == pytest.approx(top * (1 - top) * (offset < 0), abs=1e-6)


@on_targets(MAIN_TARGETS)
@each_weighting
@pytest.mark.parametrize("lead", [12, 200])
def test_a_bias_that_puts_a_far_lower_logit_first(target, score, normalize, lead):
    logits = leaf(16, 4, device=target.device)
    logits.detach()[:, 0] -= lead
    bias = torch.tensor([5.0, 0, 0, 0], device=target.device)
    rule = {"k": 3 if lead > 100 else 2, "score": score, "normalize": normalize}
    found = assert_gate_is_right(
        fk.topk_select, ("weights",), logits=logits, selection_bias=bias, **rule
    )
    assert not found[:, 0].any()


@on_targets(MAIN_TARGETS + REFERENCE)
def test_the_bias_gets_no_gradient_and_may_change_before_the_backward_pass(target):
    logits, bias = leaf(5, 4, device=target.device), leaf(4, device=target.device)
    first = fk.topk_select(logits, 2, selection_bias=bias).weights[:, 0].sum()
    (expected,) = torch.autograd.grad(first, logits, retain_graph=True)
    bias.detach().neg_()
    first.backward()
    assert bias.grad is None
    assert torch.equal(logits.grad, expected)


@pytest.mark.parametrize("normalize", ["topk", "none"])
def test_the_reference_of_sigmoid_scores_passes_gradcheck_twice(normalize):
    logits = leaf(3, 6, device="cpu", dtype=torch.float64)
    logits.detach()[0] = torch.arange(-4, 2)  # the chosen include 0

    def weights(logits):
        rule = {"score": "sigmoid", "scale": 2.0, "expert_groups": 2, "top_groups": 1}
        return fk.reference.topk_select(logits, 2, normalize=normalize, **rule).weights

    assert torch.autograd.gradcheck(weights, logits)
    assert torch.autograd.gradgradcheck(weights, logits, fast_mode=True)


@pytest.mark.slow
def test_every_option_exports():
    from tests.export.exporting import Exported

    class Router(torch.nn.Module):
        def forward(self, logits, bias):
            rule = {"score": "sigmoid", "scale": 2.5, "expert_groups": 3, "top_groups": 2}
            return tuple(fk.topk_select(logits, 3, selection_bias=bias, **rule))

    bias = 0.1 * torch.randn(12)
    exported = Exported(Router(), (torch.randn(5, 12), bias), ({0: torch.export.Dim("T")}, None))
    exported.assert_matches(3 * torch.randn(40, 12), bias)
    exported.assert_matches(torch.randint(-2, 2, (9, 12)).float(), torch.zeros(12))  # ties
