"""The recent load of each node, for the charts. It is sampled seldom while nobody looks."""

from __future__ import annotations

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from raylite import exceptions
from raylite.util import state
from raylite.util.state.exception import RayStateApiException

_KEPT_MS = 30 * 60_000
_WATCHED_EVERY_S = 2.0
_UNWATCHED_EVERY_S = 10.0
_WATCHED_FOR_S = 10.0
_ANSWER_S = 2


class History:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._points: dict[str, deque[list[float]]] = {}
        self._latest: dict[str, dict[str, Any]] = {}
        self._watched_until = 0.0
        self._looked = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="raylite-history", daemon=True).start()

    def read(self, since_ms: int) -> dict[str, Any]:
        """A point is a time, percentages of CPU, memory and store, and tasks ended a second."""
        if time.monotonic() > self._watched_until:
            self._looked.set()
        self._watched_until = time.monotonic() + _WATCHED_FOR_S
        with self._lock:
            nodes = {
                node_id: {
                    "latest": self._latest[node_id],
                    "points": [point for point in points if point[0] > since_ms],
                }
                for node_id, points in self._points.items()
            }
        return {"now_ms": _now_ms(), "nodes": nodes}

    def add(self, now_ms: int, rows: list[dict[str, Any]]) -> None:
        with self._lock:
            for row in rows:
                points = self._points.setdefault(row["node_id"], deque())
                before, self._latest[row["node_id"]] = self._latest.get(row["node_id"]), row
                row["sampled_ms"] = now_ms  # The nodes' clocks may differ from this one.
                if before is not None:
                    points.append([now_ms, *_loads(before, row)])
            for node_id, points in list(self._points.items()):
                while points and points[0][0] < now_ms - _KEPT_MS:
                    points.popleft()
                if self._latest[node_id]["sampled_ms"] < now_ms - _KEPT_MS:
                    del self._points[node_id], self._latest[node_id]

    def _run(self) -> None:
        pause_s = 1.0  # A rate needs two samples.
        while True:
            with suppress(TimeoutError, ConnectionError, exceptions.RayError, RayStateApiException):
                rows = state.list_node_stats(timeout=_ANSWER_S, raise_on_missing_output=False)
                self.add(_now_ms(), [row.asdict() for row in rows])
            time.sleep(pause_s)
            pause_s, is_first = _WATCHED_EVERY_S, pause_s != _WATCHED_EVERY_S
            if not is_first and time.monotonic() > self._watched_until:
                self._looked.wait(_UNWATCHED_EVERY_S - _WATCHED_EVERY_S)
            self._looked.clear()


def _loads(before: dict[str, Any], now: dict[str, Any]) -> list[float]:
    def grown(*names: str) -> float:
        return max(sum(float(now[name] - before[name]) for name in names), 0.0)

    def percent(part: float, whole: float) -> float:
        return round(min(100 * part / whole, 100), 2) if whole else 0.0

    return [
        percent(grown("cpu_busy_seconds"), grown("cpu_total_seconds")),
        percent(now["memory_used_bytes"], now["memory_limit_bytes"]),
        percent(now["store_used_bytes"], now["store_capacity_bytes"]),
        round(1000 * grown("tasks_finished", "tasks_failed") / max(grown("time_ms"), 1), 2),
    ]


def _now_ms() -> int:
    return round(time.time() * 1000)
