"""Gates that project a token before they score the experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.gates.top_k import TopKGate
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.nn.weights import Device, init_linear
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import check_int, python_arguments


class MLPGate(TopKGate):
    """A gate whose logits come from a perceptron with GELU units.

    Args:
        width: The size of a token.
        num_experts: The number of experts.
        top_k: How many experts a token chooses.
        hidden: The size of each hidden layer. None means `width`.
        depth: The number of hidden layers.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        **options: Those of `TopKGate`.
    """

    @python_arguments
    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        hidden: int | None = None,
        depth: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, num_experts, top_k, device=device, dtype=dtype, **options)
        self.hidden = width if hidden is None else hidden
        check_int("hidden", self.hidden, 1)
        check_int("depth", depth, 1)
        self.depth = depth
        placement = {"device": device, "dtype": dtype}
        self.w1 = self._router_parameter(self.hidden, width, **placement)
        self.b1 = self._router_parameter(self.hidden, **placement)
        self.w_middle = self.b_middle = None  # the hidden layers after the first, stacked
        if depth > 1:
            self.w_middle = self._router_parameter(depth - 1, self.hidden, self.hidden, **placement)
            self.b_middle = self._router_parameter(depth - 1, self.hidden, **placement)
        self.w2 = self._router_parameter(num_experts, self.hidden, **placement)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_linear(self.w1, self.b1)
        init_linear(self.w2)
        if self.w_middle is not None and self.b_middle is not None:
            # He's variance. With nn.Linear's, a deep gate would start by sending all tokens alike.
            nn.init.normal_(self.w_middle, std=(2 / self.hidden) ** 0.5)
            nn.init.zeros_(self.b_middle)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hidden={self.hidden}, depth={self.depth}"

    def _features_and_centroids(
        self, x: Tensor, token_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        hidden = F.gelu(self._project(zero_masked(x, token_mask), self.w1, self.b1))
        if self.w_middle is not None and self.b_middle is not None:
            for weight, bias in zip(
                self.w_middle.unbind(-3), self.b_middle.unbind(-2), strict=True
            ):
                hidden = F.gelu(self._project(hidden, weight, bias))
        return hidden, self.w2


class AttentionGate(TopKGate):
    """Each token attends to one learned key for each expert.

    An expert's logit is the log of its attention weight, averaged over the heads.

    Args:
        width: The size of a token.
        num_experts: The number of experts.
        top_k: How many experts a token chooses.
        num_heads: The number of attention heads.
        head_dim: The size of each head's query and keys.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        **options: Those of `TopKGate`.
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

    def compute_logits(self, x: Tensor) -> Tensor:
        queries = self._project(x, self.query_weight, self.query_bias)
        queries = queries.unflatten(-1, (self.num_heads, self.head_dim))
        routers = "" if self.routers is None else "g"
        scores = torch.einsum(f"{routers}...hd,{routers}hed->{routers}...he", queries, self.keys)
        scores = scores.to(sum_dtype(scores)) * self.head_dim**-0.5
        return scores.log_softmax(-1).logsumexp(-2).log_softmax(-1)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_heads={self.num_heads}, head_dim={self.head_dim}"
