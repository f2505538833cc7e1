"""k-means gates on ranks that neither DDP nor FSDP2 ties together."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fusemoe_kernels.distributed.collectives import sum_over
from fusemoe_kernels.distributed.meshes import Group, as_mesh, copy_from_first
from fusemoe_kernels.nn.gates.kmeans import kmeans_gates


@dataclass(frozen=True)
class MeanOverRanks:
    mesh: DeviceMesh

    def __call__(self, tensor: Tensor) -> Tensor:
        return sum_over(self.mesh, tensor) / self.mesh.size()


def share_centroids(model: nn.Module, group: Group = None) -> None:
    """Make the model's k-means gates follow the tokens of all ranks in `group`.

    They start from the first rank's centroids, and all ranks must then make each training call
    together. DDP, FSDP2 and `expert_parallel` need no such call.
    """
    mesh = as_mesh(group, model)
    for gate in kmeans_gates(model):
        copy_from_first(mesh, gate.buffers())
        gate.mean_over_ranks = MeanOverRanks(mesh)
