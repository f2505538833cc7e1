"""Gates that project a token before they score the experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.gates.top_k import TopKGate
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device, init_linear
from fusemoe_kernels.ops.gate.functions import topk_select
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import (
    check_int,
    python_arguments,
)


class MLPGate(TopKGate):
    """Logits from a two-layer perceptron with `hidden` (default: `width`) GELU units."""

    @python_arguments
    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        hidden: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, num_experts, top_k, device=device, dtype=dtype, **options)
        self.hidden = width if hidden is None else hidden
        check_int("hidden", self.hidden, 1)
        self.w1 = self._router_parameter(self.hidden, width, device=device, dtype=dtype)
        self.b1 = self._router_parameter(self.hidden, device=device, dtype=dtype)
        self.w2 = self._router_parameter(num_experts, self.hidden, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_linear(self.w1, self.b1)
        init_linear(self.w2)

    def select(self, x: Tensor, noise: Tensor | None, token_mask: Tensor | None) -> Gating:
        hidden = F.gelu(self._project(zero_masked(x, token_mask), self.w1, self.b1))
        return self._nearest(hidden, self.w2, "softmax", noise, token_mask)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hidden={self.hidden}"


class AttentionGate(TopKGate):
    """Each token attends to one learned key for each expert.

    An expert's logit is the log of its attention weight, averaged over the heads.
    """

    @python_arguments
    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        num_heads: int = 4,
        head_dim: int = 16,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, num_experts, top_k, device=device, dtype=dtype, **options)
        check_int("num_heads", num_heads, 1)
        check_int("head_dim", head_dim, 1)
        self.num_heads, self.head_dim = num_heads, head_dim
        placement = {"device": device, "dtype": dtype}
        self.query_weight = self._router_parameter(num_heads * head_dim, width, **placement)
        self.query_bias = self._router_parameter(num_heads * head_dim, **placement)
        self.keys = self._router_parameter(num_heads, num_experts, head_dim, **placement)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_linear(self.query_weight, self.query_bias)
        nn.init.normal_(self.keys)

    def select(self, x: Tensor, noise: Tensor | None, token_mask: Tensor | None) -> Gating:
        queries = self._project(zero_masked(x, token_mask), self.query_weight, self.query_bias)
        queries = queries.unflatten(-1, (self.num_heads, self.head_dim))
        routers = "" if self.routers is None else "g"
        scores = torch.einsum(f"{routers}...hd,{routers}hed->{routers}...he", queries, self.keys)
        scores = scores.to(sum_dtype(scores)) * self.head_dim**-0.5
        logits = scores.log_softmax(-1).logsumexp(-2).log_softmax(-1) / self.temperature
        return topk_select(
            logits, self.top_k, noise=noise, normalize=self.normalize, token_mask=token_mask
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_heads={self.num_heads}, head_dim={self.head_dim}"
