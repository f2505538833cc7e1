"""The expert products in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.ops.experts.per_expert import PerExpert
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.ops.routing.reference import combine, dispatch
from fusemoe_kernels.runtime.autograd import autocast_dtype, no_autocast, sum_dtype
from fusemoe_kernels.runtime.dropout import draw_seed, keep_mask, keep_scale


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    gated: bool = False  # the function's result is multiplied by a second pre-activation


# The names that `expert_ffn` accepts. The other backends' lists are in gpu/activations.py and
# csrc/cpu/experts/activation.h.
ACTIVATIONS = {
    "gelu": Activation(F.gelu),
    "gelu_tanh": Activation(lambda z: F.gelu(z, approximate="tanh")),
    "relu": Activation(F.relu),
    "silu": Activation(F.silu),
    "swiglu": Activation(F.silu, gated=True),
}
GATED_ACTIVATIONS = tuple(name for name, activation in ACTIVATIONS.items() if activation.gated)


def grouped_linear(
    rows: Tensor, weight: PerExpert, bias: PerExpert | None, plan: RoutingPlan
) -> Tensor:
    """`fk.grouped_linear`, one expert at a time. Only the result is rounded to 16 bits."""
    return _linear(rows.to(sum_dtype(rows)), weight, bias, plan).to(autocast_dtype(rows))


def expert_ffn(
    x: Tensor,
    weights: Tensor,
    plan: RoutingPlan,
    w1: PerExpert,
    b1: PerExpert | None,
    w2: PerExpert,
    b2: PerExpert | None,
    *,
    activation: str = "gelu",
    dropout_p: float = 0.0,
) -> Tensor:
    """`fk.expert_ffn`, one step at a time. Only the result is rounded to 16 bits."""
    hidden = activate(_linear(dispatch(x.to(sum_dtype(x)), plan), w1, b1, plan), activation)
    if (seed := draw_seed(dropout_p, x.device)) is not None:
        rows, columns = (torch.arange(size, device=x.device) for size in hidden.shape)
        hidden = hidden * keep_mask(seed, dropout_p, rows[:, None], columns) * keep_scale(dropout_p)
    return combine(_linear(hidden, w2, b2, plan), weights, plan).to(autocast_dtype(x))


def activate(z: Tensor, activation: str) -> Tensor:
    """One of the activations of `expert_ffn`. A gated one halves the last axis."""
    function, gated = ACTIVATIONS[activation]
    if not gated:
        return function(z)
    gate, value = z.chunk(2, -1)
    return function(gate) * value


def _linear(rows: Tensor, weight: PerExpert, bias: PerExpert | None, plan: RoutingPlan) -> Tensor:
    numbers = torch.arange(rows.shape[0], device=rows.device)
    starts, ends = plan.offsets[:-1], plan.offsets[:-1] + plan.counts
    biases = None if bias is None else [own.to(rows.dtype) for own in bias]
    places, products = [], []
    with no_autocast(rows.device):
        for expert, matrix in enumerate([own.to(rows.dtype) for own in weight]):
            owned = (numbers >= starts[expert]) & (numbers < ends[expert])
            own = numbers[:0] if rows.is_meta else owned.nonzero()[:, 0]  # meta has no counts
            places.append(own)
            products.append(F.linear(rows[own], matrix, None if biases is None else biases[expert]))
    out = rows.new_zeros(rows.shape[0], products[0].shape[1])
    return out.index_put((torch.cat(places),), torch.cat(products))
