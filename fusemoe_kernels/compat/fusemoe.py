"""Stand-ins for the layers of FuseMoE's research code (aaronhan223/FuseMoE)."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.compat.attention import ProjectedAttention
from fusemoe_kernels.compat.experts import (
    ACTIVATIONS,
    MLP,
    Blueprint,
    call_each,
    flat_list,
    unmixed_rows,
)
from fusemoe_kernels.compat.routers import (
    GATINGS,
    ROUTER_WEIGHTS,
    Noisy,
    Router,
    RouterList,
    as_router,
    choose,
    supply_unsaved_routers,
)
from fusemoe_kernels.compat.state import State, separate_slices, unstack, unstack_experts
from fusemoe_kernels.nn.moe.observation import dropless_observation, observers, report
from fusemoe_kernels.ops.routing.functions import combine, combine_log_mixture, route
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_same,
    check_tensor,
    python_arguments,
)

__all__ = ["HierarchicalMoE", "MoE", "MoEConfig", "multiTimeAttention"]


class multiTimeAttention(ProjectedAttention):
    """FuseMoE's class of this name, on `fk.mtand_attention`.

    Its arguments, and its differences from the original, are those of
    `fk.compat.mtan.multiTimeAttention`.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float | None = 0.1,
    ) -> Tensor:
        """Interpolate each channel at the query times.

        Args:
            query: The embedded query times, `[B or 1, Lq, embed_time]`.
            key: The embedded times of the observations, `[B or 1, Lk, embed_time]`.
            value: The observations, `[B, Lk, input_dim]`.
            mask: Non-zero where observed, `[B, Lk, input_dim]` or `[B, Lk]`.
            dropout: The probability of dropping an attention weight in training mode.

        Returns:
            `[B, Lq, nhidden]`.
        """
        if dropout is not None:
            check_number("dropout", dropout, 0, 1)
        return self._attend(query, key, value, mask, dropout if dropout and self.training else 0.0)


class MoEConfig:
    """The settings of `MoE` and `HierarchicalMoE`. The original's config object works too.

    For a `HierarchicalMoE`, `num_experts`, `gating` and `top_k` are pairs (outer, inner).

    Args:
        num_experts: The number of experts. "disjoint" divides them among the modalities.
        moe_input_size: The width of all modalities together.
        moe_hidden_size: The width of an expert's hidden layer.
        moe_output_size: The width of the output.
        router_type: "joint" routes the concatenated modalities, "permod" routes each over one pool,
            and "disjoint" routes each over a pool of its own.
        gating: "softmax", "laplace" or "gaussian".
        num_modalities: The number of modalities.
        vocab_size: Unused, as in the original's layers.
        num_tasks: Unused, as in the original's layers.
        top_k: How many experts a row chooses.
        disjoint_top_k: The same for "disjoint".
        noisy_gating: Whether the routers add noise of a learned scale.
        dropout: The probability of dropping a hidden unit.
        hidden_act: The activation, by its name in transformers. GELU, its tanh form, ReLU and SiLU
            run inside the kernel.
        **others: They just become attributes.
    """

    @python_arguments
    def __init__(
        self,
        num_experts: int | Sequence[int],
        moe_input_size: int,
        moe_hidden_size: int,
        moe_output_size: int,
        router_type: str,
        gating: str | Sequence[str] = "softmax",
        num_modalities: int = 1,
        vocab_size: int = 100,
        num_tasks: int = 2,
        top_k: int | Sequence[int] = 4,
        disjoint_top_k: int = 2,
        noisy_gating: bool = True,
        *,
        dropout: float = 0.1,
        hidden_act: str = "gelu",
        **others: Any,
    ) -> None:
        self.num_experts, self.router_type, self.gating = num_experts, router_type, gating
        self.moe_input_size, self.moe_output_size = moe_input_size, moe_output_size
        self.moe_hidden_size, self.hidden_act, self.dropout = moe_hidden_size, hidden_act, dropout
        self.num_modalities, self.vocab_size, self.num_tasks = num_modalities, vocab_size, num_tasks
        self.top_k, self.disjoint_top_k, self.noisy_gating = top_k, disjoint_top_k, noisy_gating
        vars(self).update(others)

    def __repr__(self) -> str:
        return f"MoEConfig({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


class _Mixture(nn.Module):
    """The attributes, buffers and experts that both originals have."""

    def __init__(self, config: Any, pools: int | None, count: int, width: int) -> None:
        """`count` experts, or `pools` lists of that many, each for inputs of this width."""
        super().__init__()
        check_choice("hidden_act", config.hidden_act, ACTIVATIONS)
        check_number("dropout", config.dropout, 0, 1)
        self.noisy_gating, self.gating = config.noisy_gating, config.gating
        self.num_experts, self.k = config.num_experts, config.top_k
        self.input_size, self.output_size = config.moe_input_size, config.moe_output_size
        self.hidden_size = config.moe_hidden_size
        self.router_type, self.num_modalities = config.router_type, config.num_modalities
        settings = width, self.hidden_size, self.output_size, config.hidden_act, config.dropout
        lists = [nn.ModuleList(MLP(*settings) for _ in range(count)) for _ in range(pools or 1)]
        self.experts = nn.ModuleList(lists) if pools else lists[0]
        self._blueprint = Blueprint.of(lists[0][0], config.hidden_act, ("fc1", "activation", "fc2"))
        # The standard normal of the load estimate. They are only here for checkpoints.
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("std", torch.ones(1))

    def extra_repr(self) -> str:
        return (
            f"router_type={self.router_type!r}, gating={self.gating!r}, k={self.k}, "
            f"noisy_gating={self.noisy_gating}"
        )

    def reset_parameters(self) -> None:
        """Of what the layer itself holds: its submodules reset their own."""
        for weight in self.parameters(recurse=False):
            nn.init.zeros_(weight)
        nn.init.zeros_(self.get_buffer("mean"))
        nn.init.ones_(self.get_buffer("std"))

    def _noisy(self, train: bool) -> Noisy:
        if not (self.noisy_gating and train):
            return "none"
        return "all" if self.training else "untrained"

    def _load_from_state_dict(self, state_dict: State, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        # `state_dict` is load_state_dict's own copy, and the submodules are served from it.
        unstack_experts(state_dict, prefix, self.experts, ("fc1", "fc2"))
        if stacked_routers := self._stacked_routers():
            for stacked, keys in stacked_routers.items():
                unstack(state_dict, prefix + stacked, [prefix + key for key in keys])
            supply_unsaved_routers(state_dict, prefix, self.named_parameters(), rest[-1])
        separate_slices(state_dict, prefix, rest[0])
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _stacked_routers(self) -> dict[str, list[str]]:
        """The keys that format 1 gave stacks of routers under FSDP, and those of their slices."""
        raise NotImplementedError

    def _joined(self, x: Tensor | Sequence[Tensor]) -> Tensor:
        if isinstance(x, Sequence):
            _check_modalities(x)
            x = torch.cat(list(x), 1)
        check_tensor("x", x, "B, moe_input_size")
        check_same("width", "x", x.shape[1], "moe_input_size", self.input_size)
        return x


class MoE(_Mixture):
    """FuseMoE's sparse mixture, with "joint", "permod" or "disjoint" routers.

    All modalities share one gate launch, one routing plan and one pass through the experts. It
    differs from the original in these ways:

    - "permod" and "disjoint" routers train, and are saved as `w_gate.{m}` and `w_noise.{m}`.
      Loading a checkpoint without them sets them to 0, with a warning.
    - Noise stops in `.eval()`, except in a router whose `w_gate` is still all 0: without noise,
      that would send every row to the first k experts.
    - The mixture is formed in log space, so it stays exact however small it is.
    - Under autocast, the gate and its noise are in float32.
    - The buffers `mean` and `std` are only saved.

    Args:
        config: A `MoEConfig`, or the original's.
    """

    w_gate: Any  # a Parameter [D, E], or a RouterList of them
    w_noise: Any

    def __init__(self, config: Any) -> None:
        config = _checked(config)
        check_choice("router_type", config.router_type, ("joint", "permod", "disjoint"))
        check_choice("gating", config.gating, GATINGS)
        check_int("num_experts", config.num_experts, 1)
        joint, disjoint = config.router_type == "joint", config.router_type == "disjoint"
        width, count, modalities = config.moe_input_size, config.num_experts, config.num_modalities
        if not joint:
            check_int("num_modalities", modalities, 1, width)
            width //= modalities
        if disjoint:
            check_int("num_experts", count, modalities)
            count //= modalities
            check_int("disjoint_top_k", config.disjoint_top_k, 1, count)
        else:
            check_int("top_k", config.top_k, 1, count)
        super().__init__(config, modalities if disjoint else None, count, width)
        self.disjoint_k = config.disjoint_top_k
        for name in ROUTER_WEIGHTS:
            zeros = [
                as_router(torch.zeros(width, count)) for _ in range(1 if joint else modalities)
            ]
            setattr(self, name, zeros[0] if joint else RouterList(zeros))

    def forward(
        self,
        x: Tensor | Sequence[Tensor],
        train: bool = True,
        loss_coef: float = 1e-2,
        modalities: object = None,
    ) -> tuple[Tensor, Tensor]:
        """Route the rows, and mix their experts' distributions.

        Args:
            x: A list of one `[B, D]` tensor for each modality. "joint" also takes them
                concatenated.
            train: False stops the noise, in any mode.
            loss_coef: The factor on the balance loss.
            modalities: Ignored.

        Returns:
            The log of the mixture, `[B, moe_output_size]`, summed over routers, and the balance
            loss.
        """
        joint, disjoint = self.router_type == "joint", self.router_type == "disjoint"
        w_gate, w_noise = self.w_gate, self.w_noise
        if not joint:
            w_gate, w_noise = torch.stack(list(w_gate)), torch.stack(list(w_noise))
        x = self._joined(x) if joint else self._stacked(x, w_gate.shape[1])
        k, experts = self.disjoint_k if disjoint else self.k, flat_list(self.experts)
        gating, aux = choose(x, w_gate, w_noise, k, self.gating, self._noisy(train), loss_coef)
        indices = gating.indices
        if disjoint:
            firsts = torch.arange(0, len(experts), w_gate.shape[2], device=x.device)
            indices = indices + firsts[:, None, None]
        indices, weights = indices.flatten(0, -2), gating.weights.flatten(0, -2)
        tokens, plan = x.flatten(0, -2), route(indices, len(experts))
        if observers:
            names = [""] if joint else [str(m) for m in range(self.num_modalities)]
            shapes, pools = dict.fromkeys(names, x.shape[-2:-1]), len(names) if disjoint else 1
            report(self, dropless_observation(shapes, indices, weights, tokens, experts, pools))
        if (layers := self._blueprint.read(experts)) is None:
            y = _log_mixture(call_each(experts, tokens, plan)[plan.slots], weights)
        else:
            rows, plan = unmixed_rows(layers, self._blueprint.hidden_act, tokens, plan)
            y = combine_log_mixture(rows, weights, plan)
        return y if joint else y.unflatten(0, x.shape[:2]).sum(0), aux

    def _stacked(self, x: Tensor | Sequence[Tensor], width: int) -> Tensor:
        if isinstance(x, Sequence):
            _check_modalities(x)
            for m, part in enumerate(x):
                check_same("width", f"x[{m}]", part.shape[1], "a router", width)
            x = torch.stack(list(x))
        check_tensor("x", x, "num_modalities, B, D")
        check_same("number of modalities", "x", x.shape[0], "the layer", self.num_modalities)
        return x

    def _stacked_routers(self) -> dict[str, list[str]]:
        names = () if self.router_type == "joint" else ROUTER_WEIGHTS
        return {name: [f"{name}.{m}" for m in range(self.num_modalities)] for name in names}


class HierarchicalMoE(_Mixture):
    """FuseMoE's two-level mixture.

    The original makes its routers anew on each call. These start at 0, train, and are saved under
    `outer.` and `inner.{group}.`. A seed gives the inner routers other noise than the original's.
    The other differences are those of `MoE`.

    Args:
        config: A `MoEConfig`, or the original's, with pairs (outer, inner) for `num_experts`,
            `top_k` and `gating`.
    """

    def __init__(self, config: Any) -> None:
        config = _checked(config)
        for name in ("num_experts", "top_k", "gating"):
            pair = getattr(config, name)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{name} must be a pair (outer, inner), got {pair!r}")
        for count, k, gating in zip(config.num_experts, config.top_k, config.gating, strict=True):
            check_int("num_experts", count, 1)
            check_int("top_k", k, 1, count)
            check_choice("gating", gating, GATINGS)
        (groups, count), width = config.num_experts, config.moe_input_size
        super().__init__(config, groups, count, width)
        self.outer = Router(width, groups)
        self.inner: Any = nn.ModuleList(Router(width, count) for _ in range(groups))

    def forward(
        self,
        x: Tensor | Sequence[Tensor],
        train: bool = True,
        loss_coef: float = 1e-2,
        modalities: object = None,
    ) -> tuple[Tensor, Tensor]:
        """Route the rows to groups and then to experts, and mix the experts' log-softmax.

        Args:
            x: `[B, moe_input_size]`, or a list of modalities to concatenate.
            train: False stops the noise, in any mode.
            loss_coef: The factor on the balance loss.
            modalities: Ignored.

        Returns:
            The weighted sum, `[B, moe_output_size]`, and the balance loss.
        """
        x = self._joined(x)
        (groups, count), noisy = self.num_experts, self._noisy(train)
        outer, outer_loss = choose(
            x, self.outer.w_gate, self.outer.w_noise, self.k[0], self.gating[0], noisy, loss_coef
        )
        # Every group's router sees every row, with those that went elsewhere masked.
        members = outer.indices == torch.arange(groups, device=x.device)[:, None, None]
        w_gate = torch.stack([router.w_gate for router in self.inner])
        w_noise = torch.stack([router.w_noise for router in self.inner])
        copies, inner_coef = x.expand(groups, -1, -1), loss_coef / groups
        inner, inner_loss = choose(
            copies, w_gate, w_noise, self.k[1], self.gating[1], noisy, inner_coef, members.any(2)
        )
        chosen = outer.indices[..., None].expand(-1, -1, self.k[1])  # [B, outer k, inner k]
        indices = chosen * count + inner.indices.transpose(0, 1).gather(1, chosen)
        weights = outer.weights[..., None] * inner.weights.transpose(0, 1).gather(1, chosen)
        indices, weights = indices.flatten(1), weights.flatten(1)
        experts, plan = flat_list(self.experts), route(indices, groups * count)
        if observers:
            report(self, dropless_observation({"": x.shape[:1]}, indices, weights, x, experts))
        if (layers := self._blueprint.read(experts)) is None:
            logs = call_each(experts, x, plan).to(sum_dtype(x))
        else:
            rows, plan = unmixed_rows(layers, self._blueprint.hidden_act, x, plan)
            logs = rows.log_softmax(1, dtype=sum_dtype(rows))
        return combine(logs, weights, plan), outer_loss + inner_loss

    def _stacked_routers(self) -> dict[str, list[str]]:
        groups = range(len(self.inner))
        return {f"inner.{name}": [f"inner.{g}.{name}" for g in groups] for name in ROUTER_WEIGHTS}


def _log_mixture(logs: Tensor, weights: Tensor) -> Tensor:
    """log(weights [T, k] @ exp(logs [T, k, out])). A changed expert's exp need not sum to 1."""
    logs = logs.to(weights.dtype)
    largest = logs.detach().amax(1)
    return (weights[..., None] * (logs - largest[:, None]).exp()).sum(1).log() + largest


def _checked(config: Any) -> MoEConfig:
    """The settings of our class or of the original's, as Python's own numbers."""
    names = inspect.signature(MoEConfig).parameters
    own = MoEConfig(**{name: getattr(config, name) for name in names if hasattr(config, name)})
    for name in ("moe_input_size", "moe_hidden_size", "moe_output_size"):
        check_int(name, getattr(own, name), 1)
    return own


def _check_modalities(x: Sequence[Tensor]) -> None:
    if not x:
        raise ValueError("x must hold a tensor for each modality, got an empty list")
    for m, part in enumerate(x):
        check_tensor(f"x[{m}]", part, "B, D")
        check_same("batch size", f"x[{m}]", part.shape[0], "x[0]", x[0].shape[0])
