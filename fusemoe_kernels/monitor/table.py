"""The table that every summary comes as."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """A summary with a number for each expert in each row. It prints as text.

    Attributes:
        title: What the numbers are.
        rows: A dict for each row, which `pandas.DataFrame` takes as they are. "experts" holds the
            numbers, and "layer", "modality" and others say whose they are. In a "disjoint" layer,
            experts are numbered within their pool.
        signed: Whether the numbers may be negative.
    """

    title: str
    rows: list[dict[str, Any]]
    signed: bool = False

    def where(self, **wanted: Any) -> Table:
        """Select rows, as in `table.where(modality="notes")`.

        Args:
            **wanted: The value that each of these columns must have.

        Returns:
            A table of those rows.
        """
        for key in wanted:
            if self.rows and key not in self.rows[0]:
                raise ValueError(f"a column must be one of {list(self.rows[0])}, got {key!r}")
        kept = [row for row in self.rows if all(row[key] == wanted[key] for key in wanted)]
        return Table(self.title, kept, self.signed)

    def __str__(self) -> str:
        if not self.rows:
            return f"{self.title}\n(no rows)"
        keys = [k for k in self.rows[0] if k != "experts" and any(r[k] != "" for r in self.rows)]
        experts = max(len(row["experts"]) for row in self.rows)
        lines = [keys + [f"e{expert}" for expert in range(experts)]]
        for row in self.rows:
            shares = [f"{x:+.1%}" if self.signed else f"{x:.1%}" for x in row["experts"]]
            lines.append(
                [_cell(key, row[key]) for key in keys] + shares + [""] * (experts - len(shares))
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        sides = ["<" if isinstance(self.rows[0][key], str) else ">" for key in keys] + [
            ">"
        ] * experts
        template = "  ".join(f"{{:{side}{w}}}" for side, w in zip(sides, widths, strict=True))
        return "\n".join([self.title, *(template.format(*line).rstrip() for line in lines)])

    __repr__ = __str__


def _cell(key: str, value: object) -> str:
    if isinstance(value, float) and key != "class":
        return f"{value:.1%}"
    # A line break would start a row, and a terminal would obey an escape.
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
