"""Whether a module is built like the original, and would lose nothing in a swap."""

import inspect
from collections import Counter
from collections.abc import Collection, Hashable

from torch import Tensor, nn

from fusemoe_kernels.compat.routers import ROUTER_WEIGHTS
from fusemoe_kernels.compat.state import SavedInPieces
from fusemoe_kernels.compat.swap.report import LeftAlone

CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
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


def stacks(stand_in: nn.Module) -> dict[str, list[str]]:
    """Each stacked parameter's name, and the keys that its slices have in the original."""
    found = {}
    for path, module in stand_in.named_modules():
        if isinstance(module, SavedInPieces):
            prefix = f"{path}." if path else ""
            for name, keys in module.piece_keys().items():
                found[prefix + name] = [prefix + key for key in keys]
    return found


def count_uses(model: nn.Module) -> Counter[Hashable]:
    """In how many places the model holds each submodule, and each tensor's memory."""
    uses: Counter[Hashable] = Counter()
    for module in model.modules():
        uses.update(id(child) for child in module._modules.values())
        held = [*module._parameters.values(), *listed_routers(module).values()]
        uses.update(_memory(tensor) for tensor in held if tensor is not None)
    return uses


def check_structure(
    module: nn.Module, stand_in: nn.Module, called: Collection[str], uses: Counter[Hashable]
) -> None:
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
        if path and any(getattr(part, hooks) for hooks in CALL_HOOKS + STATE_HOOKS):
            raise LeftAlone(f"the hooks on {path} would no longer run")
    tensors = tensors_by_key(module)
    _check_keys(tensors, stand_in, called)

    if stacked := stacks(stand_in):
        if any(getattr(module, hooks) for hooks in STATE_HOOKS):
            raise LeftAlone("its state-dict hooks would see other keys")
        for path, part in parts.items():
            if path and uses[id(part)] > 1 and next(part.parameters(), None) is not None:
                raise LeftAlone(f"{path} is tied to another module, and stacking would untie it")
        for keys in stacked.values():
            _check_stackable({key: tensors[key] for key in keys if key in tensors}, uses)


def _check_methods(module: nn.Module, stand_in: nn.Module) -> None:
    for name, method in vars(nn.Module).items():
        inherited = inspect.isfunction(method) and name not in _REPLACEABLE_METHODS
        if inherited and getattr(type(module), name) is not method:
            raise LeftAlone(f"its class overrides {name}")
    own, expected = (inspect.signature(type(m).forward) for m in (module, stand_in))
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


def _check_stackable(pieces: dict[str, Tensor], uses: Counter[Hashable]) -> None:
    first_key, first = next(iter(pieces.items()), ("", Tensor()))
    for key, piece in pieces.items():
        if type(piece) not in (nn.Parameter, Tensor):
            raise LeftAlone(f"{key} is a {type(piece).__name__}, which cannot be stacked")
        if uses[_memory(piece)] > 1:
            raise LeftAlone(f"{key} is tied to another parameter, and stacking would untie it")
        if piece._backward_hooks or piece._post_accumulate_grad_hooks:
            raise LeftAlone(f"the hooks on {key} would no longer run")
        if piece.requires_grad != first.requires_grad:
            raise LeftAlone(f"it is partly frozen: {key} and {first_key} would be one parameter")
        if (piece.device, piece.dtype) != (first.device, first.dtype):
            raise LeftAlone(f"{key} and {first_key} differ in device or dtype")


def _memory(tensor: Tensor) -> Hashable:
    """Equal for tensors that were tied, as objects or through `.data`."""
    plain = type(tensor) in (nn.Parameter, Tensor) and not tensor.is_sparse
    return (tensor.device, tensor.data_ptr()) if plain and not tensor.is_meta else id(tensor)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
