"""The backends and devices that tests run on."""

import importlib.util
from typing import NamedTuple

import pytest
import torch

from fusemoe_kernels.runtime.availability import native_module


class Target(NamedTuple):
    backend: str
    device: str
    instruction_set: str | None = None

    def __str__(self):
        return "-".join(filter(None, self))


HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

REFERENCE = [Target("reference", "cpu")]
CPU = [Target("native", "cpu")]
# The CPU kernels' builds other than the one that this processor picks.
OLDER_CPUS = [Target("native", "cpu", name) for name in native_module().instruction_sets()[:-1]]
# On a GPU where there is one, and otherwise in the interpreter.
TRITON = [Target("triton", "cuda" if HAS_GPU else "cpu")] if HAS_TRITON else []
KERNEL_TARGETS = CPU + OLDER_CPUS + TRITON


def on_targets(targets):
    """Gives the `target` fixture these values in place of KERNEL_TARGETS."""
    return pytest.mark.parametrize("target", targets, ids=str, indirect=True)
