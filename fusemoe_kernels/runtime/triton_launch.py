"""Launching Triton kernels, and the facts about the card that tiles are chosen from."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from fusemoe_kernels.runtime.triton_compiler import toolchain, use_assembler


class Card(NamedTuple):
    architecture: int  # 90 for sm_90
    shared_bytes: int  # the most that one program may use
    processors: int


H100 = Card(90, 227 * 1024, 132)


@functools.cache
def _properties(device: torch.device) -> Card:
    if device.type != "cuda":
        return H100
    found: Any = torch.cuda.get_device_properties(device)
    architecture = 10 * found.major + found.minor
    return Card(architecture, found.shared_memory_per_block_optin, found.multi_processor_count)


def card(device: torch.device) -> Card:
    """The interpreter takes the tiles of an H100."""
    return _properties(device)


def float32_precision() -> str:
    """`input_precision` for float32 products: one tf32 pass only if torch's setting allows it."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def tile_size(size: int, smallest: int = 16, largest: int | None = None) -> int:
    """The power of two that covers `size`, within bounds."""
    covering = max(smallest, 1 << max(size - 1, 0).bit_length())
    return covering if largest is None else min(covering, largest)


def launch(
    kernel: triton.JITFunction,
    programs: int,
    *arguments: Any,
    warps: int = 4,
    stages: int = 2,
    **constants: Any,
) -> None:
    """Every Triton launch goes through here. The grid has one axis: the others end at 65,535."""
    if programs <= 0:
        return
    if isinstance(kernel, triton.JITFunction):  # in the interpreter it is not
        options, assembler = toolchain(triton.runtime.driver.active.get_current_device())
        constants.update(options)
        if assembler:
            use_assembler(kernel)
    kernel.run(
        *arguments,
        **constants,
        grid=(programs,),
        warmup=False,
        num_warps=warps,
        num_stages=stages,
        enable_fp_fusion=True,
    )
