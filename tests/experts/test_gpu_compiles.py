"""The Triton kernels, compiled for GPUs that need not be there."""

from unittest import mock

import pytest
import torch

import fusemoe_kernels as fk
from tests.experts.cases import ffn_inputs, linear_inputs, plan_with_counts, random_plan, results
from tests.support.offline import assert_fits_shared_memory, compile_offline
from tests.support.targets import TRITON, on_targets

triton = pytest.importorskip("triton")
from fusemoe_kernels.ops.experts.gpu import product, tilings  # noqa: E402
from tests.experts.gpu_cases import CARD_CASES, CASES, GENERAL, MANY, Case, use_card  # noqa: E402

# The jobs of the tile table, and the kernel that does each.
KERNELS = {
    "product": "_product_kernel",
    "hidden gradient": "_hidden_grad_kernel",
    "weight gradient": "_weight_grad_kernel",
    "forward": "_narrow_forward_kernel",
    "backward": "_narrow_backward_kernel",
    "gated backward": "_narrow_backward_kernel",
}


def run(case, device="cpu"):
    with torch.autocast(device, case.autocast, enabled=case.autocast is not None):
        results(fk.expert_ffn, case.inputs(device))


def run_large(device="cpu"):
    with mock.patch.multiple(tilings, SMALL_PRODUCT=0, CAST_ROWS=32):
        run(Case(MANY, (128, 256, 128), torch.float32, GENERAL), device)
        run(Case(MANY, (264, 256, 128), torch.bfloat16, GENERAL), device)
        run(Case(MANY, (259, 131, 67), torch.bfloat16, GENERAL), device)


def tiling_of(options):
    """A launch's height, width, depth and warps. Each kernel has its own names for them."""
    if "BD" in options:
        names = ("BU", "BD", "BR") if "BR" in options else ("BM", "BD", "BU")
    else:
        names = ("BM", "BU" if "BU" in options else "BN", "BI" if "BI" in options else "BR")
    return tuple(options.get(name) for name in (*names, "num_warps"))


@on_targets(TRITON)
def test_the_cases_take_every_shipped_tile(target, monkeypatch):
    taken = set()
    monkeypatch.setattr(
        type(product._product_kernel),
        "run",
        lambda kernel, *_, **options: taken.add((kernel.fn.__name__, tiling_of(options))),
    )
    for architecture, case in CARD_CASES:
        use_card(monkeypatch, architecture)
        run(case, target.device)
    use_card(monkeypatch, 90)
    run_large(target.device)
    tables = tilings.GROUPED, tilings.GROUPED_BROAD, tilings.GROUPED_FEW_ROWS
    grouped = [entry for table in tables for entry in table.items()]
    shipped = {(KERNELS[job], tile[:4]) for job, kinds in grouped for tile in kinds.values()}
    for job, kinds in tilings.NARROW.items():
        shipped |= {(KERNELS[job], tile[:4]) for widths in kinds.values() for tile in widths}
    assert not shipped - taken


def run_long_cases():
    """A loop that runs once takes less shared memory, so these are longer."""
    for case in reversed(CASES):
        width, hidden, out = case.sizes
        run(case._replace(sizes=(width, hidden + 256, out + 256 * (width > 256))))


def skipping_repeats():
    seen, compile_only = set(), triton.JITFunction.run

    def first_only(kernel, *arguments, **options):
        key = kernel.fn.__name__, "DTYPE" in options and tiling_of(options), options.get("maxnreg")
        if key not in seen:
            seen.add(key)
            compile_only(kernel, *arguments, **options)

    return mock.patch.object(triton.JITFunction, "run", first_only)


def each_tile_once():
    with skipping_repeats():
        run_long_cases()
        results(fk.grouped_linear, linear_inputs(plan_with_counts("cpu", [2, 1]), 2048, 64))


def every_variant():
    """Each tile with each dtype that reaches it, with swiglu, and with single tf32 products."""
    run_long_cases()
    run_large()
    results(fk.expert_ffn, ffn_inputs(random_plan("cpu", 1, 1, 1), 1, 1, 1))
    results(fk.expert_ffn, ffn_inputs(random_plan("cpu", 9, 4096, 3), 8, 8, 8, torch.float16))
    for tokens in 3, 200:
        plan = random_plan("cpu", tokens, 3, 2)
        for dtype in torch.bfloat16, torch.float32:
            results(fk.grouped_linear, linear_inputs(plan, 2048, 512, dtype))
            results(fk.expert_ffn, ffn_inputs(plan, 512, 256, 512, dtype, "swiglu"))
        results(fk.expert_ffn, ffn_inputs(plan, 128, 256, 128, torch.bfloat16, "swiglu"))
        with torch.autocast("cpu", torch.float16):
            results(fk.expert_ffn, ffn_inputs(plan, 2048, 256, 512))
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        results(fk.expert_ffn, ffn_inputs(plan, 128, 256, 128))
        torch.backends.cuda.matmul.fp32_precision = "ieee"


def test_every_tile_fits_the_card_with_the_least_shared_memory():
    assert_fits_shared_memory(compile_offline(each_tile_once, [86], "shared memory"))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 86, 90, 100, 120])
def test_every_variant_fits_its_card(architecture):
    assert_fits_shared_memory(compile_offline(every_variant, [architecture]))


def fifty_token_counts():
    for tokens in [*range(1, 34), *range(39, 216, 11)]:
        plan = random_plan("cpu", tokens, 4, 2)
        results(fk.expert_ffn, ffn_inputs(plan, 64, 128, 64, torch.bfloat16))


def test_new_token_counts_compile_little():
    launches = compile_offline(fifty_token_counts, [80], "variants")
    assert len(launches) == 50 * 4
    # Four kernels, of which the product has a second tile for few rows.
    assert len({launch.variant for launch in launches}) == 5
