"""Samples with their labels, whether they came from tables or from records."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.data.batching import Record
from fusemoe_kernels.data.dataset import Dataset
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.schema import Schema
from fusemoe_kernels.training.metrics import binary_labels
from fusemoe_kernels.training.tasks import Task

if TYPE_CHECKING:
    import polars as pl


class Labelled(NamedTuple):
    """Records with a binary outcome.

    Attributes:
        records: One for each sample, as `fk.data.collate` takes them.
        labels: 0 or 1 for each record [N].
    """

    records: Sequence[Record]
    labels: Tensor


class Problem(NamedTuple):
    """Unscaled samples, and what is to be predicted from them. Only tables give the last two."""

    samples: Samples
    labels: Tensor  # [N, K]
    subjects: Tensor  # [N] int64
    task: Task
    schema: Schema | None = None
    ids: "pl.DataFrame | None" = None

    @classmethod
    def from_records(cls, data: Labelled, label_name: str = "label") -> "Problem":
        labels = binary_labels(data.labels, len(data.records))[:, None]
        samples, task = Samples.from_records(data.records), Task.fit(labels, names=[label_name])
        return cls(samples, labels, torch.arange(len(labels)), task)

    @classmethod
    def from_tables(cls, data: Dataset, task: Task | None = None) -> "Problem":
        """Tables to score on take the `task` of the training."""
        if data.labels is None or (target := data.schema.target) is None:
            raise ValueError("labels must be a table with outcomes, and none were found")
        task = task or Task.fit(data.labels, target.task, target.names, target.classes)
        return cls(data.samples, data.labels, data.subjects, task, data.schema, data.ids)
