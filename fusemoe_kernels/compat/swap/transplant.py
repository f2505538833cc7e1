"""Turning a module into its stand-in, in place."""

from typing import Any

from torch import Tensor, nn

from fusemoe_kernels.compat.experts import Blueprint, flat_list
from fusemoe_kernels.compat.routers import RouterList, as_router
from fusemoe_kernels.compat.swap.optimizers import optimized_ids


def transplant(module: Any, stand_in: nn.Module) -> list[str]:
    """Make `module` what `stand_in` (on the meta device) is. Returns what changes for its routers.

    The object stays the same, with its children, parameters, hooks and other attributes.
    """
    own = list(module.parameters())
    routers: list[nn.Parameter] = []
    for name, child in stand_in.named_children():
        if name not in module._modules:
            registered = _registered(child, vars(module).pop(name, None), own[0])
            module.add_module(name, registered.train(module.training))
            routers += registered.parameters()

    module.__class__ = type(stand_in)
    common = vars(nn.Module())
    vars(module).update({key: x for key, x in vars(stand_in).items() if key not in common})
    if blueprint := getattr(module, "_blueprint", None):
        expert = flat_list(module.experts)[0]
        module._blueprint = Blueprint.of(expert, blueprint.hidden_act, blueprint.names)
    return _settle_training(routers, own) if routers else []


def _registered(empty: Any, listed: list[Tensor] | None, like: Tensor) -> nn.Module:
    """Routers that the original kept in a Python list, or made anew in each call.

    `.to()` never reached them, so they go where the layer's parameters are.
    """
    # Loading a model that was built on the meta device leaves those in a list there, still 0.
    if listed is None or all(weight.is_meta for weight in listed):
        for part in empty.modules():
            for name, weight in list(part.named_parameters(recurse=False)):
                setattr(part, name, as_router(like.new_zeros(weight.shape)))
        return empty
    weights = [x if isinstance(x, nn.Parameter) else nn.Parameter(x.detach()) for x in listed]
    return RouterList(weights).to(like)


def _settle_training(routers: list[nn.Parameter], others: list[nn.Parameter]) -> list[str]:
    """Newly registered routers train, unless whatever trains the layer has missed them."""
    optimized = optimized_ids(routers + others)
    missed = [weight for weight in routers if id(weight) not in optimized]
    if not missed:
        return []
    for weight in missed:
        weight.grad = None  # nothing has ever cleared it
    if not any(weight.requires_grad for weight in others):
        reason = "like the rest of the layer"
    elif any(id(weight) in optimized for weight in others):
        # Their gradients would grow without end, and through clipping shrink all the others.
        reason = "since an existing optimiser holds the rest of the layer; to train them, call "
        reason += "fk.accelerate before making it"
    else:
        return ["its routers now train and are saved, which they never were in the original"]
    for weight in missed:
        weight.requires_grad_(False)
    return [f"its routers are now saved. They are frozen, {reason}"]
