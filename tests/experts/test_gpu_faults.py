"""Faults that only a real GPU can show."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from tests.experts.cases import assert_same_bits, ffn_inputs, linear_inputs, random_plan, results
from tests.support.compare import assert_matches_reference
from tests.support.targets import Target, on_targets

pytestmark = [pytest.mark.gpu, on_targets([Target("triton", "cuda")])]

# tokens, width, hidden
REGIMES = pytest.mark.parametrize(
    "sizes",
    [(3072, 128, 512), (3072, 256, 512), (3072, 512, 384), (8, 6144, 256)],
    ids=["narrow", "widest narrow", "general", "few rows"],
)


def regime_inputs(sizes, dtype=torch.bfloat16, device="cuda"):
    tokens, width, hidden = sizes
    return ffn_inputs(random_plan(device, tokens, 16, 4), width, hidden, width, dtype)


def need_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@REGIMES
def test_each_dtype_meets_its_tolerance_so_no_tf32_is_hidden(target, sizes, dtype):
    assert_matches_reference(fk.expert_ffn, **regime_inputs(sizes, dtype), dropout_p=0.1)


@REGIMES
def test_twenty_repeats_give_the_same_bits(target, sizes):
    inputs = regime_inputs(sizes)
    first = results(fk.expert_ffn, inputs)
    for _ in range(20):
        assert_same_bits(results(fk.expert_ffn, inputs), first)


@REGIMES
def test_a_graph_captured_on_a_side_stream_replays_on_new_data_and_routes(target, sizes):
    inputs, fresh = regime_inputs(sizes), regime_inputs(sizes)
    grad = torch.randn_like(inputs["x"])
    leaves = {name: x for name, x in inputs.items() if torch.is_tensor(x)}

    def step():
        out = fk.expert_ffn(**inputs)
        grads = torch.autograd.grad(out, list(leaves.values()), grad)
        return {"output": out.detach(), **dict(zip(leaves, grads, strict=True))}

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_side = step()
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    assert_same_bits(on_side, step())

    for name, x in leaves.items():
        x.detach().copy_(fresh[name].detach())
    for field, new in zip(inputs["plan"], fresh["plan"], strict=True):
        field.copy_(new)
    graph.replay()
    assert_same_bits(replayed, results(fk.expert_ffn, fresh, grad))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@REGIMES
def test_a_device_that_is_not_current(target, sizes):
    with torch.cuda.device(0):
        assert_matches_reference(fk.expert_ffn, **regime_inputs(sizes, device="cuda:1"))


def test_the_most_experts_and_more_programs_than_a_second_grid_axis_holds(target):
    plan = fk.route(torch.randint(4096, (2000, 2), device="cuda"), 4096)
    assert_matches_reference(fk.grouped_linear, **linear_inputs(plan, 8, 1100, torch.bfloat16))
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 16, 16, 16, torch.bfloat16))


@pytest.mark.parametrize(("width", "hidden"), [(4096, 64), (64, 4096), (264, 4096)])
def test_rows_past_32_bit_offsets(target, width, hidden):
    """Only the last tokens get a gradient, so those alone give the right values."""
    need_memory(30)
    tokens, last = 524_289, 64
    indices = torch.ones(tokens, 1, dtype=torch.int64, device="cuda")
    few = ffn_inputs(fk.route(indices[:last], 2), width, hidden, width, torch.bfloat16)
    few_grad = torch.randn_like(few["x"])

    def at_the_end(x):
        return torch.cat([x.new_zeros(tokens - last, x.shape[1]), x.detach()])

    many = few | {name: at_the_end(few[name]).requires_grad_() for name in ("x", "weights")}
    found = results(fk.expert_ffn, many | {"plan": fk.route(indices, 2)}, at_the_end(few_grad))
    for name, expected in results(fk.reference.expert_ffn, few, few_grad).items():
        ours = found[name][-last:] if name in ("output", "x", "weights") else found[name]
        assert relative_error(ours, expected) <= TOLERANCES[torch.bfloat16], name


def test_weights_past_32_bit_offsets(target):
    need_memory(12)
    experts, size = 129, 4096
    weight = torch.zeros(experts, size, size, dtype=torch.bfloat16, device="cuda")
    weight[-1].normal_()
    rows, grad = torch.randn(2, 3, size, dtype=torch.bfloat16, device="cuda")
    plan = fk.route(torch.full((3, 1), experts - 1, device="cuda"), experts)
    inputs = {"rows": rows.requires_grad_(), "weight": weight.requires_grad_()}
    found = results(fk.grouped_linear, inputs | {"bias": None, "plan": plan}, grad)
    rows, matrix, grad = rows.double(), weight[-1].double(), grad.double()
    tolerance = TOLERANCES[torch.bfloat16]
    assert relative_error(found["output"], rows @ matrix.T) <= tolerance
    assert relative_error(found["rows"], grad @ matrix) <= tolerance
    assert relative_error(found["weight"][-1], grad.T @ rows) <= tolerance
    assert not found["weight"][0].any()
