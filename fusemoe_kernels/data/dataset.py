"""From tables of events and labels to samples."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.schema import TASKS, Schema
from fusemoe_kernels.runtime.checks import check_choice, check_int, to_python

if TYPE_CHECKING:
    import polars as pl


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What `read_tables` gives: N samples, in the order of the labels' rows, or else of the ids.

    Attributes:
        samples: The inputs, not yet scaled. A time is the event's less the prediction time, so it
            is 0 or negative: in hours, unless the tables had plain numbers.
        labels: [N, K] in float32, with NaN for a missing one. A multiclass task has one column, of
            places in `schema.target.classes`. None if the tables had no outcomes.
        subjects: [N] in int64: a number for each sample's subject, to keep its samples in one fold.
        ids: A polars frame of each sample's `subject_id`, and its `prediction_time` if it has one.
        schema: For reading other tables the same way.
        report: Lines to show the user: the modalities, and everything that was left out.
    """

    samples: Samples
    labels: Tensor | None
    subjects: Tensor
    ids: "pl.DataFrame"
    schema: Schema
    report: list[str]


def read_tables(
    events: Any,
    labels: Any = None,
    *,
    static: Any = None,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    time_format: str | None = None,
    modalities: Mapping[str, Iterable[str]] | str | os.PathLike[str] | None = None,
    categorical: Iterable[str] = (),
    task: str | None = None,
    max_codes: int = 256,
    schema: Schema | None = None,
) -> Dataset:
    """Read events and labels, in any order of rows, as one sample for each row of the labels.

    A sample sees its subject's events up to and including its prediction time. Later events count
    in nothing, not even in the choice of codes. Repeats of a code at one time are averaged. Texts
    that differ only in letter case are one category. A cell such as `NA`, `NaN` or `null` is empty.

    A table is a CSV file (UTF-8; comma, semicolon, tab or bar; plain or `.gz`), a Parquet file, a
    folder of those at any depth, a pandas or polars DataFrame, or a list of any of these.

    Args:
        events: A long table has `subject_id`, `time`, `code` and any of `numeric_value`,
            `text_value` and `embedding`, as in MEDS. A wide one has no `code`, and a column for
            each variable. An empty time means static. A vector is a list, or a text such as
            `"[0.1, -2]"`. It may be None if there is `static`.
        labels: A table of `subject_id`, an optional `prediction_time`, and `boolean_value`,
            `integer_value`, `float_value`, `categorical_value`, `label` or just one other column.
            Without a prediction time, a sample is predicted at its subject's last event. None
            gives one such sample for each subject.
        static: A table like `events` that needs no time, with one row for each subject if wide.
        columns: Other names, under the keys "subject", "time", "code", "value", "text", "vector",
            "prediction_time" and "label". "label" may be a list. "" says that there is no such
            column. Letter case is ignored.
        time_format: A `strptime` pattern for date-times that do not begin with the year.
        modalities: `{name: [codes]}`, or a JSON file of that. A code may be a pattern such as
            `"LAB//*"`, and codes in no modality are left out. A modality's static codes and its
            vectors are split off, as `name_static` and `name_vectors`. None groups codes by their
            prefix before `//` if most have one, and otherwise by being measured at the same times.
        categorical: Codes whose numbers are categories. A code keeps its 16 commonest categories.
        task: "binary", "multiclass", "multilabel" or "regression". None goes by the MEDS column,
            or else by the values: 0 and 1 are binary, or multilabel in several columns or a list;
            texts and up to 20 distinct whole numbers are classes; the rest is regression.
        max_codes: How many codes to keep, from the one that most subjects have. Codes with vectors
            are kept beyond it.
        schema: That of the training data, to read data for prediction. Codes and categories are
            then matched by name, unknown ones are reported, and the labels need no outcomes.
            `modalities`, `categorical`, `task` and `max_codes` are ignored.

    Raises:
        FileNotFoundError: For a path that does not exist, or a folder without tables.
        ValueError: For a bad cell, with its file, column, and line (from 1) or row (from 0). With a
            schema, also for times whose reach and spacing are both ten times off the training's.
    """
    from fusemoe_kernels.data.tables import encoding, grouping, time_scale
    from fusemoe_kernels.data.tables.clock import Clock
    from fusemoe_kernels.data.tables.columns import Roles
    from fusemoe_kernels.data.tables.events import EventReader
    from fusemoe_kernels.data.tables.labels import labels_for_all, read_labels
    from fusemoe_kernels.data.tables.summary import describe

    max_codes, task, time_format = to_python(max_codes), to_python(task), to_python(time_format)
    check_int("max_codes", max_codes, 1)
    if task is not None:
        check_choice("task", task, TASKS)
    if not isinstance(schema, Schema | None):
        raise TypeError(
            f"schema must be a Schema, got {type(schema).__name__}; see Schema.from_dict"
        )
    if schema is None:
        groups = grouping.read_groups(modalities)
        categorical = [categorical] if isinstance(categorical, str) else list(map(str, categorical))
    roles = Roles(columns, schema.columns if schema else {})
    clock = Clock(time_format or (schema.time_format if schema else None))
    notes: list[str] = []

    rows = None if labels is None else read_labels(labels, roles, clock, task, schema)
    reader = EventReader(roles, clock, rows, categorical, schema)
    if events is not None:
        reader.read("events", events, needs_time=True)
    if static is not None:
        reader.read("static", static, needs_time=False)
    found = reader.finish(notes)
    rows = rows or labels_for_all(found.subjects, reader.id_type)

    chosen = (
        schema.modalities if schema else grouping.choose_modalities(found, groups, max_codes, notes)
    )
    placement = encoding.place_tokens(found, chosen, notes, is_new=schema is None)
    subjects = reader.subject_numbers(rows.subjects)
    origins = encoding.last_times(found, placement)[subjects] if rows.times is None else rows.times
    samples = encoding.encode(found, chosen, placement, subjects, origins, clock.unit)

    if schema is None:
        scaled = {
            name: time_scale.with_time_scale(own, samples.modalities[name])
            for name, own in chosen.items()
        }
        names = roles.names | ({"label": rows.columns} if rows.columns else {})
        summary = Schema(
            scaled, rows.target, clock.unit_name, rows.times is not None, names, clock.time_format
        )
    else:
        time_scale.check_time_scale(chosen, samples, notes)
        summary = schema
    report = describe(samples, summary, rows, is_new=schema is None) + notes
    by_id = np.asarray(rows.subjects.rank("dense").to_numpy() - 1, np.int64)
    return Dataset(samples, rows.values, torch.from_numpy(by_id), rows.ids, summary, report)
