"""How an operation is compared with its reference, by `fusemoe-kernels check` and by the tests."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusemoe_kernels.runtime.backend import use_backend

TOLERANCES = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Comparison(NamedTuple):
    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def relative_error(found: Tensor, expected: Tensor) -> float:
    """RMS(found - expected) / RMS(expected). All zeros must be matched exactly."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    difference = torch.where(found == expected, 0, found - expected).norm()
    if difference == 0:
        return 0.0
    return (difference / expected.nan_to_num(posinf=0, neginf=0).norm()).nan_to_num(math.inf).item()


def compare(function: Callable[..., Any], inputs: dict[str, Any]) -> list[Comparison]:
    """Compare `function(**inputs)` on the current backend with the same on the float64 reference.

    This covers each floating output, and the gradient of each input that requires one under a
    random output gradient. The tolerance is that of the narrowest input, or twice the error of
    float32 PyTorch where that does worse.
    """
    floats = [x.dtype for x in inputs.values() if _is_float(x)]
    tolerance = max(TOLERANCES[dtype] for dtype in floats)
    output_grads: list[Tensor] = []
    found = dict(_results(function, inputs, None, output_grads))
    with use_backend("reference"):
        exact = dict(_results(function, inputs, torch.float64, output_grads))
        errors = {name: relative_error(found[name], exact[name]) for name in exact}
        allowed = dict.fromkeys(exact, tolerance)
        if any(error > tolerance for error in errors.values()):
            for name, plain in _results(function, inputs, torch.float32, output_grads):
                plain_error = relative_error(plain, exact[name])
                if tolerance < 2 * plain_error < 1:
                    allowed[name] = 2 * plain_error
    return [Comparison(name, errors[name], allowed[name]) for name in exact]


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _results(
    function: Callable[..., Any],
    inputs: dict[str, Any],
    dtype: torch.dtype | None,
    output_grads: list[Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """Outputs and gradients by name. The first call fills `output_grads`; later ones reuse them."""
    copies = {
        name: x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad) if _is_float(x) else x
        for name, x in inputs.items()
    }
    device = next(x.device for x in copies.values() if _is_float(x))
    # Every run starts from the same random state, so that all drop the same elements.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        outputs = [x for x in tree_leaves(function(**copies)) if _is_float(x)]
    for i, output in enumerate(outputs):
        yield "output" if len(outputs) == 1 else f"output {i}", output

    leaves = {name: x for name, x in copies.items() if _is_float(x) and x.requires_grad}
    outputs = [x for x in outputs if x.requires_grad]
    if not leaves:
        return
    if not output_grads:
        generator = torch.Generator().manual_seed(0)
        output_grads += [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    fed_back = [grad.to(x.dtype) for grad, x in zip(output_grads, outputs, strict=True)]
    grads = torch.autograd.grad(outputs, list(leaves.values()), fed_back, materialize_grads=True)
    for name, grad in zip(leaves, grads, strict=True):
        yield f"{name}.grad", grad
