"""How an operation is compared with its reference, by `fusemoe-kernels check` and by the tests."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts.operators import EXPERTS
from fusemoe_kernels.runtime.backend import explain_backend, use_backend

TOLERANCES = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Comparison(NamedTuple):
    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def relative_error(found: Tensor, expected: Tensor, term: Tensor | None = None) -> float:
    """RMS(found - expected) / RMS(expected), or over RMS(term) if that is larger.

    Without a term, all zeros must be matched exactly.
    """
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    difference = torch.where(found == expected, 0, found - expected).norm()
    if difference == 0:
        return 0.0
    size = expected.nan_to_num(posinf=0, neginf=0).norm()
    if term is not None:
        size = size.maximum(term.detach().cpu().norm())
    return (difference / size).nan_to_num(math.inf).item()


def compare(
    function: Callable[..., Any],
    inputs: dict[str, Any],
    first_terms: Callable[..., Any] | None = None,
) -> list[Comparison]:
    """Compare `function(**inputs)` on the current backend with the same on the float64 reference.

    This covers each floating output, and the gradient of each input that requires one under a
    random output gradient. The tolerance is that of the narrowest input, or twice the error of
    float32 PyTorch where that does worse. Where a gradient is the difference of two terms that can
    cancel, `first_terms` is a twin of `function` whose gradient is the first of them.
    """
    floats = [x.dtype for x in inputs.values() if _is_float(x)]
    tolerance = max(TOLERANCES[dtype] for dtype in floats)
    output_grads: list[Tensor] = []
    found = dict(_results(function, inputs, None, output_grads))
    products = _float32_products(_device_of(inputs))
    with use_backend("reference"):
        exact = dict(_results(function, inputs, torch.float64, output_grads))
        terms = (
            dict(_results(first_terms, inputs, torch.float64, output_grads)) if first_terms else {}
        )
        errors = {name: relative_error(found[name], exact[name], terms.get(name)) for name in exact}
        allowed = dict.fromkeys(exact, tolerance)
        if any(error > tolerance for error in errors.values()):
            with products:
                plain = dict(_results(function, inputs, torch.float32, output_grads))
            for name in exact:
                plain_error = relative_error(plain[name], exact[name], terms.get(name))
                if tolerance < 2 * plain_error < 1:
                    allowed[name] = 2 * plain_error
    return [Comparison(name, errors[name], allowed[name]) for name in exact]


def _float32_products(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Where the user allows TF32 on a GPU, makes PyTorch take it for every product.

    cuBLAS declines it for some sizes, so PyTorch's error would otherwise depend on the card.
    """
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if not allowed or explain_backend(EXPERTS, device)[0] != "triton":
        return contextlib.nullcontext()
    from torch.utils._python_dispatch import TorchDispatchMode

    aten = torch.ops.aten

    class RoundedOperands(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
                args = (*args[:-2], *map(_round_to_tf32, args[-2:]))
            return func(*args, **kwargs or {})

    return RoundedOperands()


def _round_to_tf32(x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return x
    return torch.where(x == x, ((x.view(torch.int32) + 0x1000) & -0x2000).view(x.dtype), x)


def _device_of(inputs: dict[str, Any]) -> torch.device:
    return next(x.device for x in inputs.values() if _is_float(x))


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _floats(result: object) -> Iterator[Tensor]:
    """The floating tensors in nested tuples, lists and dictionaries."""
    if isinstance(result, tuple | list | dict):
        for part in result.values() if isinstance(result, dict) else result:
            yield from _floats(part)
    elif isinstance(result, Tensor) and result.is_floating_point():
        yield result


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
    device = _device_of(copies)
    # Every run starts from the same random state, so that all drop the same elements.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        outputs = list(_floats(function(**copies)))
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
