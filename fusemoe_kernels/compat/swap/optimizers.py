"""Stops an optimiser that still holds the parameters which `accelerate` has replaced.

Moving it to the new ones at its next step would be too late: by then gradient scaling, clipping and
`zero_grad` have already missed them.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

_retired = WeakIdKeyDictionary()  # parameter -> its layer's name; empty once nobody holds one


def retire(parameters: Iterable[Tensor], layer: str) -> None:
    for parameter in parameters:
        _watch_steps()
        parameter.grad = None
        _retired[parameter] = layer


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_retired)


def _refuse_retired(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not _retired:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _retired:
                raise RuntimeError(
                    f"this {type(optimizer).__name__} holds parameters of {_retired[parameter]} "
                    "that fk.accelerate has replaced, so it would no longer train them; "
                    "make the optimiser after calling fk.accelerate(model)"
                )
