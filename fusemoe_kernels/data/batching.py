"""Padding ragged records into one batch."""

import collections
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fusemoe_kernels.data.cells import column_names, is_gap, read_numbers
from fusemoe_kernels.data.times import narrow_times, rounding_and_duration

# By modality: (times [L], values [L, C]), a static one's values [C], or None.
type Record = Mapping[str, Any]
# By modality: (values [B, L, C], times [B, L], mask [B, L, C]), or (values [B, C], mask [B, C]).
type Batch = dict[str, tuple[Tensor, ...]]

# Times are timestamps if float32 moves one by more than 1, and by this share of their duration.
TIMESTAMP_ROUNDING = 1e-4
LARGEST_TIME = 2**53  # beyond it, even float64 merges whole numbers


class _Entry(NamedTuple):
    """One modality of one record."""

    values: Tensor  # [L, C], or [C] if it is static
    times: Tensor | None  # [L] in float64
    columns: list[str] | None  # the channels' names, if a table gave them


@overload
def collate(records: Sequence[Record]) -> Batch: ...
@overload
def collate(records: Sequence[tuple[Record, Any]]) -> tuple[Batch, Any]: ...
def collate(records: Sequence[Any]) -> Batch | tuple[Batch, Any]:
    """Turn records into the input of `fk.nn.FuseMoE`; also a DataLoader's `collate_fn`.

    Args:
        records: For each sample, a dict from each modality's name to the tuple
            `(times [L], values [L, C])` in any order of time, or to `values [C]` if it is static,
            as tensors, arrays, pandas objects or lists. `values [L]` is one channel. A cell that
            is NaN, None, NA or masked was not observed. A modality that a record lacks is left
            out, None or of length 0. Times count from the record's own start, and durations
            become hours. The items may also be `(record, label)` pairs.

    Returns:
        `{name: (values [B, L, C], times [B, L], mask [B, L, C])}`, sorted by name, with
            `(values [B, C], mask [B, C])` for a static modality. Each is padded to its own longest
            record, with 0 under the boolean mask, and one that no record has is left out. All is
            float32, except that a modality's times are float64 if float32 would merge two of a
            record's, or move one by over 1% of its duration. Pairs give `(inputs, labels)`, with
            NaN for a missing label.

    Raises:
        TypeError: For cells that are not numbers, such as dates.
        ValueError: For Unix timestamps, infinite values, an observation without a finite time, a
            pair that may be two rows, such as `[(0.5, 72), (2.0, 80)]`, and DataFrames or static
            Series whose names differ between records, or come in another order.
    """
    if not isinstance(records, Mapping):
        records = list(records)
        if records and all(isinstance(item, tuple | list) and len(item) == 2 for item in records):
            labels = [_read_label(label) for _, label in records]
            inputs = collate([record for record, _ in records])
            return inputs, torch.utils.data.default_collate(labels)
    modalities, rows = read_entries(records), range(len(records))
    batch = {name: stack_entries(name, entries, rows) for name, entries in modalities.items()}
    columns = {name: own for name in batch if (own := shared_columns(name, modalities[name]))}
    if columns:
        # As on a state dict: torch takes an OrderedDict wherever it takes a dict, and keeps this.
        batch = collections.OrderedDict(batch)
        vars(batch)["columns"] = columns
    return batch


def read_entries(records: Sequence[Record]) -> dict[str, dict[int, _Entry]]:
    """For each modality, sorted by name, its entry in each record that has one."""
    if isinstance(records, Mapping):
        raise TypeError("records must be a list of records, got a single one")
    if not len(records):
        raise ValueError("records must hold at least one record, got none")
    modalities: dict[str, dict[int, _Entry]] = {}
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise TypeError(
                f"records[{index}] must be a dict of modalities, got {type(record).__name__}"
            )
        for name, given in record.items():
            if entry := _read_entry(f"records[{index}][{name!r}]", given):
                modalities.setdefault(name, {})[index] = entry
    for name, entries in modalities.items():
        _check_channels(name, entries)
    return {name: modalities[name] for name in sorted(modalities, key=str)}


def columns_of(batch: object) -> dict[str, list[str]]:
    """The channels' names in a batch from `collate`, for the modalities that came as tables."""
    return getattr(batch, "columns", {})


def cell_mask(values: Tensor, mask: Tensor) -> Tensor:
    """A boolean for each value, from a mask of any dtype that may cover whole steps."""
    return (mask if mask.ndim == values.ndim else mask[..., None]).bool().expand_as(values)


def check_batch(inputs: object) -> None:
    """Refuse what does not have the form of a `Batch`."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict from collate, got {type(inputs).__name__}")
    for name, entry in inputs.items():
        shapes = [
            list(part.shape) if isinstance(part, Tensor) else type(part).__name__
            for part in (entry if isinstance(entry, tuple | list) else [entry])
        ]
        match shapes:
            case [[b, length, c], times, mask] if times == [b, length] and mask in (
                [b, length, c],
                [b, length, 1],
                [b, length],
            ):
                pass
            case [[b, c], mask] if mask in ([b, c], [b, 1], [b]):
                pass
            case _:
                raise ValueError(
                    f"inputs[{name!r}] must be (values [B, L, C], times [B, L], mask) or "
                    f"(values [B, C], mask), as collate gives them, got {shapes}"
                )


def _read_label(label: Any) -> Any:
    """The label with NaN for its gaps, which `default_collate` would refuse or unmask."""
    if type(label) is dict:
        return {key: _read_label(part) for key, part in label.items()}
    if type(label) in (list, tuple):
        return [_read_label(part) for part in label]
    if is_gap(label):
        return np.float32("nan")
    if isinstance(label, np.ma.MaskedArray):
        return read_numbers("a label", label, torch.float32).numpy()
    return label


def _read_entry(where: str, given: Any) -> _Entry | None:
    """None for a modality that the record lacks."""
    if isinstance(given, tuple | list) and len(given) == 2 and _is_array(given[0]):
        return _read_series(where, given)
    values = read_numbers(where, given, torch.float32)
    if values.ndim > 1 or _is_indexed_by_time(given):
        raise ValueError(
            f"{where} must be (times [L], values [L, C]) or static values [C], "
            f"got one array of shape {list(values.shape)}{' with times' * (values.ndim == 1)}"
        )
    if not values.numel() or (values.ndim == 0 and values.isnan()):
        return None
    return _Entry(values.reshape(-1), None, column_names(given, "index"))


def _read_series(where: str, pair: Sequence[Any]) -> _Entry | None:
    times = read_numbers(f"the times of {where}", pair[0], torch.float64)
    values = read_numbers(f"the values of {where}", pair[1], torch.float32)
    if times.ndim != 1 or values.ndim not in (1, 2) or times.shape[0] != values.shape[0]:
        raise ValueError(
            f"{where} must be (times [L], values [L, C]), "
            f"got shapes {list(times.shape)} and {list(values.shape)}"
        )
    if not values.numel():
        return None
    if values.ndim == 2:
        return _Entry(values, times, _value_columns(where, pair[1]))
    like_rows = isinstance(pair, list) or all(isinstance(part, tuple) for part in pair)
    if like_rows and len(times) > 1:
        raise ValueError(
            f"{where} must be (times [L], values [L, C]), got what may be two rows of a table; "
            "give its columns as a tuple of two lists or arrays"
        )
    return _Entry(values[:, None], times, None)


def _value_columns(where: str, values: Any) -> list[str] | None:
    """The names of the channels of a table, or of a list of its rows."""
    if isinstance(values, tuple | list) and (first := column_names(values[0], "index")):
        if any(column_names(row, "index") != first for row in values):
            raise ValueError(f"every row of {where} must have the columns {first} in this order")
        return first
    return column_names(values, "columns")


def _is_array(item: Any) -> bool:
    return getattr(item, "ndim", 1) > 0 and isinstance(item, Sized) and not isinstance(item, str)


def _is_indexed_by_time(cells: Any) -> bool:
    """Whether this is a pandas Series whose index holds fractions, durations or dates."""
    index_type = getattr(getattr(cells, "index", None), "dtype", None)
    return getattr(index_type, "kind", None) in ("f", "m", "M")


def shared_columns(name: str, entries: dict[int, _Entry]) -> list[str] | None:
    """The channels' names, on which all the entries that have names must agree."""
    named = [(index, entry.columns) for index, entry in entries.items() if entry.columns]
    for index, columns in named:
        if columns != named[0][1]:
            raise ValueError(
                f"{name!r} must have the same columns in the same order in every record, got "
                f"{named[0][1]} in records[{named[0][0]}] and {columns} in records[{index}]"
            )
    return named[0][1] if named else None


def _check_channels(name: str, entries: dict[int, _Entry]) -> None:
    first_index, first = next(iter(entries.items()))
    channels, is_static = first.values.shape[-1], first.times is None
    for index, entry in entries.items():
        if entry.values.shape[-1] != channels or (entry.times is None) != is_static:
            raise ValueError(
                f"{name!r} must have the same channels in every record, got {_describe(first)} "
                f"in records[{first_index}] and {_describe(entry)} in records[{index}]"
            )


def stack_entries(name: str, entries: dict[int, _Entry], rows: Sequence[int]) -> tuple[Tensor, ...]:
    """One modality of the records `rows`, padded."""
    first = next(iter(entries.values()))

    def refuse(wrong: Tensor, complaint: str) -> None:
        if wrong.any():
            raise ValueError(f"records[{rows[int(wrong.nonzero()[0, 0])]}][{name!r}] {complaint}")

    def padded(field: str) -> Tensor:
        absent = getattr(first, field)[:0]
        parts = [getattr(entries[i], field) if i in entries else absent for i in rows]
        if first.times is None:
            gaps = torch.full_like(first.values, torch.nan)
            return torch.stack([part if len(part) else gaps for part in parts])
        return pad_sequence(parts, batch_first=True, padding_value=torch.nan)

    values = padded("values")
    refuse(values.isinf(), "has a value that is infinite in float32; NaN marks a gap")
    mask = values == values
    values.nan_to_num_(0.0)
    if first.times is None:
        return values, mask
    observed = mask.any(2)
    times = padded("times").where(observed, 0)
    refuse(~times.isfinite(), "has an observed value at a time that is not finite")
    refuse(
        _are_timestamps(times, observed),
        "has times too large to tell apart; count them from the record's start, say in hours",
    )
    return values, narrow_times(times, observed), mask


def _are_timestamps(times: Tensor, observed: Tensor) -> Tensor:
    if not times.numel():
        return observed.any(1)
    moved, duration = rounding_and_duration(times, observed)
    blurred = (duration > 0) & (moved > TIMESTAMP_ROUNDING * duration) & (moved > 1)
    return blurred | (times.abs() > LARGEST_TIME).any(1)


def _describe(entry: _Entry) -> str:
    return f"{entry.values.shape[-1]} {'static' if entry.times is None else 'over time'}"
