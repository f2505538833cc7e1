"""Inputs that gates are known to get wrong."""

import math

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.ops.gate.gating import GATES
from tests.gate.cases import MAIN_TARGETS, assert_gate_is_right, gate_inputs, leaf
from tests.support.targets import REFERENCE, TRITON, on_targets

distances = pytest.mark.parametrize("kind", GATES[:3])


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize(("kind", "used"), [("laplace", ("logits",)), ("gaussian", ("weights",))])
@pytest.mark.parametrize("experts", [2, 17])  # many experts go through the expanded square
def test_distances_keep_their_digits_far_from_the_origin(target, kind, used, experts):
    center = 100 + torch.randn(64, device=target.device)
    directions = torch.nn.functional.normalize(torch.randn(experts, 64, device=target.device))
    away = 0.01 * torch.arange(experts, 0, -1, device=target.device)
    centroids = (center + away[:, None] * directions).requires_grad_()
    x = torch.stack([center, center + 1e-3]).requires_grad_()
    found = assert_gate_is_right(fk.topk_gate, used, x=x, centroids=centroids, k=2, kind=kind)
    assert found[0].tolist() == [experts - 1, experts - 2]


@on_targets(MAIN_TARGETS)
def test_tokens_in_tight_clusters(target, dtype):
    centroids = leaf(20, 48, device=target.device, dtype=dtype, scale=30)
    x = centroids.detach()[torch.arange(23) % 20] + torch.randn(23, 48, device=target.device)
    x = x.to(dtype).requires_grad_()
    nearest = fk.topk_gate(x, centroids, 1).logits.amax(-1)
    exact = fk.reference.topk_gate(x.double(), centroids.double(), 1).logits.amax(-1)
    torch.testing.assert_close(nearest.double(), exact, rtol=1e-6, atol=0)
    assert_gate_is_right(fk.topk_gate, x=x, centroids=centroids, k=2, temperature=100)


@on_targets(MAIN_TARGETS)
def test_small_centroids_keep_the_digits_of_the_tokens_gradient(target, dtype):
    """A token's two pairs then pull it almost equally, in opposite directions."""
    x = leaf(23, 41, device=target.device, dtype=dtype)
    centroids = leaf(3, 41, device=target.device, dtype=dtype, scale=0.01)
    assert_gate_is_right(fk.topk_gate, ("weights",), x=x, centroids=centroids, k=2)


@on_targets(MAIN_TARGETS)
@distances
@pytest.mark.parametrize("scale", [0, 1])
def test_a_token_on_a_centroid_has_distance_and_gradient_0(target, dtype, kind, scale):
    centroids = leaf(3, 20, device=target.device, dtype=dtype, scale=scale)
    x = centroids.detach().clone().requires_grad_()
    own = fk.topk_gate(x, centroids, 2, kind=kind).logits.diagonal()
    own.sum().backward()
    assert not own.any()
    assert not x.grad.any()
    assert not centroids.grad.any()


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("level", [300, 20000])
def test_float16_values_whose_squares_overflow(target, kind, level):
    x = (level * (1 + 0.1 * torch.randn(4, 64, device=target.device))).half().requires_grad_()
    centroids = leaf(3, 64, device=target.device, dtype=torch.float16)
    options = {"k": 2, "kind": kind, "temperature": 1 if kind.startswith("laplace") else 64}
    assert_gate_is_right(fk.topk_gate, ("logits",), x=x, centroids=centroids, **options)


@on_targets(MAIN_TARGETS + REFERENCE)
@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("k", [1, 2])
def test_nan_under_the_mask_changes_nothing(target, kind, k):
    real = torch.arange(9, device=target.device) % 3 > 0
    clean = gate_inputs(9, 10, 4, target.device) | {"noise": leaf(9, 4, device=target.device)}

    def run(filler):
        def fill(values):
            return values.detach().masked_fill(~real[:, None], filler)

        leaves = [fill(clean["x"]), clean["centroids"].detach(), fill(clean["noise"])]
        x, centroids, noise = (values.requires_grad_() for values in leaves)
        gating = fk.topk_gate(x, centroids, k, kind=kind, noise=noise, token_mask=real)
        grads = [fill(output.cos()) for output in gating[::2]]
        return *gating, *torch.autograd.grad(gating[::2], leaves, grads)

    found = run(math.nan)
    assert all(map(torch.equal, found, run(0.0), strict=True))
    weights, indices, logits, x_grad, _, noise_grad = found
    assert (indices[~real] == -1).all()
    assert not any(values[~real].any() for values in (weights, logits, x_grad, noise_grad))


@on_targets(MAIN_TARGETS)
def test_a_nan_token_spares_the_others_and_reaches_the_gradient(target, dtype):
    inputs = gate_inputs(5, 12, 20, target.device, dtype)
    expected = fk.topk_gate(**inputs, k=2)
    inputs["x"].detach()[0, 3] = math.nan
    found = fk.topk_gate(**inputs, k=2)
    assert found.indices[0].tolist() == [0, 1]
    assert all(torch.equal(a[1:], b[1:]) for a, b in zip(found, expected, strict=True))
    found.weights[:, 0].sum().backward()
    assert inputs["x"].grad[1:].isfinite().all()
    assert inputs["centroids"].grad.isnan().any()


@on_targets(MAIN_TARGETS + REFERENCE)
@pytest.mark.parametrize("shape", [(0, 16), (2, 0, 16), (3, 0), (0, 2, 16)], ids=str)
@pytest.mark.parametrize("grouped", [False, True])
def test_nothing_to_do(target, shape, grouped):
    x = leaf(*shape, device=target.device)
    centroids = leaf(*shape[:grouped], 4, shape[-1], device=target.device)
    gating = fk.topk_gate(x, centroids, 2)
    assert [output.shape for output in gating] == [(*shape[:-1], n) for n in (2, 2, 4)]
    assert (gating.weights == 0.5).all()
    (gating.weights.sum() + gating.logits.sum()).backward()
    assert x.grad.shape == shape
    assert torch.equal(centroids.grad, torch.zeros_like(centroids))


@on_targets(MAIN_TARGETS)
def test_no_tokens_for_many_dot_products(target):
    x, centroids = leaf(0, 16, device=target.device), leaf(40, 16, device=target.device)
    fk.topk_gate(x, centroids, 2, kind="softmax").weights.sum().backward()
    assert torch.equal(centroids.grad, torch.zeros_like(centroids))


@pytest.mark.parametrize(
    "view",
    [lambda a: a[1:, 3:], lambda a: a[::2, ::2], lambda a: a.T, lambda a: a[:1].expand(20, -1)],
    ids=["offset", "sliced", "transposed", "expanded"],
)
def test_any_layout_of_inputs_and_gradients(target, view):
    def gate(x, centroids, **options):
        gating = fk.topk_gate(view(x), view(centroids), **options)
        return gating._replace(logits=gating.logits.T.contiguous().T)

    inputs = {name: leaf(19, 19, device=target.device) for name in ("x", "centroids")}
    assert_gate_is_right(gate, **inputs, k=2, normalize="all")


@on_targets(MAIN_TARGETS)
def test_autocast_rounds_nothing(target):
    inputs = gate_inputs(6, 8, 3, target.device)
    with torch.autocast(target.device, torch.bfloat16):
        found = fk.topk_gate(**inputs, k=2, kind="softmax")
    assert all(map(torch.equal, found, fk.topk_gate(**inputs, k=2, kind="softmax"), strict=True))


@pytest.mark.gpu
@on_targets(TRITON)
def test_offsets_past_32_bits(target):
    x = torch.zeros(524289, 4096, device="cuda", dtype=torch.bfloat16)
    x[-1].normal_()
    centroids = leaf(4, 4096, device="cuda", dtype=torch.bfloat16)

    def last_row(rows):
        logits = fk.topk_gate(rows.requires_grad_(), centroids, 2).logits[-1]
        return logits, torch.autograd.grad(logits.sum(), rows)[0][-1]

    torch.testing.assert_close(last_row(x), last_row(x[-1:].detach()), rtol=2e-2, atol=1e-3)
