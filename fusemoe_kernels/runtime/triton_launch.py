"""Launching Triton kernels, and the facts about the card that tiles are chosen from."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import CompiledKernel

from fusemoe_kernels.runtime import recording
from fusemoe_kernels.runtime.plain import remember, signature_with_layout
from fusemoe_kernels.runtime.triton_compiler import toolchain, use_assembler

# Recording takes about as long as this many calls. Sizes that seldom repeat are spared it.
CALLS_BEFORE_RECORDING = 8

_JIT_RUN = triton.JITFunction.run
# `_start` knows the arguments of `CompiledKernel.run` from 3.6 to 3.9.
_NEWER_TRITON = tuple(map(int, triton.__version__.split(".")[:2])) > (3, 9)
_runtime, _matmul = triton.knobs.runtime, torch.backends.cuda.matmul
_compiled: dict[Hashable, CompiledKernel] = {}
# For each signature: the number of calls so far, then the Recording, or None if it was spoilt.
_recordings: dict[Hashable, Any] = {}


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
    return "tf32" if _matmul.fp32_precision == "tf32" else "tf32x3"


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
    constants.update(num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    recorder = recording.current.recorder
    if recorder is None:
        _launch(kernel, programs, arguments, constants)
    elif started := recorder.unseen(_launch, kernel, programs, arguments, constants):
        recorder.add(_start, *started)
    else:
        recorder.spoilt = True


def run_launcher(
    launcher: Callable[..., None], device: torch.device, arguments: tuple[Any, ...]
) -> None:
    """Call it, or replay what it did for a signature that keeps coming.

    So a launcher may depend only on its arguments' layouts and values, on `card` and on
    `float32_precision`. An address counts modulo 16, which is all that Triton looks at.
    """
    signature, switches = signature_with_layout(arguments), _jit_switches()
    if signature is None or switches is None:
        launcher(*arguments)
        return
    key = launcher, signature, _properties(device), float32_precision(), switches
    found = _recordings.get(key, 0)
    if type(found) is recording.Recording:
        found.replay(arguments)
    elif found == CALLS_BEFORE_RECORDING:
        remember(_recordings, key, recording.record(launcher, arguments))
    else:
        launcher(*arguments)
        if found is not None:
            remember(_recordings, key, found + 1)


def _launch(
    kernel: triton.JITFunction, programs: int, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> tuple[Any, ...] | None:
    """Returns the arguments of `_start` that repeat this launch, unless it needs the JIT."""
    if not isinstance(kernel, triton.JITFunction):  # in the interpreter
        kernel.run(*arguments, **constants, grid=(programs,), warmup=False)
        return None
    device = triton.runtime.driver.active.get_current_device()
    options, assembler = toolchain(device)
    constants.update(options)
    key, values = _specialise(kernel, device, arguments, constants)
    if compiled := _compiled.get(key):
        _start(compiled, device, programs, *values)
    else:
        if assembler:
            use_assembler(kernel)
        compiled = kernel.run(*arguments, **constants, grid=(programs,), warmup=False)
        if key is None or not isinstance(compiled, CompiledKernel):
            return None
        _compiled[key] = compiled
    return compiled, device, programs, *values


def _specialise(
    kernel: triton.JITFunction, device: int, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> tuple[Hashable, Iterable[Any]]:
    """The key of the compiled variant, or None, and the value of each of the kernel's parameters.

    Both come from the JIT's own binder, so the key holds whatever Triton specialises on.
    """
    try:
        if (switches := _jit_switches()) is None or kernel.pre_run_hooks:
            return None, ()
        *_, bind = kernel.device_caches[device]
        bound, specialisation, options = bind(*arguments, **constants)
        return (bind, switches, *specialisation, *options.items()), bound.values()
    except AttributeError, TypeError, ValueError:  # the JIT reports those that are ours
        return None, ()


def _jit_switches() -> Hashable:
    """The settings that make the JIT compile anew, or None if a tool has hooked into it."""
    try:
        if triton.JITFunction.run is not _JIT_RUN or _runtime.add_stages_inspection_hook:
            return None
        return _runtime.debug, triton.knobs.compilation.instrumentation_mode
    except AttributeError:
        return None


def _start(compiled: CompiledKernel, device: int, programs: int, *values: Any) -> None:
    stream = triton.runtime.driver.active.get_current_stream(device)
    enter, leave = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    # A hook is a chain of calls, unless a tool has put its own function or None there.
    if _NEWER_TRITON or getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
        compiled[programs, 1, 1](*values, stream=stream)
    else:
        function, metadata = compiled.function, compiled.packed_metadata
        compiled.run(programs, 1, 1, stream, function, metadata, None, None, None, *values)
