"""The mixer's operators. They take CPU tensors alone."""

from torch import Tensor

from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.kernel_op import empty_gradients, kernel_op

MIXER = Family("mixer", gpu_backend="reference")


@kernel_op(MIXER)
def mix(
    backend: str,
    x: Tensor,
    weight: Tensor,
    before_scale: Tensor,
    before_shift: Tensor,
    after_scale: Tensor,
    after_shift: Tensor,
    seed: Tensor | None,
    eps: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """`mixed` and `normed`, with the shapes of `mix_tokens`."""
    return x.new_empty(*x.shape), x.new_empty(*x.shape)


@kernel_op(MIXER)
def mix_backward(
    backend: str,
    mixed_grad: Tensor,
    normed_grad: Tensor,
    mixed: Tensor,
    x: Tensor,
    weight: Tensor,
    before_scale: Tensor,
    before_shift: Tensor,
    after_scale: Tensor,
    after_shift: Tensor,
    seed: Tensor | None,
    eps: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return empty_gradients(
        [True] * 6, x, weight, before_scale, before_shift, after_scale, after_shift
    )
