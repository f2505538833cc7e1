"""Makes a trained model right on average."""

import torch
from torch import Tensor, nn

from fusemoe_kernels.training.recipe import fusemoe_in
from fusemoe_kernels.training.step import Loss


def recenter(model: nn.Module, outputs: Tensor, targets: Tensor, loss: Loss) -> None:
    """Move the head's bias to where the loss of the model's `outputs` [N, O] is least.

    A model is trained with dropout and used without. Its risks are then too low, by about a tenth.
    """
    shift = torch.zeros(outputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([shift], line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        # A normal prior keeps the shift finite for a class that no sample has.
        total = loss(outputs + shift, targets) + shift.square().mean() / (2 * len(outputs))
        total.backward()
        return total.detach()

    optimizer.step(objective)
    bias = fusemoe_in(model).head.bias.detach()
    bias += shift.detach().to(bias)
