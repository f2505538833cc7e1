"""Bad arguments, and tracing."""

import pytest
import torch

import fusemoe_kernels as fk
from tests.gate.cases import leaf, loss_of, random_gating
from tests.support.targets import CPU, on_targets

ones = torch.ones


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": ones(5, 3).long()}, TypeError, "x must have dtype"),
        ({"x": ones(())}, ValueError, r"x must have shape \[..., D\]"),
        ({"centroids": ones(3)}, ValueError, r"centroids must have shape \[E, D\], got \[3\]"),
        ({"centroids": ones(4, 2)}, ValueError, "x and centroids .* width, got 3 and 2"),
        ({"centroids": ones(2, 4, 3)}, ValueError, "number of routers, got 5 and 2"),
        ({"centroids": ones(0, 3)}, ValueError, "experts in centroids must be at least 1"),
        ({"centroids": ones(4097, 3)}, ValueError, "at most 4096, got 4097"),
        ({"centroids": ones(4, 3, device="meta")}, ValueError, "same device"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 5}, ValueError, "k must be at most 4, got 5"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"kind": "cosine"}, ValueError, "kind must be one of"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": float("nan")}, ValueError, "temperature must be finite"),
        ({"normalize": True}, ValueError, "normalize must be one of"),
        ({"normalize": "none"}, ValueError, "score='softmax', normalize must be 'topk' or 'all'"),
        ({"score": "sigmoid", "normalize": "all"}, ValueError, "must be 'topk' or 'none'"),
        ({"score": "tanh"}, ValueError, "score must be one of"),
        ({"scale": 0}, ValueError, "scale must be positive"),
        ({"selection_bias": ones(3)}, ValueError, "selection_bias .* experts, got 3 and 4"),
        ({"selection_bias": ones(2, 4)}, ValueError, "selection_bias .* routers, got 2 and 5"),
        ({"selection_bias": ones(4).long()}, TypeError, "selection_bias must have dtype"),
        ({"expert_groups": 3}, ValueError, "expert_groups must divide the 4 experts, got 3"),
        ({"top_groups": 2}, ValueError, "top_groups must be at most expert_groups = 1, got 2"),
        ({"expert_groups": 4, "top_groups": 1}, ValueError, "k must be at most the 1 experts"),
        ({"noise": ones(5, 3)}, ValueError, r"noise .* got \[5, 3\] and \[5, 4\]"),
        ({"token_mask": ones(5, 1)}, ValueError, r"token_mask and x .* got \[5, 1\] and \[5\]"),
    ],
)
def test_bad_arguments_of_the_gate(changes, error, message):
    with pytest.raises(error, match=message):
        fk.topk_gate(**{"x": ones(5, 3), "centroids": ones(4, 3), "k": 2} | changes)


def test_bad_arguments_of_the_selection():
    with pytest.raises(ValueError, match="k must be at most 3"):
        fk.topk_select(ones(5, 3), 4)
    with pytest.raises(TypeError, match="logits must have dtype"):
        fk.topk_select(ones(5, 3).long(), 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kind": "even"}, ValueError, "kind must be one of"),
        ({"groups": 4}, ValueError, "groups must divide the 6 tokens of gating, got 4"),
        ({"groups": 0}, ValueError, "groups must be at least 1"),
        ({"coef": "1"}, TypeError, "coef must be a number"),
        ({"noise": ones(6, 4)}, ValueError, "noise and noise_scale must be given together"),
        ({"noise": ones(6, 4), "noise_scale": ones(6)}, ValueError, "noise_scale and gating"),
        ({"weights": ones(6, 3)}, ValueError, "gating.weights and gating.indices"),
        ({"logits": ones(5, 4)}, ValueError, "gating.indices and gating.logits"),
        ({"indices": ones(6, 2)}, TypeError, "gating.indices must have dtype"),
    ],
)
def test_bad_arguments_of_the_loss(changes, error, message):
    with pytest.raises(error, match=message):
        loss_of(**random_gating(6, 4, 2, "cpu") | changes)


@on_targets(CPU)
def test_one_graph_serves_every_length(target):
    def step(x, stored, noise, token_mask):
        gating = fk.topk_gate(x, stored.T, 2, noise=noise, token_mask=token_mask, temperature=2)
        again = fk.topk_select(gating.logits, 1)
        smooth = fk.balance_loss(gating, noise=noise, noise_scale=noise.exp(), groups=2)
        plain = fk.topk_gate(x, stored.T, 2).weights[..., 0].sum()
        rule = {"score": "sigmoid", "scale": 2.5, "expert_groups": 2, "top_groups": 1}
        limited = fk.topk_gate(x, stored.T, 2, selection_bias=stored[0], **rule).weights[..., 0]
        return smooth + fk.balance_loss(again, "switch") + plain + limited.sum()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (19, "fail_on_recompile")):
        leaves = [leaf(*shape, device="cpu") for shape in ((2, tokens, 6), (6, 4), (2, tokens, 4))]
        token_mask = torch.rand(2, tokens) < 0.8
        with torch.compiler.set_stance(stance):
            found = compiled(*leaves, token_mask)
        expected = step(*leaves, token_mask)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves) for y in (found, expected)))
