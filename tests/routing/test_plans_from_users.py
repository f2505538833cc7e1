"""A plan that `route` did not make, or that was edited since, is checked before it is followed."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusemoe_kernels as fk
from fusemoe_kernels.ops.routing import trust

TOKENS, K, EXPERTS, WIDTH = 6, 2, 3, 4


def new_plan(**options):
    return fk.route(torch.rand(TOKENS, EXPERTS).argsort()[:, :K], EXPERTS, **options)


def tokens():
    return torch.randn(TOKENS, WIDTH), torch.rand(TOKENS, K)


def rows(plan):
    return torch.randn(plan.num_rows, WIDTH)


def ffn(plan):
    weight = torch.randn(EXPERTS, WIDTH, WIDTH)
    return fk.expert_ffn(*tokens(), plan, weight, None, weight, None)


MOVES = {
    "dispatch": lambda plan: fk.dispatch(tokens()[0], plan),
    "combine": lambda plan: fk.combine(rows(plan), tokens()[1], plan),
    "log_mixture": lambda plan: fk.combine_log_mixture(rows(plan), tokens()[1], plan),
}
BY_EXPERT = {
    "ffn": ffn,
    "linear": lambda plan: fk.grouped_linear(
        rows(plan), torch.randn(EXPERTS, 2, WIDTH), None, plan
    ),
    "list": lambda plan: fk.nn.ExpertList([torch.nn.Identity()] * EXPERTS)(*tokens(), plan),
}
USES = MOVES | BY_EXPERT


@pytest.mark.parametrize("use", USES)
def test_fields_of_the_wrong_type_or_shape(use):
    plan = new_plan()
    USES[use](plan)
    for name, field in plan._asdict().items():
        with pytest.raises(TypeError, match=rf"plan.{name} must have dtype torch.int64"):
            USES[use](plan._replace(**{name: field.int()}))
        with pytest.raises(ValueError, match=rf"plan.{name} must have shape"):
            USES[use](plan._replace(**{name: field[..., None]}))
    with pytest.raises(ValueError, match=r"plan\.offsets and plan\.counts"):
        USES[use](plan._replace(offsets=plan.offsets[:-1]))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_edits_in_place_and_in_copies(use, mode):
    for slot in (-1, -2, 2**40, "repeated"):
        with mode():
            plan = new_plan()
            twin = copy.deepcopy(plan)
            for own in (plan, twin):
                USES[use](own)
                own.slots[0] = own.slots[1] if slot == "repeated" else slot
                with pytest.raises(ValueError, match=r"plan\.slots .* call fk\.route again"):
                    USES[use](own)


@given(
    use=st.sampled_from(list(BY_EXPERT)),
    options=st.sampled_from([{}, {"capacity": 3}, {"capacity": 5, "padded": True}]),
    field=st.sampled_from(["slots", "indices", "counts", "choices"]),
    place=st.integers(0, 20),
    change=st.sampled_from([-2, -1, 1, 2**62]),
)
def test_any_one_changed_number_is_refused(use, options, field, place, change):
    plan = new_plan(**options)
    changed = getattr(plan, field).clone()
    USES[use](plan._replace(**{field: changed}))
    changed.view(-1)[place % changed.numel()] += change
    with pytest.raises(ValueError, match=r"as they do from fk\.route"):
        USES[use](plan._replace(**{field: changed}))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_fresh_plan_is_not_checked_and_leaves_nothing_behind(mode):
    before = set(trust._trusted)
    with mock.patch.object(trust, "_rules", side_effect=AssertionError), mode():
        for use in USES.values():
            use(new_plan())
    assert set(trust._trusted) <= before


@pytest.mark.parametrize("combine", [fk.combine, fk.combine_log_mixture])
def test_a_write_that_torch_does_not_count_leaves_no_row_unwritten(device, combine):
    plan = fk.route(torch.zeros(TOKENS, 1, dtype=torch.int64, device=device), 1)
    plan.slots.data[:3] = -1
    y = torch.randn(TOKENS, WIDTH, device=device, requires_grad=True)
    combine(y, torch.ones(TOKENS, 1, device=device), plan).square().sum().backward()
    for written in (y.grad, fk.dispatch(y, plan)):
        assert not written[:3].any() and written[3:].all()


@given(
    use=st.sampled_from([*MOVES, "ffn", "linear"]),
    field=st.sampled_from(["slots", "counts", "offsets", "choices"]),
    place=st.integers(0, 20),
    value=st.sampled_from([-(2**63), -1, 0, 1, 4, 14, 15, 2**31, 2**63 - 1]),
)
def test_no_uncounted_write_leads_to_memory_never_written(use, field, place, value):
    plan = new_plan(capacity=5, padded=True)
    numbers = getattr(plan, field).numpy().reshape(-1)
    numbers[place % len(numbers)] = value
    with contextlib.suppress(ValueError):  # refusing is as good
        assert USES[use](plan).isfinite().all()  # fresh memory holds NaN in these tests


def test_a_packed_plan_is_not_taken_for_a_padded_one():
    plan = fk.route(torch.tensor([[0, 2]] * TOKENS), EXPERTS, capacity=2)
    with pytest.raises(ValueError, match="padded=True"):
        fk.nn.ExpertList([torch.nn.Identity()] * EXPERTS)(*tokens(), plan, capacity=2)


def test_a_compiled_graph_checks_all_plans_but_its_own():
    from torch._dynamo.backends.common import aot_autograd

    checks = []

    def record(graph, _):
        checks.append("assert_async" in graph.code)
        return graph

    def edited(x, plan):
        plan = fk.route(plan.indices, EXPERTS)
        plan.slots[0] = -1
        return fk.dispatch(x, plan)

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=record))

    x, plan = tokens()[0], new_plan()
    own = compiled(lambda x, plan: fk.dispatch(x, fk.route(plan.indices, EXPERTS)))
    assert torch.equal(own(x, plan), fk.dispatch(x, plan))
    plan.slots[0] = -1
    for function in (edited, fk.dispatch):
        with pytest.raises(RuntimeError, match=r"plan\.slots"):
            compiled(function)(x, plan)
    assert checks == [False, True, True]
