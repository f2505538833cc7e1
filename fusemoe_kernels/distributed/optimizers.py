"""What happens around the step of an optimiser that holds sharded experts.

Set-ups that would train wrongly in silence are refused. And since foreach and fused steps fail on a
mix of sharded and plain parameters, each parameter group is split for the length of the step.
"""

import weakref
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fusemoe_kernels.distributed.experts import ShardedExperts, pools_holding
from fusemoe_kernels.distributed.gradients import split_by_mesh
from fusemoe_kernels.distributed.meshes import ranks_of
from fusemoe_kernels.nn.listeners import Sequel

Groups = list[dict[str, Any]]

replaced = WeakIdKeyDictionary()  # a whole parameter -> the sharded one that took its place

# An optimiser in mid-step -> each of its own groups, with the parts that stand in for it.
_whole_groups: weakref.WeakKeyDictionary[Optimizer, list[tuple[dict[str, Any], Groups]]]
_whole_groups = weakref.WeakKeyDictionary()


def prepare_step(optimizer: Optimizer) -> Sequel | None:
    _join_groups(optimizer)  # the last step may have raised
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if replaced and any(parameter in replaced for parameter in parameters):
        raise RuntimeError(
            "this optimiser was made before expert_parallel, and holds expert weights that the "
            "model no longer uses: make it afterwards"
        )
    pools = pools_holding(parameters)
    for pool in pools:
        if not pool.in_step:
            _check_in_step(pool, parameters)
    if not pools:
        return None
    _split_groups(optimizer)
    return _join_groups


def _check_in_step(pool: ShardedExperts, parameters: list[Any]) -> None:
    """Without DDP, something else must average the other gradients over the experts' ranks."""
    mesh = cast(DTensor, pool.w1).device_mesh
    for other in {p.device_mesh for p in parameters if isinstance(p, DTensor)}:
        if ranks_of(other) != ranks_of(mesh):
            raise RuntimeError(
                f"the experts' gradients are averaged over ranks {ranks_of(mesh)}, but others over "
                f'{ranks_of(other)}. With FSDP, call fully_shard(layer.experts, mesh=mesh["dp"]) '
                "for each pool, and then fully_shard(model) over all ranks"
            )
    trained = [p for p in parameters if p.grad is not None and not isinstance(p, DTensor)]
    sums = _gather(mesh, [parameter.grad for parameter in trained])
    if not sums.isfinite().all():
        return  # an overflow tells nothing
    if not sums.allclose(sums[0], rtol=1e-9, atol=0):
        raise RuntimeError(
            "the gradients of the parameters that are not sharded differ between ranks, so the "
            "ranks would drift apart: wrap the model in DistributedDataParallel"
        )
    # Loading a checkpoint takes a step on gradients of 0, which tells nothing either.
    pool.in_step = bool(sums.any()) or not trained


def _gather(mesh: Any, gradients: list[Tensor]) -> Tensor:
    """Each rank's sum of absolute values."""
    total = torch.zeros(1, dtype=torch.float64, device=mesh.device_type)
    for gradient in gradients:
        total += gradient.abs().sum(dtype=torch.float64).to(total.device)
    return DTensor.from_local(total, mesh, [Shard(0)] * mesh.ndim).full_tensor()


def _split_groups(optimizer: Optimizer) -> None:
    pairs = [
        (group, [group | {"params": part} for part in split_by_mesh(group["params"])])
        for group in optimizer.param_groups
    ]
    _whole_groups[optimizer] = pairs
    optimizer.param_groups[:] = [part for _, parts in pairs for part in parts]


def _join_groups(optimizer: Optimizer) -> None:
    if (pairs := _whole_groups.pop(optimizer, None)) is None:
        return
    for group, parts in pairs:
        for part in parts:  # some optimisers count their steps in the group
            group.update(part | {"params": group["params"]})
    optimizer.param_groups[:] = [group for group, _ in pairs]
