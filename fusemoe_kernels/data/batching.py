"""Padding ragged records into one batch."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# By modality: (times [L], values [L, C]), a static one's values [C], or None.
Record: TypeAlias = Mapping[str, Any]
# By modality: (values [B, L, C], times [B, L], mask [B, L, C]), or (values [B, C], mask [B, C]).
Batch: TypeAlias = dict[str, tuple[Tensor, ...]]

# The share of a record's duration by which float32 may move one of its times.
TIME_ROUNDING = 1e-4


@overload
def collate(records: Sequence[Record]) -> Batch: ...
@overload
def collate(records: Sequence[tuple[Record, Any]]) -> tuple[Batch, Any]: ...
def collate(records: Sequence[Any]) -> Batch | tuple[Batch, Any]:
    """Turn records into the input of `fk.nn.FuseMoE`; also a DataLoader's `collate_fn`.

    A record maps each modality's name to `(times [L], values [L, C])`, or to `values [C]` if it
    is static, as tensors, arrays or lists. NaN marks a cell that was not observed. A modality that
    a record lacks is left out, None or of length 0. Times count from the record's own start.

    Gives `{name: (values, times, mask)}`, with `(values, mask)` for a static modality, in float32
    and with 0 under the mask. A modality that no record has is left out. `(record, label)` pairs
    give `(inputs, labels)`.
    """
    if isinstance(records, Mapping):
        raise TypeError("records must be a list of records, got a single one")
    records = list(records)
    if not records:
        raise ValueError("records must hold at least one record, got none")
    if all(isinstance(item, tuple | list) and len(item) == 2 for item in records):
        unlabelled, labels = zip(*records, strict=True)
        return collate(unlabelled), torch.utils.data.default_collate(list(labels))

    modalities: dict[str, dict[int, tuple[Tensor, ...]]] = {}
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise TypeError(
                f"records[{index}] must be a dict of modalities, got {type(record).__name__}"
            )
        for name, entry in record.items():
            if entry is not None and (tensors := _read_entry(f"records[{index}][{name!r}]", entry)):
                modalities.setdefault(name, {})[index] = tensors
    return {name: _stack(name, entries, len(records)) for name, entries in modalities.items()}


def _read_entry(where: str, entry: Any) -> tuple[Tensor, ...]:
    """(values [L, C], times [L]), (values [C],), or () for an entry of length 0."""
    is_series = isinstance(entry, tuple | list) and len(entry) == 2 and _is_array(entry[0])
    if not is_series:
        values = _as_tensor(where, entry, torch.float32)
        if values.ndim > 1:
            raise ValueError(
                f"{where} must be (times [L], values [L, C]) or static values [C], "
                f"got one array of shape {list(values.shape)}"
            )
        return (values.reshape(-1),) if values.numel() else ()

    times = _as_tensor(f"the times of {where}", entry[0], torch.float64)
    values = _as_tensor(f"the values of {where}", entry[1], torch.float32)
    if times.ndim != 1 or values.ndim not in (1, 2) or times.shape[0] != values.shape[0]:
        raise ValueError(
            f"{where} must be (times [L], values [L, C]), "
            f"got shapes {list(times.shape)} and {list(values.shape)}"
        )
    if not values.numel():
        return ()
    return values if values.ndim == 2 else values[:, None], times


def _is_array(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 0 or isinstance(item, tuple | list | range)


def _as_tensor(where: str, numbers: Any, dtype: torch.dtype) -> Tensor:
    if hasattr(numbers, "__array__") and not isinstance(numbers, Tensor):
        numbers = numbers.__array__().copy()  # tables, and reversed or read-only arrays
    try:
        return torch.as_tensor(numbers, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where} must be numbers in rows of one length: {error}") from None


def _stack(name: str, entries: dict[int, tuple[Tensor, ...]], size: int) -> tuple[Tensor, ...]:
    first_index, first = next(iter(entries.items()))
    for index, entry in entries.items():
        if len(entry) != len(first) or entry[0].shape[-1] != first[0].shape[-1]:
            raise ValueError(
                f"{name!r} must have the same channels in every record, got {_describe(first)} "
                f"in records[{first_index}] and {_describe(entry)} in records[{index}]"
            )

    def padded(part: int) -> Tensor:
        absent = first[part][:0]
        rows = [entries[index][part] if index in entries else absent for index in range(size)]
        return pad_sequence(rows, batch_first=True, padding_value=torch.nan)

    values = padded(0)
    _refuse(values.isinf(), name, "has a value that is infinite in float32; NaN marks a gap")
    mask = values == values
    values.nan_to_num_(0.0)
    if len(first) == 1:
        return values, mask
    return values, _narrow_times(name, padded(1), mask.any(2)), mask


def _narrow_times(name: str, times: Tensor, observed: Tensor) -> Tensor:
    """float64 times [B, L] in float32, with 0 at the steps where nothing was observed."""
    narrow = times.float().where(observed, 0)
    _refuse(~narrow.isfinite(), name, "has an observed value at a time that is not finite")
    duration = times.where(observed, -torch.inf).amax(1) - times.where(observed, torch.inf).amin(1)
    # Timestamps: large enough for float32 to move them by seconds, and so to merge them.
    moved = (narrow - times).where(observed, 0).abs().amax(1)
    _refuse(
        (duration > 0) & (moved > TIME_ROUNDING * duration) & (moved > 1),
        name,
        "has times too large for float32 to tell apart; count them from the record's start",
    )
    return narrow


def _refuse(wrong: Tensor, name: str, complaint: str) -> None:
    if wrong.any():
        raise ValueError(f"records[{int(wrong.nonzero()[0, 0])}][{name!r}] {complaint}")


def _describe(entry: tuple[Tensor, ...]) -> str:
    return f"{entry[0].shape[-1]} {'static' if len(entry) == 1 else 'over time'}"
