"""A gate's running buffers: k-means centroids and the selection bias.

They learn from statistics of the tokens, in place of gradients. Training calls add to the pending
statistics, and the buffers move only when the gate's own optimiser steps. Between steps they stand
still like other weights, so checkpointing and gradient accumulation change nothing.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fusemoe_kernels.nn.listeners import Sequel, on_step, on_wrap
from fusemoe_kernels.nn.modes import recomputing
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.backend import exporting
from fusemoe_kernels.runtime.private import optional, transforming

# In the order of their making, which all ranks share.
_live_gates: weakref.WeakValueDictionary[int, RunningBuffers] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class RunningBuffers(nn.Module):
    """The base of gates that may have running buffers, which are never narrower than float32."""

    # By the name of the buffer: sums over the tokens since the last update. Ranks share them as a
    # mean, which can be taken any number of times, so an update must not depend on their scale.
    # They are no buffers, since DDP would overwrite them and loaders would fill them with garbage.
    pending: Mapping[str, Tensor] = {}
    mean_over_ranks: Callable[[Tensor], Tensor] | None = None  # set by share_centroids

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"_layers": []} if self.pending else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.pending:
            self._enlist()

    @property
    def frozen(self) -> bool:
        """Whether none of the weights that the running buffers train with wants a gradient."""
        if any([weight.requires_grad for weight in self.parameters()]):
            return False
        companions = self._companions()
        return len(companions) > 0 and not any([weight.requires_grad for weight in companions])

    @torch.no_grad()
    def update(self) -> None:
        """Move the selection bias and k-means centroids by the tokens seen since the last update.

        The step of an optimiser that holds the gate's weights, or its layer's experts, calls this.
        Call it yourself after the step of one that holds only copies of them. If the model's
        weights are sharded, all their ranks must call it together.
        """
        self._settle()
        meshes = [w.device_mesh for w in self._companions() if hasattr(w, "device_mesh")]
        for name, pending in self.pending.items():
            buffer = self.get_buffer(name)
            for group in meshes[0].get_all_groups() if meshes else ():
                dist.broadcast(buffer, group=group, group_src=0)  # FSDP leaves buffers alone
                _average(pending, group)
            self._advance(name, pending)
        self._forget()

    def _advance(self, name: str, pending: Tensor) -> None:
        """Move this buffer, in place."""
        raise NotImplementedError

    def _register_running(self, name: str, start: Tensor, pending_shape: tuple[int, ...]) -> None:
        if not self.pending:
            self._enlist()
        start = start.to(sum_dtype(start))
        self.register_buffer(name, start)
        self.pending = {**self.pending, name: start.new_zeros(pending_shape)}

    def _enlist(self) -> None:
        self._layers: list[weakref.ref[GatedLayer]] = []
        _live_gates[next(_serial_numbers)] = self
        on_step(_update_after_step)
        on_wrap(_follow_ddp)

    def _join(self, layer: GatedLayer) -> None:
        self._layers.append(weakref.ref(layer))

    def _companions(self) -> list[Tensor]:
        """The weights whose training is this gate's."""
        weights: list[Tensor] = list(self.parameters())
        for reference in self._layers if self.pending else ():
            if (layer := reference()) is not None:
                weights += layer.own_expert_weights()
        return weights

    def _learns_from(self, x: Tensor) -> bool:
        """Whether the tokens of this call count towards the next update."""
        return self.training and not (
            recomputing() or exporting() or transforming([x]) or self.frozen
        )

    def _collect(self, name: str, sums: Tensor) -> None:
        self._settle()
        shared = sums if self.mean_over_ranks is None else self.mean_over_ranks(sums)
        self.pending[name].add_(shared)

    def _forget(self) -> None:
        self._settle()
        for pending in self.pending.values():
            pending.zero_()

    def _settle(self) -> None:
        """Catch up with loaders and wrappers, which replace or cast buffers without a word."""
        for name, pending in self.pending.items():
            buffer = getattr(self, name)
            dtype, device = sum_dtype(buffer), buffer.device
            if (buffer.dtype, pending.dtype, pending.device) != (dtype, dtype, device):
                with torch.inference_mode(False):
                    setattr(self, name, buffer.to(dtype))
                    if pending.is_meta:
                        pending = torch.zeros_like(pending, device=device)
                    self.pending = {**self.pending, name: pending.to(device, dtype)}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = {name: self.get_buffer(name) for name in self.pending}
        super()._apply(*args, **kwargs)
        for name, exact in before.items():
            cast = self.get_buffer(name)
            if cast.dtype not in (exact.dtype, sum_dtype(cast)):
                setattr(self, name, exact.to(cast.device, torch.float32))
        self._settle()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._forget()


class GatedLayer(nn.Module):
    """A layer with a `gate` and `experts`. Its gates' running buffers train when its experts do."""

    gate: nn.Module
    experts: nn.Module
    _running_gates: tuple[RunningBuffers, ...] = ()
    _expert_weight_names: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_gates()

    def own_expert_weights(self) -> list[Tensor]:
        # The experts' parameters, less those of adapters on frozen experts.
        named = list(self.experts.named_parameters())
        if all([weight.requires_grad for _, weight in named]):
            return [weight for _, weight in named]
        names = self._expert_weight_names
        return [weight for name, weight in named if name in names or not weight.requires_grad]

    def _tie_gates_to_experts(self) -> None:
        names = tuple(name for name, _ in self.experts.named_parameters())
        if names and (gates := running_gates(self.gate)):
            self._running_gates, self._expert_weight_names = gates, names
            self._claim_gates()

    def _claim_gates(self) -> None:
        for gate in self._running_gates:
            gate._join(self)


def running_gates(model: nn.Module) -> tuple[RunningBuffers, ...]:
    """The model's gates that have running buffers."""
    return tuple(own for own in model.modules() if isinstance(own, RunningBuffers) and own.pending)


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
    if gates := running_gates(model):
        for gate in gates:  # DDP leaves this out with broadcast_buffers=False
            for name in gate.pending:
                dist.broadcast(gate.get_buffer(name), group=ddp.process_group, group_src=0)
        ddp.register_forward_hook(_share_pending)


def _share_pending(ddp: Any, *_: object) -> None:
    """After the calls that DDP itself makes all ranks take together, so a step needs no others."""
    joining = optional("_join_config.enable", ddp)  # ranks that have left answer DDP alone
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync and not joining:
        for gate in running_gates(ddp.module):
            if gate.training and not gate.frozen:
                gate._settle()
                for pending in gate.pending.values():
                    _average(pending, ddp.process_group)


def _average(tensor: Tensor, group: Any) -> None:
    dist.all_reduce(tensor.div_(dist.get_world_size(group)), group=group)
