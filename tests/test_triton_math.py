import pytest
import torch

from fusemoe_kernels.runtime.dropout import draw_seed, keep_mask, keep_threshold
from tests.support.offline import assert_fits_shared_memory, compile_offline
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


def run_kernel(dtype=torch.bfloat16, device="cpu"):
    x = torch.randint(-9, 9, (16, 16), device=device).to(dtype)
    seed, rows = draw_seed(0.3, x.device), torch.arange(16, device=device) * 3**20
    out = torch.empty_like(x)
    launch(square_and_drop, 1, x, seed, rows, out, keep_threshold(0.3))
    return x, seed, rows, out


def test_products_round_to_nearest_and_dropout_hashes_as_in_torch(dtype):
    x, seed, rows, out = run_kernel(dtype, TRITON[0].device)
    keep = keep_mask(seed, 0.3, rows[:, None], torch.arange(16, device=x.device))
    assert torch.equal(out, (x.double() @ x.double() * keep).to(dtype))


def test_the_shared_functions_compile_for_a_gpu():
    assert_fits_shared_memory(compile_offline(run_kernel, [90]))
