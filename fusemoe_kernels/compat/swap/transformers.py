"""Switching the experts of a transformers model to our backend.

This imports transformers, so it is only imported for a model that has such experts.
"""

import inspect
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.integrations import moe

from fusemoe_kernels.compat.swap.differences import NO_SECOND_DERIVATIVE
from fusemoe_kernels.compat.swap.report import LeftAlone, Report
from fusemoe_kernels.compat.transformers import NAME, fused_activation
from fusemoe_kernels.runtime.checks import FLOATS

# These compute what the interface defines and nothing else, as our backend does.
_GENERIC = ("auto", "grouped_mm", "batched_mm")
_ROUNDING = "it rounds differently, which in 16 bits can tip a later router or a generated token"
_TO_SWITCH_ANYWAY = f"to switch anyway, call set_experts_implementation({NAME!r})"


def switch_experts(model: nn.Module, found: dict[str, Any], report: Report) -> None:
    """The backend is a setting of the config, so experts that share one switch together."""
    by_config: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, experts in found.items():
        by_config[id(experts.config)][name] = experts
    for group in by_config.values():
        reasons = {}
        for name, experts in group.items():
            try:
                _check_implementation(experts, model)
                _check_weights(experts)
            except LeftAlone as reason:
                reasons[name] = str(reason)
        for name, experts in group.items():
            if reasons:
                shared = f"it shares its config with {next(iter(reasons))}, which is left alone"
                report.left_alone[name] = reasons.get(name, shared)
            else:
                # The public setter would also reach sub-configs, whose experts may be left alone.
                experts.config._experts_implementation_internal = NAME
                how = "expert_ffn" if fused_activation(experts) else "grouped_linear"
                report.swapped[name] = f"compat.transformers, on {how}"
                report.differences[name] = [_ROUNDING, NO_SECOND_DERIVATIVE]


def _check_implementation(experts: Any, model: nn.Module) -> None:
    current, kind = experts.config._experts_implementation, type(experts)
    if current == NAME:
        raise LeftAlone(f"it runs on {NAME!r} already")
    captured = inspect.getclosurevars(kind.forward).nonlocals
    if captured.get("experts_interface") is not moe.ALL_EXPERTS_FUNCTIONS:
        raise LeftAlone(f"{kind.__name__}.forward does not call transformers' usual backends")
    if current in _GENERIC:
        return
    if current not in ("eager", None):
        raise LeftAlone(f"{current!r} was chosen for it; {_TO_SWITCH_ANYWAY}")
    if not kind.forward.__module__.startswith("transformers.models."):
        raise LeftAlone(
            f"it runs its own forward, which may do more than a backend does; {_TO_SWITCH_ANYWAY}"
        )
    for owner in model.modules():
        # A model that is sensitive to rounding asks for "eager" when it is given the choice.
        owns = isinstance(owner, PreTrainedModel) and owner.config is experts.config
        if owns and _asks_for_eager(owner):
            raise LeftAlone(f"{type(owner).__name__} asks for 'eager'; {_TO_SWITCH_ANYWAY}")


def _asks_for_eager(model: Any) -> bool:
    usual = PreTrainedModel.get_correct_experts_implementation(model, None)
    return model.get_correct_experts_implementation(None) == "eager" != usual


def _check_weights(experts: Any) -> None:
    for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
        weight: Any = getattr(experts, name, None)
        # FSDP and expert parallelism put plain tensors in a DTensor's place for each call.
        if type(weight) not in (nn.Parameter, Tensor, DTensor):
            raise LeftAlone(f"{name} is a {type(weight).__name__}, which the kernels cannot read")
        if weight.dtype not in FLOATS:
            raise LeftAlone(f"{name} is {weight.dtype}, which the kernels cannot read")
