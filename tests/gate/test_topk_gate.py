"""topk_gate against float64: every kind, dtype, option and regime of sizes."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusemoe_kernels as fk
from fusemoe_kernels.ops.gate.gating import GATES
from tests.gate.cases import MAIN_TARGETS, assert_gate_is_right, gate_inputs, leaf
from tests.support.targets import CPU, OLDER_CPUS, TRITON, on_targets

each_kind = pytest.mark.parametrize("kind", GATES)


@contextlib.contextmanager
def busy_card(device):
    """With one processor, the large tiles are chosen and a program walks several of them."""
    from fusemoe_kernels.ops.gate.gpu import launchers, tiles

    card = launchers.card(torch.empty(0, device=device).device)._replace(processors=1)
    with (
        mock.patch.object(launchers, "card", lambda _: card),
        mock.patch.object(tiles, "card", lambda _: card),
    ):
        yield


@each_kind
@pytest.mark.parametrize("used", [("weights",), ("weights", "logits")], ids="+".join)
def test_outputs_and_gradients(target, dtype, kind, used):
    inputs = gate_inputs(23, 41, 3, target.device, dtype)
    assert_gate_is_right(fk.topk_gate, used, **inputs, k=2, kind=kind, temperature=0.7)


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize(("k", "normalize"), [(1, None), (3, "all"), (4, None)])
@pytest.mark.parametrize("used", [("weights",), ("logits",), ("weights", "logits")], ids="+".join)
def test_noise_mask_and_normalization(target, k, normalize, used):
    assert_gate_is_right(
        fk.topk_gate,
        used,
        x=leaf(3, 7, 16, device=target.device),
        centroids=leaf(4, 16, device=target.device),
        noise=leaf(3, 7, 4, device=target.device),
        token_mask=torch.rand(3, 7, device=target.device) < 0.7,
        k=k,
        normalize=normalize,
    )


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize(
    ("tokens", "width", "experts", "k", "kind"),
    [
        (1, 1, 1, 1, "laplace"),
        (5, 1, 3, 2, "gaussian"),
        (1, 40, 70, 3, "laplace"),
        (5, 20, 18, 2, "laplace_l1"),
        (35, 70, 20, 20, "softmax"),
        (70, 8, 2, 1, "laplace"),
        (2, 1100, 2, 2, "laplace"),
    ],
)
def test_sizes(target, tokens, width, experts, k, kind):
    inputs = gate_inputs(tokens, width, experts, target.device)
    assert_gate_is_right(fk.topk_gate, **inputs, k=k, kind=kind)


@on_targets(TRITON)
@pytest.mark.parametrize(
    ("experts", "kind"),
    [
        (7, "laplace"),
        *[
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(7, "laplace_l1"), (13, "softmax"), (40, "gaussian"), (70, "laplace")]
        ],
    ],
)
def test_the_tiles_of_a_busy_card(target, dtype, experts, kind):
    inputs = gate_inputs(100, 144, experts, target.device, dtype)
    inputs["x"].detach()[70] = 1.02 * inputs["centroids"].detach()[1]  # its part is redone by pairs
    token_mask = torch.arange(100, device=target.device) % 9 > 0
    with busy_card(target.device):
        assert_gate_is_right(
            fk.topk_gate, ("weights",), **inputs, token_mask=token_mask, k=2, kind=kind
        )


@on_targets(TRITON)
@pytest.mark.parametrize(
    ("dtype", "experts"),
    [(torch.float16, 12), pytest.param(torch.bfloat16, 40, marks=pytest.mark.slow)],
)
def test_16_bit_tokens_and_float32_centroids_on_a_busy_card(target, dtype, experts):
    x = gate_inputs(140, 80, experts, target.device, dtype)["x"]
    centroids = gate_inputs(140, 80, experts, target.device)["centroids"]
    with busy_card(target.device):
        assert_gate_is_right(fk.topk_gate, ("weights",), x=x, centroids=centroids, k=2)


@on_targets(TRITON)
@pytest.mark.parametrize(
    ("dtype", "experts", "used"),
    [
        (torch.float32, 70, ("weights", "logits")),
        (torch.bfloat16, 33, ("weights",)),
        (torch.float16, 48, ("logits",)),
    ],
)
def test_dot_products_with_many_experts(target, dtype, experts, used):
    """Their gradients have kernels of their own. Each router's tokens form two parts."""

    def gate(x, stored, **options):
        return fk.topk_gate(x, stored.mT, **options)

    x = leaf(2, 37, 21, device=target.device, dtype=dtype)
    token_mask = torch.rand(2, 37, device=target.device) < 0.8
    x.detach()[~token_mask] = torch.nan
    assert_gate_is_right(
        gate,
        used,
        x=x,
        stored=leaf(2, 21, experts, device=target.device),
        noise=leaf(2, 37, experts, device=target.device),
        token_mask=token_mask,
        **{"k": 3, "kind": "softmax", "temperature": 4, "normalize": "all"},
    )


@on_targets(CPU + OLDER_CPUS)
@each_kind
@pytest.mark.parametrize(
    ("tokens", "width", "experts", "k"),
    [
        (2, 18432, 16, 4),
        (3072, 128, 16, 4),
        (600, 1100, 3, 2),
        (70, 33, 256, 8),
        (3, 5, 4096, 4096),
    ],
)
def test_real_sizes_at_unit_scale(target, kind, tokens, width, experts, k):
    x, centroids = leaf(tokens, width, device="cpu"), leaf(experts, width, device="cpu")
    temperature = 1 if kind == "laplace" else width**0.5
    options = {"k": k, "kind": kind, "temperature": temperature}
    assert_gate_is_right(fk.topk_gate, x=x, centroids=centroids, **options)


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize("frozen", ["x", "centroids"])
@pytest.mark.parametrize(
    ("used", "experts", "kind"),
    [(("weights",), 4, "laplace"), (("logits",), 4, "laplace"), (("weights",), 33, "softmax")],
)
def test_a_frozen_input(target, frozen, used, experts, kind):
    inputs = gate_inputs(40, 19, experts, target.device)
    inputs[frozen].requires_grad_(False)
    assert_gate_is_right(fk.topk_gate, used, **inputs, k=2, kind=kind)


@on_targets(MAIN_TARGETS)
@pytest.mark.parametrize("shared_x", [False, True])
def test_several_routers_with_transposed_centroids_of_another_dtype(target, dtype, shared_x):
    def gate(x, stored, **options):
        return fk.topk_gate(x.expand(2, -1, -1, -1), stored.mT, **options)

    assert_gate_is_right(
        gate,
        x=leaf(1 if shared_x else 2, 2, 5, 35, device=target.device, dtype=dtype),
        stored=leaf(2, 35, 18, device=target.device),
        token_mask=torch.rand(2, 2, 5, device=target.device) < 0.8,
        k=2,
    )


@on_targets(CPU)
def test_transposed_centroids_summed_over_many_tokens(target):
    def gate(x, stored, **options):
        return fk.topk_gate(x, stored.mT, **options)

    x, stored = leaf(2, 700, 300, device="cpu"), leaf(2, 300, 19, device="cpu")
    assert_gate_is_right(gate, x=x, stored=stored, k=2)


@on_targets(MAIN_TARGETS)
def test_one_token_without_a_batch_axis(target):
    x, centroids = leaf(9, device=target.device), leaf(4, 9, device=target.device)
    token_mask = torch.tensor(1, device=target.device)
    assert_gate_is_right(fk.topk_gate, x=x, centroids=centroids, k=2, token_mask=token_mask)


@on_targets(MAIN_TARGETS)
def test_any_shape_and_options(target):
    @settings(max_examples=settings().max_examples // (5 if target.backend == "triton" else 1))
    @given(
        tokens=st.integers(1, 70),
        width=st.integers(2, 80),
        experts=st.integers(2, 35),
        k=st.integers(1, 4),
        kind=st.sampled_from(GATES),
        normalize=st.sampled_from([None, "all"]),
        seed=st.integers(0, 2**16),
    )
    def check(tokens, width, experts, k, kind, normalize, seed):
        torch.manual_seed(seed)
        assert_gate_is_right(
            fk.topk_gate,
            **gate_inputs(tokens, width, experts, target.device),
            token_mask=torch.rand(tokens, device=target.device) < 0.9,
            k=min(k, experts),
            kind=kind,
            normalize=normalize,
        )

    check()


@on_targets(CPU)
def test_a_token_gets_the_same_bits_alone_and_on_any_number_of_threads(target, set_threads):
    inputs = gate_inputs(700, 1100, 9, "cpu")

    def run(threads):
        set_threads(threads)
        gating = fk.topk_gate(**inputs, k=3)
        return *gating, *torch.autograd.grad(gating.weights[:, 0].sum(), list(inputs.values()))

    one, three = run(1), run(3)
    assert all(map(torch.equal, one, three, strict=True))
    alone = fk.topk_gate(inputs["x"][5:6], inputs["centroids"], 3)
    assert all(torch.equal(a, b[5:6]) for a, b in zip(alone, one[:3], strict=True))


@each_kind
@pytest.mark.parametrize("normalize", ["topk", "all"])
def test_the_reference_passes_gradcheck_twice(kind, normalize):
    shapes = (3, 2), (4, 2), (3, 4)
    leaves = [leaf(*shape, device="cpu", dtype=torch.float64) for shape in shapes]
    options = {"kind": kind, "normalize": normalize, "token_mask": torch.tensor([1, 0, 1])}

    def gate(x, centroids, noise):
        return fk.reference.topk_gate(x, centroids, 2, noise=noise, **options)[::2]

    assert torch.autograd.gradcheck(gate, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(gate, leaves, fast_mode=True)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("laplace", -5), ("laplace_l1", -7), ("gaussian", -25), ("softmax", 16)],
)
def test_the_reference_gives_the_defined_logits(kind, expected):
    x, centroids = torch.tensor([[4.0, 6.0]]), torch.tensor([[1.0, 2.0]])
    assert fk.reference.topk_gate(x, centroids, 1, kind=kind, temperature=2).logits == expected / 2
