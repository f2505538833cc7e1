"""Sets of ranks. They are kept as device meshes, which can be copied, unlike process groups."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

Group = dist.ProcessGroup | DeviceMesh | None

_gloo_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def as_mesh(group: Group, layer: nn.Module) -> DeviceMesh:
    """The argument `group` as a one-dimensional mesh, on the layer's kind of device."""
    if not dist.is_initialized():
        raise RuntimeError(
            "torch.distributed is not initialised: start the script with torchrun, "
            "and call init_device_mesh or init_process_group first"
        )
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                'group must be one dimension of a mesh, such as mesh["ep"], '
                f"got a mesh of shape {list(group.shape)}"
            )
        return group
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that holds this rank, or a DeviceMesh, got {group!r}"
        )
    devices = [t.device.type for t in (*layer.parameters(), *layer.buffers()) if not t.is_meta]
    device = devices[0] if devices else "cuda" if "nccl" in _backends(group) else "cpu"
    return DeviceMesh.from_group(group, device, mesh_dim_names=("experts",))


@dataclass(frozen=True)
class Hosts:
    """The ranks of a mesh, for CPU tensors."""

    mesh: DeviceMesh

    def get_group(self) -> Any:
        """The first call is one that all these ranks make together."""
        group = self.mesh.get_group()
        if group not in _gloo_twins and "cpu:" not in _backends(group):
            # `new_group` would name it after the groups made so far, which differ between ranks.
            store = dist.PrefixStore("fusemoe_kernels/hosts", group.get_group_store())
            _gloo_twins[group] = dist.ProcessGroupGloo(store, group.rank(), group.size())
        return _gloo_twins.get(group, group)


def ranks_of(mesh: DeviceMesh) -> list[int]:
    return sorted(mesh.mesh.flatten().tolist())


@torch.no_grad()
def copy_from_first(mesh: DeviceMesh, tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with those of the mesh's first rank."""
    for tensor in tensors:
        if not tensor.is_meta:
            first = tensor.to(mesh.device_type).contiguous()
            dist.broadcast(first, group=mesh.get_group(), group_src=0)
            tensor.copy_(first)


def _backends(group: dist.ProcessGroup) -> str:
    """As in "cpu:gloo,cuda:nccl"."""
    return dist.get_backend_config(group)
