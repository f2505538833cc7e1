"""`expert_parallel`: from a plain model to one with sharded experts."""

from typing import cast

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from fusemoe_kernels.distributed.ddp import tell_ddp
from fusemoe_kernels.distributed.exchange import expert_shares
from fusemoe_kernels.distributed.experts import ShardedExperts, live_pools
from fusemoe_kernels.distributed.meshes import Group, Hosts, as_mesh, copy_from_first, ranks_of
from fusemoe_kernels.distributed.optimizers import prepare_step, replaced
from fusemoe_kernels.distributed.wrappers import adapt_averaged_model, refuse_adapters
from fusemoe_kernels.nn.listeners import on_step, on_wrap
from fusemoe_kernels.nn.moe.experts import Experts
from fusemoe_kernels.nn.moe.fusion import DenseFusion
from fusemoe_kernels.nn.moe.routed import RoutedLayer
from fusemoe_kernels.nn.names import SavesNames
from fusemoe_kernels.ops.routing.plan import expert_capacity
from fusemoe_kernels.runtime.checks import check_int, python_arguments


@python_arguments
def expert_parallel[Layer: nn.Module](
    layer: Layer, group: Group = None, *, max_tokens: int | None = None, chunks: int = 1
) -> Layer:
    """Shard the experts of a layer, or of all layers in a model, over several ranks.

    Each `fk.nn.Experts` becomes a `ShardedExperts` in place, so a pool that several layers share
    stays shared. Gates and shared experts stay replicated. Of E experts, each of W ranks takes
    `ceil(E / W)` until none are left: 7 over 4 ranks gives 2, 2, 2 and 1.

    All ranks start from the first rank's weights. Each then brings its own tokens, capacity and
    loss, and an expert's gradient is the mean over ranks. Wrap the model in
    `DistributedDataParallel` afterwards for the same mean in the other parameters, and make the
    optimiser last.

    All ranks must call each sharded layer together, in evaluation too, and run the backward pass
    through its output. A rank that has run out of data passes an empty batch.

    | Layer | Rows that travel | The host waits for |
    |---|---|---|
    | No capacity | one for each choice | the device, once in each call |
    | `capacity_factor` | E times the largest capacity of any rank | the other hosts |
    | `capacity_factor` and `max_tokens` | E times the capacity for `max_tokens` | nothing |

    Only the last works with CUDA graphs and `torch.compile(fullgraph=True)`. The padding changes no
    result: a rank drops exactly what the plain layer would drop from its tokens.

    Args:
        layer: An MoE layer, or a model that holds some, already on its device or on "meta".
        group: A process group or a one-dimensional device mesh. None means all ranks.
        max_tokens: The most tokens that a rank gives a layer with a capacity in one call. In a
            `FuseMoE` that is samples x modalities x `num_queries`; in a `DenseFusion`, samples.
        chunks: Into how many parts each rank's experts are split, so that one part's rows travel
            while another's experts work, in both passes. Results stay the same, but dropout draws
            other masks. It is cut to the fewest experts that a rank owns.

    Returns:
        `layer` itself.

    Raises:
        TypeError: If a layer's experts are not `fk.nn.Experts`.
        ValueError: If the ranks' layers differ, a rank would get no expert, or DDP or `fully_shard`
            came first.
    """
    if not isinstance(layer, nn.Module):
        raise TypeError(f"layer must be a module, got {type(layer).__name__}")
    if max_tokens is not None:
        check_int("max_tokens", max_tokens, 1)
    check_int("chunks", chunks, 1)
    mesh = as_mesh(group, layer)
    pools = _find_pools(layer)
    _check_alike(layer, max_tokens, chunks, mesh)
    for pool in pools:
        _check_pool(pool, mesh)
    limited = [own for own in layer.modules() if _capacity(own, 1) is not None]
    if max_tokens is not None and not limited:
        raise ValueError(f"max_tokens={max_tokens} needs a layer with a capacity_factor, got none")

    for listener in (tell_ddp, adapt_averaged_model, refuse_adapters):
        on_wrap(listener)
    on_step(prepare_step)
    sharded = [_shard(pool, mesh) for pool in pools]
    tensors = (*layer.parameters(), *layer.buffers())
    copy_from_first(mesh, [tensor for tensor in tensors if not isinstance(tensor, DTensor)])
    for pool in sharded:
        pool.chunks = min(max(pool.chunks, chunks), *expert_shares(pool.num_experts, mesh.size()))
        users = [own for own in limited if own.experts is pool]
        if users and max_tokens is None:
            pool.hosts = Hosts(mesh)
            pool.hosts.get_group()
        elif users and max_tokens is not None:
            needs = [_capacity(own, max_tokens) for own in users]
            pool.fixed_capacity = max(pool.fixed_capacity or 0, *cast(list[int], needs))
    return layer


def _find_pools(layer: nn.Module) -> list[Experts]:
    pools = []
    for name, module in layer.named_modules():
        if isinstance(module, DistributedDataParallel) or (
            not isinstance(module, ShardedExperts)
            and any(isinstance(p, DTensor) for p in module.parameters(recurse=False))
        ):
            raise ValueError(
                "expert_parallel must come before DistributedDataParallel and fully_shard, "
                f"but {name or 'layer'} is already distributed"
            )
        if _is_pool(module):
            pools.append(cast(Experts, module))
        elif isinstance(module, RoutedLayer | DenseFusion) and not _is_pool(module.experts):
            raise TypeError(
                f"only fk.nn.Experts can be sharded, but {name or 'layer'} has "
                f"{type(module.experts).__name__}; call expert_parallel on the other layers alone"
            )
    if not pools:
        raise ValueError(f"layer must hold fk.nn.Experts, got a {type(layer).__name__} without any")
    return pools


def _is_pool(module: nn.Module) -> bool:
    """A subclass of Experts may compute anything."""
    return type(module) in (Experts, ShardedExperts)


def _check_alike(layer: nn.Module, max_tokens: int | None, chunks: int, mesh: DeviceMesh) -> None:
    """Ranks that differ would later hang or exchange garbage, so all of them raise here."""
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    own = [f"max_tokens={max_tokens}", f"chunks={chunks}"]
    own += [
        f"{name} {list(tensor.shape)} {tensor.dtype}" + " frozen" * (not tensor.requires_grad)
        for name, tensor in tensors
    ]
    for name, module in layer.named_modules(prefix="layer"):
        if isinstance(module, RoutedLayer):
            own += [f"{name} with top_k={module.top_k}, capacity_factor={module.capacity_factor}"]
        if isinstance(module, Experts):
            own += [f"{name} with activation={module.activation!r}"]
        if isinstance(module, SavesNames):
            own += [f"{name} with {module.stacked_names()}"]
    every: list[list[str]] = [[] for _ in range(mesh.size())]
    dist.all_gather_object(every, own, mesh.get_group())
    for other in every:
        if differences := sorted(set(other) ^ set(every[0])):
            raise ValueError(f"layer must be alike on all ranks, but they differ in {differences}")


def _check_pool(pool: Experts, mesh: DeviceMesh) -> None:
    if isinstance(pool, ShardedExperts) and ranks_of(pool.mesh) != ranks_of(mesh):
        raise ValueError(
            f"group must be the ranks {ranks_of(pool.mesh)} that already share these experts, "
            f"got {ranks_of(mesh)}"
        )
    shares = expert_shares(pool.num_experts, mesh.size())
    if 0 in shares:
        raise ValueError(
            f"every rank of group must get an expert, but {pool.num_experts} experts split over "
            f"{mesh.size()} ranks as {shares}: use a smaller group, or another number of experts"
        )


def _capacity(layer: nn.Module, tokens: int) -> int | None:
    """The most rows that this module asks of an expert, or None if it sets no limit."""
    if isinstance(layer, DenseFusion):
        return tokens
    if isinstance(layer, RoutedLayer) and layer.capacity_factor is not None:
        return expert_capacity(tokens, layer.num_experts, layer.top_k, layer.capacity_factor)
    return None


def _shard(pool: Experts, mesh: DeviceMesh) -> ShardedExperts:
    """The pool changes class in place, so that every layer that shares it follows."""
    if isinstance(pool, ShardedExperts):
        return pool
    for name, whole in list(pool.named_parameters(remove_duplicate=False)):
        if whole not in replaced:  # it is there if it is tied to one that was sharded before
            shard = distribute_tensor(whole.detach(), mesh, [Shard(0)])
            replaced[whole] = nn.Parameter(shard, whole.requires_grad)
        pool.register_parameter(name, replaced[whole])
    pool.__class__ = ShardedExperts
    sharded = cast(ShardedExperts, pool)
    sharded.mesh = mesh
    live_pools.add(sharded)
    return sharded
