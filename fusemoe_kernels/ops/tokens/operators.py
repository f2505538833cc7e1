"""The token operators. They take CPU tensors alone."""

import torch
from torch import Tensor

from fusemoe_kernels.runtime.backend import Family
from fusemoe_kernels.runtime.kernel_op import empty_gradients, kernel_op

TOKENS = Family("tokens", gpu_backend="reference")


@kernel_op(TOKENS)
def stack(
    backend: str, embeddings: Tensor, encodings: list[Tensor], masks: list[Tensor], length: int
) -> tuple[Tensor, Tensor]:
    """The tokens, and which modalities each sample has [M, B]."""
    (modalities, width), batch = embeddings.shape, encodings[0].shape[0]
    x = embeddings.new_empty(modalities, length, batch, width)
    return x, x.new_empty(modalities, batch, dtype=torch.bool)


@kernel_op(TOKENS)
def stack_backward(backend: str, grad: Tensor, present: Tensor, lengths: list[int]) -> list[Tensor]:
    """The gradient of the embeddings, and then those of the encodings, which have these lengths."""
    modalities, _, batch, width = grad.shape
    of_encodings = [grad.new_empty(batch, length, width) for length in lengths]
    return [grad.new_empty(modalities, width), *of_encodings]


@kernel_op(TOKENS)
def pool(backend: str, x: Tensor, means: list[bool]) -> Tensor:
    """Each kind of pooling is a mean or else takes the last time."""
    modalities, _, batch, width = x.shape
    return x.new_empty(batch, modalities * len(means) * width)


@kernel_op(TOKENS)
def pool_backward(backend: str, grad: Tensor, means: list[bool], shape: list[int]) -> Tensor:
    return grad.new_empty(*shape)


@kernel_op(TOKENS)
def mix(
    backend: str,
    x: Tensor,
    weight: Tensor,
    scale1: Tensor,
    shift1: Tensor,
    scale2: Tensor,
    shift2: Tensor,
    seed: Tensor | None,
    eps: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape), x.new_empty(*x.shape)


@kernel_op(TOKENS)
def mix_backward(
    backend: str,
    mixed_grad: Tensor,
    normed_grad: Tensor,
    mixed: Tensor,
    x: Tensor,
    weight: Tensor,
    scale1: Tensor,
    shift1: Tensor,
    scale2: Tensor,
    shift2: Tensor,
    seed: Tensor | None,
    eps: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return empty_gradients([True] * 6, x, weight, scale1, shift1, scale2, shift2)
