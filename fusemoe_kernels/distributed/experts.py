"""A pool of experts that is spread over several ranks."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fusemoe_kernels.distributed.collectives import sum_over
from fusemoe_kernels.distributed.exchange import (
    Exchange,
    exact_exchange,
    expert_shares,
    fixed_exchange,
    largest_capacity,
)
from fusemoe_kernels.distributed.meshes import Hosts, ranks_of
from fusemoe_kernels.nn.checks import check_features
from fusemoe_kernels.nn.moe.experts import Experts
from fusemoe_kernels.nn.weights import init_linear
from fusemoe_kernels.ops.experts.functions import expert_ffn
from fusemoe_kernels.ops.routing.functions import combine, dispatch, route
from fusemoe_kernels.ops.routing.plan import RoutingPlan, check_tokens, check_weights
from fusemoe_kernels.ops.routing.trust import check_contents, check_padded
from fusemoe_kernels.runtime.autograd import autocast_dtype
from fusemoe_kernels.runtime.backend import exporting
from fusemoe_kernels.runtime.checks import check_same

live_pools: weakref.WeakSet[ShardedExperts] = weakref.WeakSet()


class ShardedExperts(Experts):
    """A pool of experts that is spread over ranks: what `expert_parallel` turns `Experts` into.

    The parameters keep their names and whole shapes, as DTensors sharded by expert. `state_dict()`
    holds only this rank's shards, so save with `torch.distributed.checkpoint`. All ranks must call
    the pool together. It cannot be built directly, exported or given adapters.
    """

    mesh: DeviceMesh
    copies: DeviceMesh | None = None  # under DDP, the ranks that own the same experts as this one
    hosts: Hosts | None = None  # where ranks agree on a capacity, at each call
    fixed_capacity: int | None = None  # or the one that follows from max_tokens
    chunks = 1  # one chunk's rows travel while another's experts work
    in_step = False  # whether something is known to average the other parameters' gradients

    def __init__(self) -> None:
        raise TypeError("ShardedExperts come from fk.distributed.expert_parallel(layer)")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        live_pools.add(self)

    @property
    def takes_capacity(self) -> bool:
        """Whether a layer with a capacity should pass a padded plan and the keyword `capacity`."""
        return self.hosts is not None or self.fixed_capacity is not None

    @property
    def own_experts(self) -> range:
        """The experts that this rank owns."""
        shares, rank = expert_shares(self.num_experts, self.mesh.size()), self.mesh.get_local_rank()
        return range(sum(shares[:rank]), sum(shares[: rank + 1]))

    def forward(
        self, x: Tensor, weights: Tensor, plan: RoutingPlan, capacity: int | None = None
    ) -> Tensor:
        """Send each choice to the rank that owns its expert, and mix what comes back.

        Args:
            x: This rank's tokens, `[T, width]`.
            weights: The weight of each choice, `[T, k]`.
            plan: From `fk.route`, over the experts of all ranks.
            capacity: The capacity that `plan` is padded to, or None for a packed plan.

        Returns:
            The weighted sums, `[T, out_features]`.
        """
        if exporting():
            raise RuntimeError(
                "sharded experts cannot be exported: load their checkpoint into the plain model"
            )
        check_tokens("x", x, plan)
        check_features("x", x, self.width)
        check_weights(weights, plan)
        check_contents(plan)
        check_same("number of experts", "plan", plan.counts.shape[0], "the pool", self.num_experts)
        if torch.is_grad_enabled() and not x.requires_grad:
            # Another rank's x may want its gradient, and that exchange takes every rank.
            anchor = weights if weights.requires_grad else cast(DTensor, self.w2).to_local()
            x = x + anchor[:0].sum()
        exchange = self._prepare(plan, capacity)
        rows = dispatch(x.to(autocast_dtype(x)), exchange.plan)
        sizes = [chunk.experts for chunk in exchange.chunks]
        w1, b1, w2, b2 = (self._local(p, sizes) for p in (self.w1, self.b1, self.w2, self.b2))

        def compute(number: int, arrived: Tensor) -> Tensor:
            owners = exchange.chunks[number].owners
            return expert_ffn(
                arrived,
                torch.ones_like(owners, dtype=torch.float32),
                route(owners, sizes[number]),
                *(w1[number], b1[number], w2[number], b2[number]),
                activation=self.activation,
                dropout_p=self.dropout if self.training else 0.0,
            )

        return combine(exchange.round_trip(rows, compute), weights, exchange.plan)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Every rank draws every expert and keeps its own, so they differ under one seed too."""
        own = self.own_experts
        for pair in ((self.w1, self.b1), (self.w2, self.b2)):
            shards = [cast(DTensor, p).to_local() for p in pair if p is not None]
            spare = [torch.empty_like(shard[0]) for shard in shards]
            for expert in range(self.num_experts):
                kept = expert in own
                init_linear(*([shard[expert - own.start] for shard in shards] if kept else spare))

    def extra_repr(self) -> str:
        sharding = f"ranks={ranks_of(self.mesh)}, own={self.own_experts}, chunks={self.chunks}"
        return f"{super().extra_repr()}, {sharding}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in self.named_parameters(recurse=False):
            saved = state.get(prefix + name)
            if not (isinstance(saved, DTensor) and isinstance(own, DTensor)):
                continue
            theirs, ours = saved.device_mesh, own.device_mesh
            if theirs.shape == ours.shape and theirs.get_coordinate() != ours.get_coordinate():
                raise RuntimeError(
                    f"{prefix}{name} holds another rank's experts, as torch.save of a sharded "
                    "state dict leaves it. Use torch.distributed.checkpoint, or save "
                    "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
                )
        super()._load_from_state_dict(state, prefix, *rest)

    def _prepare(self, plan: RoutingPlan, capacity: int | None) -> Exchange:
        if capacity is None:
            return exact_exchange(plan, self.mesh, self.chunks)
        check_padded(plan, capacity)
        common = self.fixed_capacity
        if common is None:
            assert self.hosts is not None
            common = largest_capacity(capacity, self.hosts)
        elif capacity > common:
            raise ValueError(
                f"the input has {plan.slots.shape[0]} tokens, more than the max_tokens given to "
                f"expert_parallel: it needs {capacity} rows for each expert, and {common} travel"
            )
        return fixed_exchange(plan, common, self.mesh, self.chunks)

    def _local(self, parameter: Any, sizes: list[int]) -> Sequence[Any]:
        """This rank's shard, in chunks of these many experts."""
        if parameter is None:
            return [None] * len(sizes)
        shard = _MeanGradient.apply(parameter.to_local(), self.mesh.size(), self.copies)
        return shard.split(sizes) if len(sizes) > 1 else [shard]


class _MeanGradient(torch.autograd.Function):
    """An expert's gradient arrives as a sum over its mesh. This makes it the mean over ranks."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, senders: int, copies: DeviceMesh | None) -> Tensor:
        ctx.senders, ctx.copies = senders, copies
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.copies is None:
            return grad / ctx.senders, None, None
        return sum_over(ctx.copies, grad / (ctx.senders * ctx.copies.size())), None, None


def pools_holding(parameters: Iterable[Tensor]) -> list[ShardedExperts]:
    """The pools that hold any of these parameters, in an order that all ranks share."""
    holders = {id(parameter): pool for pool in live_pools for parameter in pool.parameters()}
    return list(dict.fromkeys(holders[id(p)] for p in parameters if id(p) in holders))
