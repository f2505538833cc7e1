import pytest
import torch

from fusemoe_kernels.runtime.dropout import draw_seed, keep_mask, keep_threshold
from tests.support.simulator.card import run_simulated
from tests.support.targets import TRITON

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from fusemoe_kernels.runtime.triton_launch import launch  # noqa: E402
from fusemoe_kernels.runtime.triton_math import (  # noqa: E402
    dot,
    dropout_keep,
    dropout_row_keys,
    store,
)


@triton.jit
def square_and_drop(x, seed, rows, out, threshold):
    i = tl.arange(0, 16)
    at = i[:, None] * 16 + i
    keys = dropout_row_keys(tl.load(seed), tl.load(rows + i))
    square = dot(tl.load(x + at), tl.load(x + at), None, "tf32x3")
    store(out + at, tl.where(dropout_keep(keys[:, None], i[None, :], threshold), square, 0), None)


@triton.jit
def square_in_tf32(x, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tl.store(out + at, dot(tl.load(x + at), tl.load(x + at), None, "tf32"))


def check_products_and_dropout(dtype, device="cpu"):
    x = torch.randint(-9, 9, (16, 16), device=device).to(dtype)
    seed, rows = draw_seed(0.3, x.device), torch.arange(16, device=device) * 3**20
    out = torch.empty_like(x)
    launch(square_and_drop, 1, x, seed, rows, out, keep_threshold(0.3))
    keep = keep_mask(seed, 0.3, rows[:, None], torch.arange(16, device=x.device))
    assert torch.equal(out, (x.double() @ x.double() * keep).to(dtype))


def check_tf32_rounding(device="cpu"):
    """tf32 keeps 10 bits after the point. Truncated, these operands would be 1."""
    x = torch.eye(16, device=device) * (1 + 3 * 2**-12)
    out = torch.empty_like(x)
    launch(square_in_tf32, 1, x, out)
    assert torch.equal(out, torch.eye(16, device=device) * (1 + 2**-10) ** 2)


def test_products_round_to_nearest_and_dropout_hashes_as_in_torch(dtype):
    check_products_and_dropout(dtype, TRITON[0].device)


def test_tf32_operands_are_rounded():
    check_tf32_rounding(TRITON[0].device)


def test_the_same_when_compiled():
    assert run_simulated(check_products_and_dropout, torch.bfloat16).launches
    assert run_simulated(check_tf32_rounding).launches
