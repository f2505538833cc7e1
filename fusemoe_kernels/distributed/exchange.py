"""The journey of rows to the ranks that own their experts, and back.

W ranks share E experts in order, so rows grouped by expert are grouped by rank too. A rank with
e experts receives W * e runs of rows: one for each sender and expert, in that order.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fusemoe_kernels.distributed.collectives import all_to_all
from fusemoe_kernels.distributed.meshes import Hosts
from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.ops.routing.trust import trust


class Exchange(NamedTuple):
    mesh: DeviceMesh
    plan: RoutingPlan  # lays out exactly the rows that are sent
    sent: list[int]  # rank -> how many rows go to it
    received: list[int]  # rank -> how many rows come from it
    owners: Tensor  # [received rows, 1]: row -> which of this rank's experts, or -1 if unused

    def send(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self.received, self.sent, self.mesh)

    def send_back(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self.sent, self.received, self.mesh)


def expert_shares(num_experts: int, ranks: int) -> list[int]:
    """How many experts each rank owns. This is how DTensor splits an axis."""
    most = -(-num_experts // ranks)
    return [max(0, min(most, num_experts - rank * most)) for rank in range(ranks)]


def fixed_exchange(plan: RoutingPlan, capacity: int, mesh: DeviceMesh) -> Exchange:
    """For a plan padded to a `capacity` that all ranks share. No size depends on the data."""
    shares = expert_shares(plan.counts.shape[0], mesh.size())
    counts = _incoming_counts(plan, shares, mesh)
    ranks, own = counts.shape
    used = torch.arange(capacity, device=counts.device) < counts[..., None]
    owners = torch.where(used, torch.arange(own, device=counts.device)[:, None], -1)
    sent = [share * capacity for share in shares]
    return Exchange(mesh, plan, sent, [own * capacity] * ranks, owners.flatten()[:, None])


@torch.compiler.disable(reason="without a capacity, the size of the exchange depends on the data")
def exact_exchange(plan: RoutingPlan, mesh: DeviceMesh) -> Exchange:
    """For a packed plan. Only used rows travel, so the host has to read the counts."""
    shares = expert_shares(plan.counts.shape[0], mesh.size())
    counts = _incoming_counts(plan, shares, mesh)
    ranks, own = counts.shape
    totals = torch.cat([counts.sum(1), plan.offsets]).tolist()
    received, offsets = totals[:ranks], totals[ranks:]
    starts = [offsets[sum(shares[:rank])] for rank in range(ranks + 1)]
    sent = [starts[rank + 1] - starts[rank] for rank in range(ranks)]
    experts = torch.arange(own, device=counts.device).repeat(ranks)
    owners = experts.repeat_interleave(counts.flatten(), output_size=sum(received))
    plan = trust(plan._replace(choices=plan.choices[: sum(sent)]))
    return Exchange(mesh, plan, sent, received, owners[:, None])


@torch.compiler.disable(reason="ranks agree on a capacity; give expert_parallel its max_tokens")
def largest_capacity(capacity: int, hosts: Hosts) -> int:
    """Settled among the hosts alone, so that no host waits for its device."""
    largest = torch.tensor(capacity, device="cpu")
    hosts.get_group().allreduce(largest, dist.ReduceOp.MAX).wait()
    return int(largest)


def _incoming_counts(plan: RoutingPlan, shares: list[int], mesh: DeviceMesh) -> Tensor:
    """The length of each run that this rank receives, as [W, e]."""
    ranks, own = len(shares), shares[mesh.get_local_rank()]
    return all_to_all(plan.counts, [own] * ranks, shares, mesh).view(ranks, own)
