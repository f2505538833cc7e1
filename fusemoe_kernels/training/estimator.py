"""From tables to predictions, in the manner of scikit-learn."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fusemoe_kernels.data.dataset import Dataset, read_tables
from fusemoe_kernels.training.fitting import Trainer
from fusemoe_kernels.training.metrics import evaluate
from fusemoe_kernels.training.predictions import class_values, decisions, tabulate
from fusemoe_kernels.training.predictor import Predictor
from fusemoe_kernels.training.problem import Problem
from fusemoe_kernels.training.ranks import Group, default_device, is_first
from fusemoe_kernels.training.recipe import Recipe
from fusemoe_kernels.training.text import show

if TYPE_CHECKING:
    import polars as pl


class Estimator:
    """Trains an ensemble of `FuseMoE` on tables of events, and predicts from such tables.

    Every method reads its tables with `fk.data.read_tables`, which describes `events`, `labels`
    and the `options`. After `fit`, codes are matched by name, and the names of columns are
    remembered. Results have a row for each row of `labels`, which then needs no outcomes. Without
    `labels` they have one for each subject, in the order of the ids, predicted at its last event.

    Args:
        recipe: The model's sizes and the training's settings.
        seed: Decides the folds, the first weights, the batches and the dropout.
        device: Where to train and predict. None is a GPU if there is one.
        cuda_graph: Replay each training step from a CUDA graph.
        verbose: Show what was read and what was left out, and a progress bar, on standard error.
        group: A process group whose ranks share the folds. Each rank must fit the same tables,
            and gets the ensemble that one process would have trained.

    Attributes:
        predictor: The trained `Predictor`.
        report: The lines on the tables that were read last.
    """

    def __init__(
        self,
        recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
        *,
        seed: int = 0,
        device: torch.device | str | None = None,
        cuda_graph: bool = False,
        verbose: bool = True,
        group: Group = None,
    ) -> None:
        self._trainer = Trainer(recipe, seed, default_device(device), cuda_graph, verbose, group)
        self._predictor: Predictor | None = None
        self._held_out: tuple[Tensor, Tensor, Tensor] | None = None
        self.report: list[str] = []

    @property
    def predictor(self) -> Predictor:
        if self._predictor is None:
            raise ValueError("the estimator is not trained; call fit, or use Estimator.load")
        return self._predictor

    @property
    def classes(self) -> np.ndarray:
        """What each column of `predict_proba` stands for: a class, or a multilabel task's label."""
        task = self._classification().task
        if task.kind == "multiclass":
            return class_values(task)
        return np.array([False, True] if task.kind == "binary" else task.names)

    def fit(self, events: Any, labels: Any, **options: Any) -> "Estimator":
        """Train one model for each fold of the subjects, on all the other folds.

        Args:
            events: A frame, a file or a folder.
            labels: A row for each sample. A sample without an outcome is not trained on.
            **options: Such as `static`, `columns`, `modalities` and `task`.

        Returns:
            The estimator.
        """
        fit = self._trainer.fit(Problem.from_tables(self._read(events, labels, **options)))
        self._predictor = fit.predictor
        self._held_out = fit.predictor.task.predictions(fit.held_out), fit.labels, fit.subjects
        return self

    def predict(self, events: Any, labels: Any = None, **options: Any) -> np.ndarray:
        """The likeliest outcomes: booleans, classes or numbers, [N] or for K labels [N, K].

        Args:
            events: As in `fit`.
            labels: The samples to predict.
            **options: `static`, `columns` or `time_format`.
        """
        chosen = decisions(self.predictor.task, self._predictions(events, labels, **options))
        return chosen[:, 0] if chosen.shape[1] == 1 else chosen

    def predict_proba(self, events: Any, labels: Any = None, **options: Any) -> np.ndarray:
        """The probability of each of `classes` [N, classes]. A binary task's risk is `[:, 1]`.

        Args:
            events: As in `fit`.
            labels: As in `predict`.
            **options: As in `predict`.
        """
        binary = self._classification().task.kind == "binary"
        predictions = self._predictions(events, labels, **options).numpy()
        return np.hstack([1 - predictions, predictions]) if binary else predictions

    def predict_table(
        self, events: Any, labels: Any = None, *, explain: bool = False, **options: Any
    ) -> "pl.DataFrame":
        """The polars frame that `fusemoe-kernels predict` writes: ids, outcomes and predictions.

        Args:
            events: As in `fit`.
            labels: As in `predict`.
            explain: Add the change in each prediction without each modality, and the experts
                that served it.
            **options: As in `predict`.
        """
        data = self._read(events, labels, schema=self.predictor.schema, **options)
        return tabulate(self.predictor, data, explain).table

    def evaluate(self, events: Any = None, labels: Any = None, **options: Any) -> dict[str, Any]:
        """Score predictions, as in `metrics.json`.

        With no tables it scores the samples of `fit`, each with the model that did not see it.

        Args:
            events: As in `fit`.
            labels: With outcomes.
            **options: As in `predict`.

        Returns:
            For each score its "value", and "low" and "high" for a 95% interval.
        """
        predictor = self.predictor
        if events is None and labels is None and not options:
            if self._held_out is None:
                raise ValueError("a loaded estimator needs events and labels to score")
            return evaluate(predictor.task, *self._held_out)
        data = self._read(events, labels, schema=predictor.schema, **options)
        test = Problem.from_tables(data, predictor.task)
        predictions = predictor.predictions(predictor.prepare(test.samples))
        return evaluate(predictor.task, predictions, test.labels, test.subjects)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the models, the scaler and the codes to one file, whole or not at all.

        Args:
            path: The file. `load` and `fusemoe-kernels predict` take it.
        """
        self.predictor.save(path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: torch.device | str | None = None,
        verbose: bool = True,
    ) -> "Estimator":
        """Read a trained estimator. No code in the file is run.

        Args:
            path: A file from `save`, or the folder of `fusemoe-kernels train --events`.
            device: As in the constructor.
            verbose: As in the constructor.
        """
        predictor = Predictor.load(path, default_device(device))
        if predictor.schema is None:
            raise ValueError(
                f"{path} was trained on records, so it does not know the names of codes; "
                "use Predictor.load(path).predict(records), or train on tables"
            )
        estimator = cls(predictor.recipe, device=predictor.device, verbose=verbose)
        estimator._predictor = predictor
        return estimator

    def _classification(self) -> Predictor:
        if self.predictor.task.kind == "regression":
            raise ValueError("a regression has no classes or probabilities; call predict")
        return self.predictor

    def _read(self, events: Any, labels: Any, **options: Any) -> Dataset:
        data = read_tables(events, labels, **options)
        self.report = data.report
        if self._trainer.progress and is_first(self._trainer.group):
            show(data.report)
        return data

    def _predictions(self, events: Any, labels: Any, **options: Any) -> Tensor:
        predictor = self.predictor
        samples = self._read(events, labels, schema=predictor.schema, **options).samples
        return predictor.predictions(predictor.prepare(samples))
