"""Sizes at which the CPU kernels cut up their work in each of their ways."""

import mmap

import pytest
import torch

import fusemoe_kernels as fk
from tests.experts.cases import (
    PARAMETERS,
    assert_same_bits,
    ffn_inputs,
    linear_inputs,
    plan_with_counts,
    random_plan,
    results,
)
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, OLDER_CPUS, on_targets

# name: (rows of each expert, width, hidden, out)
PROBLEMS = {
    "fused, an expert in several segments": ([1900, 0, 300, 1], 9, 20, 7),
    "fused, several blocks in a segment": ([280] * 13, 70, 20, 75),
    "fused, several slabs of hidden units": ([140] + [130] * 13, 5, 270, 9),
    "fused, saved pre-activations": ([20, 3, 61] * 8, 260, 70, 5),
    "fused, in chunks": ([50_000, 0, 52_001, 3], 5, 9, 6),
    "staged, recomputed": ([600, 0, 21], 45, 550, 33),
    "staged, an expert in several segments": ([1100, 40], 530, 17, 530),
    "staged, a tall block": ([400], 260, 530, 250),
    "staged, a few rows": ([1, 0, 2, 7, 18], 4130, 35, 4100),
    "staged, a few rows and many hidden units": ([5, 19], 33, 8300, 17),
}
each_problem = pytest.mark.parametrize("problem", PROBLEMS)


def inputs_for(problem, dtype, activation="gelu"):
    counts, *sizes = PROBLEMS[problem]
    return ffn_inputs(plan_with_counts("cpu", counts), *sizes, dtype, activation)


@on_targets(CPU + OLDER_CPUS)
@each_problem
def test_matches_float64(target, problem, dtype):
    activation = "swiglu" if dtype == torch.bfloat16 else "gelu"
    assert_matches_reference(fk.expert_ffn, **inputs_for(problem, dtype, activation), dropout_p=0.2)


@on_targets(CPU)
@each_problem
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_number_of_threads_changes_no_bit(target, set_threads, problem, dtype):
    inputs = inputs_for(problem, dtype) | {"dropout_p": 0.2}
    set_threads(1)
    expected = results(fk.expert_ffn, inputs)
    set_threads(3)
    assert_same_bits(results(fk.expert_ffn, inputs), expected)


@on_targets(CPU)
@pytest.mark.parametrize(
    "problem",
    [
        "fused, saved pre-activations",
        "fused, in chunks",
        "staged, recomputed",
        "staged, a tall block",
    ],
)
@pytest.mark.parametrize("wanted", ["x", "weights", *PARAMETERS])
def test_one_gradient_alone(target, problem, wanted):
    inputs = inputs_for(problem, torch.bfloat16)
    expected = results(fk.expert_ffn, inputs)[wanted]
    for name in ("x", "weights", *PARAMETERS):
        inputs[name].requires_grad_(name == wanted)
    assert_same_bits(results(fk.expert_ffn, inputs)[wanted], expected)


@on_targets(CPU)
@pytest.mark.parametrize("padded", [False, True])
def test_chunks_of_tokens_that_queue_out_of_order(target, padded):
    tokens = 40_001
    queueing = {"priority": torch.rand(tokens), "fallback": torch.randint(5, (tokens, 1))}
    plan = random_plan("cpu", tokens, 5, 3, capacity=22_000, padded=padded, **queueing)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 3, 5, 4), dropout_p=0.2)


@on_targets(CPU)
@pytest.mark.parametrize(
    ("first_tokens", "hidden"),
    [pytest.param(0, 3, id="empty"), pytest.param(130, 130, id="staged", marks=pytest.mark.slow)],
)
def test_saved_preactivations_and_a_short_first_chunk(target, first_tokens, hidden):
    indices = torch.randint(3, (12_000, 12))
    indices[first_tokens:6_000] = -1
    inputs = ffn_inputs(fk.route(indices, 3), 49, hidden, 2)
    assert_matches_reference(fk.expert_ffn, **inputs, dropout_p=0.2)


@on_targets(CPU)
def test_a_long_plan_that_repeats_a_choice_is_refused(target):
    inputs = ffn_inputs(plan_with_counts("cpu", [70_000]), 1, 1, 1)
    inputs["plan"].choices.numpy()[:] = 0  # which only the kernel can notice
    with pytest.raises(ValueError, match="plan must have no choice in two rows"):
        fk.expert_ffn(**inputs)


@on_targets(CPU)
def test_large_idle_gradients_are_zero_to_the_last_byte(target):
    # Idle stretches of 8 MB are cleared by whole pages, and these end in the middle of one.
    inputs = linear_inputs(plan_with_counts("cpu", [0, 0, 2, 0, 0, 1, 0]), 1031, 1021)
    found = results(fk.grouped_linear, inputs)["weight"]
    assert found.count_nonzero((1, 2)).tolist() == [1031 * 1021 * (e in (2, 5)) for e in range(7)]


@on_targets(CPU)
def test_tokens_beyond_32_bit_offsets(target):
    tokens, width = 2**17 + 1, 2**14
    untouched = mmap.mmap(-1, tokens * width * 2, flags=mmap.MAP_PRIVATE)  # 4 GB that cost nothing
    x = torch.frombuffer(untouched, dtype=torch.bfloat16).view(tokens, width)
    indices = torch.full((tokens, 1), -1)
    indices[-1] = 0
    small = ffn_inputs(plan_with_counts("cpu", [1]), width, 3, 2, torch.bfloat16)
    x[-1] = small["x"].requires_grad_(False)[0]
    weights = small["weights"].requires_grad_(False).expand(tokens, 1)
    large = small | {"x": x, "weights": weights, "plan": fk.route(indices, 1)}
    found = results(fk.expert_ffn, large, x.new_ones(tokens, 2))
    found["output"] = found["output"][-1:]
    assert_same_bits(found, results(fk.expert_ffn, small, x.new_ones(1, 2)))


@on_targets(CPU)
def test_long_sums_keep_their_digits(target):
    inputs = linear_inputs(plan_with_counts("cpu", [300_000]), 2, 3)
    inputs["rows"].detach().add_(10)
    found = results(fk.grouped_linear, inputs, torch.full((300_000, 3), 0.1))
    expected = (inputs["rows"].double().sum(0) * 0.1).float().expand(1, 3, 2)
    torch.testing.assert_close(found["weight"], expected, rtol=3e-6, atol=0)
    torch.testing.assert_close(found["bias"], torch.full((1, 3), 30_000.0), rtol=3e-6, atol=0)


@on_targets(CPU)
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("counts", [3, 9]),
        ("counts", [-1, 2]),
        ("offsets", [0, 1, 5]),
        ("offsets", [-1, 3, 5]),
        ("choices", [0, 1, 2, 3, 5]),
        ("choices", [0, 1, 2, 3, -1]),
    ],
    ids=str,
)
def test_a_damaged_plan_is_refused(target, field, values):
    inputs = ffn_inputs(plan_with_counts("cpu", [3, 2]), 4, 4, 4)
    getattr(inputs["plan"], field).numpy()[:] = values
    with pytest.raises(ValueError, match="plan must"):
        fk.expert_ffn(**inputs)
