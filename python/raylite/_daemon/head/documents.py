"""The head's copies of what Tune publishes: JSON that it only keeps and hands out."""

from __future__ import annotations

import time
from typing import NamedTuple

_MAX_EXPERIMENTS = 50
_MAX_BYTES = 16 << 20


class _Experiment(NamedTuple):
    summary: bytes
    trials: dict[str, bytes]
    size_bytes: int
    updated_at: float


class Experiments:
    def __init__(self) -> None:
        self._table: dict[str, _Experiment] = {}  # The one updated last comes last.

    def update(self, key: str, summary: bytes, trials: dict[str, bytes | None]) -> None:
        """`trials` has all that are to be shown, with None for those that have not changed."""
        old = self._table.pop(key).trials if key in self._table else {}
        kept = {name: text for name, new in trials.items() if (text := new or old.get(name))}
        size_bytes = len(summary) + sum(map(len, kept.values()))
        self._table[key] = _Experiment(summary, kept, size_bytes, time.monotonic())
        while (
            len(self._table) > _MAX_EXPERIMENTS
            or sum(each.size_bytes for each in self._table.values()) > _MAX_BYTES
        ):
            del self._table[next(iter(self._table))]

    def read(self, key: str | None) -> list[tuple[bytes, float, list[bytes]]]:
        """Return the summary and age of every experiment, or of one with its trials."""
        now = time.monotonic()
        return [
            (each.summary, now - each.updated_at, list(each.trials.values()) if key else [])
            for name, each in self._table.items()
            if key in (None, name)
        ]
