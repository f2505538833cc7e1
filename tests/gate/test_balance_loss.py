"""balance_loss against float64, and against values worked out from its definitions."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fusemoe_kernels as fk
from fusemoe_kernels.ops.gate.gating import LOSSES
from tests.gate.cases import MAIN_TARGETS, gate_inputs, leaf, loss_of, random_gating
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, REFERENCE, on_targets

each_kind = pytest.mark.parametrize("kind", LOSSES)


def noise_for(logits, dtype=torch.float32):
    scale = 0.3 + torch.rand_like(logits)
    noise = scale * torch.randn_like(scale)
    return {
        "noise": noise.to(dtype).requires_grad_(),
        "noise_scale": scale.to(dtype).requires_grad_(),
    }


@each_kind
@pytest.mark.parametrize("groups", [1, 3])
def test_the_loss_and_its_gradients(target, kind, groups):
    gating = random_gating(39, 5, 2, target.device)
    assert_matches_reference(loss_of, **gating, kind=kind, groups=groups, coef=0.3)


@pytest.mark.parametrize("k", [1, 3, 6])
def test_the_smooth_load(target, dtype, k):
    gating = random_gating(38, 6, k, target.device)
    assert_matches_reference(loss_of, **gating, **noise_for(gating["logits"], dtype), groups=2)


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize("kind", ["cv2", "entropy"])
def test_sums_shared_among_programs_and_threads(target, kind):
    tokens, experts = (5000, 16) if target in CPU else (18, 4096)
    gating = random_gating(tokens, experts, 2, target.device)
    assert_matches_reference(loss_of, **gating, kind=kind, groups=2)


@on_targets(MAIN_TARGETS)
@each_kind
def test_through_a_gate(target, kind):
    def step(x, centroids):
        gating = fk.topk_gate(x, centroids, 2, temperature=0.1)
        return gating.weights, fk.balance_loss(gating, kind, groups=2, coef=10)

    assert_matches_reference(step, **gate_inputs(20, 6, 4, target.device))


@on_targets(MAIN_TARGETS + REFERENCE)
@pytest.mark.parametrize(
    ("kind", "groups", "expected"),
    [
        ("cv2", 1, 2 * 0.75**2 / 0.75**2 + 2),  # mass [1.5, 0] and load [2, 0]
        ("switch", 1, 2 * 0.75),
        ("usage", 1, 0.75**2 + 0.25**2),
        ("usage", 3, 0.9**2 + 0.1**2 + 0.6**2 + 0.4**2),
        ("cv", 1, math.sqrt(2 * 0.25**2) / 0.5),
        ("entropy", 3, (0.3250830 + 0.6730117) / 2 - 0.5623351),
    ],
)
def test_known_values_with_a_masked_token(target, kind, groups, expected):
    logits = torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.6, 0.4]], device=target.device).log()
    real = torch.tensor([True, False, True], device=target.device)
    gating = fk.topk_select(logits, 1, token_mask=real)
    assert fk.balance_loss(gating, kind, groups=groups).item() == pytest.approx(expected, abs=2e-6)


@on_targets(MAIN_TARGETS + REFERENCE)
@each_kind
@pytest.mark.parametrize("tokens", [0, 4])
def test_no_real_token_gives_0_whatever_the_others_hold(target, kind, tokens):
    weights, logits, noise, scale = leaves = [
        torch.full((tokens, n), math.nan, device=target.device, requires_grad=True)
        for n in (2, 3, 3, 3)
    ]
    indices = torch.full((tokens, 2), -1, device=target.device)
    loss = loss_of(weights, indices, logits, kind=kind, groups=2, noise=noise, noise_scale=scale)
    assert loss.item() == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, leaves, materialize_grads=True))


@on_targets(MAIN_TARGETS)
@each_kind
def test_one_expert_and_a_gate_that_starts_at_zero(target, kind):
    for experts in (1, 4):
        logits = torch.zeros(6, experts, device=target.device, requires_grad=True)
        gating = fk.topk_select(logits, 1)
        loss = fk.balance_loss(gating, kind)
        torch.testing.assert_close(loss, fk.reference.balance_loss(gating, kind))
        assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@on_targets(MAIN_TARGETS)
def test_any_shape(target):
    @settings(max_examples=settings().max_examples // (5 if target.backend == "triton" else 1))
    @given(
        tokens=st.integers(1, 40),
        groups=st.integers(1, 3),
        experts=st.integers(3, 20),
        k=st.integers(1, 3),
        kind=st.sampled_from(LOSSES),
        seed=st.integers(0, 2**16),
    )
    def check(tokens, groups, experts, k, kind, seed):
        torch.manual_seed(seed)
        gating = random_gating(groups * tokens, experts, k, target.device)
        # With one group in use, the entropy's gradient is 0, which float64 only comes near.
        assume(kind != "entropy" or (gating["indices"].view(groups, -1) >= 0).any(1).sum() > 1)
        noise = noise_for(gating["logits"])
        assert_matches_reference(loss_of, **gating, **noise, kind=kind, groups=groups)

    check()


@each_kind
def test_the_reference_passes_gradcheck_twice(kind):
    real = torch.arange(6) != 1

    def loss(logits, noise, scale):
        gating = fk.reference.topk_select(logits, 2, noise=noise, token_mask=real)
        return fk.reference.balance_loss(
            gating, kind, groups=2, noise=noise, noise_scale=scale.exp()
        )

    leaves = [leaf(6, 4, device="cpu", dtype=torch.float64) for _ in range(3)]
    assert torch.autograd.gradcheck(loss, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, leaves, fast_mode=True)


@on_targets(CPU)
@pytest.mark.parametrize("index", [-2, 4])
def test_an_index_out_of_range_is_refused(target, index):
    gating = random_gating(3, 4, 2, "cpu")
    gating["indices"][1, 1] = index
    with pytest.raises(ValueError, match=rf"gating.indices must lie in \[-1, 4\), got {index}"):
        loss_of(**gating)
