"""A column of any type as names, numbers or vectors, or an error about its first bad cell."""

import numpy as np
import polars as pl

from fusemoe_kernels.data.tables.sources import Chunk

GAPS = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "-", "."]
TRUTHS = {"true": 1.0, "false": 0.0}
DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
THOUSANDS = r"^[+-]?[1-9]\d{0,2}%s\d{3}$"  # with a mark that may as well be for decimals


def as_text(chunk: Chunk, column: str) -> pl.Series:
    """Cells as names, null if empty. 7, 7.0 and " 7" are one name, as are True and "TRUE"."""
    cells = chunk.frame[column]
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration):
        chunk.refuse(cells.is_not_null(), column, "text or a number")
        return pl.Series([None] * len(cells), dtype=pl.String)
    if cells.dtype.is_float():
        cells = cells.fill_nan(None)
    texts = cells.cast(pl.String)
    distinct = texts.unique().drop_nulls()
    names = distinct.str.strip_chars().str.replace(r"^(-?\d+)\.0+$", "$1").str.normalize()
    names = names.str.replace(r"^(?i)true$", "true").str.replace(r"^(?i)false$", "false")
    names = names.replace("", None)
    return texts if names.equals(distinct) else texts.replace_strict(distinct, names, default=None)


def as_category(chunk: Chunk, column: str) -> pl.Series:
    """Cells as names, null for any spelling of a gap."""
    return without_gaps(as_text(chunk, column))


def as_ids(chunk: Chunk, column: str) -> pl.Series:
    """Cells as names, of which none is empty."""
    ids = as_text(chunk, column)
    chunk.refuse(ids.is_null(), column, "a subject's id")
    cells = chunk.frame[column]
    if cells.dtype.is_float():
        rounded = cells.abs() >= (2**53 if cells.dtype == pl.Float64 else 2**24)
    else:
        rounded = ids.str.contains(r"^\d[.,]\d+[eE]\+\d+$")
    chunk.refuse(rounded, column, "an id with all its digits", "; store ids as text or integers")
    return ids


def without_gaps(texts: pl.Series) -> pl.Series:
    """Stripped texts, with null for any spelling of a gap."""
    texts = texts.str.strip_chars()
    return texts.set(texts.str.to_lowercase().is_in(GAPS).fill_null(False), None)


def numbers_or_texts(chunk: Chunk, column: str) -> tuple[pl.Series, pl.Series]:
    """Each cell as a float64, or else as a text. A gap is null in both."""
    cells = chunk.frame[column]
    texts = pl.repeat(None, len(cells), dtype=pl.String, eager=True)
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        numbers = cells.cast(pl.Float64)
    elif cells.dtype in (pl.String, pl.Categorical, pl.Enum):
        numbers = cells.cast(pl.String).cast(pl.Float64, strict=False)
        if numbers.null_count() > cells.null_count():
            numbers = _spelled_numbers(chunk, column, without_gaps(cells.cast(pl.String)))
            texts = as_category(chunk, column).set(numbers.is_not_null(), None)
    else:
        chunk.refuse(cells.is_not_null(), column, "a number or a text")
        numbers = texts.cast(pl.Float64)
    numbers = numbers.fill_nan(None)
    chunk.refuse(
        numbers.cast(pl.Float32).is_infinite(), column, "a number that is finite in float32"
    )
    return numbers, texts


def as_numbers(chunk: Chunk, column: str, expected: str = "a number") -> pl.Series:
    """Each cell as a float64, null for a gap."""
    numbers, texts = numbers_or_texts(chunk, column)
    chunk.refuse(texts.is_not_null(), column, expected)
    return numbers


def _spelled_numbers(chunk: Chunk, column: str, texts: pl.Series) -> pl.Series:
    texts = texts.str.replace("\N{MINUS SIGN}", "-", literal=True)
    commas = texts.str.contains(DECIMAL_COMMA)
    if commas.any():
        unsure = texts.str.contains(THOUSANDS % ",")
        points = texts.str.contains(r"^[+-]?\d*\.\d+$")
        # Other commas in the column settle that 1,200 is 1.2, and then 1.200 is in doubt.
        if points.any() or not (commas & ~unsure).any():
            cure = "; the comma may mark decimals or thousands, so write it without"
            chunk.refuse(unsure, column, "a number", cure)
        cure = "; the point may mark thousands, since other cells have decimal commas"
        chunk.refuse(texts.str.contains(THOUSANDS % r"\."), column, "a number", cure)
        texts = texts.str.replace(",", ".", literal=True)
    truths = texts.str.to_lowercase().replace_strict(TRUTHS, default=None, return_dtype=pl.Float64)
    return texts.cast(pl.Float64, strict=False).fill_null(truths)


def holds_vectors(cells: pl.Series) -> bool:
    """Whether this is a column of lists of numbers, or of texts such as "[0.1, 0.2]"."""
    if cells.dtype == pl.String:
        return bool(cells.str.contains(r"^\s*\[\s*[+-]?[\d.][\d.eE+-]*[,;\s][^\]]*\]\s*$").any())
    return isinstance(cells.dtype, pl.List | pl.Array) and cells.dtype.inner != pl.String


def as_vectors(chunk: Chunk, column: str, *, gaps: bool = False) -> pl.Series:
    """Each cell as a list of float32, or null. `gaps` allows NaN and null inside a list."""
    cells = chunk.frame[column]
    if cells.dtype in (pl.List, pl.Array):
        parts = cells.arr.to_list() if cells.dtype == pl.Array else cells
        if parts.dtype.inner.is_nested():  # type: ignore[attr-defined]
            chunk.refuse(parts.is_not_null(), column, "a flat list of numbers")
    else:
        parts = as_category(chunk, column).str.extract_all(r"[^\s,;\[\]{}()]+")
    vectors = parts.cast(pl.List(pl.Float32), strict=False)
    element = pl.element()
    allowed = ~element.is_infinite() if gaps else element.is_finite()
    finite = vectors.list.eval(allowed.fill_null(gaps and cells.dtype != pl.String)).list.all()
    chunk.refuse(~finite, column, "a vector of finite numbers, such as [0.1, -2]")
    return vectors.zip_with(vectors.list.len() > 0, pl.Series([None], dtype=vectors.dtype))


def as_matrix(vectors: pl.Series, width: int) -> np.ndarray:
    """Vectors of one width as [N, width], with NaN for a null."""
    return vectors.list.to_array(width).to_numpy().astype(np.float32)
