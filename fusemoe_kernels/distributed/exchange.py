"""The journey of rows to the ranks that own their experts, and back.

W ranks share E experts in order, so rows grouped by expert are grouped by rank too. A rank with
e experts receives W * e runs of rows: one for each sender and expert, in that order.

To overlap travel with work, each rank's experts are split into chunks. The rows are then laid out
by chunk first, and each chunk is an exchange of its own. An expert still sees all its rows at once.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fusemoe_kernels.distributed.collectives import start_all_to_all
from fusemoe_kernels.distributed.meshes import Hosts
from fusemoe_kernels.ops.routing.functions import route
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.ops.routing.trust import trust


class Chunk(NamedTuple):
    experts: int  # how many of this rank's experts it has
    sent: list[int]  # rank -> how many rows go to it
    received: list[int]  # rank -> how many rows come from it
    owners: Tensor  # [received rows, 1]: row -> which of those experts, or -1 if unused


class Exchange(NamedTuple):
    mesh: DeviceMesh
    plan: RoutingPlan  # lays out exactly the rows that are sent
    chunks: list[Chunk]

    def round_trip(self, rows: Tensor, compute: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Each row's result. `compute` takes a chunk's number and the rows that arrived for it."""
        overlap = len(self.chunks) > 1
        parts = rows.split([sum(chunk.sent) for chunk in self.chunks]) if overlap else (rows,)
        arrivals = [
            start_all_to_all(part, chunk.received, chunk.sent, self.mesh, overlap)
            for part, chunk in zip(parts, self.chunks, strict=True)
        ]
        returns = []
        for number, chunk in enumerate(self.chunks):
            y = compute(number, arrivals[number]())
            returns.append(start_all_to_all(y, chunk.sent, chunk.received, self.mesh, overlap))
        return torch.cat([wait() for wait in returns]) if overlap else returns[0]()


def expert_shares(num_experts: int, ranks: int) -> list[int]:
    """How many experts each rank owns. This is how DTensor splits an axis."""
    most = -(-num_experts // ranks)
    return [max(0, min(most, num_experts - rank * most)) for rank in range(ranks)]


def fixed_exchange(plan: RoutingPlan, capacity: int, mesh: DeviceMesh, chunks: int) -> Exchange:
    """For a padded plan, and a `capacity` that all ranks share. No size depends on the data."""
    experts = plan.counts.shape[0]
    shares = expert_shares(experts, mesh.size())
    sizes = _chunk_sizes(shares, chunks)
    found = []
    for counts, theirs in zip(_incoming_counts(plan, sizes, mesh), sizes, strict=True):
        ranks, own = counts.shape
        used = torch.arange(capacity, device=counts.device) < counts[..., None]
        owners = torch.where(used, torch.arange(own, device=counts.device)[:, None], -1)
        sent = [size * capacity for size in theirs]
        found.append(Chunk(own, sent, [own * capacity] * ranks, owners.flatten()[:, None]))
    if chunks > 1 or plan.num_rows != experts * capacity:
        # This rank's own capacity has already decided who is dropped. This only moves rows.
        indices = _numbered_by_chunk(plan.indices, shares, chunks)
        plan = route(indices, experts, capacity=capacity, padded=True)
    return Exchange(mesh, plan, found)


@torch.compiler.disable(reason="without a capacity, the size of the exchange depends on the data")
def exact_exchange(plan: RoutingPlan, mesh: DeviceMesh, chunks: int) -> Exchange:
    """For a packed plan. Only used rows travel, so the host has to read the counts."""
    experts, ranks = plan.counts.shape[0], mesh.size()
    shares = expert_shares(experts, ranks)
    sizes = _chunk_sizes(shares, chunks)
    incoming = _incoming_counts(plan, sizes, mesh)
    if chunks > 1:
        plan = route(_numbered_by_chunk(plan.indices, shares, chunks), experts)
    totals = torch.cat([*(counts.sum(1) for counts in incoming), plan.offsets]).tolist()
    offsets = totals[chunks * ranks :]
    bounds = accumulate((size for theirs in sizes for size in theirs), initial=0)
    sent = [offsets[end] - offsets[start] for start, end in pairwise(bounds)]
    found = []
    for number, counts in enumerate(incoming):
        own, span = counts.shape[1], slice(number * ranks, (number + 1) * ranks)
        runs = torch.arange(own, device=counts.device).repeat(ranks)
        owners = runs.repeat_interleave(counts.flatten(), output_size=sum(totals[span]))
        found.append(Chunk(own, sent[span], totals[span], owners[:, None]))
    return Exchange(mesh, trust(plan._replace(choices=plan.choices[: sum(sent)])), found)


@torch.compiler.disable(reason="ranks agree on a capacity; give expert_parallel its max_tokens")
def largest_capacity(capacity: int, hosts: Hosts) -> int:
    """Settled among the hosts alone, so that no host waits for its device."""
    largest = torch.tensor(capacity, device="cpu")
    hosts.get_group().allreduce(largest, dist.ReduceOp.MAX).wait()
    return int(largest)


def _chunk_sizes(shares: list[int], chunks: int) -> list[list[int]]:
    """Chunk -> rank -> its number of experts there. Expert i of n is in chunk i * chunks // n."""
    starts = [[-(-number * share // chunks) for share in shares] for number in range(chunks + 1)]
    return [
        [end - start for start, end in zip(starts[number], starts[number + 1], strict=True)]
        for number in range(chunks)
    ]


def _numbered_by_chunk(indices: Tensor, shares: list[int], chunks: int) -> Tensor:
    """The choices, with the experts numbered by chunk, then by rank. -1 stays."""
    if chunks == 1:
        return indices
    # Worked out on the device, since a copy from the host would wait for it.
    experts = torch.arange(sum(shares), device=indices.device)
    place = experts % shares[0]
    share = (sum(shares) - experts + place).clamp_max(shares[0])
    numbers = (place * chunks // share).argsort(stable=True).argsort()
    return F.pad(numbers, (1, 0), value=-1)[indices + 1]


def _incoming_counts(plan: RoutingPlan, sizes: list[list[int]], mesh: DeviceMesh) -> list[Tensor]:
    """The length of each run that this rank receives, as [W, e] for each chunk."""
    ranks, rank = mesh.size(), mesh.get_local_rank()
    shares = expert_shares(plan.counts.shape[0], ranks)
    counts = start_all_to_all(plan.counts, [shares[rank]] * ranks, shares, mesh)()
    return list(counts.view(ranks, shares[rank]).split([theirs[rank] for theirs in sizes], 1))
