"""Turning a module into its stand-in, in place."""

import torch
from torch import Tensor, nn

from fusemoe_kernels.compat.routers import ROUTER_WEIGHTS
from fusemoe_kernels.compat.state import SavedInPieces
from fusemoe_kernels.compat.swap.structure import stacks, tensors_by_key


def transplant(module: nn.Module, stand_in: nn.Module) -> list[Tensor]:
    """Make `module` what `stand_in` (on the meta device) is. Returns the tensors that got stacked.

    The object stays the same, with its hooks and its other attributes. So do the parameters and
    the children that need no stacking.
    """
    for name, child in stand_in.named_children():
        if not isinstance(child, SavedInPieces):
            setattr(stand_in, name, getattr(module, name))
    tensors, stacked = tensors_by_key(module), stacks(stand_in)
    like = next(module.parameters())
    # Freezing the model could not reach the routers that it had not registered.
    trains = any(parameter.requires_grad for parameter in module.parameters())

    replaced = []
    for name, empty in tensors_by_key(stand_in).items():
        keys = stacked.get(name, [name])
        if keys[0] not in tensors:
            tensor: Tensor = nn.Parameter(like.new_zeros(empty.shape), trains)
        elif name in stacked:
            pieces = [tensors[key] for key in keys]
            is_router = name.rpartition(".")[2] in ROUTER_WEIGHTS
            tensor = _stack(pieces, like if is_router else pieces[0], trains)
            replaced += pieces
        else:
            tensor = tensors[name]
        if tensor is not empty:
            path, _, attribute = name.rpartition(".")
            setattr(stand_in.get_submodule(path), attribute, tensor)

    module.__class__ = type(stand_in)
    common = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
    vars(module).update({key: x for key, x in vars(stand_in).items() if key not in common})
    for name in module._parameters:
        vars(module).pop(name, None)  # a list of routers would hide the parameter of its name
    return replaced


@torch.no_grad()
def _stack(pieces: list[Tensor], like: Tensor, trains: bool) -> nn.Parameter:
    stack = nn.Parameter(torch.stack(pieces).to(like), trains and pieces[0].requires_grad)
    if stack.requires_grad and any(p.is_leaf and p.grad is not None for p in pieces):
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in pieces]
        stack.grad = torch.stack(grads).to(like)
    return stack
