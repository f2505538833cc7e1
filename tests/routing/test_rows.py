"""dispatch, combine and combine_log_mixture."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import fusemoe_kernels as fk
from tests.support.compare import assert_matches_reference
from tests.support.targets import OLDER_CPUS, on_targets

COMBINES = [fk.combine, fk.combine_log_mixture]


def random_plan(tokens, k, capacity=None, padded=False, device="cpu"):
    indices = torch.randint(-1, 3, (tokens, k), device=device)  # expert 3 is idle
    return fk.reference.route(indices, 4, capacity=capacity, padded=padded and capacity is not None)


def randn(*shape, dtype=torch.float32, device="cpu", offset=0):
    flat = torch.randn(torch.Size(shape).numel() + offset, device=device).to(dtype)
    return flat[offset:].view(shape).requires_grad_()


def check_all_three(plan, width, dtype, offset=0):
    device, (tokens, k) = plan.slots.device, plan.slots.shape
    x = randn(tokens, width, dtype=dtype, device=device, offset=offset)
    y = randn(plan.num_rows, width, dtype=dtype, device=device, offset=offset)
    weights = (0.1 + torch.rand(tokens, k, device=device)).requires_grad_()
    assert_matches_reference(fk.dispatch, x=x, plan=plan)
    for combine in COMBINES if width != 1 else COMBINES[:1]:
        assert_matches_reference(combine, y=y, weights=weights, plan=plan)


@given(
    tokens=st.integers(0, 40),
    k=st.integers(1, 6),
    width=st.sampled_from([0, 1, 3, 8, 37, 64, 136]),
    capacity=st.none() | st.integers(0, 30),
    padded=st.booleans(),
    offset=st.sampled_from([0, 1]),
)
@example(tokens=3, k=2, width=2056, capacity=3, padded=True, offset=0)  # teams of several warps
@example(tokens=2, k=4, width=18432, capacity=None, padded=False, offset=0)
@example(tokens=1, k=1, width=8, capacity=200, padded=True, offset=0)
def test_outputs_and_gradients(device, dtype, tokens, k, width, capacity, padded, offset):
    torch.manual_seed(tokens)
    check_all_three(random_plan(tokens, k, capacity, padded, device), width, dtype, offset)


@on_targets(OLDER_CPUS)
def test_each_instruction_set(target, dtype):
    check_all_three(random_plan(900, 3, capacity=500), 77, dtype)


@pytest.mark.parametrize("combine", COMBINES)
def test_unused_rows_and_dropped_weights_are_never_read(device, combine):
    plan = random_plan(20, 2, capacity=8, padded=True, device=device)
    y = torch.where(plan.choices[:, None] < 0, torch.nan, torch.randn(32, 5, device=device))
    weights = torch.where(plan.slots < 0, torch.nan, torch.rand(20, 2, device=device))
    inputs = {"y": y.requires_grad_(), "weights": weights.requires_grad_(), "plan": plan}
    assert_matches_reference(combine, **inputs)
    out = combine(**inputs)
    assert out.isfinite().all()
    assert out[(plan.slots < 0).all(1)].count_nonzero() == 0


def test_dispatch_then_combine_scales_by_the_kept_weights(device):
    plan = random_plan(30, 3, capacity=9, device=device)
    x, weights = torch.randn(30, 7, device=device), torch.rand(30, 3, device=device)
    expected = x * (weights * (plan.slots >= 0)).sum(1, keepdim=True)
    torch.testing.assert_close(fk.combine(fk.dispatch(x, plan), weights, plan), expected)


def test_a_tiny_mixture_stays_exact(device):
    plan = fk.route(torch.tensor([[0, 1]], device=device), 2)
    y = torch.tensor([[0.0, -300.0], [5.0, -295.0]], device=device, requires_grad=True)
    weights = torch.tensor([[0.25, 0.75]], device=device, requires_grad=True)
    out = fk.combine_log_mixture(y, weights, plan)
    torch.testing.assert_close(out.cpu(), torch.tensor([[0.0, -300.0]]))
    assert_matches_reference(fk.combine_log_mixture, y=y, weights=weights, plan=plan)


@pytest.mark.parametrize("spread", [4, 12, 60])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_mixtures_large_and_small_in_one_row(device, spread, scale):
    plan = random_plan(30, 3, device=device)
    y = (spread * randn(plan.num_rows, 70, device=device)).detach().requires_grad_()
    weights = (scale * (0.1 + torch.rand(30, 3, device=device))).requires_grad_()
    assert_matches_reference(fk.combine_log_mixture, y=y, weights=weights, plan=plan)


def test_a_weight_of_zero_counts_as_dropped_in_the_log_mixture(device):
    plan = fk.route(torch.tensor([[0, 1], [0, 1]], device=device), 2)
    y = randn(4, 6, device=device)
    weights = torch.tensor([[1.0, 0.0], [0.0, 0.0]], device=device, requires_grad=True)
    expected = torch.stack([y[0].log_softmax(0), torch.zeros_like(y[0])])
    torch.testing.assert_close(fk.combine_log_mixture(y, weights, plan), expected)
    assert_matches_reference(fk.combine_log_mixture, y=y, weights=weights, plan=plan)


def test_float16_sums_do_not_overflow_on_the_way(device):
    plan = fk.route(torch.tensor([[0, 1, 2, 3]], device=device), 4)
    y = torch.tensor([[30000.0]] * 3 + [[-60000.0]], dtype=torch.float16, device=device)
    assert fk.combine(y, torch.ones(1, 4, device=device), plan).item() == 30000


def test_the_references_pass_gradcheck():
    plan = random_plan(5, 2, capacity=2)
    x, y = randn(5, 3, dtype=torch.float64), randn(8, 3, dtype=torch.float64)
    weights = (0.1 + torch.rand(5, 2, dtype=torch.float64)).requires_grad_()

    def all_three(x, y, weights):
        combines = (fk.reference.combine, fk.reference.combine_log_mixture)
        return fk.reference.dispatch(x, plan), *(f(y, weights, plan) for f in combines)

    assert torch.autograd.gradcheck(all_three, (x, y, weights))
    assert torch.autograd.gradgradcheck(all_three, (x, y, weights))


def test_bad_arguments():
    plan = random_plan(5, 2)
    with pytest.raises(ValueError, match=r"x and plan .* tokens, got 4 and 5"):
        fk.dispatch(torch.zeros(4, 3), plan)
    with pytest.raises(TypeError, match="plan must be the RoutingPlan"):
        fk.dispatch(torch.zeros(5, 3), plan.slots)
    for combine in COMBINES:
        with pytest.raises(ValueError, match=r"y and plan .* rows, got 9 and 10"):
            combine(torch.zeros(9, 3), torch.zeros(5, 2), plan)
        with pytest.raises(ValueError, match=r"weights and plan.slots .* \[5, 3\] and \[5, 2\]"):
            combine(torch.zeros(10, 3), torch.zeros(5, 3), plan)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    tokens, width = 524_289, 4096
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    plan = fk.route(torch.zeros(tokens, 1, dtype=torch.int64, device="cuda"), 1)
    x = torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    out = fk.combine(fk.dispatch(x, plan), torch.full((tokens, 1), 2.0, device="cuda"), plan)
    (grad,) = torch.autograd.grad(out, x, x.detach())
    assert torch.equal(out[-1], 2 * x[-1])
    assert torch.equal(grad[-1], 2 * x[-1])
