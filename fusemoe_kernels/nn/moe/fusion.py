"""Dense fusion: one expert for each modality."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import (
    check_features,
    check_modalities,
    check_named,
    check_token_mask,
    distinct_names,
    refuse_per_sample_gradients,
)
from fusemoe_kernels.nn.gates.calls import call_gate
from fusemoe_kernels.nn.gates.kmeans import GatedLayer
from fusemoe_kernels.nn.moe.balance import Balance, auxiliary_loss, balance_terms
from fusemoe_kernels.nn.moe.observation import Observation, observers, report
from fusemoe_kernels.nn.moe.parts import build_experts, build_gate
from fusemoe_kernels.nn.names import SavesNames
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.ops.routing.functions import route
from fusemoe_kernels.runtime.checks import check_int, check_number, check_same, python_arguments


class DenseFusion(GatedLayer, SavesNames):
    """Fuses modalities into one vector: each has its own expert, and all are mixed.

    The gate reads the concatenated features. Its weights are a softmax over the modalities that
    are present. The options are those of `MoE`.
    """

    @python_arguments
    def __init__(
        self,
        modalities: Iterable[str],
        width: int,
        hidden: int,
        *,
        gate: str | nn.Module = "softmax",
        temperature: float = 1.0,
        noisy: bool = False,
        experts: nn.Module | None = None,
        out_features: int | None = None,
        activation: str = "gelu",
        dropout: float = 0.0,
        bias: bool = True,
        balance: Balance = None,
        balance_coef: float = 0.01,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.modalities = distinct_names("modalities", modalities)
        check_int("width", width, 1)
        check_number("balance_coef", balance_coef, 0)
        self.width, self.balance_coef = width, balance_coef
        self.balance = balance_terms(balance, compares_modalities=False)
        count = len(self.modalities)
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self.gate = build_gate(
            gate,
            count * width,
            count,
            count,
            None,
            temperature=temperature,
            noisy=noisy,
            **placement,
        )
        self.experts = build_experts(
            experts,
            width,
            hidden,
            count,
            out_features=out_features,
            activation=activation,
            dropout=dropout,
            bias=bias,
            **placement,
        )
        self._tie_gates_to_experts()

    def stacked_names(self) -> dict[str, list[str]]:
        return {"modalities": list(self.modalities)}

    def forward(
        self, inputs: Mapping[str, Tensor], present: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """({name: [..., width]}, {name: [...]}) -> (output [..., out], aux_loss).

        A name left out of `inputs` is missing throughout. With no modality the output is 0.
        """
        refuse_per_sample_gradients(self)
        x, kept = self._stack(inputs, {} if present is None else present)
        shape, count = x.shape[1:-1], len(self.modalities)
        x, kept = (
            x.reshape(count, math.prod(shape), self.width),
            kept.reshape(count, math.prod(shape)),
        )
        gating, noise = call_gate(self.gate, x.transpose(0, 1).flatten(1), kept.any(0))

        # The gate's softmax, taken again over the present modalities, in their own order.
        scores = gating.logits if noise is None else gating.logits + noise.values
        lowest = torch.finfo(scores.dtype).min
        weights = scores.masked_fill(~kept.T, lowest).softmax(-1) * kept.T
        weights = weights + gating.weights[:, :0].sum()  # reaches weights that only these use
        indices = torch.where(kept.T, torch.arange(count, device=x.device), -1)  # [T, M]
        mixed = Gating(
            weights.gather(1, gating.indices.clamp_min(0)), gating.indices, gating.logits
        )
        aux_loss = auxiliary_loss(mixed, None, self.balance, self.balance_coef)
        if observers:
            report(self, Observation({"": shape}, indices, indices, weights, count))

        # Each modality's features are tokens with one choice. The padded plan fits any pool.
        padded = getattr(self.experts, "takes_capacity", False)
        plan = route(indices.T.reshape(-1, 1), count, capacity=x.shape[1], padded=padded)
        capacity = {"capacity": x.shape[1]} if padded else {}
        y = self.experts(x.flatten(0, 1), weights.T.reshape(-1, 1), plan, **capacity)
        return y.reshape(count, *shape, y.shape[-1]).sum(0).to(y.dtype), aux_loss

    def extra_repr(self) -> str:
        return f"{list(self.modalities)}, balance={self.balance}, balance_coef={self.balance_coef}"

    def _stack(
        self, inputs: Mapping[str, Tensor], present: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The features [M, ..., width], 0 where they are missing, and the presence [M, ...]."""
        check_modalities("inputs", inputs, self.modalities)
        check_named("present", present, self.modalities)
        first = next(iter(inputs.values()))
        for name, x in inputs.items():
            check_features(f"inputs[{name!r}]", x, self.width)
            check_same("shape", f"inputs[{name!r}]", x.shape, "the others", first.shape)
            check_token_mask(f"present[{name!r}]", present.get(name), f"inputs[{name!r}]", x)
        kept = torch.stack(
            [
                present[name].bool()
                if name in inputs and name in present
                else first.new_full(first.shape[:-1], name in inputs, dtype=torch.bool)
                for name in self.modalities
            ]
        )
        x = torch.stack([inputs.get(name, first) for name in self.modalities])
        return zero_masked(x, kept), kept
