import math
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import fusemoe_kernels as fk
from fusemoe_kernels.ops.routing.plan import MAX_EXPERTS


def queue_by_hand(indices, experts, capacity, priority, fallback):
    """The contract, one choice at a time: each expert's list of choices."""
    tokens, k = indices.shape
    order = sorted(range(tokens), key=lambda t: 0 if priority is None else -priority[t].item())
    taken, dropped = [[] for _ in range(experts)], [[] for _ in range(tokens)]
    for j in range(k):
        for t in order:
            if (e := indices[t, j].item()) >= 0:
                (taken[e] if len(taken[e]) < capacity else dropped[t]).append(t * k + j)
    for offers in [] if fallback is None else fallback.T.tolist():
        for t in order:
            if dropped[t] and offers[t] >= 0 and len(taken[offers[t]]) < capacity:
                taken[offers[t]].append(dropped[t].pop(0))
    return taken


def random_case(seed, tokens, k, experts, share, ranked, rounds, padded, device="cpu"):
    torch.manual_seed(seed)
    skewed = (torch.rand(tokens, k) ** 2 * (experts + 1)).long()
    capacity = None if share is None else math.ceil(share * tokens * k / experts)
    return (torch.where(skewed == experts, -1, skewed).to(device), experts), {
        "capacity": capacity,
        "priority": torch.randint(5, (tokens,)).float().to(device) if ranked else None,
        "fallback": None
        if rounds is None
        else torch.randint(-1, experts, (tokens, rounds)).to(device),
        "padded": padded and capacity is not None,
    }


def cases(max_tokens):
    return st.tuples(
        st.integers(0, 99),
        st.integers(0, max_tokens),
        st.integers(1, 4),
        st.integers(1, 70),
        st.sampled_from([None, 0, 0.5, 1, 3]),
        st.booleans(),
        st.none() | st.integers(0, 3),
        st.booleans(),
    )


@given(cases(40))
def test_the_reference_queues_as_the_contract_says(case):
    (indices, experts), options = random_case(*case)
    plan = fk.reference.route(indices, experts, **options)
    capacity = math.inf if options["capacity"] is None else options["capacity"]
    taken = queue_by_hand(indices, experts, capacity, options["priority"], options["fallback"])

    places = experts * capacity
    choices = [-1] * (places if options["padded"] else min(indices.numel(), places))
    slots, ended, offsets = [-1] * indices.numel(), [-1] * indices.numel(), [0]
    for e, own in enumerate(taken):
        for row, choice in enumerate(own, offsets[-1]):
            choices[row], slots[choice], ended[choice] = choice, row, e
        offsets.append(offsets[-1] + (capacity if options["padded"] else len(own)))
    expected = [slots, ended, [len(own) for own in taken], offsets, choices]
    assert [field.flatten().tolist() for field in plan] == expected


@given(case=cases(1500))
@example(case=(0, 4096, 4, 16, 1, False, None, False))  # the longest queue of one launch
@example(case=(0, 9001, 3, 5, 0.7, True, 2, True))
@example(case=(0, 90_001, 3, 3, 0.9, False, None, False))  # several chunks for each block
@example(case=(0, 1100, 2, MAX_EXPERTS, 2, False, 1, False))
@example(case=(0, 0, 2, 3, 1, True, 1, True))
def test_the_kernels_equal_the_reference(device, case):
    arguments, options = random_case(*case, device)
    expected = fk.reference.route(*arguments, **options)
    for name, found in fk.route(*arguments, **options)._asdict().items():
        assert torch.equal(found, getattr(expected, name)), name


@pytest.mark.parametrize(
    ("capacity", "slots"), [(0, [-1] * 5), (2, [0, 1, -1, -1, -1]), (9, [0, 1, 2, 3, 4])]
)
def test_capacity_at_its_edges(device, capacity, slots):
    plan = fk.route(torch.zeros(5, 1, dtype=torch.int32, device=device), 2, capacity=capacity)
    assert plan.slots.flatten().tolist() == slots


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("index", [-2, 4, 2**40])
def test_an_index_out_of_range_is_named(backend, index):
    good, bad = torch.tensor([[0], [1]]), torch.tensor([[0], [index]])
    with fk.use_backend(backend):
        with pytest.raises(ValueError, match=f"indices .* 4, got {index}"):
            fk.route(bad, 4)
        with pytest.raises(ValueError, match=f"fallback .* 4, got {index}"):
            fk.route(good, 4, capacity=2, fallback=bad)


def test_an_index_out_of_range_trips_the_cuda_assertion():
    script = (
        "import pytest, torch, fusemoe_kernels as fk\n"
        "from tests.support.emulated_cuda import emulate_cuda\n"
        "gpu = torch.cuda.is_available() or not emulate_cuda(pytest.MonkeyPatch())\n"
        "fk.route(torch.tensor([[0], [4]], device='cuda' if gpu else 'cpu'), 4).slots.cpu()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0
    assert "Assertion" in done.stderr
    assert "indices must be -1 or an expert below num_experts" in done.stderr


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "indices must have dtype", {"indices": torch.zeros(3, 2)}),
        (ValueError, r"indices must have shape \[T, k\], got \[3\]", {"indices": torch.arange(3)}),
        (ValueError, "indices must be at most", {"indices": torch.tensor(0).expand(2**30, 2)}),
        (ValueError, "num_experts must be at least 1", {"num_experts": 0}),
        (ValueError, "num_experts must be at most 4096", {"num_experts": 4097}),
        (ValueError, "capacity must be at least 0", {"capacity": -1}),
        (TypeError, "capacity must be an int, got float", {"capacity": 1.25}),
        (ValueError, "padded=True needs a capacity", {"padded": True}),
        (ValueError, "priority and indices .* got 4 and 3", {"priority": torch.zeros(4)}),
        (ValueError, "fallback and indices", {"fallback": torch.zeros(2, 1, dtype=torch.int64)}),
        (ValueError, "priority and indices .* device", {"priority": torch.zeros(3, device="meta")}),
    ],
)
def test_bad_arguments(error, message, changes):
    with pytest.raises(error, match=message):
        fk.route(**{"indices": torch.zeros(3, 2, dtype=torch.int64), "num_experts": 4} | changes)


@given(st.integers(0, 10**9), st.integers(1, 256), st.integers(1, 8), st.integers(0, 4000))
@example(100, 11, 1, 1100)  # 1.1 * 100 / 11 is a little over 10 in floats
def test_capacity_is_free_of_float_error(tokens, experts, k, thousandths):
    expected = math.ceil(Fraction(thousandths, 1000) * tokens * k / experts)
    assert fk.expert_capacity(tokens, experts, k, thousandths / 1000) == expected


def test_capacity_reads_thirds_and_tiny_factors():
    assert fk.expert_capacity(9, 1, 1, 5 / 3) == 15
    assert fk.expert_capacity(9, 1, 1, 1e-12) == 1
    assert fk.expert_capacity(9, 3, 1, 2) == 6
