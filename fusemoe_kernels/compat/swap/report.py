"""What `accelerate` did, and why."""

from collections import defaultdict
from dataclasses import dataclass, field

_NOTHING_FOUND = (
    "Found no class of FuseMoE, mTAN or the FuseMoE tutorial, and no transformers experts."
)


class LeftAlone(Exception):
    """A module cannot be swapped safely. The message is the reason that the report gives."""


@dataclass
class Report:
    """What `fk.accelerate` did. It prints as a summary.

    Each dict has a module's name in the model as its key, which is "" for the model itself.

    Attributes:
        swapped: The stand-in that the module became.
        left_alone: The reason why it stayed as it was.
        differences: What it now does differently, beyond rounding.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    differences: dict[str, list[str]] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Swapped", self.swapped), ("Left alone", self.left_alone)):
            if entries:
                lines.append(f"{title} ({len(entries)}):")
                lines += [f"  {_shown(name)}: {text}" for name, text in entries.items()]
        alike = defaultdict(list)
        for name, differences in self.differences.items():
            alike[tuple(differences)].append(name)
        for sentences, (first, *others) in alike.items():
            more = f" and {len(others)} more like it" if others else ""
            lines.append(f"What changes in {_shown(first)}{more}:")
            lines += [f"  - {sentence}" for sentence in sentences]
        return "\n".join(lines) or _NOTHING_FOUND


def _shown(name: str) -> str:
    return name or "(the model)"
