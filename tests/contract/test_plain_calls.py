"""Eager calls skip repeated checks and torch's dispatcher. Neither may change what happens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune

import fusemoe_kernels as fk
from fusemoe_kernels.runtime import allocation, plain
from tests.contract.subjects import OPERATIONS, assert_same_bits, on_subjects, step


class Subclass(torch.Tensor):
    pass


@on_subjects(OPERATIONS, interpreted=False)
def test_the_profiler_sees_the_operators_and_the_bits_stay(subject, target, launches):
    module, arguments = subject.make(device=target.device)
    expected = step(module, arguments)
    with torch.autograd.profiler.profile() as profile:
        assert_same_bits(step(module, arguments), expected)
    seen = {event.name for event in profile.function_events}
    assert {f"fusemoe_kernels::{name}" for name, _ in launches} <= seen


@on_subjects(OPERATIONS, interpreted=False)
def test_remembered_layouts_give_the_same_tensors(subject, target):
    module, arguments = subject.make(device=target.device)
    expected = step(module, arguments)
    torch._C._set_deterministic_algorithms(False)  # in which nothing is remembered
    for _ in range(2):
        assert_same_bits(step(module, arguments), expected)


def test_a_layout_is_remembered_only_for_like_arguments():
    calls = []

    def allocate(backend, x, rows):
        calls.append(rows)
        return [torch.empty_like(x), x.new_empty(rows, 2, dtype=torch.int64).T]

    quickly, x = allocation.quick_allocator(allocate), torch.zeros(3, 3)
    torch._C._set_deterministic_algorithms(False)
    for arguments in [(x, 1), (x, 0), (x.T, 1), (x.half(), 1), (x[1:], 1)] * 2:
        expected = allocate("native", *arguments)
        for found, own in zip(quickly(arguments), expected, strict=True):
            assert (found.shape, found.stride(), found.dtype) == (
                own.shape,
                own.stride(),
                own.dtype,
            )
    assert len(calls) == 10 + 5
    torch._C._set_deterministic_algorithms(True)
    assert quickly((x, 1))[0].isnan().all()


def test_members_are_what_attribute_access_gives():
    class Doubled(torch.nn.Linear):
        weight = property(lambda self: 2 * self.__getattr__("weight"))

    pruned, doubled = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False)
    prune.l1_unstructured(pruned, "weight", 2)
    doubled.__class__ = Doubled
    for layer in (pruned, doubled):
        found = plain.members(layer, "weight", "bias")
        assert torch.equal(found[0], layer.weight) and found[1] is layer.bias
    with pytest.raises(AttributeError, match="'Linear' object has no attribute 'wieght'"):
        plain.members(pruned, "bias", "wieght")


def test_plain_arguments_take_the_shortcut():
    x = torch.nn.Parameter(torch.zeros(3, 4))
    assert plain.needs_no_dispatcher((x, None, [x.detach()], 2), 0b111)
    assert plain.needs_no_dispatcher((x.T,), 0) and not plain.needs_no_dispatcher(([x.T],), 1)
    with torch.inference_mode():
        assert plain.needs_no_dispatcher((torch.zeros(0),), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: x.as_subclass(Subclass),
        lambda x: torch.cat([x, x])[3:],
    ],
    ids=["negated lazily", "lazy zeros", "subclass", "offset"],
)
def test_tensors_whose_memory_is_not_simply_their_values(make, launches):
    x, centroids = make(torch.randn(3, 8)), torch.randn(4, 8)
    expected = fk.topk_gate(torch.zeros(3, 8).add_(x), centroids, 2)
    assert_same_bits(list(fk.topk_gate(x, centroids, 2)), list(expected))
    assert len(launches) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"k": 2.0},
        {"k": True},
        {"k": 5},
        {"k": 2**64 + 1},
        {"kind": "laplacf"},
        {"temperature": -1.0},
        {"x": torch.zeros(3, 9)},
        {"x": torch.zeros(3, 8, dtype=torch.int32)},
        {"x": torch.zeros(3, 8).to_sparse()},
        {"x": torch.zeros(3, 8, device="meta")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_good_call_does_not_vouch_for_a_bad_one(change):
    good = {"x": torch.zeros(3, 8), "centroids": torch.zeros(4, 8), "k": 1, "kind": "laplace"}
    for _ in range(2):
        fk.topk_gate(**good)
        with pytest.raises((TypeError, ValueError), match=next(iter(change))):
            fk.topk_gate(**good | change)


def test_autocast_does_not_vouch_for_mixed_dtypes():
    plan = fk.route(torch.zeros(3, 1, dtype=torch.int64), 2)
    arguments = torch.zeros(3, 4).bfloat16(), torch.zeros(2, 5, 4), None, plan
    with torch.autocast("cpu", torch.bfloat16):
        fk.grouped_linear(*arguments)
    with pytest.raises(TypeError, match="weight and rows must have the same dtype"):
        fk.grouped_linear(*arguments)


SCALARS = st.sampled_from([None, False, True, 0, 1, 0.0, 1.0, "", "a", "aa"])
TENSORS = st.builds(
    torch.zeros,
    st.lists(st.integers(0, 2), max_size=2),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.int16]),
)


@given(st.lists(st.recursive(SCALARS | TENSORS, lambda x: st.lists(x).map(tuple), max_leaves=4)))
def test_signatures_are_equal_only_for_like_arguments(arguments):
    texts = [repr(argument) for argument in arguments]  # a tensor's shows its shape and dtype
    signatures = [plain.signature((argument,)) for argument in arguments]
    assert None not in signatures
    assert len(set(texts)) == len(set(signatures)) == len(set(zip(texts, signatures, strict=True)))


def test_the_signatures_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(plain, "MOST_SIGNATURES", 3)
    checked = []
    check = plain.once_per_signature(checked.append)
    for argument in (0, 1, 0, 2, 3, 0):
        check(argument)
    assert checked == [0, 1, 2, 3, 0]
