"""Calls of expert_ffn that, between them, take every shipped Triton tile."""

from typing import NamedTuple

import torch

from fusemoe_kernels.runtime import triton_launch
from tests.experts.cases import ffn_inputs, plan_with_counts
from tests.support.offline import CARDS

NARROW = ["narrow_forward", "narrow_backward", "product", "sum_parts"]
GENERAL_BACKWARD = ["hidden_grad", "weight_grad", "product", "sum_parts"]
RECOMPUTED = ["narrow_forward", *GENERAL_BACKWARD]
GENERAL = ["product", "product", *GENERAL_BACKWARD]
MANY, FEW = (131, 0, 17), (3, 0, 18)  # rows of each expert


class Case(NamedTuple):
    counts: tuple
    sizes: tuple  # width, hidden, out
    dtype: torch.dtype
    kernels: list  # those that run on sm_90
    dropout_p: float = 0.25
    autocast: torch.dtype | None = None
    activation: str = "gelu"

    def __str__(self):
        dtypes = [str(dtype)[6:] for dtype in (self.dtype, self.autocast) if dtype]
        return "-".join(map(str, (sum(self.counts), *self.sizes, *dtypes, self.activation)))

    def inputs(self, device):
        plan = plan_with_counts(device, list(self.counts))
        inputs = ffn_inputs(plan, *self.sizes, self.dtype, self.activation)
        return inputs | {"dropout_p": self.dropout_p}


ALIGNED = [
    Case(MANY, (64, 136, 40), torch.bfloat16, NARROW),
    Case(MANY, (128, 128, 128), torch.float16, NARROW, dropout_p=0),
    Case(MANY, (256, 136, 200), torch.bfloat16, NARROW),
    Case(MANY, (128, 72, 72), torch.float32, NARROW, autocast=torch.float16),
    Case(MANY, (128, 40, 72), torch.float32, RECOMPUTED),
]
CASES = [
    *ALIGNED,
    Case(MANY, (72, 72, 128), torch.bfloat16, NARROW),
    Case(MANY, (64, 72, 40), torch.float16, NARROW, activation="swiglu"),
    Case(MANY, (120, 72, 72), torch.float32, NARROW, autocast=torch.float16, activation="swiglu"),
    Case(MANY, (136, 136, 72), torch.bfloat16, RECOMPUTED, activation="swiglu"),
    Case(MANY, (37, 73, 29), torch.float16, NARROW),
    Case(MANY, (36, 72, 28), torch.float32, NARROW),
    Case(MANY, (132, 64, 8), torch.float32, GENERAL),
    Case(MANY, (264, 136, 136), torch.float16, GENERAL),
    Case((67, 1), (259, 67, 33), torch.bfloat16, GENERAL),
    Case(FEW, (264, 72, 136), torch.bfloat16, GENERAL),
    Case(FEW, (260, 68, 36), torch.float32, GENERAL),
    Case(FEW, (259, 67, 33), torch.float16, GENERAL),
]
# Only these take other tiles on other cards.
CARD_CASES = [(90, case) for case in CASES] + [(86, case) for case in ALIGNED]


def use_card(monkeypatch, architecture):
    card = triton_launch.Card(architecture, *CARDS[architecture])
    monkeypatch.setattr(triton_launch, "_properties", lambda device: card)
