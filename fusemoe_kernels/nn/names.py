"""Weights stacked by modality or task are saved with their names, which loading checks."""

import json
import zlib
from typing import Any

import torch
from torch import Tensor, nn

KEY = "_extra_state"  # torch's name for what `get_extra_state` returns
_MOST_PADDING = 1021


class SavesNames(nn.Module):
    """Keeps `stacked_names()` in the state dict, and refuses a state with others or another order.

    They are saved as bytes of JSON in a tensor like the weights, which any format can hold and
    which survives casts and averages. Its length depends on the order too, so that loaders that
    write in place and compare only shapes, as torch.distributed.checkpoint does, refuse as well.
    """

    def __init__(self) -> None:
        super().__init__()
        # accelerate loads a key only if it is listed here. An empty entry is no buffer to DDP.
        self._buffers[KEY] = None
        self._non_persistent_buffers_set.add(KEY)

    def stacked_names(self) -> dict[str, list[str]]:
        """The arguments whose order gives the weights their meaning."""
        raise NotImplementedError

    def get_extra_state(self) -> Tensor:
        text = json.dumps(self.stacked_names()).encode()
        text += b" " * (zlib.crc32(text) % _MOST_PADDING)
        weights = (p for p in self.parameters() if p.is_floating_point() and p.element_size() > 1)
        like = next(weights, torch.empty(0))
        return torch.tensor(list(text), dtype=like.dtype, device=like.device)

    _extra_state = property(get_extra_state)

    def set_extra_state(self, state: Tensor) -> None:
        if state.is_meta:
            return
        try:
            saved = json.loads(bytes(state.round().long().tolist()))
        except ValueError:
            raise RuntimeError(
                f"this {type(self).__name__}'s saved names are damaged. If the weights are those "
                f'of {self.stacked_names()}, delete the keys that end in "{KEY}"'
            ) from None
        self._check_names(saved)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name != KEY:  # transformers fills each key that a file lacks with garbage
            super().register_buffer(name, tensor, persistent)

    def _check_names(self, saved: dict[str, list[str]]) -> None:
        for argument, own in self.stacked_names().items():
            if saved.get(argument, own) != own:
                raise RuntimeError(
                    f"the weights were saved for {argument} {saved[argument]}, but this "
                    f"{type(self).__name__} has {own}. Build it with the saved ones, in that "
                    f'order. If they were only renamed, delete the keys that end in "{KEY}"'
                )

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(state, prefix, *rest)
        if not self.stacked_names():
            del state[prefix + KEY]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Format 1 has no names. A refusal comes before any weight is overwritten.
        self.set_extra_state(state.setdefault(prefix + KEY, self.get_extra_state()))
        super()._load_from_state_dict(state, prefix, *rest)
