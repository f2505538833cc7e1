"""Numbers as users hold them: in tensors, arrays, tables and lists, with gaps of every kind."""

import datetime
import decimal
import math
import numbers
from collections.abc import KeysView, Sequence, ValuesView
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HOUR = np.timedelta64(1, "h")
_PYTHON_NUMBERS = {float, int, bool}
_USUAL_TYPES = (np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.int64))


def read_numbers(where: str, cells: Any, dtype: torch.dtype, device: str | None = None) -> Tensor:
    """`cells` as a floating tensor, with NaN for what is missing or masked and durations in hours.

    `where` names them in an error. A tensor moves to `device` first: not all have float64.
    """
    try:
        if isinstance(cells, Tensor):
            return _from_tensor(cells if device is None else cells.to(device)).to(dtype)
        if type(cells) is np.ndarray and cells.dtype in _USUAL_TYPES:
            return torch.as_tensor(cells.copy(), dtype=dtype)  # it may be reversed or read-only
        return torch.as_tensor(np.array(_floats(cells), np.float64, order="C"), dtype=dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{where} must be numbers in rows of one length: {error}") from None


def is_gap(cell: object) -> bool:
    """None, a masked cell, or pandas' NA or NaT."""
    return cell is None or cell is np.ma.masked or type(cell).__name__ in ("NAType", "NaTType")


def column_names(cells: Any, axis: str) -> list[str] | None:
    """A table's "columns" or a pandas Series' "index", if they are names."""
    labels = getattr(cells, axis, None)
    if labels is None or callable(labels) or not all(isinstance(name, str) for name in labels):
        return None
    return [str(name) for name in labels]


def _from_tensor(cells: Tensor) -> Tensor:
    if isinstance(cells, torch.masked.MaskedTensor):
        return cells.get_data().double().where(cells.get_mask(), torch.nan)
    if cells.is_complex() or cells.layout != torch.strided:
        raise TypeError("got a complex or sparse tensor")
    return cells


def _floats(cells: Any) -> Any:
    """A float, or arrays or nested lists of floats. NumPy alone would drop the masks."""
    if isinstance(cells, list | tuple):
        plain = _PYTHON_NUMBERS.issuperset(map(type, cells))
        return cells if plain else [_floats(cell) for cell in cells]
    if is_gap(cells):
        return math.nan
    if isinstance(cells, Tensor):
        return _from_tensor(cells.cpu()).double().numpy(force=True)
    if hasattr(cells, "__array__"):
        return _from_array(np.asanyarray(cells))
    if isinstance(cells, datetime.timedelta):
        return cells / datetime.timedelta(hours=1)
    if isinstance(cells, numbers.Real | decimal.Decimal):
        return float(cells)
    if isinstance(cells, datetime.date):
        raise TypeError("got dates; subtract each record's start from them")
    if isinstance(cells, Sequence | KeysView | ValuesView) and not isinstance(cells, str | bytes):
        return _floats(list(cells))
    raise TypeError(f"got the {type(cells).__name__} {cells!r:.40}")


def _from_array(cells: np.ndarray) -> Any:
    kind, hidden = cells.dtype.kind, np.ma.getmask(cells)
    if kind not in "biufmO":
        cure = "; subtract each record's start from them" if kind == "M" else ""
        raise TypeError(f"got cells of type {cells.dtype}{cure}")
    if kind == "O":
        return _floats(cells.tolist())  # which gives None for a masked cell
    data = np.asarray(cells)
    return np.where(hidden, np.nan, data / _HOUR if kind == "m" else data)


def cell_means(row: Tensor, column: Tensor, value: Tensor, rows: int, columns: int) -> Tensor:
    """[rows, columns] in float32: the mean of the values that fall in each cell, or NaN."""
    cell, place = (row * columns + column).unique(return_inverse=True)
    means = torch.full((rows * columns,), torch.nan, dtype=torch.float32)
    means[cell] = (place.bincount(value.double()) / place.bincount()).float()
    return means.view(rows, columns)
