"""Weights and biases given as the experts' own tensors, and not as a stack."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from tests.experts.cases import (
    PARAMETERS,
    assert_same_bits,
    ffn_inputs,
    linear_inputs,
    plan_with_counts,
    random_plan,
    results,
)
from tests.support.targets import CPU, OLDER_CPUS, REFERENCE, TRITON, on_targets

STACKS = (*PARAMETERS, "weight", "bias")


def moved_by(tensor, elements):
    """A leaf with memory of its own, which starts this far from an aligned address."""
    memory = tensor.new_full((tensor.numel() + elements,), torch.nan)
    return memory[elements:].view(tensor.shape).copy_(tensor.detach()).requires_grad_()


def apart(inputs, names=STACKS, shift=0):
    return {
        name: [moved_by(own, shift * (e % 2)) for e, own in enumerate(x)]
        if name in names and x is not None
        else x
        for name, x in inputs.items()
    }


def results_apart(function, inputs):
    """As `results`, with each list's gradients stacked."""
    lists = {name: x for name, x in inputs.items() if isinstance(x, list)}
    flat = {f"{name} {e}": own for name, x in lists.items() for e, own in enumerate(x)}
    found = results(lambda **_: function(**inputs), inputs | flat)
    for name, x in lists.items():
        found[name] = torch.stack([found.pop(f"{name} {e}") for e in range(len(x))])
    return found


@on_targets(REFERENCE + CPU + TRITON)
@pytest.mark.parametrize(
    "width, hidden, dtype, activation, shift",
    [(16, 32, torch.bfloat16, "gelu", 0), (272, 8, torch.float32, "swiglu", 1)],
    ids=["narrow", "general and misaligned"],
)
def test_expert_ffn_gives_the_stacks_bits(target, width, hidden, dtype, activation, shift):
    plan = plan_with_counts(target.device, [5, 0, 3])
    inputs = ffn_inputs(plan, width, hidden, 16, dtype, activation) | {"dropout_p": 0.2}
    found = results_apart(fk.expert_ffn, apart(inputs, shift=shift))
    assert_same_bits(found, results(fk.expert_ffn, inputs))
    assert not found["w1"][1].any() and found["w1"][2].any()


@on_targets(REFERENCE + CPU + TRITON)
@pytest.mark.parametrize("counts", [[4], [0, 2, 7]], ids=str)
def test_grouped_linear_gives_the_stacks_bits(target, counts):
    inputs = linear_inputs(plan_with_counts(target.device, counts), 8, 5)
    found = results_apart(fk.grouped_linear, apart(inputs))
    assert_same_bits(found, results(fk.grouped_linear, inputs))


@given(
    sizes=st.tuples(st.integers(0, 40), st.integers(0, 40), st.integers(0, 40)),
    tokens=st.integers(0, 30),
    experts=st.integers(1, 6),
    names=st.sets(st.sampled_from(PARAMETERS)),
    bias=st.booleans(),
)
def test_any_mixture_of_lists_and_stacks(sizes, tokens, experts, names, bias):
    torch.manual_seed(0)
    inputs = ffn_inputs(random_plan("cpu", tokens, experts, 1), *sizes, bias=bias)
    found = results_apart(fk.expert_ffn, apart(inputs, names, shift=3))
    assert_same_bits(found, results(fk.expert_ffn, inputs))


@on_targets(TRITON)
def test_a_table_of_several_launches_and_weights_cast_beforehand(target, monkeypatch):
    monkeypatch.setattr("fusemoe_kernels.ops.experts.gpu.tables.MOST_ADDRESSES", 2)
    monkeypatch.setattr("fusemoe_kernels.ops.experts.gpu.launchers.is_large", lambda *_: True)
    inputs = linear_inputs(plan_with_counts(target.device, [2, 1, 3]), 8, 8)
    with torch.no_grad(), torch.autocast(target.device, torch.bfloat16):
        assert_same_bits(fk.grouped_linear(**apart(inputs)), fk.grouped_linear(**inputs))


@on_targets(CPU[-1:] + TRITON)
def test_tensors_are_read_where_they_lie_now(target):
    inputs = apart(linear_inputs(plan_with_counts(target.device, [2, 2]), 8, 8, bias=False))
    out = fk.grouped_linear(**inputs)
    expected = torch.autograd.grad(out.sum(), inputs["rows"], retain_graph=True)
    for weight in inputs["weight"]:  # as FSDP frees and gathers them between the two passes
        values, memory = weight.detach().clone(), weight.untyped_storage()
        weight.data.fill_(torch.nan)
        memory.resize_(2 * memory.nbytes())
        weight.data.copy_(values)
    assert_same_bits(torch.autograd.grad(out.sum(), inputs["rows"]), expected)


@pytest.mark.gpu
def test_a_cuda_graph_captures_the_first_call_on_new_tensors():
    stacked = ffn_inputs(random_plan("cuda", 64, 4, 2), 32, 64, 32)
    with torch.no_grad():
        fk.expert_ffn(**apart(stacked))  # which compiles
        inputs, graph = apart(stacked), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = fk.expert_ffn(**inputs)
        for weight in (stacked["w1"], *inputs["w1"]):
            weight.neg_()
        graph.replay()
        assert_same_bits(out, fk.expert_ffn(**stacked))


def test_strided_frozen_and_repeated_tensors():
    stacked = linear_inputs(plan_with_counts("cpu", [2, 3, 4]), 8, 5, bias=False)
    shared, frozen = stacked["weight"][0].detach().T.contiguous().T, torch.randn(5, 8)
    inputs = stacked | {"weight": (shared.requires_grad_(), frozen, shared)}
    found, expected = (
        results(lambda f=function, **_: f(**inputs), {"rows": inputs["rows"], "shared": shared})
        for function in (fk.grouped_linear, fk.reference.grouped_linear)
    )
    assert all(relative_error(found[k], expected[k]) < TOLERANCES[torch.float32] for k in expected)


@pytest.fixture(params=["together", "deferred"])
def layer(request, monkeypatch):
    """Inputs of grouped_linear in which expert 1 is idle, for each way to make the gradients."""
    if request.param == "deferred":
        monkeypatch.setattr("fusemoe_kernels.ops.experts.autograd.LARGE_WEIGHT", 1)
    return apart(linear_inputs(plan_with_counts("cpu", [2, 0, 3]), 8, 5))


def test_an_idle_experts_zeros_are_not_added_again(layer):
    fk.grouped_linear(**layer).relu_().sum().backward()
    once = [weight.grad.clone() for weight in layer["weight"]]
    idle = layer["weight"][1]
    assert once[0].any() and not once[1].any()
    idle.grad = torch.zeros(5, 8)
    fk.grouped_linear(**layer).relu_().sum().backward()
    torch.testing.assert_close([x.grad for x in layer["weight"]], [2 * grad for grad in once])
    assert idle.grad._version == 0


def test_whoever_asks_for_an_idle_experts_gradient_gets_zeros(layer):
    idle, seen = layer["weight"][1], []
    for weight in layer["weight"]:
        weight.grad = torch.ones(5, 8)
    seen += torch.autograd.grad(fk.grouped_linear(**layer).sum(), idle)
    with idle.register_hook(seen.append):
        fk.grouped_linear(**layer).sum().backward()
    with idle.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad - 1)):
        fk.grouped_linear(**layer).sum().backward()
    assert_same_bits(seen, [torch.zeros(5, 8)] * 3)


def test_checkpointing_and_a_weight_changed_before_the_backward_pass(layer):
    expected = results_apart(fk.grouped_linear, layer)
    found = results_apart(
        lambda **given: checkpoint(fk.grouped_linear, **given, use_reentrant=False), layer
    )
    assert_same_bits(found, expected)
    out = fk.grouped_linear(**layer)
    layer["weight"][2].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.fixture
def deferring(monkeypatch):
    monkeypatch.setattr("fusemoe_kernels.ops.experts.autograd.LARGE_WEIGHT", 1)


@on_targets(CPU + OLDER_CPUS)
@pytest.mark.parametrize(
    "counts, width, out", [([1, 0, 3], 2100, 100), ([600, 20], 37, 5)], ids=str
)
def test_gradients_accumulate_in_one_pass(target, deferring, launches, dtype, counts, width, out):
    stacked = linear_inputs(plan_with_counts("cpu", counts), width, out, dtype)
    inputs, before = apart(stacked), torch.randn_like(stacked["weight"])
    for weight, grad in zip(inputs["weight"], before, strict=True):
        weight.grad = grad.clone()
    grad = torch.randn(sum(counts), out, dtype=dtype)
    fk.grouped_linear(**inputs).backward(grad)
    exact = {k: x.double() if k != "plan" else x for k, x in stacked.items()}
    expected = results(fk.reference.grouped_linear, exact, grad.double())
    found = torch.stack([weight.grad for weight in inputs["weight"]])
    assert relative_error(found, before + expected["weight"]) < TOLERANCES[dtype]
    assert relative_error(inputs["rows"].grad, expected["rows"]) < TOLERANCES[dtype]
    assert [name for name, _ in launches].count("add_weight_gradient") == 2


def used_twice(weight, out):
    return out.sum() + weight.square().sum()


def negated_on_its_way(weight, out):
    adder = torch.autograd.graph.get_gradient_edge(weight).node
    adder.register_prehook(lambda grads: (grads[0].neg_(),))
    return out.sum()


def cleared_meanwhile(weight, out):
    adder = torch.autograd.graph.get_gradient_edge(weight).node
    adder.register_prehook(lambda _: setattr(weight, "grad", None))
    return out.sum()


def strided_total(weight, out):
    weight.grad = weight.grad.T.contiguous().T
    return out.sum()


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("loss", [used_twice, negated_on_its_way, cleared_meanwhile, strided_total])
def test_a_deferred_gradient_serves_as_a_computed_one(deferring, launches, loss):
    stacked, totals = linear_inputs(plan_with_counts("cpu", [2, 3]), 8, 5), []
    for function in (fk.grouped_linear, fk.reference.grouped_linear):
        inputs = apart(stacked)
        for weight in inputs["weight"]:
            weight.grad = torch.ones(5, 8)
        loss(inputs["weight"][0], function(**inputs)).backward()
        assert all(type(weight.grad) is torch.Tensor for weight in inputs["weight"])
        totals.append(torch.stack([weight.grad for weight in inputs["weight"]]))
    assert relative_error(*totals) < TOLERANCES[torch.float32]
    assert ("add_weight_gradient", "native") in launches


@pytest.mark.parametrize(
    "weight, error, message",
    [
        ([], ValueError, r"weight must hold a tensor of shape \[out, in\] for each expert"),
        ([torch.ones(6, 4)] * 2, ValueError, "weight and plan .* experts, got 2 and 3"),
        ([torch.ones(3, 6, 4)], ValueError, r"weight\[0\] must have shape \[out, in\]"),
        ([torch.ones(6, 4), None, None], TypeError, r"weight\[1\] must be a tensor"),
        ([torch.ones(6, n) for n in (4, 4, 5)], ValueError, r"weight\[2\] and weight\[0\] .*shape"),
        ([torch.ones(6, 4), torch.ones(6, 4).half()], TypeError, r"weight\[1\] and .* dtype"),
        ([torch.ones(6, 4), torch.ones(6, 4, device="meta")], ValueError, "meta and cpu"),
    ],
)
def test_bad_lists(weight, error, message):
    with pytest.raises(error, match=message):
        fk.grouped_linear(**linear_inputs(random_plan("cpu", 5, 3, 2), 4, 6) | {"weight": weight})
