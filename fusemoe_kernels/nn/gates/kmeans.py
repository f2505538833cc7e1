"""A gate whose centroids are running means."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import check_features
from fusemoe_kernels.nn.gates.clustering import cluster_sums
from fusemoe_kernels.nn.gates.running import GatedLayer
from fusemoe_kernels.nn.gates.top_k import Gate
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import check_number, python_arguments


class KMeansGate(Gate):
    """A `Gate` whose centroids follow the mean of their tokens, in place of gradients.

    Training calls add each token to the mean of its first choice. When the optimiser steps, or on
    `update()`, each centroid moves towards that mean. Between steps the centroids stand still like
    other weights, so checkpointing and gradient accumulation change nothing. They are a buffer, in
    float32 even in a 16-bit model.

    | Set-up | The centroids |
    |---|---|
    | In a layer | train and freeze with the layer's experts, so they stay put under LoRA |
    | On its own | train and freeze with the parameter `handle`, whose value is unused |
    | DDP, FSDP2, expert parallelism | follow the tokens of all ranks; inside `DDP.join`, of one |

    Args:
        width: The size of a token.
        num_experts: The number of experts.
        top_k: How many experts a token chooses.
        momentum: The fraction of the way to its mean that a centroid moves in each update.
        **options: Those of `Gate`.
    """

    handle: nn.Parameter | None

    @python_arguments
    def __init__(
        self, width: int, num_experts: int, top_k: int = 2, *, momentum: float = 0.1, **options: Any
    ) -> None:
        super().__init__(width, num_experts, top_k, **options)
        check_number("momentum", momentum, 0, 1)
        self.momentum = momentum
        centroids = self.centroids.detach()
        del self.centroids
        # Pending for each expert: the sum of its tokens, and then their number.
        self._register_running("centroids", centroids, (*centroids.shape[:-1], width + 1))
        self.handle = nn.Parameter(centroids.new_zeros(*centroids.shape[:-2], 1))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_was_frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        was_frozen = state.pop("_was_frozen")
        super().__setstate__(state)
        if self.handle is None:  # until a copy of its layer takes it in
            zeros = self.centroids.new_zeros(*self.centroids.shape[:-2], 1)
            self.handle = nn.Parameter(zeros, not was_frozen)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.handle is not None:
            nn.init.zeros_(self.handle)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, momentum={self.momentum}"

    def _features_and_centroids(
        self, x: Tensor, token_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        check_features("centroids", self.centroids, self.width)
        # A copy, since DDP or `update` may write to the centroids before this call's backward pass.
        return x, self.centroids.clone() if torch.is_grad_enabled() else self.centroids

    def _unused_weights(self) -> list[Tensor]:
        return super()._unused_weights() + ([] if self.handle is None else [self.handle])

    def _observe(self, x: Tensor, token_mask: Tensor | None, indices: Tensor) -> None:
        super()._observe(x, token_mask, indices)
        leading = self.centroids.shape[:-2]
        count = math.prod(x.shape[len(leading) : -1])
        tokens = zero_masked(x.detach(), token_mask).to(sum_dtype(x))
        tokens = tokens.reshape(*leading, count, self.width)
        sums = cluster_sums(tokens, indices[..., 0].reshape(*leading, count), self.num_experts)
        self._collect("centroids", torch.cat(sums, -1))

    def _advance(self, name: str, pending: Tensor) -> None:
        if name != "centroids":
            return super()._advance(name, pending)
        offsets = pending[..., :-1] / pending[..., -1:] - self.centroids
        # An idle expert gives NaN, as does a step that overflowed. Neither may move a centroid.
        self.centroids.add_(offsets.nan_to_num(0.0, 0.0, 0.0), alpha=self.momentum)

    def _join(self, layer: GatedLayer) -> None:
        super()._join(layer)
        self.handle = None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A state goes into a gate with a handle or without, whichever it came from.
        if self.handle is None:
            state.pop(prefix + "handle", None)
        elif prefix + "handle" not in state and prefix + "centroids" in state:
            device = state[prefix + "centroids"].device if self.handle.is_meta else None
            state[prefix + "handle"] = torch.zeros_like(self.handle, device=device)
        super()._load_from_state_dict(state, prefix, *rest)
