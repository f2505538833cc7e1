"""`predict --explain`: what each modality did to a prediction, and which experts served it."""

import functools

import torch
from torch import Tensor, nn

from fusemoe_kernels import monitor
from fusemoe_kernels.data.batching import Batch
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.training.predictor import Predictor, ensemble_outputs, over_batches


def changes_without(predictor: Predictor, prepared: Samples) -> dict[str, Tensor]:
    """For each modality, the predictions without it less the predictions with it [N, O]."""
    names = list(prepared.channels)
    changes = over_batches(functools.partial(_changes, predictor, names), prepared)
    return dict(zip(names, changes.unbind(1), strict=True))


def serving_experts(model: nn.Module, prepared: Samples) -> dict[str, list[str]]:
    """For each modality and sample, the experts' shares of its gate weight: "e2:0.61 e0:0.39".

    Semicolons part the blocks of a deeper model.
    """
    names = list(prepared.channels)
    shares = over_batches(functools.partial(_expert_shares, model, names), prepared)
    return {
        name: ["; ".join(map(_describe, blocks)) for blocks in own.tolist()]
        for name, own in zip(names, shares.unbind(1), strict=True)
    }


def _changes(predictor: Predictor, names: list[str], inputs: Batch) -> Tensor:
    """[B, M, O]: the prediction without each modality, less the prediction with all."""

    def predict(inputs: Batch) -> Tensor:
        return predictor.task.predictions(ensemble_outputs(predictor.members, inputs).cpu())

    whole, changes = predict(inputs), []
    for name in names:
        *given, mask = inputs[name]
        change = predict(inputs | {name: (*given, torch.zeros_like(mask))}) - whole
        changes.append(change.where(mask.flatten(1).any(1, keepdim=True).cpu(), 0))
    return torch.stack(changes, 1)


def _expert_shares(model: nn.Module, names: list[str], inputs: Batch) -> Tensor:
    """[B, M, blocks, E]: each expert's share of the gate weight of a modality's tokens."""
    with monitor.record(model) as recording:
        model(inputs)
    blocks = [
        torch.stack([tallies[name].samples[0] for name in names], 1)
        for tallies in recording.layers.values()
    ]
    weights = torch.stack(blocks, 2)
    return weights / weights.sum(-1, keepdim=True)


def _describe(shares: list[float]) -> str:
    ranked = sorted(enumerate(shares), key=lambda pair: -pair[1])
    return " ".join(f"e{expert}:{share:.2f}" for expert, share in ranked if share > 0)
