"""The Triton kernels, compiled for real cards: their resources, launches and compiles."""

import pytest
import torch

import fusemoe_kernels as fk
from tests.support.offline import assert_fits_shared_memory, compile_offline

pytest.importorskip("triton")

BF16, F32 = torch.bfloat16, torch.float32


def step(tokens, width, experts, k, dtypes, kind="laplace", loss="cv2", noisy=False):
    x = torch.empty(tokens, width, dtype=dtypes[0], requires_grad=True)
    centroids = torch.empty(experts, width, dtype=dtypes[1], requires_grad=True)
    noise = torch.empty(tokens, experts, requires_grad=True) if noisy else None
    gating = fk.topk_gate(x, centroids, k, kind=kind, noise=noise)
    if loss is None:
        gating.weights.backward(torch.empty(tokens, k))
    else:
        fk.balance_loss(gating, loss, noise=noise, noise_scale=noise).backward()


def fifty_lengths():
    for tokens in [3072, 1, 2, 16, 32, *range(39, 216, 4)]:
        step(tokens, 128, 16, 4, (BF16, BF16))


def largest_tiles():
    step(64, 256, 64, 4, (BF16, BF16), loss=None)
    step(16384, 128, 16, 4, (F32, F32), loss=None)


def every_tile():
    largest_tiles()
    step(3072, 128, 16, 4, (BF16, BF16))
    step(3072, 128, 16, 4, (BF16, F32), noisy=True)
    step(49152, 256, 8, 2, (BF16, BF16), "laplace_l1", None)
    step(49152, 256, 8, 2, (BF16, BF16), loss=None)
    step(16384, 256, 130, 2, (BF16, BF16), loss=None)
    step(16384, 256, 16, 2, (torch.float16, F32), loss=None)
    step(32, 18432, 16, 4, (BF16, BF16), loss="entropy")
    step(8192, 256, 64, 4, (BF16, F32), loss="switch")
    step(4096, 256, 32, 1, (F32, F32), "gaussian", "usage")
    step(4096, 37, 3, 2, (torch.float16, F32), "softmax", "cv")
    step(64, 64, 4096, 2, (F32, F32), "laplace_l1", noisy=True)
    step(40, 1, 1, 1, (F32, F32))
    step(16384, 256, 64, 4, (F32, F32), loss=None)
    step(16384, 256, 130, 4, (torch.float16, F32), loss=None)
    step(16384, 256, 64, 4, (F32, BF16), loss=None)
    for dtypes in (BF16, BF16), (BF16, F32), (torch.float16, F32), (F32, F32):
        step(4096, 256, 256, 8, dtypes, "softmax", None)


def test_a_small_step_takes_five_launches_and_new_lengths_few_compiles():
    launches = compile_offline(fifty_lengths, [90], "variants")
    assert [found.kernel for found in launches[:6]] == [
        "gate_kernel",
        "sums_kernel",
        "balance_backward_kernel",
        "gradients_kernel",
        "add_parts_kernel",
        "gate_kernel",
    ]
    assert len({found.variant for found in launches}) <= 6


@pytest.mark.parametrize(
    ("scenario", "architectures", "until"),
    [
        (largest_tiles, [86], "shared memory"),  # sm_80 takes the same tiles, and has more room
        pytest.param(every_tile, [80, 86, 90, 100, 120], "machine code", marks=pytest.mark.slow),
    ],
)
def test_tiles_fit_every_card(scenario, architectures, until):
    assert_fits_shared_memory(compile_offline(scenario, architectures, until))
