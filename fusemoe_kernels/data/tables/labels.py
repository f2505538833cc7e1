"""The table of labels: whose each sample is, when it is predicted, and its outcome."""

import dataclasses
import re
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fusemoe_kernels.data.schema import Schema, Target
from fusemoe_kernels.data.tables.clock import ISO_DATE, Clock
from fusemoe_kernels.data.tables.columns import Roles, find_column, listed, plain
from fusemoe_kernels.data.tables.parsing import (
    as_category,
    as_ids,
    as_matrix,
    as_numbers,
    as_vectors,
    holds_vectors,
    numbers_or_texts,
)
from fusemoe_kernels.data.tables.sources import Chunk, read_chunks, source_name

MEDS_LABELS = ("boolean_value", "integer_value", "float_value", "categorical_value")
MOST_CLASSES = 20  # more distinct whole numbers than this are a count
ANSWERS = {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}

Chunks = list[tuple[Chunk, str]]


@dataclasses.dataclass(frozen=True)
class Labels:
    """One row for each of N samples."""

    subjects: pl.Series  # the ids as text
    times: np.ndarray | None  # of the predictions, on the axis of the clock
    ids: pl.DataFrame  # both, in the types that they came in
    values: Tensor | None  # [N, K]
    target: Target | None
    columns: list[str]  # those that hold the outcome


def read_labels(
    source: Any, roles: Roles, clock: Clock, task: str | None, schema: Schema | None
) -> Labels:
    """Read the samples. With a schema, the outcomes may be absent."""
    chunks = list(read_chunks("labels", source, roles))
    if not chunks:
        raise ValueError(f"{source_name('labels', source)} has no rows")
    subjects = pl.concat([_subjects(chunk, subject) for chunk, subject in chunks])
    dtype = chunks[0][0].frame.schema[chunks[0][1]]
    ids = {"subject_id": _typed_ids(subjects, None if chunks[0][0].counted_in == "line" else dtype)}
    columns = _label_columns(chunks, roles, schema)
    times = _prediction_times(chunks, roles, clock, columns, schema)
    if times is not None:
        ids["prediction_time"] = clock.as_column(times)
    values, target = None, schema.target if schema else None
    if columns:
        parts = [chunk for chunk, _ in chunks]
        target = target or _choose_target(parts, columns, task)
        values = torch.from_numpy(
            np.concatenate([_encode(part, columns, target) for part in parts])
        )
        if values.isnan().all():
            if schema is None:
                raise ValueError(f"{parts[0].name} has no label in {listed(columns)}")
            values = None
    return Labels(subjects, times, pl.DataFrame(ids), values, target, columns)


def labels_for_all(subjects: pl.Series, dtype: Any) -> Labels:
    """One sample for each subject, in the order of the ids, with no time and no outcome."""
    ids = _typed_ids(subjects, dtype).alias("subject_id")
    order = ids.arg_sort()
    return Labels(subjects[order], None, ids[order].to_frame(), None, None, [])


def _subjects(chunk: Chunk, column: str) -> pl.Series:
    """A spreadsheet's row of totals would become a sample, and its sum a class."""
    ids = as_ids(chunk, column)
    chunk.refuse(ids.str.contains(r"^(?i)(grand )?totals?:?$"), column, "a subject's id")
    return ids


def _typed_ids(ids: pl.Series, dtype: Any) -> pl.Series:
    """Ids as integers if they came as such, or came from a text file and lose nothing by it."""
    if dtype is None or dtype.is_numeric():
        numbers = ids.cast(dtype if dtype and dtype.is_integer() else pl.Int64, strict=False)
        if numbers.cast(pl.String).equals(ids):
            return numbers
    return ids


def _column(chunk: Chunk, name: str) -> str:
    if (column := find_column(name, chunk.frame.columns)) is None:
        raise ValueError(
            f"{chunk.name} has no label column {name!r}; it has {listed(chunk.frame.columns, 20)}"
        )
    return column


def _label_columns(chunks: Chunks, roles: Roles, schema: Schema | None) -> list[str]:
    chunk, subject = chunks[0]
    present = chunk.frame.columns
    if roles.is_absent("label") or (schema and not schema.target):
        return []
    if named := roles.names.get("label"):
        names = [named] if isinstance(named, str) else list(named)
        if "label" in roles.given or any(find_column(name, present) for name in names):
            return names
    standard = [name for name in MEDS_LABELS if find_column(name, present)]
    filled = [name for name in standard if any(_is_filled(own, name) for own, _ in chunks)]
    if schema and schema.target:
        return filled if len(filled) == len(schema.target.names) == 1 else []
    others = [
        name for name in present if name not in (subject, roles.find("prediction_time", present))
    ]
    usual = [name for name in others if plain(name) == "label"]
    if len(choices := filled or standard[:1] or usual or others) != 1:
        raise ValueError(
            f"{chunk.name} must have one label column, such as {MEDS_LABELS[0]}, and has "
            f"{listed(choices, 20) or 'none'}. Name the label, as in columns={{'label': NAME}}, "
            "or a list of them"
        )
    return choices


def _is_filled(chunk: Chunk, name: str) -> bool:
    column = _column(chunk, name)
    cells = chunk.frame[column]
    return bool((cells if holds_vectors(cells) else as_category(chunk, column)).count())


def _prediction_times(
    chunks: Chunks, roles: Roles, clock: Clock, labels: list[str], schema: Schema | None
) -> np.ndarray | None:
    found = [roles.find("prediction_time", chunk.frame.columns) for chunk, _ in chunks]
    parts = [
        clock.read(chunk, column) if column else np.full(chunk.frame.height, np.nan)
        for (chunk, _), column in zip(chunks, found, strict=True)
    ]
    times = np.concatenate(parts)
    # A prediction time that is overlooked lets the model see the future, so doubt is an error.
    needed = not np.isnan(times).all() or bool(schema and schema.prediction_times)
    for (chunk, subject), column, part in zip(chunks, found, parts, strict=True):
        if roles.is_absent("prediction_time"):
            break
        if column and needed:
            chunk.refuse(pl.Series(np.isnan(part)), column, "a prediction time")
        elif not column:
            others = chunk.frame.drop(subject, *(_column(chunk, name) for name in labels))
            doubtful = schema is None and any(map(_looks_like_times, others))
            if needed or doubtful or roles.given.get("prediction_time"):
                cure = ", or give '' for NAME to use all of each subject's events"
                raise roles.missing("prediction_time", chunk.name, chunk.frame.columns, cure)
    return None if np.isnan(times).all() else times


def _looks_like_times(cells: pl.Series) -> bool:
    if cells.dtype.is_temporal() or re.search(r"time(stamp)?$|(^|_)date$", plain(cells.name)):
        return True
    return cells.dtype == pl.String and bool(cells.str.contains(ISO_DATE).any())


def _values(chunk: Chunk, name: str) -> tuple[pl.Series, pl.Series]:
    """Each cell as a number, with 1 for yes and 0 for no, or else as a text."""
    numbers, texts = numbers_or_texts(chunk, _column(chunk, name))
    answers = texts.str.to_lowercase().replace_strict(
        ANSWERS, default=None, return_dtype=pl.Float64
    )
    return numbers.fill_null(answers), texts.set(answers.is_not_null(), None)


def _choose_target(chunks: list[Chunk], columns: list[str], task: str | None) -> Target:
    if lists := [chunk for chunk in chunks if _holds_lists(chunk, columns)]:
        vectors = as_vectors(lists[0], _column(lists[0], columns[0]), gaps=True).drop_nulls()
        names = tuple(f"{columns[0]}_{n}" for n in range(len(vectors[0]) if len(vectors) else 1))
        task = task or (
            "multilabel" if vectors.explode().drop_nans().is_in([0.0, 1.0]).all() else "regression"
        )
    else:
        names, task = tuple(columns), task or _likely_task(chunks, columns)
    if task in ("binary", "multiclass") and len(names) > 1:
        raise ValueError(f"a {task} task has one label column, got {listed(names)}")
    if task != "multiclass":
        return Target(task, names)
    texts = pl.concat([as_category(chunk, _column(chunk, columns[0])) for chunk in chunks])
    classes = texts.drop_nulls().unique().sort()
    if not (numbers := classes.cast(pl.Float64, strict=False)).has_nulls():
        classes = classes[numbers.arg_sort()]
    return Target(task, names, tuple(classes))


def _holds_lists(chunk: Chunk, columns: list[str]) -> bool:
    return len(columns) == 1 and holds_vectors(chunk.frame[_column(chunk, columns[0])])


def _likely_task(chunks: list[Chunk], columns: list[str]) -> str:
    by_name = {
        "boolean_value": "binary",
        "float_value": "regression",
        "categorical_value": "multiclass",
    }
    if len(columns) == 1 and plain(columns[0]) in by_name:
        return by_name[plain(columns[0])]
    cells = [_values(chunk, name) for chunk in chunks for name in columns]
    numbers, texts = (pl.concat(parts).drop_nulls() for parts in zip(*cells, strict=True))
    if len(columns) == 1 and len(texts) > len(numbers):
        return "multiclass"
    # A few texts among numbers are mistakes, which are refused with their row when encoded.
    if numbers.is_in([0.0, 1.0]).all():
        return "binary" if len(columns) == 1 else "multilabel"
    is_class = len(columns) == 1 and (numbers % 1 == 0).all() and numbers.n_unique() <= MOST_CLASSES
    if is_class:
        for chunk in chunks:
            as_numbers(chunk, _column(chunk, columns[0]), "a whole number, like the other labels")
        return "multiclass"
    return "regression"


def _encode(chunk: Chunk, columns: list[str], target: Target) -> np.ndarray:
    """The labels [rows, K] in float32."""
    yes_or_no = target.task in ("binary", "multilabel")
    if len(columns) == 1 and (len(target.names) > 1 or _holds_lists(chunk, columns)):
        column, width = _column(chunk, columns[0]), len(target.names)
        vectors = as_vectors(chunk, column, gaps=True)
        chunk.refuse(vectors.list.len() != width, column, f"a list of {width} labels")
        matrix = as_matrix(vectors, width)
        if yes_or_no:
            chunk.refuse(pl.Series((abs(matrix * (matrix - 1)) > 0).any(1)), column, "0s and 1s")
        return matrix
    if len(columns) != len(target.names):
        raise ValueError(f"the labels must be {listed(target.names)}, got {listed(columns)}")
    if sorted(columns) == sorted(target.names):
        columns = list(target.names)
    encoded = []
    for name in columns:
        column = _column(chunk, name)
        if target.task == "multiclass":
            texts, classes = as_category(chunk, column), list(target.classes)
            chunk.refuse(~texts.is_in(classes), column, f"one of the classes {listed(classes)}")
            numbers = texts.cast(pl.Enum(classes)).to_physical()
        elif yes_or_no:
            numbers, texts = _values(chunk, name)
            wrong = texts.is_not_null() | ~numbers.is_in([0.0, 1.0]).fill_null(True)
            chunk.refuse(wrong, column, "true, false, 1, 0 or nothing")
        else:
            numbers = as_numbers(chunk, column)
        encoded.append(numbers.cast(pl.Float32).to_numpy())
    return np.stack(encoded, 1)
