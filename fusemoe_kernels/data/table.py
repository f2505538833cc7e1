"""Columns of a delimited text file, with errors that name the file and the line."""

import csv
from collections.abc import Callable, Mapping
from typing import Any


class Table:
    """The named columns of a file, each cell parsed by its column's function.

    The header is the first line that holds all the names, in any order and letter case, and its
    separator (comma, semicolon or tab) is the file's. Empty rows and other columns are skipped.
    """

    def __init__(
        self, name: str, content: bytes, parsers: Mapping[str, Callable[[str], Any]]
    ) -> None:
        self.name = name
        try:
            lines = content.decode("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{name}, line {line}: not UTF-8 text; save it as UTF-8") from None
        start, separator, header = self._find_header(lines, list(parsers))
        self._lines, rows = self._read_rows(lines, start + 1, separator, len(header))
        cells = list(zip(*rows, strict=False)) or [()] * len(header)
        self.columns = [
            self._parse(cells[header.index(title.lower())], parse)
            for title, parse in parsers.items()
        ]

    def error(self, row: int, complaint: str) -> ValueError:
        """An error about one row of `columns`."""
        return ValueError(f"{self.name}, line {self._lines[row]}: {complaint}")

    def _find_header(self, lines: list[str], titles: list[str]) -> tuple[int, str, list[str]]:
        for index, line in enumerate(lines):
            for separator in ",;\t":
                header = [cell.strip(" \"'\xa0\t").lower() for cell in line.split(separator)]
                if all(title.lower() in header for title in titles):
                    while not header[-1]:
                        header.pop()
                    return index, separator, header
        raise ValueError(
            f"{self.name}, line 1: expected a header with the columns {', '.join(titles)}, "
            f"got {repr(lines[0][:80]) if lines else 'an empty file'}"
        )

    def _read_rows(
        self, lines: list[str], start: int, separator: str, width: int
    ) -> tuple[list[int], list[list[str]]]:
        """The rows that hold something, after their line numbers."""
        numbers, rows, number = [], [], start
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for number, row in enumerate(reader, start + 1):
                if len(row) != width or not row[0]:
                    if not "".join(row).strip():
                        continue
                    if len(row) < width or "".join(row[width:]).strip():
                        raise ValueError(
                            f"{self.name}, line {number}: expected {width} cells, "
                            f"got {lines[number - 1][:80]!r}"
                        )
                numbers.append(number)
                rows.append(row)
        except csv.Error as error:
            raise ValueError(f"{self.name}, line {number + 1}: {error}") from None
        return numbers, rows

    def _parse(self, cells: tuple[str, ...], parse: Callable[[str], Any]) -> list[Any]:
        parsed: list[Any] = []
        try:
            parsed.extend(map(parse, cells))
        except ValueError as error:
            raise self.error(len(parsed), str(error)) from None
        return parsed
