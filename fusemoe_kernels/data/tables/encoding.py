"""Events into the channels of a schema's modalities, and each sample's view of them."""

import collections
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusemoe_kernels.data.cells import cell_means
from fusemoe_kernels.data.samples import Samples, Steps
from fusemoe_kernels.data.schema import Code, Modality
from fusemoe_kernels.data.tables.clock import HOUR
from fusemoe_kernels.data.tables.codes import MOST_CATEGORIES, token_counts
from fusemoe_kernels.data.tables.columns import listed
from fusemoe_kernels.data.tables.events import BUCKETS, Events, Token, new_steps

YEAR = 365.25 * 24 * HOUR
UNKNOWN_CODE = "Codes that the model does not know, left out"
UNKNOWN_CATEGORY = "Categories that the model does not know"
NO_VALUE = "Events left out, without the value that their code has elsewhere"
OTHER_VALUE = "Events left out, with another kind of value than their code's"


class Placement(NamedTuple):
    """Where the events of each token go."""

    modality: np.ndarray  # its place among the modalities, or -1 for nowhere
    channel: np.ndarray  # that gets the event's number, or 1 if it has none; -1 for no channel
    numeric: np.ndarray  # whether the number counts
    zeros: np.ndarray  # [tokens, 2]: the range of channels that get 0, for the other categories


def place_tokens(
    events: Events, modalities: dict[str, Modality], report: list[str], *, is_new: bool
) -> Placement:
    """Match the events with the modalities by name. What has no place goes into the report.

    New modalities were chosen from these events, and that choice has reported what it left out.
    """
    homes: dict[tuple[str, bool], tuple[int, int, Code, int]] = {}
    for place, modality in enumerate(modalities.values()):
        first = 0
        for code in modality.codes:
            homes[code.name, modality.static] = (place, first, code, modality.width)
            first += len(code.channels)
    size = len(events.tokens)
    placement = Placement(
        np.full(size, -1), np.full(size, -1), np.zeros(size, bool), np.zeros((size, 2), np.int64)
    )
    strays: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for number, (token, count) in enumerate(zip(events.tokens, token_counts(events), strict=True)):
        if (token.code, token.static) not in homes:
            known = (token.code, not token.static) in homes
            suffix = (" (without a time)" if token.static else " (with a time)") * known
            strays[UNKNOWN_CODE][token.code + suffix] += count
            continue
        place, first, code, width = homes[token.code, token.static]
        if token.carries == "text" and code.categories:
            start = first + (code.kind != "category")
            placement.zeros[number] = start, start + len(code.categories)
            if token.text in code.categories:
                placement.channel[number] = start + code.categories.index(token.text)
            else:
                strays[UNKNOWN_CATEGORY][f"{code.name}={token.text}"] += count
        elif _fits(token, code, width):
            placement.channel[number], placement.numeric[number] = first, code.kind == "number"
        else:
            strays[NO_VALUE if token.carries == "nothing" else OTHER_VALUE][code.name] += count
            continue
        placement.modality[number] = place
    for heading, counts in sorted(strays.items()):
        if not is_new or heading in (NO_VALUE, OTHER_VALUE):
            names = sorted(counts, key=lambda name: (-counts[name], name))
            report.append(f"{heading}: {listed(names)} ({counts.total():,} events).")
    present = {(token.code, token.static) for token in events.tokens}
    if absent := [code for code, static in homes if (code, static) not in present]:
        report.append(f"Codes of the model that these events lack: {listed(absent)}.")
    if (placement.modality < 0).all():
        known_codes = listed([code for code, _ in homes], 5)
        raise ValueError(
            f"the events have none of the model's codes ({known_codes}); "
            f"they have {listed(sorted({token.code for token in events.tokens}), 5)}"
        )
    return placement


def _fits(token: Token, code: Code, width: int) -> bool:
    if code.kind == "vector" and token.width not in (0, width):
        raise ValueError(
            f"the vectors of {code.name!r} must have {width} numbers as in training, "
            f"got {token.width}"
        )
    wanted = {"number": "number", "vector": "vector", "age": "birth"}
    return code.kind == "occurrence" or token.carries == wanted.get(code.kind)


def last_times(events: Events, placement: Placement) -> np.ndarray:
    """The time of each subject's last event that the model reads, or NaN."""
    timed = (placement.modality >= 0) & ~np.array([token.static for token in events.tokens])
    last = np.full(len(events.subjects), np.nan)
    for bucket in events.buckets:
        own = bucket[timed[bucket["token"]]]
        is_last = np.diff(own["subject"], append=-1) != 0
        last[own["subject"][is_last]] = own["time"][is_last]
    return last


def encode(
    events: Events,
    modalities: dict[str, Modality],
    placement: Placement,
    subjects: np.ndarray,
    origins: np.ndarray,
    unit: float,
) -> Samples:
    """The samples of these `subjects` [N], each with the events up to its origin [N]."""
    encoded = {}
    # A subject with no timed event has no origin, and NaN would sort behind all other subjects.
    latest = np.where(np.isnan(origins), -np.inf, origins)
    for place, (name, modality) in enumerate(modalities.items()):
        keys, values = _steps(events, modality, placement, placement.modality == place)
        # Complex numbers sort by their real part first, so this finds a time within a subject.
        starts = keys.searchsorted(_keys(subjects, -np.inf))
        ends = keys.searchsorted(_keys(subjects, np.inf if modality.static else latest), "right")
        lengths, columns = ends - starts, None if modality.width else modality.channels
        starts = (starts + 1) * (lengths > 0)
        if modality.static:
            # A row for each sample, since ages differ.
            values = values[torch.from_numpy(np.append(0, starts))]
            _fill_ages(values[1:], events, modality, subjects, origins)
            lengths = (~values[1:].isnan()).any(1).long().numpy()
            starts = np.arange(1, len(subjects) + 1) * lengths
        mask = ~values.isnan()
        times = None if modality.static else np.append(0.0, keys.imag)
        encoded[name] = Steps(
            values.nan_to_num_(0), mask, starts, lengths, times, origins, unit, columns=columns
        )
    return Samples(encoded, len(subjects))


def _keys(subjects: np.ndarray, times: np.ndarray | float) -> np.ndarray:
    """A subject and a time as one number, in the order of the buckets."""
    keys = np.empty(len(subjects), np.complex128)
    keys.real, keys.imag = subjects % BUCKETS * 2.0**32 + subjects, times
    return keys


def _steps(
    events: Events, modality: Modality, placement: Placement, is_own: np.ndarray
) -> tuple[np.ndarray, Tensor]:
    """The modality's sorted keys [S], and its values [1 + S, C] behind an empty step, or NaN."""

    def own_events(bucket: np.ndarray) -> np.ndarray:
        own = bucket[is_own[bucket["token"]]]
        if modality.static:
            own["time"] = 0
        return own

    # Counting first lets the values be written in place, with no second copy of them.
    count = sum(int(new_steps(own_events(bucket)).sum()) for bucket in events.buckets)
    keys = np.empty(count, np.complex128)
    values = torch.full((1 + count, len(modality.channels)), torch.nan, dtype=torch.float32)
    done = 0
    for own in filter(len, map(own_events, events.buckets)):
        is_first = new_steps(own)
        steps = torch.from_numpy(is_first.cumsum() - 1)
        size = int(is_first.sum())
        keys[done : done + size] = _keys(own["subject"][is_first], own["time"][is_first])
        if modality.width:
            vectors = torch.from_numpy(events.vectors[modality.width][own["vector"]]).double()
            sums = vectors.new_zeros(size, modality.width).index_add_(0, steps, vectors)
            values[1 + done : 1 + done + size] = sums / steps.bincount()[:, None]
        else:
            values[1 + done : 1 + done + size] = _cells(own, steps, placement, values.shape[1])
        done += size
    return keys, values


def _cells(own: np.ndarray, steps: Tensor, placement: Placement, channels: int) -> Tensor:
    """[steps, channels]: each cell's mean, and 0 for the categories that a text is not."""
    tokens = own["token"]
    channel = torch.from_numpy(placement.channel[tokens])
    value = torch.from_numpy(np.where(placement.numeric[tokens], own["value"], 1))
    placed = channel >= 0
    cells = cell_means(steps[placed], channel[placed], value[placed], int(steps[-1]) + 1, channels)
    texts = placement.zeros[tokens, 1] > 0
    if texts.any():
        start, end = torch.from_numpy(placement.zeros[tokens[texts]]).T[:, :, None]
        others = torch.minimum(start + torch.arange(MOST_CATEGORIES), end - 1)
        rows = steps[texts][:, None]
        cells[rows, others] = cells[rows, others].nan_to_num(0)
    return cells


def _fill_ages(
    values: Tensor, events: Events, modality: Modality, subjects: np.ndarray, origins: np.ndarray
) -> None:
    for code in modality.codes:
        if code.kind == "age":
            is_birth = np.array([token.carries == "birth" for token in events.tokens])
            births = np.full(len(events.subjects), np.nan)
            for bucket in events.buckets:
                own = bucket[is_birth[bucket["token"]]]
                np.fmin.at(births, own["subject"], own["time"])
            ages = torch.from_numpy((origins - births[subjects]) / YEAR)
            values[:, modality.channels.index(code.name)] = ages.where(ages >= 0, torch.nan)
