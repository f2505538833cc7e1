"""k-means centroids and selection biases on ranks that neither DDP nor FSDP2 ties together."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fusemoe_kernels.distributed.collectives import sum_over
from fusemoe_kernels.distributed.meshes import Group, as_mesh, copy_from_first
from fusemoe_kernels.nn.gates.running import running_gates


@dataclass(frozen=True)
class MeanOverRanks:
    mesh: DeviceMesh

    def __call__(self, tensor: Tensor) -> Tensor:
        return sum_over(self.mesh, tensor) / self.mesh.size()


def share_centroids(model: nn.Module, group: Group = None) -> None:
    """Make a model's k-means centroids and selection biases follow the tokens of all ranks.

    This is for code that averages gradients by hand: DDP, FSDP2 and `expert_parallel` need no such
    call. All ranks start from the first rank's values, and must make each training call together.

    Args:
        model: Any module that holds such gates.
        group: A process group or a one-dimensional device mesh. None means all ranks.
    """
    mesh = as_mesh(group, model)
    for gate in running_gates(model):
        copy_from_first(mesh, gate.buffers())
        gate.mean_over_ranks = MeanOverRanks(mesh)
