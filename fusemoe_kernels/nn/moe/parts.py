"""A layer's `gate`, `experts` and `shared_experts` arguments, turned into modules that fit it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fusemoe_kernels.nn.gates.calls import GateDict
from fusemoe_kernels.nn.gates.kmeans import KMeansGate
from fusemoe_kernels.nn.gates.projected import AttentionGate, MLPGate
from fusemoe_kernels.nn.gates.top_k import GATE_DEFAULTS, Gate, TopKGate
from fusemoe_kernels.nn.moe.experts import Experts, SharedExperts, SharedLayerExperts
from fusemoe_kernels.ops.gate.gating import GATES
from fusemoe_kernels.runtime.checks import check_choice, check_int, check_same

GateArgument = str | nn.Module | Mapping[str, nn.Module]

_OTHER_GATES = {"mlp": MLPGate, "attention": AttentionGate, "kmeans": KMeansGate}
_EXPERT_DEFAULTS = {"out_features": None, "activation": "gelu", "dropout": 0.0, "bias": True}


def build_gate(
    gate: GateArgument,
    width: int,
    num_experts: int,
    top_k: int,
    routers: Sequence[str] | None,
    **options: Any,
) -> nn.Module:
    """`routers` names the routers, or is None for a single one."""
    count = None if routers is None else len(routers)
    if isinstance(gate, str):
        check_choice("gate", gate, (*GATES, *_OTHER_GATES))
        if gate in _OTHER_GATES:
            return _OTHER_GATES[gate](width, num_experts, top_k, routers=count, **options)
        return Gate(width, num_experts, top_k, kind=gate, routers=count, **options)

    _refuse_options("gate", options, GATE_DEFAULTS)
    if routers is not None and isinstance(gate, Mapping | nn.ModuleDict):
        check_same("names", "gate", sorted(gate), "the routers", sorted(routers))
        sizes = (width, num_experts, top_k)
        return GateDict({name: build_gate(gate[name], *sizes, None) for name in routers})
    if not isinstance(gate, nn.Module):
        raise TypeError(f"gate must be a name or a module, got {type(gate).__name__}")
    if routers is not None and getattr(gate, "routers", None) != count:
        raise ValueError(
            f"gate must have a router for each of {list(routers)}: pass a dict of gates by name, "
            f"or a built-in gate with routers={count}; got one {type(gate).__name__}"
        )
    if isinstance(gate, TopKGate):
        sizes_of_layer = {"width": width, "num_experts": num_experts, "top_k": top_k}
        for name, size in (sizes_of_layer | {"routers": count}).items():
            check_same(name, "gate", getattr(gate, name), "the layer", size)
    return gate


def build_experts(
    experts: nn.Module | None, width: int, hidden: int, num_experts: int, **options: Any
) -> nn.Module:
    if experts is None:
        return Experts(width, hidden, num_experts, **options)
    if type(experts) is nn.ModuleList or not isinstance(experts, nn.Module):
        raise TypeError(
            "experts must be a module called as (x, weights, plan), such as "
            f"fk.nn.ExpertList(modules); got {type(experts).__name__}"
        )
    _refuse_options("experts", options, _EXPERT_DEFAULTS)
    own = getattr(experts, "num_experts", num_experts)
    check_same("number of experts", "experts", own, "the layer's pools", num_experts)
    return experts


def build_shared_experts(shared: int | nn.Module, gated: bool, pool: nn.Module) -> nn.Module | None:
    """A number stands for that many experts like those of `pool`."""
    if isinstance(shared, nn.Module):
        _refuse_options("shared_experts", {"shared_gate": gated}, {"shared_gate": False})
        return shared
    check_int("shared_experts", shared, 0)
    if shared == 0:
        if gated:
            raise ValueError("shared_gate=True needs shared experts, got shared_experts=0")
        return None
    if not isinstance(pool, Experts | SharedLayerExperts):
        raise ValueError(
            f"shared_experts={shared} cannot copy the experts of {type(pool).__name__}: "
            "pass a module, such as fk.nn.SharedExperts(width, hidden)"
        )
    return SharedExperts(
        pool.width,
        shared * pool.hidden,
        gated=gated,
        out_features=pool.out_features,
        activation=pool.activation,
        dropout=pool.dropout,
        bias=pool.b1 is not None,
        device=pool.w1.device,
        dtype=pool.w1.dtype,
    )


def _refuse_options(argument: str, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for name, default in defaults.items():
        if options.get(name, default) != default:
            raise ValueError(
                f"{name}={options[name]!r} cannot change the module passed as {argument}: "
                "set it on that module"
            )
