"""DistributedDataParallel around a model with sharded experts.

DDP takes the names to leave alone from the outermost module only, which `expert_parallel` may never
see. So each DDP is told as it is built: it registers its module before it touches any parameter.
"""

from typing import Any, cast

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from fusemoe_kernels.distributed.experts import ShardedExperts, pools_holding
from fusemoe_kernels.distributed.meshes import copy_from_first, ranks_of


def tell_ddp(ddp: nn.Module, name: str, model: nn.Module) -> None:
    if not isinstance(ddp, DistributedDataParallel) or name != "module":
        return
    pools = pools_holding(model.parameters())
    if not pools:
        return
    sharded = {parameter for pool in pools for parameter in pool.parameters()}
    if not any(p.requires_grad and p not in sharded for p in model.parameters()):
        raise ValueError(  # DDP would crash on an empty list
            "DistributedDataParallel needs a parameter to train besides the sharded experts, got "
            "none. Leave it out; if several groups hold copies of the experts, join those with "
            'fully_shard(layer.experts, mesh=mesh["dp"])'
        )
    ranks = sorted(dist.get_process_group_ranks(ddp.process_group))
    copies: dict[DeviceMesh, DeviceMesh] = {}
    for pool in pools:
        pool.copies, pool.in_step = None, True
        if (owners := _owners(pool, ranks)) == ranks:
            continue
        if len(ranks) != dist.get_world_size() or owners != ranks_of(pool.mesh):
            raise ValueError(
                f"DistributedDataParallel must span all ranks, or just the ranks {owners} that "
                f"share the experts, got {ranks}. Each rank brings its own tokens, so the gates "
                "must be averaged over all of them: leave out process_group and device_mesh"
            )
        if pool.mesh not in copies:
            copies[pool.mesh] = _find_copies(pool.mesh)
        pool.copies = copies[pool.mesh]
        shards: list[Any] = [parameter.detach() for parameter in pool.parameters()]
        copy_from_first(pool.copies, [shard.to_local() for shard in shards])

    named = model.named_parameters(remove_duplicate=False)
    ddp.parameters_to_ignore.update(name for name, parameter in named if parameter in sharded)


def _owners(pool: ShardedExperts, ddp_ranks: list[int]) -> list[int]:
    if not isinstance(pool.w1, DTensor):  # DDP has stripped it, as it does for tensor parallelism
        raise ValueError(
            f"DistributedDataParallel must span all ranks, got a device_mesh of {ddp_ranks}. "
            "Leave out device_mesh: it is for ranks that share their tokens"
        )
    return ranks_of(pool.w1.device_mesh)


def _find_copies(mesh: DeviceMesh) -> DeviceMesh:
    """The ranks of the world that have the same place in their mesh as this one has in `mesh`."""
    places: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(places, (mesh.get_local_rank(), mesh.size()))
    sizes = sorted({size for _, size in places})
    if len(sizes) > 1:
        raise ValueError(f"the groups that share experts must be of one size, got sizes {sizes}")
    groups = [
        [rank for rank, (own, _) in enumerate(places) if own == place]
        for place in range(mesh.size())
    ]
    group, _ = dist.new_subgroups_by_enumeration(groups)
    return DeviceMesh.from_group(cast(dist.ProcessGroup, group), mesh.device_type)
