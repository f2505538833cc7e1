"""A whole data set without padding, from which padded batches are cut."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fusemoe_kernels.data.batching import (
    Batch,
    Record,
    cell_mask,
    check_batch,
    columns_of,
    read_entries,
    shared_columns,
    stack_entries,
)
from fusemoe_kernels.data.times import narrow_times
from fusemoe_kernels.runtime.checks import check_int, to_python

type Rows = Tensor | np.ndarray | Sequence[int]

MAX_STEPS = 1 << 16
CELLS_AT_ONCE = 1 << 20  # bounds the temporary tensors of `map`
MOST_FITTED_TIMES = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """One modality: its S steps end to end, and the run of them that each of N samples sees.

    Runs may overlap, so a subject's samples share its steps. A static modality has runs of one
    step. Step 0 is empty, and pads a batch. Only `values` and `mask` ever leave the host, so
    cutting a batch never waits for a device.
    """

    values: Tensor  # [S, C], 0 where nothing was observed
    mask: Tensor  # [S, C]
    starts: np.ndarray  # [N]
    lengths: np.ndarray  # [N]
    times: np.ndarray | None = None  # [S] float64; None if the modality is static
    origins: np.ndarray | None = None  # [N] float64: each sample's time 0
    unit: float = 1.0  # a sample's times are (times - origin) / unit,
    scale_times: Callable[[Tensor], Tensor] | None = None  # and then go through this
    columns: list[str] | None = None  # the channels' names

    def cut(self, rows: np.ndarray, fixed_shapes: bool) -> tuple[Tensor, ...]:
        """These samples as one entry of a batch."""
        if self.times is None:
            return self._gather(self.starts[rows])
        longest = (self.lengths if fixed_shapes else self.lengths[rows]).max(initial=0)
        index, times = self._padded(rows, longest)
        values, mask = self._gather(index)
        return values, times.to(self._time_dtype).to(values.device, non_blocking=True), mask

    def times_at(self, index: np.ndarray, rows: np.ndarray) -> Tensor:
        """The times of the steps `index` as the samples `rows` count them, pair by pair."""
        assert self.times is not None
        times = self.times[index]
        if self.origins is not None:
            times = (times - self.origins[rows]) / self.unit
        tensor = torch.from_numpy(times)
        return tensor if self.scale_times is None else self.scale_times(tensor)

    def seen(self) -> Tensor:
        """Which steps [S] some sample sees."""
        size = len(self.values) + 1
        opened = np.bincount(self.starts, minlength=size)
        closed = np.bincount(self.starts + self.lengths, minlength=size)
        return torch.from_numpy((opened - closed).cumsum()[:-1] > 0)

    def seen_times(self) -> Tensor:
        """The times of all samples. If they are too many, every few, with each sample's ends."""
        stride = max(1, -(-self.lengths.sum() // MOST_FITTED_TIMES))
        counts = np.minimum(self.lengths, self.lengths // stride + 2)
        rows = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        places = np.minimum(places * stride, self.lengths[rows] - 1)
        return self.times_at(self.starts[rows] + places, rows)

    def _gather(self, index: np.ndarray) -> tuple[Tensor, Tensor]:
        flat = torch.from_numpy(index.reshape(-1)).to(self.values.device, non_blocking=True)
        shape = (*index.shape, self.values.shape[1])
        return (
            self.values.index_select(0, flat).view(shape),
            self.mask.index_select(0, flat).view(shape),
        )

    def _padded(self, rows: np.ndarray, longest: int) -> tuple[np.ndarray, Tensor]:
        """The steps [B, longest] of these samples, and their times in float64."""
        places, lengths = np.arange(longest), self.lengths[rows]
        own = places < lengths[:, None]
        index = (self.starts[rows, None] + places) * own
        times = np.zeros(index.shape)
        times[own] = self.times_at(index[own], rows.repeat(lengths)).numpy()
        return index, torch.from_numpy(times)

    @functools.cached_property
    def _time_dtype(self) -> torch.dtype:
        """What `collate` would choose for all samples together, so that every batch has it."""
        for rows in _bounded_parts(self.lengths, len(self.lengths), MAX_STEPS):
            index, times = self._padded(rows, self.lengths[rows].max())
            if narrow_times(times, torch.from_numpy(index > 0)).dtype == torch.float64:
                return torch.float64
        return torch.float32


class Samples:
    """A data set stored without padding, which cuts batches like those of `collate`.

    It comes from `read_tables`, `Samples.from_records` or `Samples.from_batch`. `Scaler.fit` takes
    it, and a scaler turns it into scaled samples. No method changes it.

    Attributes:
        count: The number of samples N, which `len` gives too.
    """

    def __init__(self, modalities: Mapping[str, Steps], count: int) -> None:
        self.modalities, self.count = dict(modalities), count

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> Samples:
        """Store records, without ever padding them to the longest.

        Args:
            records: One for each sample, as `collate` takes them.
        """
        modalities, count = {}, len(records)
        for name, entries in read_entries(records).items():
            lengths = np.array(
                [len(entries[i].values) if i in entries else 0 for i in range(count)]
            )
            parts = [rows.tolist() for rows in _bounded_parts(lengths, count, MAX_STEPS)]
            stacked = (stack_entries(name, entries, rows) for rows in parts)
            order = np.concatenate(parts).argsort()
            modalities[name] = _pack(stacked, order, shared_columns(name, entries))
        return cls(modalities, count)

    @classmethod
    def from_batch(cls, inputs: Mapping[str, Sequence[Tensor]]) -> Samples:
        """Store a batch, on its device. Steps with no observation are left out.

        Args:
            inputs: `{name: (values [N, L, C], times [N, L], mask)}`, with `(values [N, C], mask)`
                for a static modality.
        """
        check_batch(inputs)
        counts = {name: len(entry[0]) for name, entry in inputs.items()}
        if len(set(counts.values())) != 1:
            raise ValueError(f"inputs must have modalities of one batch size, got {counts}")
        count, columns = max(counts.values()), columns_of(inputs)
        order = np.arange(count)
        return cls(
            {name: _pack([inputs[name]], order, columns.get(name)) for name in inputs}, count
        )

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"Samples({self.count}, {self.channels})"

    @property
    def channels(self) -> dict[str, int]:
        """The number of channels of each modality."""
        return {name: steps.values.shape[1] for name, steps in self.modalities.items()}

    @property
    def static(self) -> list[str]:
        """The modalities that have no times."""
        return [name for name, steps in self.modalities.items() if steps.times is None]

    @property
    def device(self) -> torch.device:
        """Where the batches are."""
        devices = (steps.values.device for steps in self.modalities.values())
        return next(devices, torch.device("cpu"))

    @functools.cached_property
    def lengths(self) -> Tensor:
        """The number of steps [N] of each sample's longest modality, on the CPU."""
        lengths = [steps.lengths for steps in self.modalities.values()]
        return torch.from_numpy(np.max([np.zeros(self.count, np.int64), *lengths], 0))

    @property
    def present(self) -> dict[str, Tensor]:
        """For each modality, whether each sample [N] has an observation of it, on the CPU."""
        return {name: torch.from_numpy(own.lengths > 0) for name, own in self.modalities.items()}

    def batch(self, rows: Rows, *, fixed_shapes: bool = False) -> Batch:
        """Some samples as a model's input. It has every modality, with a False mask if missing.

        Args:
            rows: The samples' numbers [B].
            fixed_shapes: Pad to the longest of all samples, for CUDA graphs, and not only to the
                longest of these.
        """
        numbers = _numbers(rows)
        return {name: steps.cut(numbers, fixed_shapes) for name, steps in self.modalities.items()}

    def batches(
        self, rows: Rows, size: int, *, fixed_shapes: bool = False
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Cut one batch after another.

        Args:
            rows: The samples' numbers, in the order wanted.
            size: The samples in a batch. The last may have fewer.
            fixed_shapes: As in `batch`.

        Yields:
            A batch, and its rows on the device.
        """
        size, on_host = to_python(size), torch.from_numpy(_numbers(rows))
        check_int("size", size, 1)
        on_device = on_host.to(self.device)
        for own, chosen in zip(on_host.split(size), on_device.split(size), strict=True):
            yield self.batch(own, fixed_shapes=fixed_shapes), chosen

    def split(
        self, rows: Rows, size: int | None = None, max_steps: int = MAX_STEPS
    ) -> list[Tensor]:
        """Divide samples into batches of bounded size, so that a long one does not pad the rest.

        Args:
            rows: The samples' numbers.
            size: The most samples in a part.
            max_steps: The most that a part's samples times its longest length may come to. A
                sample that is longer still is a part by itself.

        Returns:
            The rows of each part: one part in the given order if that fits, and otherwise parts
                from the shortest samples to the longest.
        """
        numbers, size, max_steps = _numbers(rows), to_python(size), to_python(max_steps)
        check_int("max_steps", max_steps, 1)
        if size is not None:
            check_int("size", size, 1)
        parts = _bounded_parts(self.lengths.numpy()[numbers], size or len(numbers), max_steps)
        return [torch.from_numpy(numbers[part]) for part in parts]

    def select(self, rows: Rows) -> Samples:
        """Some of the samples, sharing these steps. `Scaler.fit` then sees only what they see.

        Args:
            rows: The samples' numbers, in their new order.
        """
        numbers, chosen = _numbers(rows), {}
        for name, steps in self.modalities.items():
            chosen[name] = dataclasses.replace(
                steps,
                starts=steps.starts[numbers],
                lengths=steps.lengths[numbers],
                origins=None if steps.origins is None else steps.origins[numbers],
            )
        return Samples(chosen, len(numbers))

    def only(self, names: Iterable[str]) -> Samples:
        """Some of the modalities, sharing these steps.

        Args:
            names: The modalities to keep.
        """
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in self.modalities]:
            raise ValueError(f"names must be among {list(self.modalities)}, got {unknown}")
        return Samples({name: self.modalities[name] for name in names}, self.count)

    def to(self, device: torch.device | str) -> Samples:
        """The same samples, whose batches are on another device.

        Args:
            device: Where to keep the values and masks.
        """
        moved = {
            name: dataclasses.replace(own, values=own.values.to(device), mask=own.mask.to(device))
            for name, own in self.modalities.items()
        }
        return Samples(moved, self.count)

    def map(self, function: Callable[[Batch], Batch]) -> Samples:
        """Transform the values and masks once, which saves doing it for every batch.

        Args:
            function: From a batch of one modality to such a batch, of any number of channels. It
                must treat each step by itself, and keep an observed step observed. It is given
                times of 0, and the times that it returns are ignored.
        """
        mapped = {name: _map(name, steps, function) for name, steps in self.modalities.items()}
        return Samples(mapped, self.count)


def _numbers(rows: Rows) -> np.ndarray:
    numbers = rows.cpu().numpy() if isinstance(rows, Tensor) else np.asarray(rows)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise TypeError(
            f"rows must be whole numbers of shape [B], got {numbers.dtype} {list(numbers.shape)}"
        )
    return numbers.astype(np.int64)


def _bounded_parts(lengths: np.ndarray, size: int, max_steps: int) -> list[np.ndarray]:
    """Places in `lengths`, divided as `Samples.split` says."""
    if 0 < len(lengths) <= size and len(lengths) * lengths.max() <= max_steps:
        return [np.arange(len(lengths))]
    left, parts = lengths.argsort(kind="stable"), []
    while len(left):
        rising = lengths[left[: min(size, max_steps)]]
        fitting = max(1, int((rising * np.arange(1, len(rising) + 1) <= max_steps).sum()))
        parts.append(left[:fitting])
        left = left[fitting:]
    return parts


def _pack(
    entries: Iterable[Sequence[Tensor]], order: np.ndarray, columns: list[str] | None
) -> Steps:
    """The observed steps of padded batches of one modality. Sample n is their `order[n]`-th."""
    values, masks, times, counts = [], [], [], []
    for padded, *own_times, mask in entries:
        mask = cell_mask(padded, mask)
        observed = mask.any(-1)
        values.append(padded.detach()[observed].where(mask[observed], 0))
        masks.append(mask[observed])
        times += [part.detach()[observed].cpu().double() for part in own_times]
        counts.append((observed.sum(1) if own_times else observed.long()).cpu())
    lengths = torch.cat(counts).numpy()
    starts = (1 + lengths.cumsum() - lengths) * (lengths > 0)
    return Steps(
        after_empty_step(values),
        after_empty_step(masks),
        starts[order],
        lengths[order],
        after_empty_step(times).numpy() if times else None,
        columns=columns,
    )


def after_empty_step(parts: Sequence[Tensor]) -> Tensor:
    """The parts joined, behind the row of zeros that `Steps` pads with."""
    return torch.cat([parts[0].new_zeros(1, *parts[0].shape[1:]), *parts])


def _map(name: str, steps: Steps, function: Callable[[Batch], Batch]) -> Steps:
    count, channels = steps.values.shape
    at_once = max(1, CELLS_AT_ONCE // channels)
    for start in range(0, count, at_once):
        own = slice(start, start + at_once)
        entry: tuple[Tensor, ...] = (steps.values[own], steps.mask[own])
        if steps.times is not None:
            entry = (entry[0][None], entry[0].new_zeros(1, len(entry[0])), entry[1][None])
        part, *_, part_mask = function({name: entry})[name]
        if start == 0:
            values = part.new_empty(count, part.shape[-1])
            mask = torch.empty_like(values, dtype=torch.bool)
        values[own], mask[own] = part.flatten(0, -2), cell_mask(part, part_mask).flatten(0, -2)
    values[0], mask[0] = 0, False
    columns = steps.columns if values.shape[1] == channels else None
    return dataclasses.replace(steps, values=values, mask=mask, columns=columns)
