"""A trained run: the scaler and the models, which predict, save and load together."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.data.batching import Batch, Record
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.scaler import Scaler
from fusemoe_kernels.data.schema import Schema
from fusemoe_kernels.training.files import load_state, save_state
from fusemoe_kernels.training.readouts import Readouts
from fusemoe_kernels.training.recipe import Recipe, build_model, with_magnitudes
from fusemoe_kernels.training.tasks import Task

WEIGHTS = "weights.pt"  # in a run's folder
FORMAT = 2  # format 1 has no "format", "task", "schema" or "readouts", and is binary
INFERENCE_BATCH = 256


class Predictor:
    """A trained ensemble with its scaler. It predicts from records; `Estimator` does from tables.

    Get one from `cross_fit` or `Predictor.load`.

    Attributes:
        members: One `FuseMoE` for each fold. The ensemble averages their raw outputs.
        scaler: The `fk.data.Scaler` of the training samples.
        recipe: The settings of the training.
    """

    def __init__(
        self,
        scaler: Scaler,
        recipe: Recipe,
        device: torch.device | str = "cpu",
        task: Task = Task(),  # noqa: B008 (frozen)
        schema: Schema | None = None,
    ) -> None:
        self.scaler, self.recipe, self.device = scaler, recipe, torch.device(device)
        self.task, self.schema = task, schema
        self.readouts = Readouts()
        self.members: list[nn.Module] = []

    def new_member(self) -> nn.Module:
        """An untrained model for the scaler's modalities."""
        channels, static = self.scaler.channels, self.scaler.static
        starts = self.task.starting_outputs
        return build_model(channels, static, self.recipe, starting_outputs=starts).to(self.device)

    def prepare(self, samples: Samples | Batch) -> Samples:
        """Narrow wide embeddings, and scale the samples for the members.

        Args:
            samples: Unscaled `fk.data.Samples`, or a batch from `fk.data.collate`.
        """
        samples = samples if isinstance(samples, Samples) else Samples.from_batch(samples)
        return self.scale(self.readouts(samples))

    def scale(self, narrowed: Samples) -> Samples:
        """The second half of `prepare`.

        Args:
            narrowed: Samples whose wide embeddings are narrowed already.
        """
        return self.scaler(narrowed).map(with_magnitudes).to(self.device)

    def logits(self, prepared: Samples) -> Tensor:
        """The members' mean raw outputs, on the CPU: [N] for one output, and otherwise [N, O].

        Args:
            prepared: From `prepare`.
        """
        return mean_outputs(self.members, prepared).squeeze(1)

    def predictions(self, prepared: Samples) -> Tensor:
        """Probabilities, or a regression's numbers [N, O], in float64 on the CPU.

        Args:
            prepared: From `prepare`.
        """
        return self.task.predictions(mean_outputs(self.members, prepared))

    def predict(self, records: Sequence[Record]) -> Tensor:
        """Probabilities, or a regression's numbers: [N] for one output, and otherwise [N, O].

        Args:
            records: As `fk.data.collate` takes them, with the channels and the units of the
                training. Any modality may be absent.
        """
        samples = Samples.from_records(records)
        if not samples.channels:
            samples = Samples.from_records([self._blank_record()] * len(records))
        return self.predictions(self.prepare(samples)).float().squeeze(1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write plain tensors, numbers and strings, all on the CPU.

        Args:
            path: The file.

        Raises:
            OSError: If that fails. A file at `path` is then as it was.
        """
        if not self.members:
            raise ValueError("the predictor has no trained members to save")
        state = {
            "format": FORMAT,
            "recipe": dataclasses.asdict(self.recipe),
            "task": dataclasses.asdict(self.task),
            "schema": None if self.schema is None else self.schema.to_dict(),
            "readouts": self.readouts.state_dict(),
            "scaler": self.scaler.state_dict(),
            "members": [host_state(member) for member in self.members],
        }
        save_state(path, state)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Predictor:
        """Read a run's `weights.pt`. No code in the file is run.

        Args:
            path: The file, or the run's folder.
            device: Where to predict.

        Raises:
            ValueError: For a file that is empty, damaged or of another kind.
        """
        path = Path(path, WEIGHTS) if os.path.isdir(path) else path
        try:
            predictor = cls._from_state(load_state(path))
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{path} must be the weights.pt of `fusemoe-kernels train`, but {error}"
            ) from error
        predictor.device = torch.device(device)
        for member in predictor.members:
            member.to(device)
        return predictor

    @classmethod
    def _from_state(cls, state: Any) -> Predictor:
        keys = {"recipe", "scaler", "members"}
        if not (isinstance(state, dict) and keys <= set(state) and state["members"]):
            raise ValueError("it does not hold a recipe, a scaler and models")
        if state.get("format", 1) > FORMAT:
            raise ValueError(f"it has the later format {state['format']}; upgrade fusemoe-kernels")
        task = Task(**state.get("task", {}))
        schema = None if state.get("schema") is None else Schema.from_dict(state["schema"])
        recipe = Recipe(**{"pretraining": 0.0} | state["recipe"])  # format 1 had none
        predictor = cls(Scaler(state["scaler"]), recipe, "cpu", task, schema)
        predictor.readouts = Readouts(state.get("readouts"))
        with torch.random.fork_rng(devices=[]):
            for weights in state["members"]:
                predictor.members.append(predictor.new_member().eval())
                predictor.members[-1].load_state_dict(weights)
        return predictor

    def _blank_record(self) -> Record:
        """A record with no observation that still tells the model the size of the batch."""
        name, channels = next(iter((self.scaler.channels | self.readouts.widths).items()))
        gaps = [torch.nan] * channels
        return {name: gaps if name in self.scaler.static else ([0], [gaps])}


def host_state(model: nn.Module) -> dict[str, Tensor]:
    return {key: tensor.cpu() for key, tensor in model.state_dict().items()}


def mean_outputs(
    models: Sequence[nn.Module], samples: Samples, rows: Tensor | None = None
) -> Tensor:
    """The models' mean raw outputs [rows, O], on the CPU."""
    return over_batches(functools.partial(ensemble_outputs, models), samples, rows)


def ensemble_outputs(models: Sequence[nn.Module], inputs: Batch) -> Tensor:
    return torch.stack([model(inputs)[0] for model in models], -1).mean(-1)


@torch.no_grad()
def over_batches(
    function: Callable[[Batch], Tensor], samples: Samples, rows: Tensor | None = None
) -> Tensor:
    """`function`'s results [rows, ...], on the CPU, from batches of samples of like length."""
    samples = samples if rows is None else samples.select(rows)
    parts = samples.split(torch.arange(samples.count), INFERENCE_BATCH)
    # Results go straight to their place: small tensors kept between batches fragment the heap.
    for number, part in enumerate(parts):
        own = function(samples.batch(part))
        if number == 0:
            results = own.new_empty(samples.count, *own.shape[1:])
        results[part] = own
    return results.cpu()
