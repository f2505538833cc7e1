"""The table of predictions, with MEDS' names for its columns."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from fusemoe_kernels.data.dataset import Dataset
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.training.explanations import changes_without, serving_experts
from fusemoe_kernels.training.predictor import Predictor
from fusemoe_kernels.training.tasks import Task
from fusemoe_kernels.training.text import without_formulas

if TYPE_CHECKING:
    import polars as pl


class Tabulated(NamedTuple):
    table: "pl.DataFrame"
    predictions: Tensor  # [N, O]


def tabulate(predictor: Predictor, data: Dataset, explain: bool = False) -> Tabulated:
    """Predict for tables that were read with the predictor's schema."""
    prepared = predictor.prepare(data.samples)
    predictions = predictor.predictions(prepared)
    table = prediction_table(predictor.task, data.ids, predictions, data.labels)
    if explain:
        table = table.hstack(_explanations(predictor, prepared))
    return Tabulated(table, predictions)


def decisions(task: Task, predictions: Tensor) -> np.ndarray:
    """The likeliest labels [N, K]: booleans, classes or numbers."""
    if task.kind == "multiclass":
        return class_values(task)[predictions.argmax(1, keepdim=True).numpy()]
    return predictions.numpy() if task.kind == "regression" else predictions.numpy() > 0.5


def class_values(task: Task) -> np.ndarray:
    """The classes' names, or their numbers if each name is a whole number."""
    names = np.array(task.classes)
    try:
        numbers = names.astype(np.int64)
    except ValueError, OverflowError:
        return names
    return numbers if (numbers.astype(str) == names).all() else names


def prediction_table(
    task: Task, ids: "pl.DataFrame", predictions: Tensor, labels: Tensor | None
) -> "pl.DataFrame":
    """The ids, the true labels if there are any, and the predictions [N, O]."""
    import polars as pl

    chosen = decisions(task, predictions)
    kind = {"b": "boolean", "f": "float", "i": "integer", "U": "categorical"}[chosen.dtype.kind]
    columns = []
    if labels is not None:
        for column in _named_columns(f"{kind}_value", task.names, labels.numpy()):
            column = column.fill_nan(None)
            if task.kind == "multiclass":
                column = pl.Series(column.name, class_values(task)).gather(column.cast(int))
            columns.append(column.cast(bool) if kind == "boolean" else column)
    columns += _named_columns(f"predicted_{kind}_value", task.names, chosen)
    if task.kind != "regression":
        title = "predicted_boolean_probability" if kind == "boolean" else "predicted_probability"
        columns += _named_columns(title, task.output_names, predictions.numpy())
    return ids.hstack(columns)


def file_content(table: "pl.DataFrame", path: Path) -> bytes:
    """The table as Parquet if the path ends in `.parquet`, and otherwise as CSV."""
    content = io.BytesIO()
    if path.suffix.lower() == ".parquet":
        table.write_parquet(content)
    else:
        without_formulas(table).write_csv(content)
    return content.getvalue()


def _explanations(predictor: Predictor, prepared: Samples) -> list["pl.Series"]:
    import polars as pl

    columns, outputs = [], predictor.task.output_names
    for name, changes in changes_without(predictor, prepared).items():
        columns += _named_columns(f"change_without/{name}", outputs, changes.numpy())
    # Each member has experts of its own, so their numbers cannot be pooled.
    for number, member in enumerate(predictor.members if predictor.recipe.depth else [], 1):
        for name, texts in serving_experts(member, prepared).items():
            columns.append(pl.Series(f"experts/{name}/model{number}", texts))
    return columns


def _named_columns(title: str, names: tuple[str, ...], cells: np.ndarray) -> list["pl.Series"]:
    """The columns of `cells`, called `title`, or `title/name` if there are several."""
    import polars as pl

    titles = [title] if len(names) == 1 else [f"{title}/{name}" for name in names]
    return [pl.Series(own, column) for own, column in zip(titles, cells.T, strict=True)]
