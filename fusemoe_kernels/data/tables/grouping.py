"""Codes into modalities: as the user says, by their prefixes, or by being measured together."""

import collections
import fnmatch
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusemoe_kernels.data.schema import Modality
from fusemoe_kernels.data.tables.codes import Candidate, find_candidates
from fusemoe_kernels.data.tables.columns import listed
from fusemoe_kernels.data.tables.events import Events, new_steps

MOST_SERIES = 6  # automatic modalities with times, vectors aside: each one adds tokens to the model
FEWEST_CODES = 4  # in an automatic group of codes that are measured together
TOGETHER = 0.25  # the least mean cosine between the times of two groups' codes that joins them
STEPS_AT_ONCE = 1 << 14

Groups = dict[str, list[Candidate]]


def read_groups(modalities: Any) -> dict[str, list[str]] | None:
    """The `modalities` option as {name: [codes or patterns]}."""
    where = "modalities"
    if isinstance(modalities, str | os.PathLike):
        where = str(modalities)
        try:
            modalities = json.loads(Path(modalities).expanduser().read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise ValueError(
                f'{where} must be JSON like {{"vitals": ["HR", "Temp"]}}: {error}'
            ) from None
    elif modalities is None:
        return None
    if not isinstance(modalities, Mapping) or not modalities:
        raise ValueError(
            f"{where} must map each modality's name to its codes, got {modalities!r:.60}"
        )
    groups = {}
    for name, codes in modalities.items():
        if (
            not isinstance(name, str)
            or not name
            or "." in name
            or hasattr(torch.nn.ModuleDict(), name)
        ):
            raise ValueError(f"{where}: {name!r} cannot name a torch submodule, so nor a modality")
        if isinstance(codes, Mapping) or not hasattr(codes, "__iter__"):
            raise ValueError(f"{where}: {name!r} must have a list of codes, got {codes!r:.60}")
        groups[str(name)] = [codes] if isinstance(codes, str) else [str(code) for code in codes]
    return groups


def choose_modalities(
    events: Events, given: dict[str, list[str]] | None, max_codes: int, report: list[str]
) -> dict[str, Modality]:
    """The modalities, sorted by name, each with its commonest code first."""
    candidates = find_candidates(events, report)
    if given is not None:
        owners = _owners(given, sorted({own.code.name for own in candidates}), report)
        outside = [own for own in candidates if own.code.name not in owners]
        _report_left_out(outside, "in no modality", report)
        candidates = [own for own in candidates if own.code.name in owners]
    # A vector's code is kept however rare: nobody computes embeddings by accident.
    scalars = [own for own in candidates if not own.width]
    _report_left_out(scalars[max_codes:], f"beyond the commonest {max_codes} (max_codes)", report)
    kept = scalars[:max_codes] + [own for own in candidates if own.width]
    named = (
        _automatic_names(events, kept) if given is None else [owners[own.code.name] for own in kept]
    )
    groups = _separate_kinds(named, kept)
    return {
        name: Modality(tuple(own.code for own in group), group[0].static, group[0].width)
        for name, group in sorted(groups.items())
    }


def _report_left_out(left_out: list[Candidate], reason: str, report: list[str]) -> None:
    if left_out:
        report.append(
            f"Codes left out, {reason}: {len(left_out):,} with "
            f"{sum(own.events for own in left_out):,} events: "
            f"{listed([own.code.name for own in left_out], 8)}."
        )


def _owners(given: dict[str, list[str]], codes: list[str], report: list[str]) -> dict[str, str]:
    """Each code's modality: the one that names it, or else the first with a pattern for it."""
    owners: dict[str, str] = {}
    present, unmatched = set(codes), []
    for name, patterns in given.items():
        for code in present.intersection(patterns):
            if owners.setdefault(code, name) != name:
                raise ValueError(f"modalities: {code!r} is in both {owners[code]!r} and {name!r}")
    for name, patterns in given.items():
        for pattern in (pattern for pattern in patterns if pattern not in present):
            matches = [code for code in codes if fnmatch.fnmatchcase(code, pattern)]
            owners = dict.fromkeys(matches, name) | owners
            unmatched += [] if matches else [pattern]
    if not owners:
        raise ValueError(f"modalities names none of the events' codes, which are {listed(codes)}")
    if unmatched:
        report.append(f"In the modalities, but not in the events: {listed(unmatched)}.")
    return owners


def _separate_kinds(names: list[str], candidates: list[Candidate]) -> Groups:
    """A group's static codes, and its vectors of each width, need encoders of their own."""
    kinds = collections.defaultdict(list)
    for name, own in zip(names, candidates, strict=True):
        kinds[own.width, own.static, name].append(own)
    groups: Groups = {}
    for (width, _, name), group in sorted(kinds.items()):
        while name in groups:
            name += "_vectors" if width else "_static"
        groups[name] = group
    return groups


def _automatic_names(events: Events, candidates: list[Candidate]) -> list[str]:
    series = [own for own in candidates if not own.static and not own.width]
    prefixed = sum("//" in own.code.name for own in series) > len(series) / 2
    names = _by_prefix(series) if prefixed else _by_timing(events, series)
    by_code = {own.code.name: name for own, name in zip(series, names, strict=True)}
    return [
        _prefix(own) if own.width else "static" if own.static else by_code[own.code.name]
        for own in candidates
    ]


def _module_name(text: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_") or "codes"
    return f"{name}_codes" if hasattr(torch.nn.ModuleDict, name) or name == "training" else name


def _prefix(candidate: Candidate) -> str:
    """MEDS codes begin with their source, as in LAB//50912."""
    return _module_name(candidate.code.name.partition("//")[0])


def _by_prefix(series: list[Candidate]) -> list[str]:
    prefixes = [_prefix(own) for own in series]
    sizes = collections.Counter(prefixes)
    kept = sizes if len(sizes) <= MOST_SERIES else dict(sizes.most_common(MOST_SERIES - 1))
    return [prefix if prefix in kept else "other" for prefix in prefixes]


def _by_timing(events: Events, series: list[Candidate]) -> list[str]:
    """Average-linkage clusters of codes that share their times, as a panel's or a monitor's do."""
    if len(series) < 2 * FEWEST_CODES:
        return ["series"] * len(series)
    cosines = _cosines(events, series)
    clusters = {place: [place] for place in range(len(series))}
    sizes, links = np.ones(len(series)), cosines.copy()
    np.fill_diagonal(links, -np.inf)
    while len(clusters) > 1:
        choices = links
        if links.max() < TOGETHER:
            # What is left apart is too small or too many: the smallest joins its nearest.
            smallest = min(clusters, key=lambda first: (sizes[first], -first))
            if sizes[smallest] >= FEWEST_CODES and len(clusters) <= MOST_SERIES:
                break
            choices = np.where(np.arange(len(series))[:, None] == smallest, links, -np.inf)
        first, second = sorted(map(int, np.unravel_index(choices.argmax(), links.shape)))
        joined = np.average(links[[first, second]], 0, sizes[[first, second]])
        links[first] = links[:, first] = joined
        links[second] = links[:, second] = -np.inf
        sizes[first] += sizes[second]
        clusters[first] += clusters.pop(second)
    names = [""] * len(series)
    for members in clusters.values():
        leader = series[max(members, key=lambda place: (series[place].events, -place))]
        name = f"{_module_name(leader.code.name)}_group" if len(clusters) > 1 else "series"
        for place in members:
            names[place] = name
    return names


def _cosines(events: Events, series: list[Candidate]) -> np.ndarray:
    """[codes, codes]: the steps that two codes share, over the geometric mean of their steps."""
    places = np.full(len(events.tokens), -1)
    for place, own in enumerate(series):
        places[own.tokens] = place
    shared = np.zeros((len(series), len(series)))
    for bucket in events.buckets:
        bucket = bucket[places[bucket["token"]] >= 0]
        steps, codes = new_steps(bucket).cumsum() - 1, places[bucket["token"]]
        bounds = np.flatnonzero(np.diff(steps // STEPS_AT_ONCE)) + 1
        for rows, columns in zip(
            np.split(steps % STEPS_AT_ONCE, bounds), np.split(codes, bounds), strict=True
        ):
            seen = np.zeros((rows.max(initial=0) + 1, len(series)), np.float32)
            seen[rows, columns] = 1
            shared += seen.T @ seen
    return shared / np.sqrt(np.outer(shared.diagonal(), shared.diagonal()))
