"""Long, wide and static tables as one compact list of events, none later than its predictions."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from fusemoe_kernels.data.schema import Schema
from fusemoe_kernels.data.tables.clock import DATE_TIME, ISO_DATE, ZONED, Clock
from fusemoe_kernels.data.tables.columns import Roles, find_column, listed, plain
from fusemoe_kernels.data.tables.labels import Labels
from fusemoe_kernels.data.tables.parsing import (
    as_category,
    as_ids,
    as_matrix,
    as_text,
    as_vectors,
    holds_vectors,
    numbers_or_texts,
)
from fusemoe_kernels.data.tables.sources import Chunk, read_chunks, source_name

BIRTH = "MEDS_BIRTH"
BUCKETS = 32  # subjects are dealt into these, so that sorting never copies all events at once
LONGEST_CATEGORY = 80  # characters; a note's text need not be kept whole to be told from others
# `time` is NaN if static, and `vector` is a row of Events.vectors[width].
EVENT = np.dtype(
    [("subject", "i4"), ("token", "i4"), ("time", "f8"), ("value", "f4"), ("vector", "i4")]
)
# A code with many texts such as "98.6 F", "12%" or "120/80" has measurements, not categories.
QUANTITY, MOST_QUANTITIES = r"^[<>~=$€£+'(-]*\s*\.?\d", 16
NO_VALUES = {"value": pl.lit(None, pl.Float64), "text": pl.lit(None, pl.String)}
VALUE_NAMES = re.compile(r"(numeric_?|text_?)?(val|value|result)(_?num(eric)?)?")


class Token(NamedTuple):
    """All that events can share: all but their subject, time, number and vector."""

    code: str
    static: bool
    carries: Literal["number", "text", "vector", "nothing", "birth"]
    text: str | None
    width: int


@dataclasses.dataclass(frozen=True)
class Events:
    """The events of the subjects that have samples."""

    buckets: list[np.ndarray]  # of EVENT, sorted by subject and time; a subject is in only one
    tokens: list[Token]
    subjects: pl.Series  # each subject's id, as text
    vectors: dict[int, np.ndarray]  # by width: [events, width]


class _Numbering:
    """Numbers distinct rows from 0, as they are met."""

    def __init__(self) -> None:
        self.known: pl.DataFrame | None = None

    def numbers(self, rows: pl.DataFrame, *, grow: bool = True) -> pl.Series:
        """Each row's number. Without `grow`, a new row gets null."""
        known = rows.clear() if self.known is None else self.known
        if grow:
            new = rows.unique().join(known, rows.columns, "anti", nulls_equal=True)
            self.known = known = pl.concat([known, new.sort(rows.columns)], rechunk=True)
        numbered = known.with_row_index("number")
        joined = rows.join(numbered, rows.columns, "left", nulls_equal=True, maintain_order="left")
        return joined["number"]


class EventReader:
    """Collects the events of any number of tables.

    The numbers of `categorical` codes are read as text. Text in the place of a number is refused if
    the code has numbers too. A `schema` says which codes are categorical, and which have numbers.
    """

    def __init__(
        self,
        roles: Roles,
        clock: Clock,
        labels: Labels | None,
        categorical: Iterable[str],
        schema: Schema | None,
    ) -> None:
        self._roles, self._clock, self._labels = roles, clock, labels
        codes = [code for own in schema.modalities.values() for code in own.codes] if schema else []
        self._known = [code.name for code in codes]
        self._numeric = {code.name for code in codes if code.kind == "number"}
        if schema:
            categorical = {code.name for code in codes if code.kind == "category"} - self._numeric
        self._categorical = list(categorical)
        self._subjects, self._tokens = _Numbering(), _Numbering()
        self._pieces: list[list[np.ndarray]] = [[] for _ in range(BUCKETS)]
        self._vectors: dict[int, list[np.ndarray]] = {}
        self._widths: dict[str, int] = {}
        self._first_texts: dict[str, str] = {}  # by code: a complaint, should it have numbers too
        self._static_rows: dict[tuple[str, ...], pl.DataFrame] = {}  # by columns: ids and hashes
        self._strangers: set[str] = set()
        self._unread: dict[str, None] = {}
        self._later = 0
        self._cutoffs: np.ndarray | None = None
        self.id_type: Any = None
        if labels is not None:
            subjects = self.subject_numbers(labels.subjects)
            if labels.times is not None:
                self._cutoffs = np.full(subjects.max() + 1, -np.inf)
                np.maximum.at(self._cutoffs, subjects, labels.times)

    def subject_numbers(self, ids: pl.Series) -> np.ndarray:
        """What the events call these subjects."""
        return self._subjects.numbers(ids.to_frame("id")).to_numpy().astype(np.int64)

    def read(self, argument: str, source: Any, *, needs_time: bool) -> None:
        """Add a path, a frame or a list of those."""
        chunk = None
        for chunk, subject in read_chunks(argument, source, self._roles):
            columns = chunk.frame.columns
            time, code = self._roles.find("time", columns), self._roles.find("code", columns)
            if needs_time and not time and not self._roles.is_absent("time"):
                cure = ", or pass the table as static"
                raise self._roles.missing("time", chunk.name, columns, cure)
            if chunk.counted_in == "row":
                self.id_type = chunk.frame.schema[subject]
            ids = as_ids(chunk, subject)
            numbers = self._subjects.numbers(ids.to_frame("id"), grow=self._labels is None)
            self._strangers.update(ids.filter(numbers.is_null()).unique())
            times = self._clock.read(chunk, time) if time else np.full(len(ids), np.nan)
            rows = pl.DataFrame({"subject": numbers, "time": times}).with_row_index("row")
            others = [column for column in columns if column not in (subject, time, code)]
            if code:
                self._add(chunk, *self._long(chunk, rows, code, others))
            else:
                if not time:
                    self._check_one_row_each(chunk, subject, ids)
                for events, column in self._wide(chunk, rows, others):
                    self._add(chunk, events, column)
        if chunk is None and not self._known:  # to predict, a subject may have no events yet
            raise ValueError(f"{source_name(argument, source)} has no rows")

    def finish(self, report: list[str]) -> Events:
        """The events that were read. What was not goes into the report."""
        self._roles.check_found("subject", "time", "code", "value", "text", "vector")
        for code, complaint in self._first_texts.items():
            if code in self._numeric:
                raise ValueError(complaint)
        if self._unread:
            report.append(f"Columns not read: {listed(list(self._unread))}.")
        if self._strangers:
            report.append(
                f"Subjects left out, with no row in the labels: {len(self._strangers):,}."
            )
        if self._later:
            report.append(
                f"Events left out, after their subject's last prediction time: {self._later:,}."
            )
        if self._tokens.known is None or self._subjects.known is None:
            raise ValueError(self._why_nothing())
        absent = set(self._categorical).difference(self._tokens.known["code"])
        if absent and not self._known:
            report.append(
                f"Listed as categorical, but not in the events: {listed(sorted(absent))}."
            )
        buckets = []
        while self._pieces:
            bucket = np.concatenate([np.empty(0, EVENT), *self._pieces.pop(0)])
            if len(bucket):
                buckets.append(bucket.take(np.lexsort((bucket["time"], bucket["subject"]))))
        vectors = {width: np.concatenate(self._vectors.pop(width)) for width in list(self._vectors)}
        tokens = [Token(*row) for row in self._tokens.known.iter_rows()]
        return Events(buckets, tokens, self._subjects.known["id"], vectors)

    def _why_nothing(self) -> str:
        if self._later:
            return (
                "every event is later than its subject's prediction_time; "
                "check that both have one unit and origin"
            )
        if self._strangers and self._labels is not None:
            return (
                f"the events' subjects ({listed(sorted(self._strangers), 3)}) are not those of "
                f"the labels ({listed(self._labels.subjects.unique().sort().to_list(), 3)})"
            )
        return "the tables hold no events"

    def _long(
        self, chunk: Chunk, rows: pl.DataFrame, code: str, others: list[str]
    ) -> tuple[pl.DataFrame, str]:
        """The events, and the name of the column of their vectors."""
        value, text, vector = (
            self._roles.find(role, others) for role in ("value", "text", "vector")
        )
        unread = [column for column in others if column not in (value, text, vector)]
        has_lists = any(holds_vectors(chunk.frame[own].drop_nulls().head(1)) for own in unread)
        if not vector and not self._roles.is_absent("vector") and has_lists:
            cure = ", or give '' for NAME if its lists are not vectors"
            raise self._roles.missing("vector", chunk.name, chunk.frame.columns, cure)
        if not value and not self._roles.is_absent("value") and _has_value_column(unread):
            raise self._roles.missing("value", chunk.name, chunk.frame.columns)
        self._unread.update(dict.fromkeys(unread))
        codes = as_text(chunk, code)
        events = rows.with_columns(code=codes, **NO_VALUES)
        if value:
            events = self._with_values(chunk, events, value, codes.is_in(self._categorical))
        if text:
            events = events.with_columns(text=pl.coalesce("text", as_category(chunk, text)))
        if vector:
            events = events.with_columns(vector=as_vectors(chunk, vector))
        chunk.refuse(codes.is_null(), code, "a code")
        return events, vector or code

    def _wide(
        self, chunk: Chunk, rows: pl.DataFrame, columns: list[str]
    ) -> Iterator[tuple[pl.DataFrame, str]]:
        """Each column's events, whose code is the column's name."""
        if not self._roles.is_absent("code") and _has_value_column(columns):
            cure = ", or give '' for NAME if each column is a variable"
            raise self._roles.missing("code", chunk.name, chunk.frame.columns, cure)
        # One table often serves as the labels too, and its outcome must not become an input.
        named = self._roles.names.get("label") or []
        outcomes = [named] if isinstance(named, str) else list(named)
        outcomes += self._labels.columns if self._labels else []
        outcomes += self._roles.candidates("prediction_time")
        skipped = {find_column(name, columns) for name in outcomes}
        for column in columns:
            cells = chunk.frame[column]
            first = cells.drop_nulls().head(1)
            is_date = first.dtype == pl.String and first.str.contains(ISO_DATE).any()
            if column in skipped or cells.dtype.is_temporal() or is_date:
                self._unread[column] = None
                continue
            respelled = find_column(column.strip(), self._known + self._categorical)
            code = respelled if respelled and respelled not in columns else column.strip()
            events = rows.with_columns(code=pl.lit(code), **NO_VALUES)
            if holds_vectors(first):
                events = events.with_columns(vector=as_vectors(chunk, column)).drop_nulls("vector")
            else:
                is_text = cells.dtype in (pl.Categorical, pl.Enum) and code not in self._numeric
                as_texts = pl.repeat(is_text or code in self._categorical, len(cells), eager=True)
                events = self._with_values(chunk, events, column, as_texts)
                events = events.filter(pl.col("value").is_not_null() | pl.col("text").is_not_null())
            yield events, column

    def _check_one_row_each(self, chunk: Chunk, subject: str, ids: pl.Series) -> None:
        """Rows of several stays would be averaged, and the later ones seen too early."""
        columns = tuple(sorted(chunk.frame.columns))
        rows = pl.DataFrame({"id": ids, "hash": chunk.frame[list(columns)].hash_rows()})
        rows = pl.concat([self._static_rows.get(columns, rows.clear()), rows])
        self._static_rows[columns] = rows
        differs = ~rows["id"].is_first_distinct() & rows["hash"].is_first_distinct()
        expected = "one row for each subject in a table without times"
        chunk.refuse(differs.tail(len(ids)), subject, expected, " again")

    def _with_values(
        self, chunk: Chunk, events: pl.DataFrame, column: str, categorical: pl.Series
    ) -> pl.DataFrame:
        numbers, words = numbers_or_texts(chunk, column)
        events = events.with_columns(value=numbers, text=words)
        plain_events = events.filter(~categorical)
        self._numeric.update(plain_events.drop_nulls("value")["code"].unique())
        texts = plain_events.drop_nulls("text")
        quantities = texts.filter(pl.col("text").str.contains(QUANTITY)).unique(
            ["code", "text"], keep="first", maintain_order=True
        )
        if (crowded := quantities.filter(pl.len().over("code") > MOST_QUANTITIES)).height:
            raise ValueError(
                f"{chunk.where(crowded['row'][0], column)}: expected a number without a unit or "
                f"other marks, got {crowded['text'][0][:60]!r}; if {crowded['code'][0]!r} has no "
                "numbers, list it as categorical"
            )
        firsts = texts.unique("code", keep="first", maintain_order=True)
        for code, row, text in firsts.select("code", "row", "text").iter_rows():
            self._first_texts.setdefault(
                code,
                f"{chunk.where(row, column)}: expected a number, as {code!r} has elsewhere, got "
                f"{text[:60]!r}; correct or empty the cell, or list the code as categorical",
            )
        if not categorical.any():
            return events
        return events.with_columns(
            value=pl.when(~categorical).then("value"),
            text=pl.when(categorical).then(as_category(chunk, column)).otherwise("text"),
        )

    def _add(self, chunk: Chunk, events: pl.DataFrame, vector_column: str) -> None:
        events = events.drop_nulls("subject")
        if self._cutoffs is not None:
            later = events["time"].to_numpy() > self._cutoffs[events["subject"].to_numpy()]
            self._later += int(later.sum())
            events = events.filter(~later)
        if events.is_empty():
            return
        packed = np.zeros(events.height, EVENT)
        width = pl.lit(0, pl.UInt32)
        if "vector" in events.columns:
            width = pl.col("vector").list.len().fill_null(0)
            packed["vector"] = self._keep_vectors(chunk, events, vector_column)
        timed = pl.col("time").is_not_nan()
        is_birth = timed & (pl.col("code") == BIRTH) & (self._clock.kind in (DATE_TIME, ZONED))
        carries = pl.coalesce(
            pl.when(condition).then(pl.lit(name))
            for name, condition in {
                "birth": is_birth,
                "vector": width > 0,
                "number": pl.col("value").is_not_null(),
                "text": pl.col("text").is_not_null(),
                "nothing": pl.lit(True),
            }.items()
        )
        category = pl.col("text").str.head(LONGEST_CATEGORY).str.to_lowercase()
        text = pl.when(carries == "text").then(category)
        tokens = events.select(
            "code", static=~timed | is_birth, carries=carries, text=text, width=width
        )
        packed["token"] = self._tokens.numbers(tokens).to_numpy()
        packed["value"] = events["value"].cast(pl.Float32).to_numpy()
        packed["subject"], packed["time"] = events["subject"].to_numpy(), events["time"].to_numpy()
        buckets = (packed["subject"] % BUCKETS).astype(np.uint8)
        ends = np.bincount(buckets, minlength=BUCKETS).cumsum()[:-1]
        for pieces, own in zip(
            self._pieces, np.split(buckets.argsort(kind="stable"), ends), strict=True
        ):
            if len(own):
                pieces.append(packed.take(own))

    def _keep_vectors(self, chunk: Chunk, events: pl.DataFrame, column: str) -> np.ndarray:
        """Each event's row among the vectors of its width."""
        widths = events["vector"].list.len().fill_null(0)
        firsts = events.select("code", widths, "row").filter(widths > 0)
        for code, width, row in firsts.unique(
            ["code", "vector"], keep="first", maintain_order=True
        ).iter_rows():
            if self._widths.setdefault(code, width) != width:
                raise ValueError(
                    f"{chunk.where(row, column)}: expected {self._widths[code]} numbers, "
                    f"as in the other vectors of {code!r}, got {width}"
                )
        places = np.zeros(events.height, np.int32)
        for width in widths.filter(widths > 0).unique():
            kept, own = self._vectors.setdefault(width, []), widths == width
            places[own.to_numpy()] = sum(map(len, kept)) + np.arange(own.sum())
            kept.append(as_matrix(events["vector"].filter(own), width))
        return places


def _has_value_column(columns: list[str]) -> bool:
    return any(VALUE_NAMES.fullmatch(plain(column)) for column in columns)


def new_steps(events: np.ndarray) -> np.ndarray:
    """Whether each of these sorted events is the first of its subject at its time."""
    subjects, times = events["subject"], events["time"]
    first = np.ones(len(events), bool)
    first[1:] = (subjects[1:] != subjects[:-1]) | (times[1:] != times[:-1])
    return first
