"""Times as date-times, durations or numbers, on one axis."""

import numpy as np
import polars as pl

from fusemoe_kernels.data.tables.parsing import as_numbers, as_text, without_gaps
from fusemoe_kernels.data.tables.sources import Chunk

# Date-times and durations are held as microseconds in float64, which is exact until the year 2255.
SECOND = 1e6
HOUR = 3600 * SECOND
NUMBER, DURATION = "a number", "a duration"
DATE_TIME, ZONED = "a date-time without a time zone", "a date-time with a time zone"

ISO_FORMATS = ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M", "%Y-%m-%d")
ISO_DATE = r"^\d{4}[-/.]\d\d?[-/.]\d\d?"
ISO_PARTS = (
    r"^(?<year>\d{4})[-/.](?<month>\d\d?)[-/.](?<day>\d\d?)(?:[T ]+(?<clock>[\d:.]+)\s*"
    r"(?<zone>Z|UTC|(?<sign>[+-])(?<hours>\d\d):?(?<minutes>\d\d)?)?)?$"
)
# "25:07", "-0:30:00", and "-1 days +23:30:00" from pandas or "1 day, 2:00:00" from Python.
CLOCK_DURATION = (
    r"^(?:(?<days>-?\d+) days?,? ?)?"
    r"(?:(?<sign>[+-])?(?<hours>\d+):(?<minutes>[0-5]\d)(?::(?<seconds>[0-5]\d(?:\.\d+)?))?)?$"
)
ISO_DURATION = (
    r"^(?<negated>-)?P(?:(?<days>\d+)D)?"
    r"(?:T(?:(?<hours>\d+)H)?(?:(?<minutes>\d+)M)?(?:(?<seconds>\d+(?:\.\d+)?)S)?)?$"
)
FORMAT_CURE = "; for other dates give a time_format, such as '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'"


class Clock:
    """Reads the time columns of tables that belong together, which must all be of one kind."""

    def __init__(self, time_format: str | None) -> None:
        self.time_format = time_format
        self.kind: str | None = None
        self._first = ""  # the cell that settled the kind

    @property
    def unit(self) -> float:
        """What to divide the times by."""
        return 1.0 if self.kind == NUMBER else HOUR

    @property
    def unit_name(self) -> str | None:
        """The unit that they then have."""
        return self.kind and ("as given" if self.kind == NUMBER else "hours")

    def read(self, chunk: Chunk, column: str) -> np.ndarray:
        """The times in float64, NaN for a gap."""
        times, kind = self._parse(chunk, column)
        if (given := times.is_not_null()).any():
            if self.kind is None:
                self.kind, self._first = kind, chunk.where(given.arg_true()[0], column)
            if kind != self.kind:
                chunk.refuse(given, column, f"{self.kind} (as in {self._first})", f", {kind}")
        return times.cast(pl.Float64).to_numpy()

    def as_column(self, times: np.ndarray) -> pl.Series:
        """Times from `read`, in the type of their kind."""
        if self.kind == NUMBER:
            return pl.Series(times)
        zone = "UTC" if self.kind == ZONED else None
        dtype = pl.Duration("us") if self.kind == DURATION else pl.Datetime("us", zone)
        return pl.Series(times).cast(pl.Int64).cast(dtype)

    def _parse(self, chunk: Chunk, column: str) -> tuple[pl.Series, str]:
        cells = chunk.frame[column]
        if cells.dtype in (pl.Datetime, pl.Date):
            return _from_date_times(cells)
        if cells.dtype == pl.Duration:
            return cells.dt.total_microseconds(), DURATION
        if cells.dtype.is_numeric() and not self.time_format:
            return as_numbers(chunk, column), NUMBER
        if cells.dtype != pl.String:
            cells = as_text(chunk, column)
        for pattern in filter(None, [self.time_format, *_likely_formats(cells)]):
            times, kind = _strptime(cells, pattern)
            if times.null_count() == cells.null_count():
                return times, kind
        return self._parse_texts(chunk, column, without_gaps(cells))

    def _parse_texts(self, chunk: Chunk, column: str, texts: pl.Series) -> tuple[pl.Series, str]:
        """The first cell settles the kind."""
        first, cure = texts.drop_nulls().head(1), ""
        if first.str.contains(ISO_DATE).any() and not self._has_format(first):
            times, zoned = _iso_date_times(texts)
            kind = ZONED if zoned.filter(texts.is_not_null())[0] else DATE_TIME
            chunk.refuse(times.is_not_null() & (zoned != (kind == ZONED)), column, kind)
            expected, cure = "a date-time such as 2024-01-31 13:45:00", FORMAT_CURE
        elif self.time_format:
            times, kind = _strptime(texts, self.time_format)
            expected = f"a date-time of the form {self.time_format!r}"
        elif _durations(first).is_not_null().any():
            times, kind, expected = _durations(texts), DURATION, "a duration such as 25:07:00"
        else:
            if first.str.contains(r"[^\d\s.,eE+\u2212-]|\d[-.]\d+[-.]\d").any():
                expected = "a number, a duration or a date-time such as 2024-01-31 13:45:00"
                chunk.refuse(texts.is_not_null(), column, expected, FORMAT_CURE)
            return as_numbers(chunk, column, "a number, like the times before it"), NUMBER
        chunk.refuse(texts.is_not_null() & times.is_null(), column, expected, cure)
        return times, kind

    def _has_format(self, texts: pl.Series) -> bool:
        return bool(self.time_format and not _strptime(texts, self.time_format)[0].has_nulls())


def _from_date_times(cells: pl.Series) -> tuple[pl.Series, str]:
    return cells.dt.epoch("us"), ZONED if getattr(cells.dtype, "time_zone", None) else DATE_TIME


def _likely_formats(texts: pl.Series) -> list[str]:
    """The ISO format of the first cell, if it is the commonest. All cells usually share it."""
    first = texts.drop_nulls().head(1)
    if not first.str.contains(r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:[\d.]+$").any():
        return []
    return [ISO_FORMATS[0].replace(" ", first[0][10])]


def _strptime(texts: pl.Series, pattern: str) -> tuple[pl.Series, str]:
    try:
        parsed = texts.str.to_datetime(
            pattern.replace(".%f", "%.f"), time_unit="us", strict=False, cache=False
        )
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"time_format {pattern!r} cannot be used: {cause}") from None
    # %Y takes two digits for a year of the first century.
    return _from_date_times(parsed.set((parsed.dt.year() < 1000).fill_null(False), None))


def _number(part: str) -> pl.Expr:
    return pl.col(part).cast(pl.Float64).fill_null(0)


def _sign(part: str) -> pl.Expr:
    return pl.when(pl.col(part) == "-").then(-1).otherwise(1)


def _iso_date_times(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Microseconds since 1970 in UTC, and whether each cell has a time zone."""
    parts = texts.str.extract_groups(ISO_PARTS).struct.unnest()
    date = pl.concat_str("year", "month", "day", separator="-")
    local = parts.select(pl.concat_str(date, "clock", separator=" ", ignore_nulls=True)).to_series()
    readings = [_strptime(local, pattern)[0] for pattern in ISO_FORMATS]
    offset = _sign("sign") * (_number("hours") + _number("minutes") / 60) * HOUR
    times = parts.select(pl.coalesce(readings) - offset.round()).to_series()
    return times, parts["zone"].is_not_null()


def _durations(texts: pl.Series) -> pl.Series:
    days = _number("days") * 24 * HOUR
    rest = (_number("hours") * 3600 + _number("minutes") * 60 + _number("seconds")) * SECOND
    readings = []
    for pattern, total in (
        (CLOCK_DURATION, days + _sign("sign") * rest),
        (ISO_DURATION, _sign("negated") * (days + rest)),
    ):
        parts = texts.str.extract_groups(pattern).struct.unnest()
        matched = pl.any_horizontal(pl.all().is_not_null())
        readings.append(parts.select(pl.when(matched).then(total.round())).to_series())
    return readings[0].fill_null(readings[1])
