"""How kernels find an expert's weight or bias: in a stacked tensor, or by a table of addresses.

A kernel writes the table anew in each call, from its own arguments. So nothing is copied from the
host, a CUDA graph captures it, and it is never stale after `.to()` or FSDP has moved a parameter.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusemoe_kernels.runtime.triton_launch import launch

MOST_ADDRESSES = 256  # in one launch, whose arguments may take 4 kB


class Table(NamedTuple):
    """One argument of a kernel. Launchers may ask it what they would ask a stacked tensor."""

    addresses: Tensor  # [E], int64
    first: Tensor  # expert 0's own, for the type and the sizes
    alignment: tl.constexpr  # in bytes; without 16, no load is wider than an element

    @property
    def shape(self) -> tuple[int, ...]:
        return self.addresses.shape[0], *self.first.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    def element_size(self) -> int:
        return self.first.element_size()


Weights = Tensor | Table  # [E, out, in]
Biases = Tensor | Table | None  # [E, out]


def for_kernels(*parameters: list[Tensor]) -> list[Any]:
    """Each layer's Weights and then its Biases, from the operators' lists."""
    found: list[Any] = []
    addresses: list[int] = []
    for i, tensors in enumerate(parameters):
        if len(tensors) > 1:
            addresses += [tensor.data_ptr() for tensor in tensors]
            found.append(tensors)
        elif tensors:
            found.append(tensors[0] if tensors[0].ndim == 3 - i % 2 else tensors[0][None])
        else:
            found.append(None)
    return _with_tables(found, addresses) if addresses else found


def _with_tables(found: list[Any], addresses: list[int]) -> list[Any]:
    """Replace each list in `found` by its part of one table of all `addresses`."""
    lists = [i for i, entry in enumerate(found) if isinstance(entry, list)]
    table = found[lists[0]][0].new_empty(len(addresses), dtype=torch.int64)
    for start in range(0, len(addresses), MOST_ADDRESSES):
        some = tuple(addresses[start : start + MOST_ADDRESSES])
        launch(_write_table_kernel, 1, table[start:], some, warps=1)
    experts = len(addresses) // len(lists)
    for number, i in enumerate(lists):
        own = slice(number * experts, (number + 1) * experts)
        aligned = math.gcd(16, *addresses[own]) == 16
        alignment = 16 if aligned else found[i][0].element_size()
        found[i] = Table(table[own], found[i][0], tl.constexpr(alignment))
    return found


@triton.jit
def _write_table_kernel(
    table: tl.tensor,  # [at least len(addresses)], int64
    addresses: tl.tuple,  # of scalars
) -> None:
    for i in tl.static_range(len(addresses)):
        tl.store(table + i, addresses[i])


@triton.jit
def expert_pointer(parameter: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where an expert's SIZE elements start, in Weights or in Biases."""
    if isinstance(parameter, tl.tensor):
        pointer = parameter + expert * SIZE
    else:
        address = tl.load(parameter.addresses + expert)
        pointer = tl.multiple_of(address.to(parameter.first.dtype), parameter.alignment)
    return pointer
