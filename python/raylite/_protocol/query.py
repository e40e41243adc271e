"""Filters and searches over rows of state. Nodes apply them, so that little has to travel."""

from __future__ import annotations

from typing import Any, NamedTuple

Row = dict[str, Any]


class Query(NamedTuple):
    filters: list[tuple[str, bool, str]]  # A column, whether it must be equal, and to what.
    search: str  # `search` and the values in `filters` are in lower case.
    limit: int
    detail: bool

    def matches(self, row: Row) -> bool:
        if not all(self.allows(column, row[column]) for column, _, _ in self.filters):
            return False
        return not self.search or any(self.search in each for each in _texts(row))

    def allows(self, column: str, *values: Any) -> bool:
        """Return whether a row with one of these values in `column` could match."""
        wanted = [(is_equal, text) for name, is_equal, text in self.filters if name == column]
        return any(
            all((as_text(value) == text) == is_equal for is_equal, text in wanted)
            for value in values
        )

    def required(self, column: str) -> str | None:
        """Return the one value that the filters allow in `column`, if they name one."""
        wanted = (text for name, is_equal, text in self.filters if name == column and is_equal)
        return next(wanted, None)


def as_text(value: Any) -> str:
    return str(value).lower()


def _texts(row: Row) -> list[str]:
    return [as_text(value) for value in row.values() if type(value) in (str, int, list)]
