"""What the stand-ins need to load checkpoints that were not saved as they are today."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

State = dict[str, Any]


def unstack_experts(state: State, prefix: str, experts: Any, layers: Sequence[str]) -> None:
    """Format 1 saved `experts.fc1.weight` [E, out, in] under FSDP. Give each expert its own key.

    `layers` are an expert's names for fc1 and fc2.
    """
    paths = [str(e) for e in range(len(experts))]
    if isinstance(experts[0], nn.ModuleList):
        paths = [f"{pool}.{e}" for pool in paths for e in range(len(experts[0]))]
    for stacked, layer in zip(("fc1", "fc2"), layers, strict=True):
        for kind in ("weight", "bias"):
            keys = [f"{prefix}experts.{path}.{layer}.{kind}" for path in paths]
            unstack(state, f"{prefix}experts.{stacked}.{kind}", keys)


def unstack(state: State, key: str, keys: Sequence[str]) -> None:
    """Put the slices of `state[key]` under `keys`. One that does not fit stays, to be reported."""
    if isinstance(stack := state.get(key), Tensor) and stack.shape[:1] == (len(keys),):
        state.update(zip(keys, state.pop(key).unbind(), strict=True))


def separate_slices(state: State, prefix: str, local_metadata: State) -> None:
    """Format 1's tensors share memory. As parameters, they would pass for tied weights."""
    if local_metadata.get("assign_to_params_buffers"):
        for key, x in state.items():
            is_own = key.startswith(prefix) and type(x) is Tensor
            if is_own and x.untyped_storage().nbytes() > x.nbytes:
                state[key] = x.clone()


def is_under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)  # set by both generations of FSDP


# Every module gets the same error list during one load_state_dict, which tells loads apart.
_last_warned_load: list[str] | None = None


def warn_once_per_load(message: str, error_msgs: list[str]) -> None:
    global _last_warned_load
    if error_msgs is not _last_warned_load:
        _last_warned_load = error_msgs
        warnings.warn(message, stacklevel=2)
