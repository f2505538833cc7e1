"""The columns of one of PhysioNet's thousands of small files, each cell parsed in Python."""

from collections.abc import Callable, Mapping
from typing import Any

from fusemoe_kernels.data.delimited import find_header, read_rows, split_line


class Table:
    """The named columns of a file, each cell parsed by its column's function.

    The header is the first line that holds all the names, in any order and letter case, and its
    separator (comma, semicolon, tab or bar) is the file's. Empty rows, other columns and a
    title above the header are skipped.
    """

    def __init__(
        self, name: str, content: bytes, parsers: Mapping[str, Callable[[str], Any]]
    ) -> None:
        self.name = name
        try:
            lines = content.decode("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            number = content.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{name}, line {number}: not UTF-8 text; save it as UTF-8") from None
        start, separator, header = self._find_header(lines, list(parsers))
        places = [header.index(title.lower()) for title in parsers]
        for number, line in enumerate(lines[:start], 1):
            if _is_row(
                split_line(line, separator), dict(zip(places, parsers.values(), strict=True))
            ):
                raise ValueError(f"{name}, line {number}: a row above the header, {line[:80]!r}")
        self._lines, rows = read_rows(
            name, lines[start + 1 :], start + 2, separator, len(header), line_breaks=False
        )
        cells = list(zip(*rows, strict=False)) or [()] * len(header)
        self.texts = [cells[place] for place in places]  # the columns as they were written
        self.columns = list(map(self._parse, self.texts, parsers.values(), strict=True))

    def error(self, row: int, complaint: str) -> ValueError:
        """An error about one row of `columns`."""
        return ValueError(f"{self.name}, line {self._lines[row]}: {complaint}")

    def _find_header(self, lines: list[str], titles: list[str]) -> tuple[int, str, list[str]]:
        wanted = {title.lower() for title in titles}
        found = find_header(lines, lambda cells: wanted <= {cell.lower() for cell in cells})
        if found is None:
            raise ValueError(
                f"{self.name}, line 1: expected a header with the columns {', '.join(titles)}, "
                f"got {repr(lines[0][:80]) if lines else 'an empty file'}"
            )
        index, separator = found
        header = split_line(lines[index].lower(), separator)
        if twice := [title for title in titles if header.count(title.lower()) > 1]:
            raise ValueError(f"{self.name}, line {index + 1}: two columns are named {twice[0]}")
        while not header[-1]:
            header.pop()
        return index, separator, header

    def _parse(self, cells: tuple[str, ...], parse: Callable[[str], Any]) -> list[Any]:
        parsed: list[Any] = []
        try:
            parsed.extend(map(parse, cells))
        except ValueError as error:
            raise self.error(len(parsed), str(error)) from None
        return parsed


def _is_row(cells: list[str], parsers: dict[int, Callable[[str], Any]]) -> bool:
    """Whether these cells are data: each of these places is filled, and its parser takes it."""
    try:
        for place, parse in parsers.items():
            parse(cells[place])
    except IndexError, ValueError:
        return False
    return all(cells[place] for place in parsers)
