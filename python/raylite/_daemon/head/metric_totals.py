"""The head's sums of users' metrics, in bounded memory."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from raylite._core.scheduler.records import Member
from raylite._protocol.metrics import MAX_SERIES, OVERFLOW, Family, Tags, too_many_series
from raylite._protocol.specs import MetricFamily, MetricTags

_ORDINARY_SLOTS = 20_000  # The slots beyond this, up to _SLOTS, are for overflow series.
_SLOTS = 30_000
_STALE_S = 3600.0
_SWEEP_EVERY_S = 60.0
_REPORTS = 20


class _Series:
    __slots__ = "levels", "prune_at", "touched_at", "values"

    def __init__(self, width: int) -> None:
        self.values = [0.0] * width  # For a gauge, the level that came last.
        # For a gauge, the level of each living process.
        self.levels: dict[tuple[Member, int], float] = {}
        self.prune_at = 1  # With more levels than this, those of dead nodes are dropped.
        self.touched_at = 0.0

    def read(self) -> list[float]:
        for source in [source for source in self.levels if not source[0].is_alive]:
            del self.levels[source]
        self.prune_at = 2 * len(self.levels) + 1
        return [sum(self.levels.values())] if self.levels else self.values


class Totals:
    def __init__(
        self, report: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._report = report
        self._clock = clock
        self._metrics: dict[str, tuple[Family, dict[Tags, _Series]]] = {}
        self._slot_count = 0
        self._swept_at = clock()
        self._reported: set[str] = set()

    def add(
        self,
        node: Member,
        process: int,
        changes: list[tuple[MetricFamily, MetricTags, list[float]]],
        is_last: bool,
    ) -> None:
        """Take the changes of a node's process. `is_last` says that the process has ended."""
        now = self._clock()
        for fields, tags, values in changes:
            family = Family(*fields)
            if (series := self._find(family, tags, now)) is None:
                continue
            series.touched_at = now
            if family.kind != "gauge":
                series.values = [a + b for a, b in zip(series.values, values, strict=True)]
                continue
            series.values = values
            series.levels[node, process] = values[0]
            if is_last:
                del series.levels[node, process]
            if len(series.levels) > series.prune_at:
                series.read()

    def read(self) -> list[tuple[Any, ...]]:
        return [
            (tuple(family), [(tags, each.read()) for tags, each in series.items()])
            for family, series in self._metrics.values()
        ]

    def _find(self, family: Family, tags: Tags, now: float) -> _Series | None:
        known, table = self._metrics.get(family.name, (family, {}))
        if (known.kind, known.boundaries) != (family.kind, family.boundaries):
            self._report_once(
                f"The metric {family.name!r} was defined again, as another kind or with other "
                "boundaries, so it starts from zero. Give each definition a name of its own."
            )
            self._slot_count -= known.width * len(table)
            del self._metrics[family.name]
            table = {}
        if tags not in table and self._is_full(table):
            self._sweep(now)
            if self._is_full(table):
                self._report_once(too_many_series(family.name))
                tags = OVERFLOW
        if tags not in table:
            if self._slot_count + family.width > _SLOTS:
                self._report_once("The cluster has too many metrics, so new ones are dropped.")
                return None
            self._slot_count += family.width
            table[tags] = _Series(family.width)
            self._metrics[family.name] = family, table
        return table[tags]

    def _is_full(self, table: dict[Tags, _Series]) -> bool:
        return len(table) >= MAX_SERIES or self._slot_count >= _ORDINARY_SLOTS

    def _sweep(self, now: float) -> None:
        """Make room, so that the tags of jobs long gone do not fill the table for good."""
        if now - self._swept_at < _SWEEP_EVERY_S:
            return
        self._swept_at = now
        for name, (family, table) in list(self._metrics.items()):
            for tags, series in list(table.items()):
                series.read()
                if now - series.touched_at > _STALE_S and not series.levels:
                    del table[tags]
                    self._slot_count -= family.width
            if not table:
                del self._metrics[name]

    def _report_once(self, text: str) -> None:
        if text not in self._reported and len(self._reported) < _REPORTS:
            self._reported.add(text)
            self._report(text)
