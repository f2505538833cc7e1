"""Dropout without a stored mask: a hash of a seed and an element's place, alike in every backend.

An element's place is a 64-bit row and a column. The row is hashed once into a 32-bit key, which
leaves one cheap round for each column. csrc/cpu/dropout.h and triton_math.py compute the same bits.
"""

import torch
from torch import Tensor

_LOW_BITS = 0xFFFFFFFF


def draw_seed(probability: float, device: torch.device) -> Tensor | None:
    """A seed [1] from torch's generator, or None if nothing is dropped.

    It is a tensor because an integer would be frozen into a CUDA graph.
    """
    return torch.randint(2**62, (1,), device=device) if probability > 0 else None


def keep_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def keep_threshold(probability: float) -> int:
    """An element is kept if the top 24 bits of its hash reach this."""
    return int(probability * 2**24)


def keep_mask(seed: Tensor, probability: float, rows: Tensor, columns: Tensor) -> Tensor:
    """Which elements are kept; `rows` and `columns` are int64 and broadcast together."""
    mixed = rows ^ seed
    keys = _scramble(_scramble(mixed) + (mixed >> 32))
    return _scramble(keys + columns * 0x9E3779B9) >> 8 >= keep_threshold(probability)


def _scramble(x: Tensor) -> Tensor:
    # MurmurHash3's multipliers, less 2^32 so that the products stay inside int64.
    x = x & _LOW_BITS
    x = ((x ^ (x >> 16)) * (0x85EBCA6B - 2**32)) & _LOW_BITS
    return ((x ^ (x >> 13)) * (0xC2B2AE35 - 2**32)) & _LOW_BITS
