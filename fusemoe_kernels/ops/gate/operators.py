"""The gate operators. A gradient that is not wanted comes back with no elements.

csrc/cpu/gate/kernels.h gives each argument's shape. The arguments from `k` to `top_groups` are the
fields of a Rule, and `loss` is a place in LOSSES.
"""

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate.gating import LOSSES
from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.kernel_op import empty_beside, kernel_op

GATE = Family("gate", "triton", "fusemoe_kernels.ops.gate.gpu.launchers")
CV2 = LOSSES.index("cv2")


def _empty_gating(tokens: Tensor, k: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    *leading, _ = tokens.shape
    weights = empty_beside(tokens, torch.float32, *leading, k)
    indices = tokens.new_empty(*leading, k, dtype=torch.int64)
    return weights, indices, weights.new_empty(*leading, experts)


@kernel_op(GATE, strided=("x", "centroids"))
def gate_forward(
    backend: str,
    x: Tensor,
    centroids: Tensor,
    noise: Tensor | None,
    token_mask: Tensor | None,
    selection_bias: Tensor | None,
    kind: str,
    temperature: float,
    k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    expert_groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_gating(x, k, centroids.shape[-2])


@kernel_op(GATE, strided=("x", "centroids"))
def gate_backward(
    backend: str,
    x: Tensor,
    centroids: Tensor,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    weights_grad: Tensor | None,
    logits_grad: Tensor | None,
    kind: str,
    temperature: float,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    masked: bool,
    wants_x: bool,
    wants_centroids: bool,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and the centroids; the latter's, if `transposed`, stored as [D, E]."""
    x_grad = x.new_empty(*(x.shape if wants_x else (0,)))
    if wants_centroids and transposed:
        *groups, experts, width = centroids.shape
        strides = (*[experts * width for _ in groups], 1, experts)
        return x_grad, centroids.new_empty_strided(centroids.shape, strides)
    return x_grad, centroids.new_empty(*(centroids.shape if wants_centroids else (0,)))


@kernel_op(GATE)
def select_forward(
    backend: str,
    given: Tensor,
    noise: Tensor | None,
    token_mask: Tensor | None,
    selection_bias: Tensor | None,
    k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    expert_groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_gating(given, k, given.shape[-1])


@kernel_op(GATE)
def select_backward(
    backend: str,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    weights_grad: Tensor | None,
    logits_grad: Tensor | None,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
) -> Tensor:
    """The gradient of the given logits. Without `logits_grad`, it is that of the noise too."""
    return logits.new_empty(*logits.shape)


@kernel_op(GATE)
def balance_forward(
    backend: str,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    noise_scale: Tensor | None,
    loss: int,
    groups: int,
    coef: float,
) -> tuple[Tensor, Tensor]:
    """The loss of tokens [G * T, ...], and its slopes in each expert's mass and load [G, 2, E].

    The noise and its scale come together, and only for a smooth load.
    """
    return weights.new_empty(()), weights.new_empty(groups, 2, logits.shape[1])


@kernel_op(GATE)
def balance_backward(
    backend: str,
    grad: Tensor,
    slopes: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    noise_scale: Tensor | None,
    loss: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the weights, the logits, the noise and its scale."""
    return (
        slopes.new_empty(*(indices.shape if loss == CV2 else (0,))),
        logits.new_empty(*((0,) if loss == CV2 and noise is None else logits.shape)),
        slopes.new_empty(0) if noise is None else noise.new_empty(*noise.shape),
        slopes.new_empty(0) if noise_scale is None else noise_scale.new_empty(*noise_scale.shape),
    )
