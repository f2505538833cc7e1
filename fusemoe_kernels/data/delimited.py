"""Finding the header and the rows of delimited text, with errors that name the line."""

import csv
from collections.abc import Callable, Sequence

SEPARATORS = ",;\t|"


def find_header(
    lines: Sequence[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str] | None:
    """The index of the first line whose cells pass for a header, and the separator that it uses."""
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            if is_header(split_line(line, separator)):
                return index, separator
    return None


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line without quotes and padding, whatever the line holds."""
    return [cell.strip(" \"'\xa0\t\n") for cell in line.split(separator)]


def read_rows(
    name: str, lines: Sequence[str], first: int, separator: str, width: int, *, line_breaks: bool
) -> tuple[list[int], list[list[str]]]:
    """The line numbers, counted from `first`, and the `width` cells of the rows that are not empty.

    `line_breaks` allows them in quoted cells.
    """
    numbers, rows, number = [], [], first
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if not line_breaks and first + reader.line_num != number + 1:
                raise ValueError(f"{name}, line {number}: a quoted cell has a line break")
            if "".join(row).strip():
                if len(row) < width or "".join(row[width:]).strip():
                    line = lines[number - first].rstrip("\n")
                    raise ValueError(
                        f"{name}, line {number}: expected {width} cells, got {line[:80]!r}"
                    )
                numbers.append(number)
                rows.append(row[:width])
            number = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{name}, line {number}: {error}") from None
    return numbers, rows
