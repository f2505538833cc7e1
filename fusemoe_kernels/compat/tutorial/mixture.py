"""The tutorial's gate, its mixture layer and the functions around them."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.compat.experts import Blueprint, call_each
from fusemoe_kernels.compat.state import State, separate_slices, unstack_experts
from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.nn.moe.observation import dropless_observation, observers, report
from fusemoe_kernels.ops.experts.functions import expert_ffn
from fusemoe_kernels.ops.gate.functions import topk_gate, topk_select
from fusemoe_kernels.ops.routing.functions import combine, route
from fusemoe_kernels.runtime.checks import (
    check_int,
    check_positive,
    check_same,
    check_tensor,
    python_arguments,
    to_python,
)


class LaplaceGating(nn.Module):
    """A softmax over minus a token's distance to each expert's embedding.

    Args:
        hidden_dim: The width of the tokens.
        num_experts: The number of experts.
        temperature: What the distances are divided by.
        use_l2: Use the squared Euclidean distance in place of the Manhattan distance.
    """

    @python_arguments
    def __init__(
        self, hidden_dim: int, num_experts: int, temperature: float = 1.0, use_l2: bool = False
    ) -> None:
        super().__init__()
        check_int("hidden_dim", hidden_dim, 1)
        check_int("num_experts", num_experts, 1)
        check_positive("temperature", temperature)
        self.hidden_dim, self.num_experts = hidden_dim, num_experts
        self.temperature, self.use_l2 = temperature, use_l2
        self.expert_embeddings = nn.Parameter(torch.empty(num_experts, hidden_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the embeddings anew."""
        nn.init.xavier_uniform_(self.expert_embeddings)

    def forward(self, x: Tensor) -> Tensor:
        """Score the experts.

        Args:
            x: The tokens, `[T, hidden_dim]`.

        Returns:
            The probabilities, `[T, num_experts]`.
        """
        return self._probabilities(x, self.expert_embeddings).to(self.expert_embeddings.dtype)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_dim}, {self.num_experts}, "
            f"temperature={self.temperature}, use_l2={self.use_l2}"
        )

    def _probabilities(self, x: Tensor, embeddings: Tensor) -> Tensor:
        kind = "gaussian" if self.use_l2 else "laplace_l1"
        return topk_gate(x, embeddings, 1, kind=kind, temperature=self.temperature).logits.softmax(
            -1
        )


class SeparatedRouterMoELayer(nn.Module):
    """A router for each modality, over one pool of experts.

    As in the tutorial, whose checkpoints depend on it, the weights are a second softmax over the
    top probabilities. Loading a state dict makes the routers that it names.

    Args:
        hidden_dim: The width of the tokens. An expert's hidden layer is four times as wide.
        num_experts: The number of experts.
        expert_capacity_factor: It has no effect, as in the tutorial.
        top_k: How many experts a token chooses.
    """

    @python_arguments
    def __init__(
        self, hidden_dim: int, num_experts: int, expert_capacity_factor: float = 1.0, top_k: int = 2
    ) -> None:
        super().__init__()
        check_int("hidden_dim", hidden_dim, 1)
        check_int("num_experts", num_experts, 1)
        check_int("top_k", top_k, 1, num_experts)
        self.hidden_dim, self.num_experts, self.top_k = hidden_dim, num_experts, top_k
        self.expert_capacity_factor = expert_capacity_factor
        wide = 4 * hidden_dim
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden_dim, wide), nn.GELU(), nn.Linear(wide, hidden_dim))
            for _ in range(num_experts)
        )
        self._blueprint = Blueprint.of(self.experts[0], "gelu", ("0", "1", "2"))
        self.modal_routers = nn.ModuleDict()

    def add_modal_router(self, modal_name: str) -> None:
        """Add a default `LaplaceGating`, on the layer's device and in its dtype and mode.

        Call it before you make the optimiser. `forward` makes a missing router with a warning,
        since no existing optimiser would train it.

        Args:
            modal_name: The modality that the router serves.
        """
        with torch.inference_mode(False):
            router = LaplaceGating(self.hidden_dim, self.num_experts)
            for weight in itertools.islice(self.parameters(), 1):  # quantised experts have none
                router.to(weight)
            self.modal_routers[modal_name] = router.train(self.training)

    def forward(
        self, modal_encoded_dict: Mapping[str, Tensor], return_gates: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Mix the experts for each modality's tokens, and average the modalities.

        Args:
            modal_encoded_dict: `{name: [B, L, hidden_dim]}`.
            return_gates: Whether to return the routers' probabilities too.

        Returns:
            `[B, L, hidden_dim]`; with `return_gates`, also `[modalities, B, L, num_experts]`.
        """
        self._check(modal_encoded_dict)
        for name in modal_encoded_dict:
            if name not in self.modal_routers:
                warnings.warn(
                    f"making a router for {name!r} during forward: no existing optimiser will "
                    f"train it. Call add_modal_router({name!r}) before making the optimiser",
                    stacklevel=2,
                )
                self.add_modal_router(name)
        x = torch.stack(list(modal_encoded_dict.values()))  # [M, B, L, D]
        routers = [self.modal_routers[name] for name in modal_encoded_dict]
        gates = _probabilities(x.flatten(1, 2), routers)
        # A second softmax, over probabilities: the tutorial's checkpoints were trained with it.
        weights, indices, _ = topk_select(gates.flatten(0, 1), self.top_k, normalize="topk")
        tokens, experts = x.flatten(0, 2), list(self.experts)
        if observers:
            shapes = dict.fromkeys(modal_encoded_dict, x.shape[1:3])
            report(self, dropless_observation(shapes, indices, weights, tokens, experts))
        plan = route(indices, self.num_experts)
        if (layers := self._blueprint.read(experts)) is None:
            mixed = combine(call_each(experts, tokens, plan), weights, plan)
        else:
            mixed = expert_ffn(tokens, weights, plan, layers.w1, layers.b1, layers.w2, layers.b2)
        fused = mixed.view(x.shape).mean(0, dtype=x.dtype)
        return (fused, gates.unflatten(1, x.shape[1:3])) if return_gates else fused

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"

    def _check(self, inputs: Mapping[str, Tensor]) -> None:
        _check_modalities(inputs)
        first_name, first = next(iter(inputs.items()))
        for name, x in inputs.items():
            check_same("shape", repr(name), x.shape, repr(first_name), first.shape)
        check_same("width", repr(first_name), first.shape[2], "the layer", self.hidden_dim)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        start, end = f"{prefix}modal_routers.", ".expert_embeddings"
        for key in state_dict:
            name = key.removeprefix(start).removesuffix(end)
            if key == start + name + end and "." not in name and name not in self.modal_routers:
                self.add_modal_router(name)
        unstack_experts(state_dict, prefix, self.experts, ("0", "2"))
        separate_slices(state_dict, prefix, rest[0])
        super()._load_from_state_dict(state_dict, prefix, *rest)


def load_balancing_loss(
    modal_encoded_dict: Mapping[str, Tensor],
    modal_routers: Mapping[str, nn.Module] | nn.ModuleDict,
    num_experts: int,
) -> Tensor:
    """The tutorial's balance loss.

    Args:
        modal_encoded_dict: `{name: [B, L, D]}`.
        modal_routers: For each modality, a module that maps `[T, D]` to probabilities `[T, E]`.
        num_experts: E.

    Returns:
        0.01 times the mean over modalities of the sum of the experts' squared mean probabilities.
    """
    _check_modalities(modal_encoded_dict)
    for name in modal_encoded_dict:
        if name not in modal_routers:
            raise ValueError(f"modal_routers must have {name!r}, got {list(modal_routers)}")
    tokens = [x.flatten(0, 1) for x in modal_encoded_dict.values()]
    routers = [modal_routers[name] for name in modal_encoded_dict]
    if all(x.shape == tokens[0].shape for x in tokens):
        usage = _usage(_probabilities(torch.stack(tokens), routers))
    else:
        usage = torch.stack([_usage(router(x)) for x, router in zip(tokens, routers, strict=True)])
    check_same("number of experts", "modal_routers", usage.shape[1], "num_experts", num_experts)
    return usage.square().sum() * (0.01 / len(routers))


def topk_routing_with_capacity(
    gates: Tensor, capacity: int, top_k: int = 2
) -> tuple[Tensor, Tensor]:
    """Give each token its best experts, as far as they have room.

    First choices queue before second ones, each in token order.

    Args:
        gates: Each token's score for each expert, `[T, E]`.
        capacity: The most tokens that an expert takes.
        top_k: How many experts a token asks for.

    Returns:
        Which experts take each token, as bool `[T, E]`, and its top scores `[T, top_k]`.
    """
    top_k = to_python(top_k)
    check_tensor("gates", gates, "T, E")
    check_int("top_k", top_k, 1, gates.shape[1])
    indices = topk_select(gates.detach(), top_k).indices
    kept = route(indices, gates.shape[1], capacity=to_python(capacity)).slots >= 0
    schedule = torch.zeros_like(gates, dtype=torch.bool).scatter(1, indices, kept)
    return schedule, gates.gather(1, indices)


def _probabilities(tokens: Tensor, routers: Sequence[Any]) -> Tensor:
    """[M, T, D] -> [M, T, E], in one launch unless the routers differ or are being watched."""
    first = routers[0]
    if all(_can_share_launch(router, first) for router in routers):
        return first._probabilities(tokens, torch.stack([r.expert_embeddings for r in routers]))
    return torch.stack([router(x) for x, router in zip(tokens, routers, strict=True)])


def _can_share_launch(router: Any, first: Any) -> bool:
    return is_stock(router, LaplaceGating) and (
        (router.temperature, router.use_l2) == (first.temperature, first.use_l2)
    )


def _usage(probabilities: Tensor) -> Tensor:
    """The mean over tokens, or 0 if there are none."""
    return probabilities.sum(-2) / max(probabilities.shape[-2], 1)


def _check_modalities(inputs: Mapping[str, Tensor]) -> None:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"modal_encoded_dict must be a dict, got {type(inputs).__name__}")
    if not inputs:
        raise ValueError("modal_encoded_dict must hold at least one modality, got none")
    for name, x in inputs.items():
        check_tensor(f"modal_encoded_dict[{name!r}]", x, "B, L, D")
