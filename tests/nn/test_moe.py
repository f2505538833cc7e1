import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fusemoe_kernels as fk
from fusemoe_kernels.nn.gates.choices import with_min_share
from tests.nn.cases import (
    WIDTH,
    FixedGate,
    expected_output,
    mixture,
    moe,
    own_experts,
    run_expert,
    tokens,
    total,
)

# As logits: all prefer expert 0, then 1, 2 and 3, and later tokens are surer of it.
CROWD = F.pad(torch.arange(1.0, 9)[:, None] * torch.tensor([0.3, 0.2, 0.1, 0]), (0, WIDTH - 4))


@pytest.mark.parametrize("k", [1, 2, 4])
def test_output_is_the_weighted_sum_of_the_chosen_experts(k):
    layer, (x, mask) = moe(top_k=k), tokens()
    y, _ = layer(x, mask)
    weights, indices, _ = layer.gate(x[mask])
    assert_close(y[mask], expected_output(layer.experts, x[mask], weights, indices))
    assert not y[~mask].any()
    assert_close(layer(x[mask][0])[0], y[mask][0])


@pytest.mark.parametrize("kind", ["cv2", "switch", "usage", "cv"])
def test_losses_ignore_padding_and_balance_the_gate(kind):
    layer, (x, mask) = moe(balance=kind, balance_coef=0.3), tokens(20, 10)
    x = x + 2 * layer.gate.centroids[0].detach()
    expected = fk.reference.balance_loss(layer.gate(x[mask]), kind, coef=0.3)
    assert_close(layer(x, mask)[1], expected)
    optimizer = torch.optim.Adam(layer.gate.parameters(), 0.05)
    before = layer.decide(x, mask).plan.counts.max()
    for _ in range(40):
        optimizer.zero_grad()
        layer(x, mask)[1].backward()
        optimizer.step()
    assert layer.decide(x, mask).plan.counts.max() < 0.8 * before


def test_losses_add_up_or_are_left_out():
    layer, x = moe(balance={"switch": 2, "cv": 3}, balance_coef=0.1), torch.randn(9, WIDTH)
    switch, cv = (fk.balance_loss(layer.gate(x), kind) for kind in ("switch", "cv"))
    assert_close(layer(x)[1], 0.2 * switch + 0.3 * cv)
    assert moe(balance=None)(x)[1] == 0


def test_default_step_adds_no_tensor_work(launches):
    class Work(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "aten" and not op.is_view and "empty" not in op.__name__:
                work.append(op)
            return op(*args, **kwargs or {})

    layer, x, work = moe(), torch.randn(3, 5, WIDTH), []
    with Work():
        gating = layer.gate(x.view(15, WIDTH))
        fk.balance_loss(gating)
        layer.experts(x.view(15, WIDTH), gating.weights, fk.route(gating.indices, 4))
    by_hand = work.copy(), launches.copy()
    work.clear(), launches.clear()
    with Work():
        layer(x)
    assert (work, launches) == by_hand


@pytest.mark.parametrize(("priority", "kept"), [("position", [0, 1]), ("score", [6, 7])])
def test_capacity_drops_by_priority(priority, kept):
    layer = moe(top_k=1, gate=FixedGate(4, 1), capacity_factor=1, priority=priority)
    assert layer(CROWD)[0].any(1).nonzero().flatten().tolist() == kept


@pytest.mark.parametrize(
    ("k", "ended"),
    [(1, [[0], [0], [1], [1], [2], [2], [3], [3]]), (2, [[0, 1]] * 4 + [[2, 3]] * 4)],
)
def test_rerouted_choices_are_weighed_where_they_end(k, ended):
    layer = moe(top_k=k, gate=FixedGate(4, k), capacity_factor=1, overflow="reroute")
    ended, logits = torch.tensor(ended), CROWD[:, :4]
    weights = logits.softmax(1).gather(1, ended) if k == 1 else logits.gather(1, ended).softmax(1)
    assert_close(layer(CROWD)[0], expected_output(layer.experts, CROWD, weights, ended))


def test_rerouting_never_repeats_an_expert():
    x = CROWD.clone()
    x[:, 1:4] = -torch.inf
    layer = moe(gate=FixedGate(4, 2), capacity_factor=1, overflow="reroute", balance=None)
    ended = layer.decide(x).plan.indices
    assert ((ended[:, 0] != ended[:, 1]) | (ended[:, 0] < 0)).all()


def test_min_share_moves_the_tokens_that_lose_least():
    layer = moe(gate=FixedGate(4, 2), min_share=0.125)
    routing = layer.decide(CROWD)
    assert routing.asked.tolist() == [[0, 2], [0, 3]] + [[0, 1]] * 6
    assert_close(routing.weights, CROWD.gather(1, routing.asked).softmax(1))
    assert layer.eval().decide(CROWD).plan.counts.tolist() == [8, 8, 0, 0]


@hypothesis.settings(max_examples=150)
@hypothesis.given(st.integers(0, 60), st.integers(1, 7), st.integers(0, 1000), st.data())
def test_min_share_holds_however_skewed_the_gate(count, experts, permille, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    k, share = data.draw(st.integers(1, experts)), permille / (1000 * experts)
    logits = torch.randn(2, count, experts) + 3 * torch.randn(2, 1, experts)
    masks = torch.rand(2, count) < 0.8
    before = fk.topk_select(logits, k, token_mask=masks).indices
    for old, new, mask in zip(before, with_min_share(before, logits, share), masks, strict=True):
        real = int(mask.sum())
        quota = min(math.ceil(permille * real / (1000 * experts)), real // experts)
        assert new[mask].flatten().bincount(minlength=experts).min() >= quota
        assert all(len(set(row)) == k for row in new[mask].tolist())
        assert (new[~mask] == -1).all()
        gaps = (quota - old[mask].flatten().bincount(minlength=experts)).clamp_min(0)
        assert (new != old).sum() == gaps.sum()


@pytest.mark.parametrize("capacity_factor", [None, 0.6, 1.0, 9.0])
def test_own_experts(capacity_factor):
    layer = moe(experts=own_experts(), capacity_factor=capacity_factor)
    x, mask = tokens(1, 20)
    weights, _, plan, *_ = layer.decide(x, mask)
    expected = mixture(lambda e, t: layer.experts[e](t), x[0].nan_to_num(), weights, plan.indices)
    assert_close(layer(x, mask)[0][0], expected)


@pytest.mark.parametrize("own_gate", [False, True])
@pytest.mark.parametrize("capacity_factor", [None, 0.7])
def test_images_as_tokens(capacity_factor, own_gate):
    class ColourGate(torch.nn.Module):
        def forward(self, images, token_mask):
            return fk.topk_select(images.mean((2, 3)), 2, token_mask=token_mask)

    *experts, shared = (torch.nn.Conv2d(3, 2, 3) for _ in range(4))
    layer = fk.nn.MoE(
        (3, 5, 4),
        0,
        3,
        gate=ColourGate() if own_gate else "laplace",
        experts=fk.nn.ExpertList(experts),
        shared_experts=shared,
        capacity_factor=capacity_factor,
    )
    images, mask = torch.randn(2, 4, 3, 5, 4, requires_grad=True), torch.rand(2, 4) < 0.7
    padded = images.masked_fill(~mask[..., None, None, None], torch.nan)
    found, _ = layer(padded, mask)
    served = layer.decide(padded, mask).plan.indices[mask.flatten()]
    weights = layer.gate(images[mask] if own_gate else images[mask].flatten(1), None).weights
    each = torch.stack([expert(images[mask]) for expert in experts], 1)  # [T, E, 2, 3, 2]
    chosen = each[torch.arange(len(each))[:, None], served]
    expected = torch.einsum("tk,tk...->t...", weights * (served >= 0), chosen) + shared(
        images[mask]
    )
    assert_close(found[mask], expected)
    assert not found[~mask].any()
    leaves = [images, *layer.parameters()]
    assert_close(*(torch.autograd.grad(total(y), leaves) for y in (found[mask], expected)))
    assert layer(images[0, 0])[0].shape == (2, 3, 2)
    assert layer(images[:0])[0].shape == (0, 4, 2, 3, 2)


@pytest.mark.parametrize("gated", [False, True])
def test_shared_experts_serve_every_real_token_even_a_dropped_one(gated):
    layer, (x, mask) = moe(shared_experts=2, shared_gate=gated, capacity_factor=0), tokens()
    shared = layer.shared_experts
    assert shared.w1.shape == (1, 14, WIDTH)
    expected = run_expert(shared, 0, x[mask])
    expected = expected * (x[mask] @ shared.gate_weight.T).sigmoid() if gated else expected
    for y, _ in (layer(x, mask), layer(x, routing=layer.decide(x, mask))):
        assert_close(y[mask], expected)
        assert not y[~mask].any()


def test_shared_experts_are_like_those_of_a_given_pool():
    options = dict(out_features=3, activation="swiglu", dropout=0.1, bias=False, dtype=torch.half)
    layer = moe(experts=fk.nn.Experts(WIDTH, 5, 4, **options), shared_experts=2)
    assert repr(layer.shared_experts) == repr(fk.nn.SharedExperts(WIDTH, 10, **options))
    assert layer.shared_experts.w1.dtype == torch.half


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_a_shared_first_layer_equals_tied_experts(activation):
    options = dict(activation=activation, out_features=3)
    shared, tied = moe(experts=fk.nn.SharedLayerExperts(WIDTH, 7, 4, **options)), moe(**options)
    tied.load_state_dict(
        {key: shared.state_dict()[key].expand_as(x) for key, x in tied.state_dict().items()}
    )
    inputs = tokens()
    assert_close(shared(*inputs), tied(*inputs))


def test_a_reused_routing_skips_the_gate_and_the_plan(launches):
    layer, (x, mask) = moe().eval(), tokens(1, 9)
    routing = layer.decide(x, mask)
    assert_close(layer(x, routing=routing), layer(x, mask))
    launches.clear()
    later = torch.randn_like(x)
    y, _ = layer(later, routing=routing)
    assert len(launches) == 1
    assert_close(y[0], expected_output(layer.experts, later[0], routing.weights, routing.asked))
    with pytest.raises(ValueError, match=r"routing and the input .* \[9\] and \[8\]"):
        layer(x[:, :8], routing=routing)


def test_hierarchy_equals_a_loop_over_groups():
    layer = fk.nn.HierarchicalMoE(WIDTH, 7, (3, 4), (2, 2), gate=("softmax", "gaussian"))
    padded, mask = tokens(6, 5)
    x = padded[mask]
    outer = fk.topk_gate(x, layer.gate["outer"].centroids, 2, kind="softmax")
    expected, loss = torch.zeros_like(x), fk.balance_loss(outer)
    for g, centroids in enumerate(layer.gate["inner"].centroids):
        rows, ranks = (outer.indices == g).nonzero().T
        inner = fk.topk_gate(x[rows], centroids, 2, kind="gaussian")
        y = expected_output(layer.experts, x[rows], inner.weights, inner.indices + 4 * g)
        expected[rows] += outer.weights[rows, ranks, None] * y
        loss = loss + fk.balance_loss(inner) / 3
    y, aux_loss = layer(padded, mask)
    assert_close((y[mask], aux_loss), (expected, 0.01 * loss))
    assert not y[~mask].any()


def test_dense_fusion_mixes_the_present_modalities():
    layer = fk.nn.DenseFusion(["a", "b", "c"], WIDTH, 7)
    a, b = torch.randn(2, 3, WIDTH)
    present = {"a": torch.tensor([1, 1, 0]), "b": torch.tensor([1, 0, 0])}
    y, _ = layer({"b": b, "a": a}, present)
    weights = (layer.gate.centroids @ torch.cat([a[0], b[0], torch.zeros(WIDTH)]))[:2].softmax(0)
    both = weights @ torch.stack([run_expert(layer.experts, e, x[0]) for e, x in enumerate((a, b))])
    assert_close(y, torch.stack([both, run_expert(layer.experts, 0, a[1]), torch.zeros(WIDTH)]))
