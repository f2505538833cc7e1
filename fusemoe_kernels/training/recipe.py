"""The model that `fusemoe-kernels train` builds, and how it is trained."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusemoe_kernels.data.batching import Batch, cell_mask
from fusemoe_kernels.nn.model.fusemoe import FuseMoE
from fusemoe_kernels.runtime.checks import check_int, check_number, check_positive, to_python

STARTING_LOGIT = -2.0  # a risk of 12%


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Every setting of a run. The defaults were chosen by cross-validation on PhysioNet's set-a.

    Attributes:
        gate: As in `FuseMoE`.
        width: As in `FuseMoE`.
        hidden: As in `FuseMoE`.
        depth: As in `FuseMoE`.
        num_experts: As in `FuseMoE`.
        top_k: As in `FuseMoE`.
        num_queries: As in `FuseMoE`. A model of static modalities alone has 1.
        num_heads: As in `FuseMoE`.
        embed_time: As in `FuseMoE`.
        dropout: As in `FuseMoE`. Pretraining takes a third of it.
        modality_dropout: As in `FuseMoE`. Without it, a missing modality reads as a low risk.
        folds: The number of folds, and so of models in the ensemble.
        epochs: For each model.
        batch_size: The samples in a step. Small cohorts get fewer.
        lr: AdamW's learning rate. The gates get a tenth of it, and pretraining twice as much.
        weight_decay: AdamW's.
        max_grad_norm: The gradient is clipped to this length.
        average_decay: A trained model is the running average of its weights, with this decay.
        pretraining: The steps of pretraining, as a multiple of all folds' steps together. The
            model forecasts each sample's later observations from its earlier ones. That takes the
            inputs of all training samples and no labels, and every fold starts from the result.
    """

    gate: str = "laplace"
    width: int = 64
    hidden: int = 64
    depth: int = 1
    num_experts: int = 4
    top_k: int = 2
    num_queries: int = 8
    num_heads: int = 1
    embed_time: int = 16
    dropout: float = 0.3
    modality_dropout: float = 0.2
    folds: int = 5
    epochs: int = 6
    batch_size: int = 64
    lr: float = 2e-3
    weight_decay: float = 0.05
    max_grad_norm: float = 1.0
    average_decay: float = 0.99
    pretraining: float = 2.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # they are saved, and NumPy's would not load
            object.__setattr__(self, field.name, to_python(getattr(self, field.name)))
        check_int("folds", self.folds, 2)
        check_int("epochs", self.epochs, 1)
        check_int("batch_size", self.batch_size, 1)
        check_number("pretraining", self.pretraining, 0)
        check_number("weight_decay", self.weight_decay, 0)
        check_positive("max_grad_norm", self.max_grad_norm)
        check_number("average_decay", self.average_decay, 0, 0.9999)


def build_model(
    channels: Mapping[str, int],
    static: Sequence[str],
    recipe: Recipe,
    *,
    starting_outputs: Sequence[float] = (STARTING_LOGIT,),
    **options: Any,
) -> FuseMoE:
    """The recipe's untrained model, which takes `with_magnitudes(inputs)`.

    Args:
        channels: The number of channels of each modality, before `with_magnitudes`.
        static: The modalities without times.
        recipe: Gives the sizes.
        starting_outputs: One number for each output, which the model gives until it is trained.
        **options: Further keywords of `FuseMoE`.
    """
    model = FuseMoE(
        {name: 2 * count for name, count in channels.items()},
        len(starting_outputs),
        static=static,
        counts=True,
        mixer="cross",
        pooling="mean+last",
        gate=recipe.gate,
        width=recipe.width,
        hidden=recipe.hidden,
        depth=recipe.depth,
        num_experts=recipe.num_experts,
        top_k=recipe.top_k,
        num_queries=None if set(static) == set(channels) else recipe.num_queries,
        num_heads=recipe.num_heads,
        embed_time=recipe.embed_time,
        dropout=recipe.dropout,
        modality_dropout=recipe.modality_dropout,
        **options,
    )
    # Start from "everyone has the usual risk". A short run never quite unlearns a random head.
    torch.nn.init.zeros_(model.head.weight)
    with torch.no_grad():
        model.head.bias.copy_(torch.tensor(starting_outputs))
    return model


def fusemoe_in(model: torch.nn.Module) -> FuseMoE:
    """The model itself, or the FuseMoE that it wraps."""
    return next(module for module in model.modules() if isinstance(module, FuseMoE))


def with_magnitudes(inputs: Batch) -> Batch:
    """Add each scaled channel's absolute value as a channel of its own.

    A temperature or a pH is dangerous when high and when low, and attention averages the two away.

    Args:
        inputs: A scaled batch, with C channels in a modality. The result has 2 * C.
    """
    doubled = {}
    for name, (values, *times, mask) in inputs.items():
        mask = torch.cat([cell_mask(values, mask)] * 2, -1)
        doubled[name] = (torch.cat([values, values.abs()], -1), *times, mask)
    return doubled
