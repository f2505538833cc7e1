"""Each regime and each tile of the Triton kernels against float64, with proof of what ran."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from tests.experts.cases import ffn_inputs, linear_inputs, plan_with_counts, random_plan, results
from tests.support.compare import assert_matches_reference
from tests.support.targets import TRITON, on_targets

pytest.importorskip("triton")
from fusemoe_kernels.ops.experts.gpu import product, tiles
from fusemoe_kernels.runtime import triton_launch
from tests.support.offline import CARDS

pytestmark = on_targets(TRITON)

NARROW = ["narrow_forward", "narrow_backward", "product", "sum_parts"]
GENERAL_BACKWARD = ["hidden_grad", "weight_grad", "product", "sum_parts"]
RECOMPUTED = ["narrow_forward", *GENERAL_BACKWARD]
GENERAL = ["product", "product", *GENERAL_BACKWARD]
MANY, FEW = [131, 0, 17], [3, 0, 18]  # rows of each expert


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


def use_card(monkeypatch, architecture):
    card = triton_launch.Card(architecture, *CARDS[architecture])
    monkeypatch.setattr(triton_launch, "_properties", lambda device: card)


def assert_autocast_matches(function, inputs, dtype):
    with torch.autocast(inputs["plan"].slots.device.type, dtype):
        found = results(function, inputs)
    exact = {k: x.double() if torch.is_tensor(x) else x for k, x in inputs.items()}
    assert found["output"].dtype == dtype
    for name, expected in results(function, exact).items():
        assert relative_error(found[name], expected) <= TOLERANCES[dtype], name


@pytest.mark.parametrize(
    ("counts", "sizes", "dtype", "expected"),
    [
        (MANY, (64, 136, 40), torch.bfloat16, NARROW),
        (MANY, (128, 192, 128), torch.float16, NARROW),
        (MANY, (37, 41, 29), torch.float16, NARROW),
        (MANY, (100, 170, 70), torch.bfloat16, NARROW),
        (MANY, (256, 136, 200), torch.bfloat16, RECOMPUTED),
        (MANY, (37, 70, 29), torch.float32, RECOMPUTED),
        (MANY, (128, 64, 72), torch.float32, RECOMPUTED),
        (MANY, (130, 64, 8), torch.float32, GENERAL),
        (MANY, (264, 136, 272), torch.float16, GENERAL),
        (MANY, (259, 67, 33), torch.bfloat16, GENERAL),
        (MANY, (8, 8, 264), torch.bfloat16, GENERAL),
        (FEW, (264, 72, 136), torch.bfloat16, GENERAL),
        (FEW, (259, 67, 33), torch.float32, GENERAL),
    ],
    ids=str,
)
def test_each_regime_runs_its_kernels(target, kernels, counts, sizes, dtype, expected):
    plan = plan_with_counts(target.device, counts)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, *sizes, dtype), dropout_p=0.25)
    assert kernels == expected


@pytest.mark.parametrize("width", [64, 128, 256, 264])
def test_the_tiles_of_cards_with_little_shared_memory(target, monkeypatch, width):
    use_card(monkeypatch, 86)
    plan = plan_with_counts(target.device, [130, 3])
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, width, 136, width, torch.float16))


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu", "silu", "swiglu"])
@pytest.mark.parametrize("width", [24, 264])
def test_activations_on_and_off_chip(target, activation, width):
    plan = random_plan(target.device, 60, 3, 2, capacity=38)
    inputs = ffn_inputs(plan, width, 72, 16, torch.float16, activation)
    assert_matches_reference(fk.expert_ffn, **inputs, dropout_p=0.1)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_a_long_inner_dimension_is_split(target, kernels, activation):
    plan = plan_with_counts(target.device, [2, 0, 1])
    assert_matches_reference(
        fk.expert_ffn, **ffn_inputs(plan, 2050, 9, 2049, torch.float16, activation)
    )
    assert kernels == ["split_product", "product", "product", "split_product", *GENERAL_BACKWARD]


def test_many_rows_split_a_long_inner_dimension_too(target, kernels):
    plan = plan_with_counts(target.device, [70, 1])
    assert_matches_reference(fk.grouped_linear, **linear_inputs(plan, 2056, 8, torch.bfloat16))
    assert kernels[:2] == ["split_product", "product"]


@pytest.mark.parametrize(("dtype", "cut"), [(torch.float16, "narrow"), (torch.float32, "general")])
def test_an_expert_with_most_rows_is_summed_in_pieces(target, monkeypatch, dtype, cut):
    spans, new_parts = [], tiles.Groups.new_parts

    def recording(groups, gradient, span):
        spans.extend([span] * (gradient.ndim == 3))
        return new_parts(groups, gradient, span)

    monkeypatch.setattr(tiles.Groups, "new_parts", recording)
    plan = plan_with_counts(target.device, [1, 0, 1025, 0])
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 16, 24, 8, dtype))
    assert len(spans) == 2
    assert max(spans) < 1025 / 2


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("counts", [[140, 0, 5], [20, 0, 5]])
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


@pytest.mark.parametrize(
    ("counts", "width", "expected"), [(MANY, 64, NARROW), (MANY, 264, GENERAL), (FEW, 264, GENERAL)]
)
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
    monkeypatch.setattr(tiles, "SMALL_PRODUCT", 0)
    plan = plan_with_counts(target.device, [250, 10])
    assert_autocast_matches(fk.expert_ffn, ffn_inputs(plan, 32, 40, 24), torch.bfloat16)
    assert_matches_reference(fk.expert_ffn, **ffn_inputs(plan, 32, 40, 24))
    assert kernels == NARROW + GENERAL
    assert_autocast_matches(fk.grouped_linear, linear_inputs(plan, 32, 24), torch.bfloat16)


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


@pytest.mark.parametrize("centre", [-3.5, -2.0, 0.0, 3.0])
def test_the_16_bit_gelu_keeps_its_digits_where_units_are_nearly_off(target, centre):
    inputs = ffn_inputs(plan_with_counts(target.device, [16]), 16, 64, 16, torch.float16)
    inputs["b1"].detach().fill_(centre)
    inputs["b2"].detach().zero_()
    inputs["w1"].detach().mul_(0.2)
    assert_matches_reference(fk.expert_ffn, **inputs)
