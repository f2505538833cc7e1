"""A trained run: the scaler and the models, which predict, save and load together."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.data.batching import Batch, Record, collate
from fusemoe_kernels.data.scaler import Scaler
from fusemoe_kernels.training.files import load_state, save_state
from fusemoe_kernels.training.recipe import Recipe, build_model, with_magnitudes
from fusemoe_kernels.training.samples import Samples

INFERENCE_BATCH = 256


class Predictor:
    """Gives the probability of the outcome from raw records, as the mean logit of its `members`."""

    def __init__(self, scaler: Scaler, recipe: Recipe, device: torch.device | str = "cpu") -> None:
        self.scaler, self.recipe, self.device = scaler, recipe, torch.device(device)
        self.members: list[nn.Module] = []

    def new_member(self) -> nn.Module:
        """An untrained model for the scaler's modalities."""
        return build_model(self.scaler.channels, self.scaler.static, self.recipe).to(self.device)

    def prepare(self, inputs: Batch) -> Batch:
        """A member's input, from a batch of `fk.data.collate`."""
        return {
            name: tuple(part.to(self.device) for part in entry)
            for name, entry in with_magnitudes(self.scaler(inputs)).items()
        }

    def logits(self, prepared: Batch) -> Tensor:
        """The members' mean logit [N], on the CPU."""
        samples = Samples(prepared)
        return mean_logits(self.members, samples, torch.arange(samples.count))

    def predict(self, records: Sequence[Record]) -> Tensor:
        """The probability [N] of label 1 for each record, given as to `fk.data.collate`."""
        inputs = collate(records) or collate([self._blank_record()] * len(records))
        return self.logits(self.prepare(inputs)).sigmoid()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write plain tensors, numbers and strings, all on the CPU.

        Raises OSError if that fails, and then a file at `path` is as it was.
        """
        if not self.members:
            raise ValueError("the predictor has no trained members to save")
        state = {
            "recipe": dataclasses.asdict(self.recipe),
            "scaler": self.scaler.state_dict(),
            "members": [
                {key: tensor.cpu() for key, tensor in member.state_dict().items()}
                for member in self.members
            ],
        }
        save_state(path, state)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Predictor":
        """Read a run's `weights.pt`. No code in the file is run.

        Raises ValueError for a file that is empty, damaged or of another kind.
        """
        try:
            predictor = cls._from_state(load_state(path))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{path} must be the weights.pt of `fusemoe-kernels train`, but {error}"
            ) from error
        predictor.device = torch.device(device)
        for member in predictor.members:
            member.to(device)
        return predictor

    @classmethod
    def _from_state(cls, state: Any) -> "Predictor":
        keys = {"recipe", "scaler", "members"}
        if not (isinstance(state, dict) and set(state) == keys and state["members"]):
            raise ValueError("it does not hold a recipe, a scaler and models")
        predictor = cls(Scaler(state["scaler"]), Recipe(**state["recipe"]))
        with torch.random.fork_rng(devices=[]):
            for weights in state["members"]:
                predictor.members.append(predictor.new_member().eval())
                predictor.members[-1].load_state_dict(weights)
        return predictor

    def _blank_record(self) -> Record:
        """A record with no observation that still tells the model the size of the batch."""
        name, channels = next(iter(self.scaler.channels.items()))
        gaps = [torch.nan] * channels
        return {name: gaps if name in self.scaler.static else ([0], [gaps])}


@torch.no_grad()
def mean_logits(models: Sequence[nn.Module], samples: Samples, rows: Tensor) -> Tensor:
    """The models' mean logit for each of these rows, on the CPU."""
    logits = [
        torch.cat([model(inputs)[0] for model in models], 1).mean(1)
        for inputs, _ in samples.batches(rows, INFERENCE_BATCH)
    ]
    return torch.cat(logits).cpu()
