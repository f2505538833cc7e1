"""The time features and counts behind MultiTimeAttention."""

import pytest
import torch

from fusemoe_kernels.ops.attention.embedding import embed_series
from fusemoe_kernels.ops.attention.reference import boolean_mask
from tests.attention.cases import make_inputs
from tests.support.compare import assert_matches_reference


def make_series(device, dtype=torch.float32, *, features=21, query_batch=1, **sizes):
    *_, value, mask = make_inputs(device, dtype, grads=(), **sizes).values()
    return {
        "times": torch.rand(value.shape[:2], device=device),
        "query_times": torch.rand(query_batch, 5, device=device),
        "frequencies": (3 * torch.randn(features, device=device)).requires_grad_(),
        "phases": torch.randn(features, device=device, requires_grad=True),
        "value": value,
        "mask": boolean_mask(mask),
        "counts": True,
    }


@pytest.mark.parametrize("mask", ["cells", "steps", None])
def test_each_dtype(target, dtype, mask):
    assert_matches_reference(embed_series, **make_series(target.device, dtype, mask=mask))


@pytest.mark.parametrize(
    "sizes",
    [
        dict(keys=140, channels=70, query_batch=2),
        dict(features=1, channels=1, keys=1),
        dict(keys=0),
        dict(batch=0),
    ],
    ids=str,
)
def test_sizes(target, sizes):
    assert_matches_reference(embed_series, **make_series(target.device, **sizes))


@pytest.mark.parametrize("reach", [10, 8000, 1e9])
def test_large_angles_keep_their_digits(target, reach):
    series = make_series(target.device, features=2, mask=None, keys=100)
    series["times"] = (series["times"] * 2 - 1) * reach
    series["frequencies"].detach().fill_(1)
    series["phases"].detach().zero_()
    sines = embed_series(**series)[0][..., 1]
    exact = series["times"].double()
    (slope,) = torch.autograd.grad(sines[0, 0], series["phases"])
    torch.testing.assert_close(sines.double(), exact.sin(), atol=2e-7, rtol=0)
    torch.testing.assert_close(slope[1].double(), exact[0, 0].cos(), atol=2e-7, rtol=0)
