"""Inputs for the gate tests, and the comparison with float64 on the same choices."""

from unittest import mock

import torch

import fusemoe_kernels as fk
from fusemoe_kernels.ops.gate import reference
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, TRITON

MAIN_TARGETS = CPU + TRITON
CHOICE_OPTIONS = (
    "k",
    "noise",
    "token_mask",
    "score",
    "selection_bias",
    "expert_groups",
    "top_groups",
)


def leaf(*shape, device, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape, device=device)).to(dtype).requires_grad_()


def gate_inputs(tokens, width, experts, device, dtype=torch.float32):
    """Scaled so that no kind of gate saturates its softmax."""
    scale = max(width, 1) ** -0.5
    return {
        "x": leaf(tokens, width, device=device, dtype=dtype, scale=scale),
        "centroids": leaf(experts, width, device=device, dtype=dtype, scale=scale),
    }


def assert_gate_is_right(function, used=("weights", "logits"), **inputs):
    """The `used` outputs match float64 on the gate's choices, and its logits bear those out.

    Returns the choices. A near tie may fall otherwise in float64, so the reference is given them.
    """
    runs = []

    def outputs(**arguments):
        runs.append(function(**arguments))
        return [getattr(runs[-1], name) for name in used]

    with mock.patch.object(reference, "preference", lambda *_: runs[0].indices.clamp_min(0)):
        assert_matches_reference(outputs, **inputs)

    weights, indices, logits = runs[0]
    assert weights.dtype == logits.dtype == torch.float32
    options = {name: inputs[name] for name in CHOICE_OPTIONS if name in inputs}
    best = fk.reference.topk_select(logits, **options).indices
    assert torch.equal(indices, best)
    return indices


def random_gating(tokens, experts, k, device, real_share=0.8):
    """An uneven routing, whose weights and logits are leaves."""
    logits = torch.randn(tokens, experts, device=device) + torch.randn(experts, device=device)
    token_mask = torch.rand(tokens, device=device) < real_share
    weights, indices, logits = fk.reference.topk_select(logits, k, token_mask=token_mask)
    return {
        "weights": weights.requires_grad_(),
        "indices": indices,
        "logits": logits.requires_grad_(),
    }


def loss_of(weights, indices, logits, **options):
    return fk.balance_loss(fk.Gating(weights, indices, logits), **options)
