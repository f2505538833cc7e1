"""Whether a module is built like the original, and would lose nothing in a swap."""

import inspect
from collections.abc import Collection

from torch import Tensor, nn

from fusemoe_kernels.compat.routers import ROUTER_WEIGHTS
from fusemoe_kernels.compat.swap.report import LeftAlone
from fusemoe_kernels.compat.swap.source import signature_of

CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CALLED_WHEN_HOOKED = ("experts", "attn", "time_embeddings")
_REPLACEABLE_METHODS = ("__init__", "__repr__", "extra_repr", "forward")


def listed_routers(module: nn.Module) -> dict[str, Tensor]:
    """The routers that FuseMoE keeps in Python lists, by their key in the stand-in."""
    lists = {name: vars(module).get(name) for name in ROUTER_WEIGHTS}
    return {
        f"{name}.{router}": weight
        for name, weights in lists.items()
        if isinstance(weights, list)
        for router, weight in enumerate(weights)
        if isinstance(weight, Tensor)
    }


def tensors_by_key(module: nn.Module) -> dict[str, Tensor]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return parameters | dict(module.named_buffers(remove_duplicate=False)) | listed_routers(module)


def check_structure(module: nn.Module, stand_in: nn.Module, called: Collection[str]) -> None:
    """`called` names the children that the stand-in keeps and calls, whatever they are."""
    _check_methods(module, stand_in)
    parts = {
        path: part
        for path, part in module.named_modules(remove_duplicate=False)
        if path.partition(".")[0] not in called
    }
    for path, part in parts.items():
        if patched := [name for name in vars(part) if callable(getattr(type(part), name, None))]:
            raise LeftAlone(f"the method {_joined(path, patched[0])} was replaced on the instance")
        watched = path.partition(".")[0] in ("", *_CALLED_WHEN_HOOKED)
        if not watched and any(getattr(part, hooks) for hooks in CALL_HOOKS):
            raise LeftAlone(f"the hooks on {path} would no longer run")
    _check_keys(tensors_by_key(module), stand_in, called)


def _check_methods(module: nn.Module, stand_in: nn.Module) -> None:
    for name, method in vars(nn.Module).items():
        inherited = inspect.isfunction(method) and name not in _REPLACEABLE_METHODS
        if inherited and getattr(type(module), name) is not method:
            raise LeftAlone(f"its class overrides {name}")
    own, expected = (signature_of(type(m).forward) for m in (module, stand_in))
    own_defaults, defaults = (
        [(p.name, p.default) if p.default is not p.empty else p.kind for p in s.parameters.values()]
        for s in (own, expected)
    )
    if own_defaults != defaults[: len(own_defaults)]:
        raise LeftAlone(f"its forward{own} has other arguments or defaults than the original's")


def _check_keys(tensors: dict[str, Tensor], stand_in: nn.Module, called: Collection[str]) -> None:
    found, expected = (
        {key: x.shape for key, x in state.items() if key.partition(".")[0] not in called}
        for state in (tensors, stand_in.state_dict())
    )
    for key, shape in found.items():
        if key not in expected:
            raise LeftAlone(f"it has {key}, which the original does not")
        if shape != expected[key]:
            raise LeftAlone(f"{key} has shape {list(shape)}, not {list(expected[key])}")
    for key in expected:
        # The hierarchical original has no routers between calls.
        if key not in found and not key.startswith(("outer.", "inner.")):
            raise LeftAlone(f"it lacks the original's {key}")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
