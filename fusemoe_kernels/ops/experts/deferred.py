"""A weight's gradient on a CPU that is computed only as autograd adds it to `.grad`.

With few rows, writing a large gradient to fresh memory and reading it back takes several times as
long as the product. Autograd still does the adding, under its lock and between its hooks.
"""

from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.ops.experts.operators import EXPERTS
from fusemoe_kernels.runtime import kernel_op
from fusemoe_kernels.runtime.plain import are_ready
from fusemoe_kernels.runtime.private import optional

CAN_DEFER = optional("Tensor._make_wrapper_subclass") is not None


class DeferredGradient(Tensor):
    """`grad.T @ rows`, from grad [n, out] and rows [n, in]. Any other use of it computes it."""

    factors: tuple[Tensor, Tensor]
    value: Tensor | None = None  # once computed; it may have been written to since

    def __new__(cls, grad: Tensor, rows: Tensor, dtype: torch.dtype) -> DeferredGradient:
        shape = grad.shape[1], rows.shape[1]
        deferred = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=grad.device)
        deferred.factors = grad.contiguous(), rows.contiguous()
        return deferred

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.add_.Tensor and not kwargs:
            total, term = args
            plain = are_ready((total,), 1, True)
            if plain and term.value is None and _kind(total) == _kind(term):
                return term._added_to(total)
        options = {name: _plain(given) for name, given in (kwargs or {}).items()}
        return operator(*_plain(args), **options)

    def _added_to(self, total: Tensor) -> Tensor:
        arguments = [*self.factors, total]
        kernel_op.launch(EXPERTS, "add_weight_gradient", "native", total.device, arguments)
        return total

    def _computed(self) -> Tensor:
        if self.value is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.value = self._added_to(zeros)
        return self.value


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    return argument._computed() if isinstance(argument, DeferredGradient) else argument


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
