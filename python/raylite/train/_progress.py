"""Shows a run in the terminal and on the dashboard."""

from __future__ import annotations

import json
import math
import os
import time
from collections import deque
from contextlib import suppress
from numbers import Real
from typing import Any

import raylite
from raylite._base.notices import say
from raylite._training.location import Location
from raylite._training.values import brief, flatten_dict
from raylite.train._rank import Place
from raylite.util import documents

_PRINT_S = 5.0
_PUBLISH_S = 0.5
_SHOWN_METRICS = 8
_PLOTTED_METRICS = 24
_PLOTTED_POINTS = 400
_KEPT_EVENTS = 20
_TEXT_CHARACTERS = 8000


class Progress:
    def __init__(self, location: Location, verbose: int | None) -> None:
        self._verbose = 1 if verbose is None else verbose
        self._began = time.monotonic()
        self._print_at = self._publish_at = 0.0
        self._unprinted: str | None = None
        self._is_changed = True
        self._points: list[tuple[int, dict[str, float | None]]] = []
        self._stride = 1  # Between the reports that are plotted.
        self._events: deque[tuple[int, str]] = deque(maxlen=_KEPT_EVENTS)
        self._ranks: list[dict[str, Any]] = []
        self._summary: dict[str, Any] = {
            "id": os.urandom(8).hex(),
            "name": location.name,
            "path": str(location),
            "job_id": raylite.get_runtime_context().get_job_id(),
            "state": "running",
            "start_time_ms": int(time.time() * 1000),
            "workers": 0,
            "restarts": -1,
            "iteration": 0,
            "checkpoint": None,
            "metrics": {},
        }

    def tell(self, text: str, is_trouble: bool = True) -> None:
        self._events.append((int(time.time() * 1000), text[-_TEXT_CHARACTERS:]))
        self._is_changed = True
        if is_trouble or self._verbose:
            say(text)

    def started(self, places: list[Place], iteration: int, checkpoint: str | None) -> None:
        summary, nodes = self._summary, len({place.node_id for place in places})
        summary.update(workers=len(places), iteration=iteration, checkpoint=checkpoint)
        summary["restarts"] += 1
        self._ranks = [place._asdict() for place in places]
        self._points = [point for point in self._points if point[0] <= iteration]
        self.tell(
            f"Training with {len(places)} worker{'s' * (len(places) > 1)} on {nodes} "
            f"node{'s' * (nodes > 1)}, in {summary['path']}"
            f"{f', from {checkpoint}' if checkpoint else ''}.",
            is_trouble=False,
        )

    def plot(self, iteration: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Add a report to the curves, and return its numbers."""
        numbers = {k: v for k, v in flatten_dict(metrics).items() if isinstance(v, Real)}
        plotted = {k[:200]: _finite(v) for k, v in list(numbers.items())[:_PLOTTED_METRICS]}
        self._summary.update(iteration=iteration, metrics=plotted)
        if iteration % self._stride == 0:
            self._points.append((iteration, plotted))
        if len(self._points) > _PLOTTED_POINTS:
            self._stride *= 2
            self._points = [point for point in self._points if point[0] % self._stride == 0]
        return numbers

    def reported(self, iteration: int, metrics: dict[str, Any], checkpoint: str | None) -> None:
        numbers = self.plot(iteration, metrics)
        self._summary["checkpoint"] = checkpoint or self._summary["checkpoint"]
        shown = [f"{k}={brief(v)}" for k, v in list(numbers.items())[:_SHOWN_METRICS]]
        elapsed_s = time.monotonic() - self._began
        self._unprinted = f"Report {iteration}, after {elapsed_s:.0f} s: {' '.join(shown)}"
        self._is_changed = True
        self.refresh()

    def refresh(self, is_last: bool = False) -> None:
        now = time.monotonic()
        if self._unprinted and self._verbose and (is_last or now >= self._print_at):
            say(self._unprinted.rstrip(": "))
            self._unprinted, self._print_at = None, now + _PRINT_S * (self._verbose < 3)
        if is_last or (self._is_changed and now >= self._publish_at):
            self._is_changed, self._publish_at = False, now + _PUBLISH_S
            summary = {**self._summary, "elapsed_s": now - self._began}
            details = {"ranks": self._ranks, "points": self._points, "events": list(self._events)}
            parts: dict[str, bytes | None] = {"details": json.dumps(details).encode()}
            documents.publish("train", summary["id"], json.dumps(summary).encode(), parts)

    def finish(self, state: str, error: str | None) -> None:
        self._summary.update(state=state, error=error and error[-_TEXT_CHARACTERS:])
        self.refresh(is_last=True)


def _finite(value: Any) -> float | None:
    """A browser's JSON has neither NaN nor infinity."""
    with suppress(OverflowError):
        return float(value) if math.isfinite(value) else None
    return None
