"""Each family's kernels as compiled for real cards, on the simulator. See `make test-simulated`."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import compare
from fusemoe_kernels.check import with_constant_denominators
from tests.experts.cases import ffn_inputs, plan_with_counts
from tests.support.simulator.card import run_simulated

pytest.importorskip("triton")


def normal(dtype, *shape):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def attention(dtype):
    inputs = {"query": normal(dtype, 1, 2, 70, 16), "key": normal(dtype, 2, 2, 150, 16)}
    inputs |= {"value": torch.randn(2, 150, 24, dtype=dtype), "mask": torch.rand(2, 150, 24) < 0.2}
    return fk.mtand_attention, inputs


def faint_channels(dtype, dropout_p=0.0):
    """Scores so far apart that some channels' weights vanish under the shared peak."""
    function, inputs = attention(dtype)
    inputs["value"].requires_grad_()
    inputs["mask"][..., 0] &= torch.rand(2, 150) < 0.1
    return function, inputs | {"scale": 8.0, "dropout_p": dropout_p}, with_constant_denominators


def faint_channels_and_dropout(dtype):
    return faint_channels(dtype, 0.1)


def gate(dtype):
    def gate_and_loss(x, centroids):
        gating = fk.topk_gate(x, centroids, 2)
        return gating, fk.balance_loss(gating)

    return gate_and_loss, {"x": normal(dtype, 100, 80), "centroids": normal(dtype, 6, 80)}


def experts(dtype):
    inputs = ffn_inputs(plan_with_counts("cpu", [200, 0, 17]), 64, 192, 64, dtype)
    return fk.expert_ffn, inputs | {"dropout_p": 0.25}


def failures(case, dtype):
    return [row for row in compare(*case(dtype)) if not row.passed]


@pytest.mark.parametrize(
    ("case", "dtype", "architecture", "backwards"),
    [
        (attention, torch.float32, 90, False),
        (gate, torch.bfloat16, 90, True),
        (experts, torch.bfloat16, 90, False),
        (experts, torch.float16, 103, True),
        *(
            pytest.param(case, torch.float32, architecture, True, marks=pytest.mark.slow)
            for case in (faint_channels, faint_channels_and_dropout, gate, experts)
            for architecture in (80, 86, 90, 100, 120)
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_results_match_float64(case, dtype, architecture, backwards):
    # The simulator has no tcgen05, so on sm_100 and sm_103 this also proves that none is used.
    run = run_simulated(failures, case, dtype, architecture=architecture, backwards=backwards)
    assert run.launches
    assert not run.result
