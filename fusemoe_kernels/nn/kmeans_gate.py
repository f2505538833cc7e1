"""A gate whose centroids are running means."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusemoe_kernels.nn.clustering import cluster_sums
from fusemoe_kernels.nn.common import recomputing, zero_masked
from fusemoe_kernels.nn.gates import Gate
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import check_number


class KMeansGate(Gate):
    """A `Gate` whose centroids follow the mean of their tokens, in place of gradients.

    Training calls add each token to the mean of its first choice. After any optimiser's step, or
    on `update()`, each centroid moves `momentum` of the way there. Between steps the centroids
    stand still like other weights, so checkpointing and gradient accumulation change nothing.
    """

    pending_offsets: Tensor  # [..., E, width]: the mean of token minus centroid since the last step
    pending_counts: Tensor  # [..., E, 1]: the tokens behind that mean
    sum_over_ranks: Callable[[Tensor], Tensor] | None = None  # set by fk.distributed

    def __init__(
        self, width: int, num_experts: int, top_k: int = 2, *, momentum: float = 0.1, **options: Any
    ) -> None:
        super().__init__(width, num_experts, top_k, **options)
        check_number("momentum", momentum, 0, 1)
        self.momentum = momentum
        centroids = self.centroids.detach()
        del self.centroids
        self.register_buffer("centroids", centroids)
        # A mean and an integer count survive `.half()`, where a sum would overflow.
        counts = torch.zeros_like(centroids[..., :1], dtype=torch.int64)
        self.register_buffer("pending_offsets", torch.zeros_like(centroids), persistent=False)
        self.register_buffer("pending_counts", counts, persistent=False)
        _stepped_gates().add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _stepped_gates().add(self)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._forget()

    def init_from_data(self, x: Tensor, token_mask: Tensor | None = None) -> None:
        super().init_from_data(x, token_mask)
        self._forget()

    def select(self, x: Tensor, noise: Tensor | None, token_mask: Tensor | None) -> Gating:
        # A copy, since another model's optimiser may step before this call's backward pass.
        centroids = self.centroids.clone() if torch.is_grad_enabled() else self.centroids
        gating = self._nearest(x, centroids, self.kind, noise, token_mask)
        if self.training and not recomputing():
            self._collect(zero_masked(x.detach(), token_mask), gating.indices[..., 0])
        return gating

    @torch.no_grad()
    def update(self) -> None:
        """Move the centroids towards the tokens seen since the last update."""
        # A step that overflowed must not spoil them for good.
        offsets = self.pending_offsets.nan_to_num(0.0, 0.0, 0.0)
        self.centroids.add_(offsets, alpha=self.momentum)
        self._forget()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, momentum={self.momentum}"

    def _collect(self, x: Tensor, owners: Tensor) -> None:
        leading = self.centroids.shape[:-2]
        tokens = x.to(sum_dtype(x)).reshape(
            *leading, math.prod(owners.shape[len(leading) :]), self.width
        )
        sums, counts = cluster_sums(tokens, owners.reshape(tokens.shape[:-1]), self.num_experts)
        if self.sum_over_ranks is not None:
            sums, counts = self.sum_over_ranks(sums), self.sum_over_ranks(counts)
        self.pending_counts.add_(counts.long())
        surplus = sums - counts * self.centroids - counts * self.pending_offsets
        self.pending_offsets.add_(surplus / self.pending_counts.clamp_min(1))

    def _forget(self) -> None:
        self.pending_offsets.zero_()
        self.pending_counts.zero_()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        device = self.centroids.device  # `assign=True` may have moved them off the meta device
        self.pending_offsets = torch.zeros_like(self.centroids)
        self.pending_counts = torch.zeros_like(self.pending_counts, device=device)


@functools.cache
def _stepped_gates() -> weakref.WeakSet[KMeansGate]:
    """The live gates. The first of them installs the hook that updates all."""
    gates: weakref.WeakSet[KMeansGate] = weakref.WeakSet()

    def update_gates(*_: object) -> None:
        for gate in list(gates):
            if not gate.centroids.is_inference():
                gate.update()

    register_optimizer_step_post_hook(update_gates)
    return gates
