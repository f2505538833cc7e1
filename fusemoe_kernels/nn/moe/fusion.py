"""Dense fusion: one expert for each modality."""

import functools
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
from fusemoe_kernels.nn.gates.calls import call_gate, rule_of
from fusemoe_kernels.nn.gates.running import GatedLayer
from fusemoe_kernels.nn.moe.balance import Balance, auxiliary_loss, balance_terms
from fusemoe_kernels.nn.moe.experts import run_one_expert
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
    are present. There is no capacity. The keywords are those of `MoE`.

    Args:
        modalities: Their names. The experts are stacked in this order.
        width: The size of each modality's features.
        hidden: The size of each expert's hidden layer.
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
        rule = rule_of(self.gate)
        if rule.score != "softmax" or rule.scale != 1 or not rule.follows_logits:
            raise ValueError(
                "DenseFusion mixes all present modalities by a softmax, so its gate can have no "
                f"score, scale, bias_rate or top_groups; got {self.gate}"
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
        """Mix the modalities of each sample.

        Args:
            inputs: `{name: [..., width]}`, all of one shape. A name left out is missing throughout.
            present: `{name: [...]}`, non-zero where a sample has the modality. A name left out is
                present throughout.

        Returns:
            The output `[..., out_features]`, which is 0 where no modality is present, and the
                auxiliary loss.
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
        aux_loss = auxiliary_loss(self.gate, mixed, None, self.balance, self.balance_coef)
        if observers:
            run_expert = functools.partial(run_one_expert, self.experts, count)
            # Each token's first present modality stands for it, when the experts are compared.
            samples = x[kept.byte().argmax(0), torch.arange(x.shape[1], device=x.device)]
            seen = Observation({"": shape}, indices, indices, weights, count, samples, run_expert)
            report(self, seen)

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
