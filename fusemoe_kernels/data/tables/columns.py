"""Which column plays which role."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

MEDS_NAMES = {
    "subject": "subject_id",
    "time": "time",
    "code": "code",
    "value": "numeric_value",
    "text": "text_value",
    "vector": "embedding",
    "prediction_time": "prediction_time",
}


def plain(name: str) -> str:
    """A column's name without the letter case and spacing that people change."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """The column of this name, or failing that, of another spelling of it."""
    if name in columns:
        return name
    return next((column for column in columns if plain(column) == plain(name)), None)


def listed(names: Sequence[Any], most: int = 12) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


class Roles:
    """Finds a role's column under the name `given`, the one `remembered`, or that of MEDS.

    The name None or "" says that no column has the role.
    """

    def __init__(self, given: Mapping[str, Any] | None, remembered: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"columns must be a dict from roles to names, got {given!r}")
        self.given: dict[str, Any] = {}
        for role, name in (given or {}).items():
            if role not in (*MEDS_NAMES, "label"):
                raise ValueError(
                    f"columns must have keys among {[*MEDS_NAMES, 'label']}, got {role!r}"
                )
            if role == "label" and not isinstance(name, str | None):
                self.given[role] = [str(part) for part in name]
            elif isinstance(name, str | None):
                self.given[role] = name and str(name)
            else:
                raise TypeError(f"columns[{role!r}] must be a column's name, got {name!r}")
        self.names = {**remembered, **self.given}
        self._remembered = remembered
        self._found: set[str] = set()

    def candidates(self, role: str) -> list[str]:
        """The names to look for, best first."""
        if self.is_absent(role):
            return []
        names = (self.given.get(role), self._remembered.get(role), MEDS_NAMES[role])
        return list(dict.fromkeys(filter(None, names)))

    def is_absent(self, role: str) -> bool:
        """Whether the caller said that there is no such column."""
        return not self.names.get(role, True)

    def find(self, role: str, columns: Sequence[str]) -> str | None:
        """The one of these columns that has the role."""
        for name in self.candidates(role):
            if column := find_column(name, columns):
                if name == self.given.get(role):
                    self._found.add(role)
                return column
        return None

    def missing(self, role: str, where: str, columns: Sequence[str], cure: str = "") -> ValueError:
        """The error for a table that needs the role."""
        wanted = " or ".join(map(repr, self.candidates(role))) or f"for the {role}"
        return ValueError(
            f"{where} has no column {wanted}; it has {listed(columns, 20) or 'none'}. "
            f"Name the {role} column, as in columns={{{role!r}: NAME}}{cure}"
        )

    def check_found(self, *roles: str) -> None:
        """Refuse a given name that no table had, since it is likely mistyped."""
        for role in roles:
            if self.given.get(role) and role not in self._found:
                raise ValueError(f"no table has the {role} column {self.given[role]!r}")
