"""Mixtures of experts over several modalities or tasks, in one gate, plan and expert pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.nn.checks import (
    Named,
    check_features,
    check_modalities,
    check_named,
    check_stacked,
    check_token_mask,
    distinct_names,
)
from fusemoe_kernels.nn.gates.calls import GateDict, call_gate
from fusemoe_kernels.nn.gates.top_k import Noise
from fusemoe_kernels.nn.moe import segments
from fusemoe_kernels.nn.moe.balance import auxiliary_loss
from fusemoe_kernels.nn.moe.planning import Choice, Routing, check_routing, plan_choices
from fusemoe_kernels.nn.moe.routed import RoutedLayer
from fusemoe_kernels.nn.moe.segments import Tokens
from fusemoe_kernels.nn.names import SavesNames
from fusemoe_kernels.nn.tensors import regroup
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.checks import check_choice, check_int, check_same, python_arguments
from fusemoe_kernels.runtime.plain import members

NamedMasks = Mapping[str, Tensor | None]


class MultimodalMoE(RoutedLayer, SavesNames):
    """An `MoE` over the tokens of several modalities.

    Whatever the router, all modalities share one gate call, one plan and one expert pass. Shared
    experts serve all of them. Each router has its own selection bias and balance loss, and the
    losses are summed. A capacity counts the tokens of its own pool, and with `priority="position"`
    the modalities listed first go first.

    Args:
        modalities: Their names. Routers and pools are stacked in this order, and a state dict that
            was saved with another is refused.
        width: The size of a token.
        hidden: The size of each expert's hidden layer.
        num_experts: The number of experts in a pool.
        top_k: How many experts a token chooses.
        router: "joint" has one gate, "permod" a gate for each modality over one pool, and
            "disjoint" a gate and a pool for each.
        **options: Those of `MoE`. `gate` may also be a dict of gates by modality. Over one pool,
            `balance` may also be "entropy", which falls as the modalities take different experts.
    """

    _argument = "modalities"

    @python_arguments
    def __init__(
        self,
        modalities: Iterable[str],
        width: int,
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        *,
        router: str = "permod",
        **options: Any,
    ) -> None:
        check_choice("router", router, ("joint", "permod", "disjoint"))
        check_int("width", width, 1)
        self.modalities, self.router = distinct_names("modalities", modalities), router
        super().__init__(width, hidden, num_experts, top_k, **options)

    def stacked_names(self) -> dict[str, list[str]]:
        stacks_routers = self.router != "joint" and not isinstance(self.gate, GateDict)
        return {self._argument: list(self.modalities)} if stacks_routers or self.pools > 1 else {}

    def forward(
        self,
        inputs: Named | Tensor,
        token_mask: NamedMasks | Tensor | None = None,
        *,
        routing: Routing | None = None,
    ) -> tuple[Any, Tensor]:
        """Route every modality's tokens, and mix their experts.

        Args:
            inputs: `{name: [..., width]}`. Shapes may differ, and names may be left out. Modalities
                of one shape may also come stacked as `[M, ..., width]`, which saves two copies.
            token_mask: Non-zero for real tokens: `{name: [...]}`, or one mask for all modalities,
                or `[M, ...]` with stacked inputs.
            routing: The result of `decide`, in place of the gate and the plan.

        Returns:
            `{name: [..., out_features]}`, stacked if `inputs` was, and the auxiliary loss.
        """
        tokens = self._flatten(inputs, token_mask)
        if routing is None:
            routing = plan_choices(self, self._choose(tokens), tokens)
        else:
            check_routing(routing, tokens)
        y, aux_loss = self._mix(tokens, routing), routing.aux_loss
        if isinstance(inputs, Tensor):
            return y.reshape(*inputs.shape[:-1], y.shape[-1]), aux_loss
        parts = dict(zip(self.modalities, y.split(list(tokens.sizes)), strict=True))
        shapes = tokens.shapes
        return {name: parts[name].reshape(*shapes[name], y.shape[-1]) for name in inputs}, aux_loss

    @torch.no_grad()
    def decide(
        self, inputs: Named | Tensor, token_mask: NamedMasks | Tensor | None = None
    ) -> Routing:
        """Run the gate and the plan alone, as `MoE.decide` does, on the inputs of `forward`."""
        tokens = self._flatten(inputs, token_mask)
        return plan_choices(self, self._choose(tokens), tokens)

    def extra_repr(self) -> str:
        return f"{list(self.modalities)}, router={self.router!r}, {super().extra_repr()}"

    def _flatten(self, inputs: Named | Tensor, token_mask: Any) -> Tokens:
        if isinstance(inputs, Tensor):
            return self._flatten_stacked(inputs, token_mask)
        check_modalities("inputs", inputs, self.modalities)
        if token_mask is None or isinstance(token_mask, Tensor):
            token_mask = {name: token_mask for name in inputs}
        check_named("token_mask", token_mask, self.modalities)
        for name, x in inputs.items():
            check_features(f"inputs[{name!r}]", x, self.width)
            check_token_mask(f"token_mask[{name!r}]", token_mask.get(name), f"inputs[{name!r}]", x)

        given = [name for name in self.modalities if name in inputs]
        rows = {name: regroup(inputs[name], -1, self.width) for name in given}
        shapes = {
            name: inputs[name].shape[:-1] if name in rows else (0,) for name in self.modalities
        }
        sizes = tuple([rows[name].shape[0] if name in rows else 0 for name in self.modalities])
        mask = None
        if any([token_mask.get(name) is not None for name in given]):
            mask = torch.cat([_flat_mask(token_mask.get(name), rows[name]) for name in given])
        return Tokens(torch.cat(list(rows.values())), mask, shapes, sizes)

    def _flatten_stacked(self, inputs: Tensor, token_mask: Tensor | None) -> Tokens:
        count = len(self.modalities)
        check_stacked("inputs", inputs, count, self.width)
        check_token_mask("token_mask", token_mask, "inputs", inputs)
        shape = inputs.shape[1:-1]
        mask = None if token_mask is None else token_mask.flatten()
        shapes = {name: shape for name in self.modalities}
        return Tokens(regroup(inputs, -1, self.width), mask, shapes, (math.prod(shape),) * count)

    def _choose(self, tokens: Tokens) -> Choice:
        x, mask, _, sizes = tokens
        count, terms, coef = len(sizes), self.balance, self.balance_coef
        if self.router == "joint" and "entropy" not in terms:
            return super()._choose(tokens)
        (gate,) = members(self, "gate")
        if self.router == "joint":
            gating, noise = call_gate(gate, x, mask)
            self._check_gating(gating, x.shape[:-1])
            by_modality, stacked_noise = _stack_gating(gating, noise, sizes)
            aux_loss = auxiliary_loss(gate, by_modality, stacked_noise, terms, coef, 1, count)
            return Choice(gating, None if noise is None else noise.values, aux_loss)

        stacked = segments.stack(x, sizes)
        gating, noise = call_gate(gate, stacked, segments.stack_mask(mask, sizes, x))
        self._check_gating(gating, stacked.shape[:-1])
        flat = Gating(*[segments.unstack(field, sizes) for field in gating])
        # The loss takes equal runs of tokens, and has nothing to reshape if they come flat.
        runs = flat if noise is None and segments.even(sizes) else gating
        aux_loss = auxiliary_loss(gate, runs, noise, terms, coef, count, count)
        return Choice(
            flat, None if noise is None else segments.unstack(noise.values, sizes), aux_loss
        )


class MultiTaskMoE(MultimodalMoE):
    """Routes the same tokens once for each task, over one pool of experts and in one pass.

    Args:
        tasks: Their names. Each gets a router.
        width: The size of a token.
        hidden: The size of each expert's hidden layer.
        num_experts: The number of experts.
        top_k: How many experts a token chooses for each task.
        **options: Those of `MultimodalMoE`, less `router`.
    """

    _argument = "tasks"

    @python_arguments
    def __init__(
        self,
        tasks: Iterable[str],
        width: int,
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        **options: Any,
    ) -> None:
        tasks = distinct_names("tasks", tasks)
        super().__init__(tasks, width, hidden, num_experts, top_k, router="permod", **options)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        token_mask: NamedMasks | Tensor | None = None,
        *,
        tasks: Sequence[str] | None = None,
        routing: Routing | None = None,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Mix the experts for each task.

        Args:
            x: The tokens, `[..., width]`.
            token_mask: Non-zero for real tokens: `[...]`, or a dict of such masks by task.
            tasks: The tasks to compute. None means all.
            routing: The result of `decide`, in place of the gate and the plan.

        Returns:
            `{task: [..., out_features]}`, and the auxiliary loss.
        """
        return super().forward(self._for_each(x, tasks), token_mask, routing=routing)

    def decide(  # type: ignore[override]
        self,
        x: Tensor,
        token_mask: NamedMasks | Tensor | None = None,
        *,
        tasks: Sequence[str] | None = None,
    ) -> Routing:
        """Run the gate and the plan alone, as `MoE.decide` does, on the inputs of `forward`."""
        return super().decide(self._for_each(x, tasks), token_mask)

    def _for_each(self, x: Tensor, tasks: Sequence[str] | None) -> Named:
        check_features("x", x, self.width)
        inputs = {
            task: x
            for task in (self.modalities if tasks is None else distinct_names("tasks", tasks))
        }
        check_named("tasks", inputs, self.modalities)
        return inputs


def _flat_mask(mask: Tensor | None, rows: Tensor) -> Tensor:
    if mask is None:
        return rows.new_ones(rows.shape[0], dtype=torch.bool)
    check_same("device", "token_mask", mask.device, "inputs", rows.device)
    return mask.flatten().bool()


def _stack_gating(
    gating: Gating, noise: Noise | None, sizes: tuple[int, ...]
) -> tuple[Gating, Noise | None]:
    """The same with one row for each modality, padded with masked tokens."""
    weights, logits = segments.stack(gating.weights, sizes), segments.stack(gating.logits, sizes)
    stacked = Gating(weights, segments.stack(gating.indices, sizes, -1), logits)
    if noise is None:
        return stacked, None
    return stacked, Noise(
        segments.stack(noise.values, sizes), segments.stack(noise.scale, sizes, 1)
    )
