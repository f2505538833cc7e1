"""A gate whose centroids are running means, and what ties it to its model's training."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fusemoe_kernels.nn.checks import check_features
from fusemoe_kernels.nn.gates.clustering import cluster_sums
from fusemoe_kernels.nn.gates.top_k import Gate
from fusemoe_kernels.nn.listeners import Sequel, on_step, on_wrap
from fusemoe_kernels.nn.modes import recomputing
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.backend import exporting
from fusemoe_kernels.runtime.checks import check_number, python_arguments
from fusemoe_kernels.runtime.private import optional, transforming

# In the order of their making, which all ranks share.
_live_gates: "weakref.WeakValueDictionary[int, KMeansGate]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class KMeansGate(Gate):
    """A `Gate` whose centroids follow the mean of their tokens, in place of gradients.

    Training calls add each token to the mean of its first choice. When its own optimiser steps, or
    on `update()`, each centroid moves `momentum` of the way there. Between steps the centroids
    stand still like other weights, so checkpointing and gradient accumulation change nothing.

    In a layer, the gate trains and freezes with the layer's experts. On its own it has a parameter
    for that, `handle`, whose value means nothing. The centroids are never narrower than float32.
    """

    # [..., E, width + 1]: each expert's tokens since the last update, summed, and then counted.
    # Ranks share it as a mean, which can be taken any number of times and leaves sum / count right.
    # It is no buffer, since DDP would overwrite it and loaders would fill it with garbage.
    pending: Tensor
    mean_over_ranks: Callable[[Tensor], Tensor] | None = None  # set by share_centroids
    handle: nn.Parameter | None

    @python_arguments
    def __init__(
        self, width: int, num_experts: int, top_k: int = 2, *, momentum: float = 0.1, **options: Any
    ) -> None:
        super().__init__(width, num_experts, top_k, **options)
        check_number("momentum", momentum, 0, 1)
        self.momentum = momentum
        centroids = self.centroids.detach()
        del self.centroids
        self.register_buffer("centroids", centroids.to(sum_dtype(centroids)))
        self.handle = nn.Parameter(centroids.new_zeros(*centroids.shape[:-2], 1))
        self.pending = self.centroids.new_zeros(*centroids.shape[:-1], width + 1)
        self._enlist()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_layers": [], "_was_frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        was_frozen = state.pop("_was_frozen")
        super().__setstate__(state)
        if self.handle is None:  # until a copy of its layer takes it in
            zeros = self.centroids.new_zeros(*self.centroids.shape[:-2], 1)
            self.handle = nn.Parameter(zeros, not was_frozen)
        self._enlist()

    @property
    def pending_counts(self) -> Tensor:
        return self.pending[..., -1:]

    @property
    def frozen(self) -> bool:
        """Whether none of the weights that the centroids train with wants a gradient."""
        companions = self._companions()
        return len(companions) > 0 and not any([weight.requires_grad for weight in companions])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.handle is not None:
            nn.init.zeros_(self.handle)
        self._forget()

    def init_from_data(self, x: Tensor, token_mask: Tensor | None = None) -> None:
        super().init_from_data(x, token_mask)
        self._forget()

    def select(self, x: Tensor, noise: Tensor | None, token_mask: Tensor | None) -> Gating:
        check_features("centroids", self.centroids, self.width)
        # A copy, since DDP or `update` may write to the centroids before this call's backward pass.
        centroids = self.centroids.clone() if torch.is_grad_enabled() else self.centroids
        gating = self._nearest(x, centroids, self.kind, noise, token_mask)
        if self.training and not (recomputing() or exporting() or transforming([x]) or self.frozen):
            self._collect(zero_masked(x.detach(), token_mask), gating.indices[..., 0])
        if self.handle is not None and torch.is_grad_enabled():
            unused = self.handle[..., :0].sum()  # a gradient of 0, and not None
            return Gating(gating.weights + unused, gating.indices, gating.logits)
        return gating

    @torch.no_grad()
    def update(self) -> None:
        """Move the centroids towards the tokens seen since the last update.

        If the model's weights are sharded, all their ranks must call it together.
        """
        self._settle()
        meshes = [w.device_mesh for w in self._companions() if hasattr(w, "device_mesh")]
        for group in meshes[0].get_all_groups() if meshes else ():
            dist.broadcast(self.centroids, group=group, group_src=0)  # FSDP leaves buffers alone
            _average(self.pending, group)
        offsets = self.pending[..., :-1] / self.pending_counts - self.centroids
        # An idle expert gives NaN, as does a step that overflowed. Neither may move a centroid.
        self.centroids.add_(offsets.nan_to_num(0.0, 0.0, 0.0), alpha=self.momentum)
        self._forget()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, momentum={self.momentum}"

    def _enlist(self) -> None:
        self._layers: list[weakref.ref[GatedLayer]] = []
        _live_gates[next(_serial_numbers)] = self
        on_step(_update_after_step)
        on_wrap(_follow_ddp)

    def _companions(self) -> list[Tensor]:
        """The weights whose training is this gate's."""
        weights: list[Tensor] = list(self.parameters())
        for reference in self._layers:
            if (layer := reference()) is not None:
                weights += layer.own_expert_weights()
        return weights

    def _collect(self, x: Tensor, owners: Tensor) -> None:
        self._settle()
        leading = self.centroids.shape[:-2]
        tokens = x.to(sum_dtype(x)).reshape(
            *leading, math.prod(owners.shape[len(leading) :]), self.width
        )
        sums = cluster_sums(tokens, owners.reshape(tokens.shape[:-1]), self.num_experts)
        seen = torch.cat(sums, -1)
        self.pending.add_(seen if self.mean_over_ranks is None else self.mean_over_ranks(seen))

    def _forget(self) -> None:
        self._settle()
        self.pending.zero_()

    def _settle(self) -> None:
        """Catch up with loaders and wrappers, which replace or cast buffers without a word."""
        dtype, device, pending = sum_dtype(self.centroids), self.centroids.device, self.pending
        if (self.centroids.dtype, pending.dtype, pending.device) != (dtype, dtype, device):
            with torch.inference_mode(False):
                self.centroids = self.centroids.to(dtype)
                if pending.is_meta:
                    pending = torch.zeros_like(pending, device=device)
                self.pending = pending.to(device, dtype)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        exact = self.centroids
        super()._apply(*args, **kwargs)
        if self.centroids.dtype not in (exact.dtype, sum_dtype(self.centroids)):
            self.centroids = exact.to(self.centroids.device, torch.float32)
        self._settle()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A state goes into a gate with a handle or without, whichever it came from.
        if self.handle is None:
            state.pop(prefix + "handle", None)
        elif prefix + "handle" not in state and prefix + "centroids" in state:
            device = state[prefix + "centroids"].device if self.handle.is_meta else None
            state[prefix + "handle"] = torch.zeros_like(self.handle, device=device)
        super()._load_from_state_dict(state, prefix, *rest)
        self._forget()


class GatedLayer(nn.Module):
    """A layer with a `gate` and `experts`. Its k-means gates train when its experts do."""

    gate: nn.Module
    experts: nn.Module
    _kmeans_gates: tuple[KMeansGate, ...] = ()
    _expert_weight_names: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_gates()

    def own_expert_weights(self) -> list[Tensor]:
        """The experts' parameters, less those of adapters on frozen experts."""
        named = list(self.experts.named_parameters())
        if all([weight.requires_grad for _, weight in named]):
            return [weight for _, weight in named]
        names = self._expert_weight_names
        return [weight for name, weight in named if name in names or not weight.requires_grad]

    def _tie_gates_to_experts(self) -> None:
        names = tuple(name for name, _ in self.experts.named_parameters())
        if names and (gates := kmeans_gates(self.gate)):
            self._kmeans_gates, self._expert_weight_names = gates, names
            self._claim_gates()

    def _claim_gates(self) -> None:
        for gate in self._kmeans_gates:
            gate.handle = None
            gate._layers.append(weakref.ref(self))


def kmeans_gates(model: nn.Module) -> tuple[KMeansGate, ...]:
    return tuple(module for module in model.modules() if isinstance(module, KMeansGate))


def _update_after_step(optimizer: Optimizer) -> Sequel | None:
    if not _live_gates:
        return None
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    ids = set(map(id, held))

    def trains(weight: Tensor) -> bool:
        return weight.requires_grad and (id(weight) in ids or _lies_in(weight, held))

    gates = [gate for gate in list(_live_gates.values()) if any(map(trains, gate._companions()))]

    def update(_: Optimizer) -> None:
        for gate in gates:
            gate.update()

    return update if gates else None


def _lies_in(weight: Tensor, buffers: list[Tensor]) -> bool:
    """Some optimisers hold flat buffers, of which the model's weights are views."""
    if type(weight) is not nn.Parameter or weight.is_meta:
        return False
    address = weight.data_ptr()
    return any(
        own.ndim == 1
        and type(own) in (Tensor, nn.Parameter)
        and own.device == weight.device
        and 0 <= address - own.data_ptr() < own.nbytes
        for own in buffers
    )


def _follow_ddp(ddp: nn.Module, name: str, model: nn.Module) -> None:
    if not isinstance(ddp, DistributedDataParallel) or name != "module":
        return
    if gates := kmeans_gates(model):
        for gate in gates:  # DDP leaves this out with broadcast_buffers=False
            dist.broadcast(gate.centroids, group=ddp.process_group, group_src=0)
        ddp.register_forward_hook(_share_tokens)


def _share_tokens(ddp: Any, *_: object) -> None:
    """After the calls that DDP itself makes all ranks take together, so a step needs no others."""
    joining = optional("_join_config.enable", ddp)  # ranks that have left answer DDP alone
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync and not joining:
        for gate in kmeans_gates(ddp.module):
            if gate.training and not gate.frozen:
                gate._settle()
                _average(gate.pending, ddp.process_group)


def _average(tensor: Tensor, group: Any) -> None:
    dist.all_reduce(tensor.div_(dist.get_world_size(group)), group=group)
