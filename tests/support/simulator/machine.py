"""Builds the C++ in this folder, and runs one launch of a compiled kernel on it."""

import ctypes
import functools
import gc
import struct
from pathlib import Path

import numpy as np
import torch

from tests.support.building import build_library
from tests.support.simulator.assembler import SPECIAL, Assembly
from tests.support.simulator.miscompilation import disassemble, stale_descriptor

FOLDER = Path(__file__).parent
LONGEST_TABLE = 4096  # of pointers


class Fault(RuntimeError):
    """What would have been a CUDA error, or an instruction that is not simulated."""


def run(kernel, blocks, arguments, backwards):
    """Runs Triton's CompiledKernel over a grid of one axis."""
    assembly, program = _load(kernel.name, kernel.asm["ptx"], kernel.asm["cubin"])
    storages = {(ctypes.addressof(t), ctypes.addressof(t) + len(t)) for t in assembly.tables}
    parameters = b""  # 8 bytes for each
    for kind, value in _flatten(kernel.src.signature.values(), arguments):
        if kind.startswith("*"):
            storages |= {_extent(tensor) for tensor in (value, *_pointed_at(value))}
            value = value.data_ptr()
        parameters += struct.pack(*(("f4x", value) if kind == "fp32" else ("Q", value % 2**64)))

    warps, first_values = kernel.metadata.num_warps, np.array(assembly.first_values, np.uint64)
    first_values[SPECIAL.index("%nctaid.x")] = blocks
    first_values[SPECIAL.index("%ntid.x")] = 32 * warps
    extents = np.array(sorted(storages), np.uint64)
    faulted = _library().run(
        *(program, first_values.ctypes, len(first_values), blocks, warps),
        *(kernel.metadata.shared, assembly.local_bytes),
        parameters + bytes(16),  # Triton adds two pointers to scratch memory, which go unused
        *(extents.ctypes, len(extents), int(backwards)),
    )
    if faulted >= 0:
        cause = _library().last_error(program).decode()
        raise Fault(f"{kernel.name}: {cause}; {assembly.instructions[faulted].source}")


@functools.cache
def _library():
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=off", "-fno-math-errno"]
    sources = sorted(FOLDER.glob("*.cpp"))
    path = build_library("simulator", sources, [FOLDER / "machine.h"], flags)
    library = ctypes.CDLL(str(path))
    library.load.restype, library.last_error.restype = ctypes.c_void_p, ctypes.c_char_p
    return library


@functools.cache
def _load(name, ptx, cubin):
    if "wgmma" in ptx and (address := stale_descriptor(disassemble(cubin))):
        raise Fault(f"{name}: ptxas has miscompiled the wgmma at 0x{address}")
    assembly = Assembly(ptx)
    return assembly, ctypes.c_void_p(_library().load(assembly.text.encode()))


def _flatten(signature, arguments):
    for kind, value in zip(signature, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _extent(tensor):
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _pointed_at(table):
    """The live tensors whose addresses a small int64 tensor holds, if it is a table of pointers."""
    if table.dtype != torch.int64 or table.numel() > LONGEST_TABLE:
        return []
    addresses = {entry for entry in table.flatten().tolist() if 2**24 <= entry < 2**48}
    if not addresses:
        return []
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    dense = [x for x in tensors if x.is_cpu and torch._C._has_storage(x)]
    return [x for x in dense if x.data_ptr() in addresses]
