"""The operations and the numbers that each original is written with.

A layer built of smooth operations that agrees with its original on random inputs agrees on all
others, so those are allowed in any spelling. What can act on some inputs only, as `clamp` does, is
allowed only to the originals that have it.
"""

from typing import NamedTuple


class Vocabulary(NamedTuple):
    operations: frozenset[str]  # torch's names, without the underscores around them
    numbers: tuple[float, ...] = ()  # besides those of `has_number`
    masks_scores: bool = False

    def has_operation(self, name: str) -> bool:
        return name.strip("_") in self.operations

    def has_number(self, number: float) -> bool:
        """Small ones are axes and exponents. As limits, the probe's sizes would exceed them."""
        small = abs(number) in (0, 0.5, 1, 2, 3, 4)
        return small or number in self.numbers or (self.masks_scores and number <= -1e4)


def _names(*texts: str) -> frozenset[str]:
    return frozenset(" ".join(texts).split())


_LAYOUT = """
    broadcast_tensors broadcast_to cat chunk clone concat contiguous copy cpu cuda detach device dim
    dtype expand expand_as flatten float get getitem is_floating_point is_tensor iter len movedim
    ndimension no_grad numel permute repeat repeat_interleave reshape reshape_as setitem size split
    squeeze stack swapaxes t tensor Tensor to transpose type_as unbind unflatten unsqueeze values
    type view view_as
"""
_FILLED = "arange full full_like new_ones new_zeros ones ones_like zeros zeros_like finfo"
_ARITHMETIC = """
    add iadd radd sub isub rsub mul imul rmul div idiv rdiv truediv itruediv rtruediv neg pow square
    sqrt exp log sum mean matmul mm bmm einsum linear softmax log_softmax logsumexp dropout
"""
_MASKS = "bool eq ne invert logical_not masked_fill where"
_COMMON = (_LAYOUT, _FILLED, _ARITHMETIC)
_DISTANCES = "cdist norm vector_norm"
_ROUTING = """
    topk sort argsort gt ge lt le nonzero any item tolist index gather index_select index_add
    scatter scatter_add long one_hot bincount unique
"""

ATTENTION = Vocabulary(_names(*_COMMON, _MASKS), masks_scores=True)
MIXTURE = Vocabulary(
    _names(
        *_COMMON,
        *(_MASKS, _DISTANCES, _ROUTING),
        "Parameter randn randn_like softplus var gelu relu silu sigmoid tanh erf",
    ),
    # The floors of a variance, of the noise and of a mixture, and GELU's tanh form.
    (1e-10, 0.01, 2.0**-52, 0.044715, 0.7978845608),
)
GATE = Vocabulary(_names(*_COMMON, _DISTANCES, "abs"))
SEPARATED_LAYER = Vocabulary(GATE.operations | _names(_MASKS, _ROUTING, "gelu"))
ENCODER = Vocabulary(_names(*_COMMON, _MASKS, "linspace multi_head_attention_forward"), (16,))
