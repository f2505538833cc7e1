"""The kinds of gate. Each adds up one term for every column, and makes a logit of that sum.

The launchers hand a kind's functions to the kernels as constants. Logits here are not yet divided
by the temperature.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# A column's term, and the direction in which it moves with x.
PRODUCT = tl.constexpr("product")  # x * centroid, along the centroid
SQUARE = tl.constexpr("square")  # (x - centroid)^2, along x - centroid
ABSOLUTE = tl.constexpr("absolute")  # |x - centroid|, along the sign of x - centroid


class Kind(NamedTuple):
    term: str
    logit: triton.JITFunction  # of the sum
    factor: triton.JITFunction  # of the term's direction in x's gradient, from (grad, logit)
    inverse: triton.JITFunction | None = None  # of `logit`; SQUARE finds close pairs with it


@triton.jit
def _same(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def _minus(x: tl.tensor) -> tl.tensor:
    return -x


@triton.jit
def _minus_root(sums: tl.tensor) -> tl.tensor:
    return -tl.sqrt_rn(sums)


@triton.jit
def _square(logits: tl.tensor) -> tl.tensor:
    return logits * logits


@triton.jit
def _laplace_factor(grad: tl.tensor, logits: tl.tensor) -> tl.tensor:
    apart = logits != 0
    return tl.where(apart, grad, 0.0) / tl.where(apart, logits, 1.0)


@triton.jit
def _manhattan_factor(grad: tl.tensor, logits: tl.tensor) -> tl.tensor:
    return -grad


@triton.jit
def _gaussian_factor(grad: tl.tensor, logits: tl.tensor) -> tl.tensor:
    return -2 * grad


@triton.jit
def _product_factor(grad: tl.tensor, logits: tl.tensor) -> tl.tensor:
    return grad


KINDS = {
    "laplace": Kind(SQUARE.value, _minus_root, _laplace_factor, _square),
    "laplace_l1": Kind(ABSOLUTE.value, _minus, _manhattan_factor),
    "gaussian": Kind(SQUARE.value, _minus, _gaussian_factor, _minus),
    "softmax": Kind(PRODUCT.value, _same, _product_factor),
}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise ValueError(f"unknown gate: {name}")
    return KINDS[name]
