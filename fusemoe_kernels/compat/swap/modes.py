"""What the probe changes about torch's functions while it runs a layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Repeatable(TorchFunctionMode):
    """Takes the chance out of dropout, noise and ties, so that training mode can be compared."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return marked_as_dropped(args[0], kwargs["p"]) if kwargs["training"] else args[0]
        if func in (torch.topk, Tensor.topk):
            return _topk_with_ties_in_order(*args, **kwargs)
        result = func(*args, **kwargs)
        return self._noise(result) if func in (torch.randn, torch.randn_like) else result

    def _noise(self, like: Tensor) -> Tensor:
        """After the first draw all rows are alike: the two hierarchical layers draw other rows."""
        shape = like.shape[-1:] if self.draws else like.shape
        self.draws += 1
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(1), device="cpu")
        return noise.to(like).expand_as(like).clone()


def marked_as_dropped(x: Tensor, probability: float) -> Tensor:
    """Stands for dropout. Its rate, its place and the last axis that it sees all show."""
    return x * (1 + probability * torch.linspace(1, 2, x.shape[-1], dtype=x.dtype, device=x.device))


class InPlaceOfZeros(TorchFunctionMode):
    """Makes `torch.zeros` give one of these matrices, where the last two sizes are its own."""

    def __init__(self, matrices: list[Tensor]) -> None:
        super().__init__()
        self.by_shape = {matrix.shape: matrix for matrix in matrices}
        self.used = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.zeros, Tensor.new_zeros) and result.shape[-2:] in self.by_shape:
            result.detach().copy_(self.by_shape[result.shape[-2:]])
            self.used = True
        return result


def _topk_with_ties_in_order(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
