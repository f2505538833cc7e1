"""Each regime and each tile of the Triton kernels against float64, with proof of what ran."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from fusemoe_kernels.ops.experts import functions
from tests.experts.cases import (
    PARAMETERS,
    ffn_inputs,
    linear_inputs,
    plan_with_counts,
    random_plan,
    results,
)
from tests.support.compare import assert_matches_reference
from tests.support.targets import TRITON, on_targets

pytest.importorskip("triton")
from fusemoe_kernels.ops.experts.gpu import product, tilings
from fusemoe_kernels.runtime import triton_launch
from tests.experts.gpu_cases import (
    CARD_CASES,
    FEW,
    GENERAL,
    GENERAL_BACKWARD,
    MANY,
    NARROW,
    use_card,
)

pytestmark = on_targets(TRITON)


@pytest.fixture
def kernels(monkeypatch):
    """The names of the Triton kernels that run during the test."""
    kind, names = type(product._product_kernel), []
    run = kind.run

    def recording(kernel, *arguments, **options):
        names.append(kernel.fn.__name__.removeprefix("_").removesuffix("_kernel"))
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(kind, "run", recording)
    return names


def assert_autocast_matches(function, inputs, dtype):
    with torch.autocast(inputs["plan"].slots.device.type, dtype):
        found = results(function, inputs)
    exact = {k: x.double() if torch.is_tensor(x) else x for k, x in inputs.items()}
    assert found["output"].dtype == dtype
    for name, expected in results(function, exact).items():
        assert relative_error(found[name], expected) <= TOLERANCES[dtype], name


@pytest.mark.parametrize(("architecture", "case"), CARD_CASES, ids=str)
def test_each_tile_and_regime(target, kernels, monkeypatch, architecture, case):
    if target.device == "cuda" and triton_launch.card(torch.device("cuda")).architecture != 90:
        architecture = 86  # sm_90's tiles would not fit
    use_card(monkeypatch, architecture)
    inputs = case.inputs(target.device)
    if case.autocast:
        assert_autocast_matches(fk.expert_ffn, inputs, case.autocast)
    else:
        assert_matches_reference(fk.expert_ffn, **inputs)
    assert architecture != 90 or kernels == case.kernels


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu", "silu", "swiglu"])
@pytest.mark.parametrize("width", [24, 264])
def test_activations_on_and_off_chip(target, activation, width):
    plan = random_plan(target.device, 60, 3, 2, capacity=38)
    inputs = ffn_inputs(plan, width, 72, 16, torch.float16, activation)
    assert_matches_reference(fk.expert_ffn, **inputs, dropout_p=0.1)


@pytest.mark.parametrize(
    ("counts", "activation"), [([2, 0, 1], "gelu"), ([1, 17], "swiglu"), ([70, 1], "relu")]
)
def test_a_long_inner_dimension_is_split(target, kernels, monkeypatch, counts, activation):
    monkeypatch.setattr(tilings, "SHORTEST_SLICE", 80)
    inputs = ffn_inputs(
        plan_with_counts(target.device, counts), 264, 8, 168, torch.half, activation
    )
    assert_matches_reference(fk.expert_ffn, **inputs)
    assert kernels == ["split_product", "product", "product", "split_product", *GENERAL_BACKWARD]


def test_grouped_linear_splits_both_of_its_products(target, kernels, monkeypatch):
    monkeypatch.setattr(tilings, "SHORTEST_SLICE", 40)
    plan = plan_with_counts(target.device, [3, 1], capacity=2, padded=True)
    assert_matches_reference(fk.grouped_linear, **linear_inputs(plan, 130, 81))
    assert kernels == ["split_product", "product"] * 2 + ["weight_grad", "linear_bias", "sum_parts"]


@pytest.mark.parametrize("width", [16, 72], ids=["narrow", "general"])
def test_an_expert_with_most_rows_is_summed_in_pieces(target, monkeypatch, width):
    sizes, new_parts = [], tilings.Groups.new_parts

    def recording(groups, gradient, chunk_rows):
        sizes.extend([chunk_rows] * (gradient.ndim == 3))
        return new_parts(groups, gradient, chunk_rows)

    monkeypatch.setattr(tilings.Groups, "new_parts", recording)
    plan = plan_with_counts(target.device, [1, 0, 1025, 0])
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, width, 24, 8))
    assert len(sizes) == 2
    assert max(sizes) < 1025 / 2


@pytest.mark.parametrize(
    ("counts", "padded", "dtype"),
    [
        ([140, 0, 5], False, torch.bfloat16),
        ([140, 0, 5], True, torch.float16),
        ([70, 0, 35], True, torch.float32),
        ([20, 0, 5], False, torch.float32),
        ([20, 0, 5], True, torch.bfloat16),
    ],
    ids=str,
)
def test_unused_rows_are_never_read_and_come_back_as_zero(target, dtype, counts, padded):
    plan = plan_with_counts(target.device, counts, capacity=counts[0] - 3, padded=padded)
    inputs = linear_inputs(plan, 24, 136, dtype)
    unused = plan.choices < 0
    inputs["rows"].detach()[unused] = torch.nan
    assert unused.any()
    assert_matches_reference(fk.grouped_linear, **inputs)
    found = results(fk.grouped_linear, inputs)
    for zeros in (
        found["output"][unused],
        found["rows"][unused],
        found["weight"][1],
        found["bias"][1],
    ):
        assert not zeros.any()


@pytest.mark.parametrize(("counts", "width", "expected"), [(MANY, 64, NARROW), (FEW, 264, GENERAL)])
def test_autocast_rounds_float32_weights_without_a_copy(
    target, kernels, monkeypatch, counts, width, expected
):
    inputs = ffn_inputs(plan_with_counts(target.device, counts), width, 72, 40)
    sources, run = set(), type(product._product_kernel).run

    def recording(kernel, *arguments, **options):
        sources.update(x.dtype for x in arguments if torch.is_tensor(x) and x.ndim == 3)
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(type(product._product_kernel), "run", recording)
    assert_autocast_matches(fk.expert_ffn, inputs, torch.float16)
    assert kernels == expected
    assert sources == {torch.float32}


def test_large_products_cast_once_under_autocast_and_recompute_in_float32(
    target, kernels, monkeypatch
):
    monkeypatch.setattr(tilings, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(tilings, "CAST_ROWS", 32)
    plan = plan_with_counts(target.device, [70, 10])
    assert_autocast_matches(fk.expert_ffn, ffn_inputs(plan, 32, 40, 24), torch.bfloat16)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 32, 40, 24))
    assert kernels == NARROW + GENERAL
    assert_autocast_matches(fk.grouped_linear, linear_inputs(plan, 32, 24), torch.bfloat16)


@pytest.mark.parametrize("sizes", [(264, 264, 24), (259, 131, 21)], ids=["aligned", "odd"])
def test_the_tiles_of_large_16_bit_products(target, kernels, monkeypatch, sizes):
    monkeypatch.setattr(tilings, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(tilings, "CAST_ROWS", 32)
    inputs = ffn_inputs(plan_with_counts(target.device, [131, 5]), *sizes, torch.float16)
    assert_matches_reference(fk.expert_ffn, **inputs)
    assert kernels == GENERAL


@pytest.mark.parametrize("wanted", ["x", "weights", "w1", "b1", "w2", "b2"])
@pytest.mark.parametrize("width", [16, 264])
def test_one_gradient_alone(target, kernels, wanted, width):
    inputs = ffn_inputs(random_plan(target.device, 5, 2, 2), width, 24, 8, torch.float16)
    for name, x in inputs.items():
        if torch.is_tensor(x):
            x.requires_grad_(name == wanted)
    assert_matches_reference(fk.expert_ffn, **inputs)
    assert ("weight_grad" in kernels) == (width > 256 and wanted in ("w1", "w2"))
    assert (kernels[-2:] == ["product", "sum_parts"]) == (wanted == "x")


@pytest.mark.parametrize("sizes", [(0, 8, 8, 8), (5, 0, 8, 8), (5, 8, 0, 8), (5, 8, 8, 0)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_size_of_zero(target, sizes, dtype):
    plan = random_plan(target.device, sizes[0], 3, 2)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, *sizes[1:], dtype))
    assert_matches_reference(fk.grouped_linear, **linear_inputs(plan, *sizes[1:3], dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("centre", [-3.0, 0.0, 3.0])
def test_gelu_keeps_its_digits_where_units_are_nearly_off(target, centre, dtype):
    inputs = ffn_inputs(plan_with_counts(target.device, [16]), 16, 64, 16, dtype)
    inputs["b1"].detach().fill_(centre)
    inputs["b2"].detach().zero_()
    inputs["w1"].detach().mul_(0.2)
    assert_matches_reference(fk.expert_ffn, **inputs)


def test_a_bias_of_minus_infinity_switches_a_unit_off(target):
    inputs = ffn_inputs(plan_with_counts(target.device, [16]), 16, 64, 16, torch.float16, "relu")
    inputs["b1"].detach()[:, ::3] = -torch.inf
    assert_matches_reference(fk.expert_ffn, **inputs)


@pytest.mark.parametrize("width", [16, 264])
def test_an_idle_expert_gets_zero_gradients_whatever_its_weights_hold(target, width):
    inputs = ffn_inputs(plan_with_counts(target.device, [3, 0, 2]), width, 24, 8, torch.float16)
    for name in PARAMETERS:
        inputs[name].detach()[1] = torch.nan
    found = results(fk.expert_ffn, inputs)
    assert all(x.isfinite().all() for x in found.values())
    assert not any(found[name][1].any() for name in PARAMETERS)


@pytest.mark.slow  # the interpreter takes a while for each expert
def test_the_most_experts(target):
    plan = fk.route(torch.tensor([[4095], [0], [2048], [4095]], device=target.device), 4096)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 8, 8, 8, torch.float16, bias=False))


def test_an_activation_that_the_kernels_do_not_list_is_refused(target, monkeypatch):
    monkeypatch.setattr(functions, "ACTIVATIONS", (*functions.ACTIVATIONS, "mish"))
    inputs = ffn_inputs(plan_with_counts(target.device, [3]), 8, 8, 8, activation="mish")
    with pytest.raises(ValueError, match="unknown activation 'mish'"):
        fk.expert_ffn(**inputs)
