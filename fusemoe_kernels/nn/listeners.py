"""The package's two process-wide hooks. Each is installed when something first needs it.

torch tells a module neither that its optimiser stepped nor that something wrapped it, and offers
only global hooks for either. A listener must touch only what that optimiser or wrapper holds.
"""

import weakref
from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

Sequel = Callable[[Optimizer], None]
StepListener = Callable[[Optimizer], Sequel | None]
WrapListener = Callable[[nn.Module, str, nn.Module], None]

_step_listeners: list[StepListener] = []
_wrap_listeners: list[WrapListener] = []
_sequels: weakref.WeakKeyDictionary[Optimizer, list[Sequel]] = weakref.WeakKeyDictionary()


def on_step(listener: StepListener) -> None:
    """Call it before each optimiser's step, and whatever it returns after that step."""
    if not _step_listeners:
        register_optimizer_step_pre_hook(_before_step)
    if listener not in _step_listeners:
        _step_listeners.append(listener)


def on_wrap(listener: WrapListener) -> None:
    """Call it as `(wrapper, name, module)` just before `wrapper.name = module`."""
    if not _wrap_listeners:
        register_module_module_registration_hook(_before_wrap)
    if listener not in _wrap_listeners:
        _wrap_listeners.append(listener)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    sequels = [sequel for listener in _step_listeners if (sequel := listener(optimizer))]
    if optimizer in _sequels:
        _sequels[optimizer] = sequels
    elif sequels:
        optimizer.register_step_post_hook(_after_step)
        _sequels[optimizer] = sequels


def _after_step(optimizer: Optimizer, *_: object) -> None:
    sequels = _sequels.get(optimizer, [])
    while sequels:
        sequels.pop()(optimizer)


def _before_wrap(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is not None:
        for listener in _wrap_listeners:
            listener(wrapper, name, module)
