"""Samples long enough that the CPU kernels cut their keys into several blocks."""

import pytest
import torch

import fusemoe_kernels as fk
from tests.attention.cases import check, make_inputs
from tests.support.targets import CPU, OLDER_CPUS, on_targets

pytestmark = on_targets(CPU + OLDER_CPUS)


def long_inputs(dtype=torch.float32):
    """Channel 0 has every key, 1 a lone one, 2 only late ones, and 3 none."""
    inputs = make_inputs(dtype=dtype, batch=1, queries=64, keys=2100, channels=18)
    mask = inputs["mask"] = torch.rand(1, 2100, 18) < 0.03
    mask[..., 0], mask[..., 1:4] = True, False
    mask[:, 1500, 1] = mask[:, 2000:, 2] = True
    return inputs


@pytest.mark.parametrize("options", [{}, {"empty": "mean", "dropout_p": 0.3}], ids=str)
def test_outputs_and_gradients(target, options):
    check(long_inputs(), **options)


def test_channels_that_need_their_own_peak(target):
    inputs = long_inputs()
    inputs["query"].detach()[..., 0] = 4
    inputs["key"].detach()[:, :, 2000:, 0] = -32
    check(inputs)


def test_every_nan_counts_as_an_observation(target):
    inputs = make_inputs(batch=1, queries=64, channels=2, grads=())
    inputs["mask"][0, 3] = True
    inputs["value"].view(torch.int32)[0, 3, 0] = -1  # a NaN with every bit set
    for dropout_p in (0, 1e-9):
        out = fk.mtand_attention(**inputs, dropout_p=dropout_p)
        assert out[..., 0].isnan().all() and out[..., 1].isfinite().all()
