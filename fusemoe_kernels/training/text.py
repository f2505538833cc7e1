"""Names from a user's data stay text, in a terminal and in a spreadsheet."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

FORMULA = r"^[\t\r\n]|^\s*[=+\-@]"
NUMBER = r"^[+-]?\d+(\.\d+)?$"


def printable(text: str) -> str:
    """The text with escapes for what a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show(lines: Iterable[str]) -> None:
    """Print on standard error, which leaves standard output to the results."""
    for line in lines:
        print(printable(line), file=sys.stderr)


def without_formulas(table: "pl.DataFrame") -> "pl.DataFrame":
    """The table with an apostrophe before each text that a spreadsheet would run as a formula."""
    import polars as pl

    table = table.with_columns(pl.selectors.categorical().cast(str), pl.selectors.enum().cast(str))
    for name in table.select(pl.selectors.string()).columns:
        cells = table[name]
        risky = cells.str.contains(FORMULA) & ~cells.str.contains(NUMBER)
        table = table.with_columns(("'" + cells).zip_with(risky, cells).alias(name))
    return table
