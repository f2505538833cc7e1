"""What `accelerate` did, and why."""

from dataclasses import dataclass, field

_NOTHING_FOUND = (
    "Found no class of FuseMoE, mTAN or the FuseMoE tutorial, and no transformers experts."
)


class LeftAlone(Exception):
    """A module cannot be swapped safely. The message is the reason that the report gives."""


@dataclass
class Report:
    """Each module by its name in the model, which is "" for the model itself.

    `swapped` gives the stand-in that it became, and `left_alone` the reason.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Swapped", self.swapped), ("Left alone", self.left_alone)):
            if entries:
                lines.append(f"{title} ({len(entries)}):")
                lines += [f"  {name or '(the model)'}: {text}" for name, text in entries.items()]
        return "\n".join(lines) or _NOTHING_FOUND
