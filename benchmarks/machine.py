"""The hardware, the versions, and the limits that this machine is measured to have."""

import collections
import functools
import platform
import re
import time
from pathlib import Path

import torch

from fusemoe_kernels.runtime.availability import native_module

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def describe():
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    if DEVICE == "cuda":
        import triton

        hardware = torch.cuda.get_device_name()
        versions["triton"] = triton.__version__
    else:
        threads = torch.get_num_threads()
        hardware = f"{_processor()}, {native_module().instruction_set()}, {threads} threads"
    main_dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    return {
        "hardware": hardware,
        "versions": versions,
        "bandwidth_gb_s": round(bandwidth() / 1e9, 1),
        "arithmetic_gflop_s": round(arithmetic_peak(main_dtype) / 1e9),
    }


def _processor():
    """Virtual machines give several generations one name, whose results must not be mixed."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", info.read_text() if info.exists() else "", re.M))
    if "cpu family" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _best_so_far(measure):
    """Measures again at each call. One reading of a busy machine would flatter every case."""
    readings = collections.defaultdict(list)

    @functools.wraps(measure)
    def best(*arguments):
        readings[arguments].append(measure(*arguments))
        return max(readings[arguments])

    return best


@_best_so_far
def bandwidth():
    """Bytes read and written in a second, in place, on far more data than the caches hold."""
    x = torch.ones(2**27, device=DEVICE)
    return 2 * x.nbytes / _best_seconds(x.neg_)


@_best_so_far
def arithmetic_peak(dtype):
    """Operations in a second of the fastest library product."""
    if DEVICE == "cuda":
        a = torch.randn(8192, 8192, dtype=dtype, device=DEVICE)
        return 2 * len(a) ** 3 / _best_seconds(lambda: a @ a)
    a = torch.randn(2048, 2048)
    products = [functools.partial(torch.mm, a, a)]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], ""))
    if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        products.append(functools.partial(torch.mm, a.to(dtype), a.to(dtype)))
    return 2 * len(a) ** 3 / min(map(_best_seconds, products))


def _best_seconds(call):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])
