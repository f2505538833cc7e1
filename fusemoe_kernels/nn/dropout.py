"""Dropout that is cheap on a CPU too."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**14  # the probability is rounded to a multiple of 1 / this


def dropout(x: Tensor, probability: float) -> Tensor:
    """torch's CPU dropout spends a draw of the generator on each element; here one serves four."""
    if probability == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, probability)
    width, threshold = x.shape[-1], int(probability * _LEVELS + 0.5)
    draws = torch.randint(2**62, (*x.shape[:-1], (width + 3) // 4), device=x.device)
    levels = draws.view(torch.int16)[..., :width] & (_LEVELS - 1)
    scale = _LEVELS / max(_LEVELS - threshold, 1)
    return x * (levels.float().ge_(threshold).mul_(scale)).to(x.dtype)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x
