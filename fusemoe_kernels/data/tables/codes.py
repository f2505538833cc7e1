"""Choosing the codes that a model reads, and what each one's events mean."""

import collections
from typing import NamedTuple

import numpy as np

from fusemoe_kernels.data.schema import Code, Kind
from fusemoe_kernels.data.tables.columns import listed
from fusemoe_kernels.data.tables.events import Events, Token

MOST_CATEGORIES = 16


class Candidate(NamedTuple):
    """A code, as it occurs with times or as it occurs without."""

    code: Code
    static: bool
    width: int
    subjects: int
    events: int
    tokens: list[int]


def token_counts(events: Events) -> np.ndarray:
    """The number of events of each token."""
    size = len(events.tokens)
    return np.sum([np.bincount(bucket["token"], minlength=size) for bucket in events.buckets], 0)


def find_candidates(events: Events, report: list[str]) -> list[Candidate]:
    """Every code, from the one that most subjects have. Ties go by events, and then by name."""
    groups = collections.defaultdict(list)
    for number, token in enumerate(events.tokens):
        groups[token.code, token.static].append(number)
    group_of = np.empty(len(events.tokens), np.int64)
    for place, numbers in enumerate(groups.values()):
        group_of[numbers] = place
    counts, subjects = token_counts(events), np.zeros(len(groups), np.int64)
    for bucket in events.buckets:
        pairs = np.sort(
            bucket["subject"].astype(np.int64) * len(groups) + group_of[bucket["token"]]
        )
        distinct = pairs[np.diff(pairs, prepend=-1) > 0]
        subjects += np.bincount(distinct % len(groups), minlength=len(groups))
    candidates, crowded = [], []
    for ((name, static), numbers), having in zip(groups.items(), subjects.tolist(), strict=True):
        own = {events.tokens[number]: int(counts[number]) for number in numbers}
        code, width = _describe(name, own), max(token.width for token in own)
        if not width and sum(token.carries == "text" for token in own) > len(code.categories):
            crowded.append(name)
        candidates.append(Candidate(code, static, width, having, sum(own.values()), numbers))
    if both := sorted(name for name, static in groups if static and (name, False) in groups):
        report.append(f"Codes that are static wherever their time is empty: {listed(both)}.")
    if crowded:
        report.append(
            f"Only texts that recur, and at most {MOST_CATEGORIES}, are categories of: "
            f"{listed(sorted(crowded))}."
        )
    return sorted(
        candidates, key=lambda own: (-own.subjects, -own.events, own.code.name, own.static)
    )


def _describe(name: str, counts: dict[Token, int]) -> Code:
    carried = {token.carries for token in counts}
    if "birth" in carried or "vector" in carried:
        return Code(name, "age" if "birth" in carried else "vector")
    texts = {token.text: count for token, count in counts.items() if token.text is not None}
    common = sorted(texts, key=lambda text: (-texts[text], text))
    if len(common) > MOST_CATEGORIES:
        common = [text for text in common[:MOST_CATEGORIES] if texts[text] > 1]
    kind: Kind = "number" if "number" in carried else "category" if common else "occurrence"
    return Code(name, kind, tuple(sorted(common)))
