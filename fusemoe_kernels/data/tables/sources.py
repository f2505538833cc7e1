"""Files, folders and frames, a bounded chunk of rows at a time."""

import csv
import dataclasses
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import polars as pl

from fusemoe_kernels.data.delimited import SEPARATORS, find_header, read_rows, split_line
from fusemoe_kernels.data.tables.columns import Roles, plain

CHUNK_CHARACTERS = 1 << 23
CHUNK_CELLS = 1 << 20
TITLE_LINES = 50  # how far down a header is looked for
PARQUET = (".parquet", ".pq")
DELIMITED = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
# What pandas and R call the row numbers that they write.
ROW_NUMBERS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a table, which remember where they came from."""

    name: str
    frame: pl.DataFrame
    numbers: np.ndarray  # of each row in its source
    counted_in: str  # "line", from 1, or "row", from 0 as a frame shows them

    def where(self, row: int, column: str) -> str:
        """The place of a cell, to begin a message."""
        return f"{self.name}, {self.counted_in} {self.numbers[row]}, column {column!r}"

    def refuse(self, wrong: pl.Series, column: str, expected: str, cure: str = "") -> None:
        """Raise for the first cell of the column that is `wrong`."""
        if wrong.any():
            row = wrong.arg_true()[0]
            cell = self.frame[column].slice(row, 1).to_list()[0]
            got = "nothing" if cell in (None, "") else f"{cell!r:.60}"
            raise ValueError(f"{self.where(row, column)}: expected {expected}, got {got}{cure}")

    def filter(self, kept: pl.Series) -> Chunk:
        """Only the rows that are `kept`."""
        if kept.all():
            return self
        frame, numbers = self.frame.filter(kept), self.numbers[kept.to_numpy()]
        return dataclasses.replace(self, frame=frame, numbers=numbers)


def read_chunks(argument: str, source: Any, roles: Roles) -> Iterator[tuple[Chunk, str]]:
    """The chunks of a path, a frame or a list of those, each with its subject column's name."""
    for chunk in _chunks(argument, source, roles):
        if (subject := roles.find("subject", chunk.frame.columns)) is None:
            raise roles.missing("subject", chunk.name, chunk.frame.columns)
        frame = chunk.frame.drop(own for own in chunk.frame.columns if ROW_NUMBERS.fullmatch(own))
        chunk = dataclasses.replace(chunk, frame=frame)
        if frame[subject].has_nulls():
            chunk = chunk.filter(
                frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
            )
        if frame[subject].dtype == pl.String:  # files that were joined repeat their header
            chunk = chunk.filter(chunk.frame[subject].ne_missing(subject))
        if chunk.frame.height:
            yield chunk, subject


def source_name(argument: str, source: Any) -> str:
    """What a message calls a whole source: its path, or the argument that it came in."""
    return str(source) if isinstance(source, str | os.PathLike) else argument


def _chunks(argument: str, source: Any, roles: Roles) -> Iterator[Chunk]:
    if isinstance(source, str | os.PathLike):
        for path in _files(Path(source).expanduser()):
            is_parquet = path.name.lower().endswith(PARQUET)
            yield from _parquet_chunks(path) if is_parquet else _text_chunks(path, roles)
    elif isinstance(source, list | tuple):
        for index, part in enumerate(source):
            yield from _chunks(f"{argument}[{index}]", part, roles)
    elif isinstance(source, pl.DataFrame | pl.LazyFrame):
        yield from _frame_chunks(argument, source.lazy().collect().lazy())
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        yield from _pandas_chunks(argument, source)
    else:
        raise TypeError(
            f"{argument} must be a path, a pandas or polars DataFrame, or a list of those, "
            f"got {type(source).__name__}"
        )


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    if (path / "data").is_dir() and (path / "metadata").is_dir():  # the root of a MEDS data set
        path = path / "data"
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.name.lower().endswith(PARQUET + DELIMITED)
        and file.is_file()
        and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise FileNotFoundError(
            f"{path} holds no file that ends in {', '.join(PARQUET + DELIMITED)}"
        )
    return files


def _slices(rows: int, cells_in_row: int) -> Iterator[range]:
    size = max(1, CHUNK_CELLS // max(1, cells_in_row))
    return (range(start, min(start + size, rows)) for start in range(0, rows, size))


def _frame_chunks(name: str, table: pl.LazyFrame) -> Iterator[Chunk]:
    # A vector counts as a few dozen cells, or a chunk of notes would take gigabytes.
    cells = sum(32 if dtype.is_nested() else 1 for dtype in table.collect_schema().dtypes())
    for rows in _slices(table.select(pl.len()).collect().item(), cells):
        frame = table.slice(rows.start, len(rows)).collect()
        yield Chunk(name, frame, np.arange(rows.start, rows.stop), "row")


def _parquet_chunks(path: Path) -> Iterator[Chunk]:
    try:
        yield from _frame_chunks(str(path), pl.scan_parquet(path, glob=False))
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is not a whole Parquet file: {cause}") from None


def _pandas_chunks(name: str, table: Any) -> Iterator[Chunk]:
    if levels := [level for level in table.index.names if level and level not in table.columns]:
        table = table.reset_index(levels)
    titles = [str(title) for title in table.columns]
    _check_distinct(name, titles)
    for rows in _slices(*table.shape):
        part = table.iloc[rows.start : rows.stop]
        columns = {title: _from_pandas(part.iloc[:, n]) for n, title in enumerate(titles)}
        yield Chunk(name, pl.DataFrame(columns), np.arange(rows.start, rows.stop), "row")


def _from_pandas(column: Any) -> pl.Series:
    """`pl.from_pandas` would need pyarrow, and refuses a column of both numbers and text."""
    if getattr(column.dtype, "tz", None):
        return _from_pandas(column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if isinstance(column.dtype, np.dtype) and (kind := column.dtype.kind) in "biufmM":
        return pl.Series(
            column.to_numpy(f"{kind}8[us]" if kind in "mM" else None), nan_to_null=True
        )
    cells = column.astype(object).where(column.notna(), None).tolist()
    if any(hasattr(kind, "__len__") and kind is not str for kind in set(map(type, cells))):
        cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
        if all(isinstance(cell, list | tuple | None) for cell in cells):
            return pl.Series(cells, dtype=pl.List(pl.Float32), strict=False)
    # As text, dates, durations and numbers of any class are parsed like those of a file.
    texts = pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return texts.cast(pl.Categorical) if column.dtype.name == "category" else texts


def _check_distinct(where: str, titles: Sequence[str]) -> None:
    named = [title for title in titles if not ROW_NUMBERS.fullmatch(title)]
    if len(set(named)) < len(named):
        twice = next(title for title in named if named.count(title) > 1)
        raise ValueError(f"{where}: two columns are named {twice!r}")


def _text_chunks(path: Path, roles: Roles) -> Iterator[Chunk]:
    name, opener = str(path), gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Bytes that are not UTF-8 pass here, so that `_encoded` can name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            top = list(itertools.islice(file, TITLE_LINES))
            _encoded(name, "".join(top), 1)
            index, separator, titles = _header(name, top, roles)
            line = index + 2
            for block in _blocks("".join(top[index + 1 :]), file):
                yield _parse_block(name, block, line, separator, titles)
                line += block.count("\n")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is damaged: {error}") from None


def _encoded(name: str, text: str, first_line: int) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise ValueError(
            f"{name}, line {line}: not UTF-8 text; save it as CSV in UTF-8, or as .parquet"
        ) from None


def _header(name: str, lines: list[str], roles: Roles) -> tuple[int, str, list[str]]:
    """The index of the first line that names the subject column, its separator and its titles."""
    wanted = set(map(plain, roles.candidates("subject")))
    found = find_header(lines, lambda cells: not wanted.isdisjoint(map(plain, cells)))
    if found is None:
        if not (first := next((line for line in lines if line.strip()), "")):
            raise ValueError(f"{name} is empty")
        titles = split_line(first, max(SEPARATORS, key=first.count))
        raise roles.missing(
            "subject", f"{name}, line 1,", [title[:40] for title in titles if title]
        )
    index, separator = found
    cells = next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True))
    titles = [cell.strip() for cell in cells]
    while not titles[-1]:
        titles.pop()
    _check_distinct(f"{name}, line {index + 1}", titles)
    for number, line in enumerate(lines[:index], 1):
        above = split_line(line, separator)
        if len(above) >= len(titles) > 1 and any(cell[:1].isdigit() for cell in above[1:]):
            raise ValueError(
                f"{name}, line {number}: a row above the header, {line.strip()[:80]!r}"
            )
    return index, separator, [title or f"Unnamed: {n}" for n, title in enumerate(titles)]


def _blocks(start: str, file: TextIO) -> Iterator[str]:
    """Whole rows of text. Polars would map the whole file, which all counts as memory in use."""
    while block := start + file.read(CHUNK_CHARACTERS) + file.readline():
        rest: list[str] = []
        quotes = block.count('"')
        while quotes % 2 and len(rest) < CHUNK_CELLS and (line := file.readline()):
            rest.append(line)  # the block ends inside a quoted cell
            quotes += line.count('"')
        start, block = "", block + "".join(rest)
        yield block if block.endswith("\n") else block + "\n"


def _parse_block(name: str, block: str, line: int, separator: str, titles: list[str]) -> Chunk:
    schema = dict.fromkeys(titles, pl.String)
    frame = _one_row_a_line(_encoded(name, block, line), separator, schema)
    if frame is not None:
        return Chunk(name, frame, line + np.arange(frame.height), "line")
    # Polars pads a short row in silence, and cannot tell on which line a row or a fault is.
    lines = io.StringIO(block).readlines()
    numbers, rows = read_rows(name, lines, line, separator, len(titles), line_breaks=True)
    frame = pl.DataFrame(rows, schema=schema, orient="row").select(pl.all().replace("", None))
    return Chunk(name, frame, np.array(numbers), "line")


def _one_row_a_line(block: bytes, separator: str, schema: dict[str, Any]) -> pl.DataFrame | None:
    """The block's rows, if every line is one and has all its cells."""
    try:
        frame = pl.read_csv(block, has_header=False, separator=separator, schema=schema)
    except pl.exceptions.PolarsError:
        return None
    surplus = block.count(separator.encode()) - frame.height * (frame.width - 1)
    if surplus and b'"' in block:
        quoted = frame.select(pl.all().str.count_matches(separator, literal=True).sum())
        surplus -= sum(quoted.row(0))
    is_padded = f'{separator} "'.encode() in block  # polars would keep those quotes
    return None if surplus or is_padded or frame.height != block.count(b"\n") else frame
