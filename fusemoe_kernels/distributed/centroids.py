"""k-means gates on several ranks. Their centroids have no gradient for DDP or FSDP to average."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fusemoe_kernels.distributed.meshes import Group, as_mesh, copy_from_first, sum_over
from fusemoe_kernels.nn.kmeans_gate import KMeansGate


@dataclass(frozen=True)
class SumOverRanks:
    mesh: DeviceMesh

    def __call__(self, tensor: Tensor) -> Tensor:
        return sum_over(self.mesh, tensor)


def share_centroids(model: nn.Module, group: Group = None) -> None:
    """Make the model's k-means gates follow the tokens of all ranks in `group`.

    They start from the first rank's centroids, and all ranks must then make each training call
    together. `expert_parallel` does this by itself, as does DDP around a sharded model.
    """
    mesh = as_mesh(group, model)
    for gate in kmeans_gates(model):
        copy_from_first(mesh, gate.buffers())
        gate.sum_over_ranks = SumOverRanks(mesh)


def kmeans_gates(model: nn.Module) -> tuple[KMeansGate, ...]:
    return tuple(module for module in model.modules() if isinstance(module, KMeansGate))
