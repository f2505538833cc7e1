"""State dicts that hold a stacked parameter as the original's separate tensors."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Any]


class SavedInPieces(nn.Module):
    """A module whose state dict has a key for each slice of its stacked parameters.

    The saved slices are views, so writing to them changes the module, as with any state dict.
    Under FSDP, which needs the parameters' own names, the stacks are saved whole. Both forms load.
    """

    def piece_keys(self) -> dict[str, list[str]]:
        """For each stacked parameter, the keys of its slices along the first axis."""
        raise NotImplementedError

    def state_dict(  # type: ignore[override]
        self, *, destination: State | None = None, prefix: str = "", keep_vars: bool = False
    ) -> State:
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)  # type: ignore[type-var]
        assert state is not None
        if is_under_fsdp(self):
            return state
        stacks = [
            zip(keys, state.pop(prefix + name).unbind(), strict=True)
            for name, keys in self.piece_keys().items()
        ]
        for pieces in zip(*stacks, strict=True):  # one expert after another, like the original
            state.update((prefix + key, piece) for key, piece in pieces)
        return state

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: State,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # `state_dict` is load_state_dict's own copy, and the submodules are served from it.
        for name, keys in self.piece_keys().items():
            if prefix + name not in state_dict:
                current = self.get_parameter(name)
                found = _take(state_dict, [prefix + key for key in keys], current, error_msgs)
                missing_keys += [prefix + key for key in keys if prefix + key not in found]
                pieces = [found.get(prefix + key) for key in keys]
                state_dict[prefix + name] = _stack(pieces, current)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def is_under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)  # set by both generations of FSDP


def _take(state: State, keys: list[str], stack: Tensor, errors: list[str]) -> State:
    """Remove these keys from `state`, and return them. Those that do not fit become None."""
    found = {key: state.pop(key) for key in keys if key in state}
    for key, piece in found.items():
        if not isinstance(piece, Tensor) or piece.shape != stack.shape[1:]:
            came = list(piece.shape) if isinstance(piece, Tensor) else type(piece).__name__
            errors.append(f"size mismatch for {key}: got {came}, expected {list(stack.shape[1:])}")
            found[key] = None
    return found


@torch.no_grad()
def _stack(pieces: list[Tensor | None], current: nn.Parameter) -> Tensor:
    """A slice that the checkpoint lacks keeps its current value."""
    given = [piece for piece in pieces if piece is not None]
    if len(given) == len(pieces):
        return torch.stack(given)
    if not given or current.is_meta:
        return current
    pairs = zip(pieces, current, strict=True)
    return torch.stack([own if piece is None else piece.to(own) for piece, own in pairs])


# Every module gets the same error list during one load_state_dict, which tells loads apart.
_last_warned_load: list[str] | None = None


def warn_once_per_load(message: str, error_msgs: list[str]) -> None:
    global _last_warned_load
    if error_msgs is not _last_warned_load:
        _last_warned_load = error_msgs
        warnings.warn(message, stacklevel=2)
