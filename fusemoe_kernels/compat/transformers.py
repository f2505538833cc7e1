"""A backend for the mixture-of-experts models of Hugging Face transformers.

Importing this module registers it as `experts_implementation="fusemoe"`, and `fk.accelerate`
switches a model to it. Routers, shared experts and parameters stay as they are. `save_pretrained`
leaves the choice out, so checkpoints load without this package.

| Experts | Families | Run on |
|---|---|---|
| Gated with SiLU; or ungated, with GELU, ReLU or SiLU | most | one `fk.expert_ffn` |
| Another activation, or one with hooks | Gemma 4, Nemotron-H | two `fk.grouped_linear` calls |
| Their own `_apply_gate` | GPT-OSS, DeepSeek-V4 | the same, around that method |
| Transposed weights | GPT-OSS, Aria | the same, with no copy |
| A norm after each expert | Ergo, Muse Spark | the same, and then that norm |
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.nn.moe.observation import dropless_observation, observers, report
from fusemoe_kernels.ops.experts.functions import expert_ffn, grouped_linear
from fusemoe_kernels.ops.routing.functions import combine, dispatch, route
from fusemoe_kernels.runtime.autograd import autocast_dtype

__all__ = ["NAME", "experts_forward"]

NAME = "fusemoe"

_ACTIVATIONS: dict[type, str] = {  # by the names that expert_ffn has for them
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.SiLUActivation: "silu",
    nn.ReLU: "relu",
    nn.SiLU: "silu",
}


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Mix each token's experts. transformers calls this in place of their own `forward`.

    Args:
        experts: A module of a class that `use_experts_implementation` has decorated.
        hidden_states: The tokens, `[T, D]`.
        top_k_index: Their experts, `[T, k]`. The index `num_experts` asks for none.
        top_k_weights: The weights of those choices, `[T, k]`.

    Returns:
        The weighted sums, `[T, D]`, in the tokens' dtype.
    """
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    w1, w2 = getattr(experts, up), experts.down_proj
    b1 = getattr(experts, f"{up}_bias") if experts.has_bias else None
    b2 = experts.down_proj_bias if experts.has_bias else None
    if experts.is_transposed:
        w1, w2 = w1.mT, w2.mT
    count = experts.num_experts
    indices = top_k_index.masked_fill(top_k_index == count, -1)
    plan = route(indices, count)
    if observers:
        each = [functools.partial(_run_expert, experts, e) for e in range(count)]
        shapes = {"": indices.shape[:1]}
        report(experts, dropless_observation(shapes, indices, top_k_weights, hidden_states, each))

    x = hidden_states.to(autocast_dtype(w1))
    if activation := fused_activation(experts):
        mixed = expert_ffn(x, top_k_weights, plan, w1, b1, w2, b2, activation=activation)
    else:
        hidden = grouped_linear(dispatch(x, plan), w1, b1, plan)
        hidden = experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)
        rows = grouped_linear(hidden.to(x.dtype), w2, b2, plan)
        if _has_post_norm(experts):
            # An unused row is 0 and never read again, so any expert's norm will do for it.
            owners = indices.flatten()[plan.choices].clamp_min(0)
            rows = experts._apply_post_expert_norm(rows, owners)
        mixed = combine(rows, top_k_weights, plan)
    return mixed.to(hidden_states.dtype)


def fused_activation(experts: Any) -> str | None:
    """The activation with which one `expert_ffn` does all that these experts do, if any."""
    function: Any = getattr(experts, "act_fn", None)
    activation = _ACTIVATIONS.get(type(function))
    if activation is None or not is_stock(function, type(function)):
        return None
    if experts.is_transposed or _has_post_norm(experts):
        return None
    if not experts.has_gate:
        return activation
    # The gate also decides the layout: the default one takes the first half, and the others may
    # interleave.
    own_gate = type(experts)._apply_gate is not moe._default_apply_gate
    if own_gate or "_apply_gate" in experts.__dict__:
        return None
    return "swiglu" if activation == "silu" else None


def _run_expert(experts: Any, expert: int, x: Tensor) -> Tensor:
    indices = x.new_full((x.shape[0], 1), expert, dtype=torch.long)
    return experts_forward(experts, x, indices, x.new_ones(indices.shape))


def _has_post_norm(experts: nn.Module) -> bool:
    return getattr(experts, "has_post_expert_norm", False)  # older releases lack the option


moe.ExpertsInterface.register(NAME, experts_forward)
