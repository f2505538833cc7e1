"""Calling gates, the user's own too, one by one or as one gate with several routers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import named_modules
from fusemoe_kernels.nn.gates.choices import ChoiceRule
from fusemoe_kernels.nn.gates.top_k import Noise, TopKGate
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.checks import check_same


class GateDict(nn.Module):
    """Gate modules by name, called as one gate with a router for each: x is [G, T, width]."""

    def __init__(self, gates: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.gates = named_modules("gate", gates)
        self.routers = len(gates)
        first = rule_of(next(iter(gates.values())))
        for name, gate in gates.items():
            own = rule_of(gate)
            for option in ("normalize", "score", "scale", "expert_groups", "top_groups"):
                found, expected = getattr(own, option), getattr(first, option)
                check_same(option, f"gate[{name!r}]", found, "the first gate", expected)

    @property
    def rule(self) -> ChoiceRule:
        rules = [rule_of(gate) for gate in self.gates.values()]
        biases = [rule.selection_bias for rule in rules]
        given = [bias for bias in biases if bias is not None]
        if len(given) == 0:
            return rules[0]
        rows = [torch.zeros_like(given[0]) if bias is None else bias for bias in biases]
        return rules[0]._replace(selection_bias=torch.stack(rows))

    @property
    def noisy(self) -> bool:
        return any([getattr(gate, "noisy", False) for gate in self.gates.values()])

    def forward(
        self, x: Tensor, token_mask: Tensor | None = None, *, return_noise: bool = False
    ) -> Any:
        results = [
            call_gate(gate, x[g], None if token_mask is None else token_mask[g])
            for g, gate in enumerate(self.gates.values())
        ]
        gating = Gating(*[torch.stack([own[i] for own, _ in results]) for i in range(3)])
        if not return_noise:
            return gating
        noises = [noise for _, noise in results if noise is not None]
        if len(noises) == 0:
            return gating, None
        if len(noises) < len(results):
            raise ValueError("the gates of one layer must all be noisy, or none of them")
        return gating, Noise(*[torch.stack([noise[i] for noise in noises]) for i in range(2)])


def rule_of(gate: nn.Module) -> ChoiceRule:
    """A user's gate is taken to weigh by a softmax, over all experts if its `normalize` says so."""
    if isinstance(rule := getattr(gate, "rule", None), ChoiceRule):  # through a wrapper too
        return rule
    return ChoiceRule(normalize=getattr(gate, "normalize", None))


def call_gate(gate: nn.Module, x: Tensor, token_mask: Tensor | None) -> tuple[Gating, Noise | None]:
    """Call a built-in gate or the user's own."""
    if gate.training and isinstance(gate, TopKGate | GateDict) and gate.noisy:
        return gate(x, token_mask, return_noise=True)
    gating = gate(x, token_mask)
    if not isinstance(gating, Gating):
        raise TypeError(f"gate must return an fk.Gating, got {type(gating).__name__}")
    return gating, None
