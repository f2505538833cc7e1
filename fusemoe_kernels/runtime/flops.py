"""What torch's FlopCounterMode counts for each operator: the matrix products of its reference.

The references of the gates and of routing have none. Nor does `encode` need a formula: the counter
hooks every module, so that layer calls its projections.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.runtime.private import dispatch_modes, optional


def _products(weight: Tensor | list[Tensor], counts: Tensor, choices: Tensor) -> int:
    """One layer of all experts. A traced plan has no counts, so all its rows are taken as used."""
    known = type(counts) is Tensor and not counts.is_meta
    rows = int(counts.sum()) if known else choices.shape[0]
    return 2 * rows * math.prod((weight if isinstance(weight, Tensor) else weight[0]).shape[-2:])


def _grouped_product(weight: Any, counts: Tensor, choices: Tensor, **others: Any) -> int:
    passes = sum(others["wanted"][:2]) if "wanted" in others else 1
    return passes * _products(weight, counts, choices)


def _ffn(w1: Any, w2: Any, counts: Tensor, choices: Tensor, **others: Any) -> int:
    up, down = _products(w1, counts, choices), _products(w2, counts, choices)
    if "wanted" not in others:
        return up + down
    for_x, _, for_w1, for_b1, for_w2, _ = others["wanted"]
    return (for_x + for_w1) * up + (for_w2 + (for_x or for_w1 or for_b1)) * down


def _attend(query: Tensor, value: Tensor, **others: Any) -> int:
    passes = others["for_query"] + others["for_key"] if "grad" in others else 1
    return passes * 2 * math.prod(query.shape[1:]) * math.prod(value.shape[:2])


def _mix(x: Tensor, weight: Tensor, **others: Any) -> int:
    return (2 if "mixed_grad" in others else 1) * 2 * x.numel() * weight.shape[-1]


# Each formula takes its operator's arguments by name, for the forward and the backward operator.
_FORMULAS: dict[tuple[str, str], Callable[..., int]] = {
    ("attend", "attend_backward"): _attend,
    ("ffn_forward", "ffn_backward"): _ffn,
    ("grouped_product", "grouped_product_backward"): _grouped_product,
    ("mix", "mix_backward"): _mix,
}
_registered: dict[Any, Callable[..., int]] = {}


def tell_flop_counters(name: str, parameters: list[str]) -> None:
    """Register an operator's formula once the counter is in use, since it imports Triton."""
    counter = sys.modules.get("torch.utils.flop_counter")
    if counter is None or (formula := _formula_of(name)) is None:
        return
    operator = getattr(torch.ops.fusemoe_kernels, name)
    if operator not in _registered:

        def count(*arguments: Any, **_: Any) -> int:
            return formula(**dict(zip(parameters, arguments[1:], strict=True)))

        _registered[operator] = counter.register_flop_formula(operator, get_raw=True)(count)
    for mode in dispatch_modes():  # a counter copies the formulas when it is made
        if (own := optional("counter.flop_registry", mode)) is not None:
            own.setdefault(operator, _registered[operator])


@functools.cache
def _formula_of(name: str) -> Callable[..., int] | None:
    return next((formula for names, formula in _FORMULAS.items() if name in names), None)
