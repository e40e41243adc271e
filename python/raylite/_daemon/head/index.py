"""Finds a table's rows by one of their fields, so that an event need not look at every row."""

from __future__ import annotations

from typing import Generic, TypeVar

_Field = TypeVar("_Field")
_Key = TypeVar("_Key")


class Index(Generic[_Field, _Key]):
    def __init__(self) -> None:
        self._keys: dict[_Field, dict[_Key, None]] = {}

    def __contains__(self, value: _Field) -> bool:
        return value in self._keys

    def add(self, value: _Field, key: _Key) -> None:
        self._keys.setdefault(value, {})[key] = None

    def discard(self, value: _Field, key: _Key) -> None:
        if (keys := self._keys.get(value)) is not None:
            keys.pop(key, None)
            if not keys:
                del self._keys[value]

    def find(self, value: _Field) -> list[_Key]:
        """Return the keys of the rows that have this value, in the order of their addition."""
        return list(self._keys.get(value, ()))
