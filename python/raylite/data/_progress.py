"""Counts what each stage of a run has done, and shows it in bars, the dashboard and `stats()`."""

from __future__ import annotations

import json
import secrets
import sys
import time
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

import raylite
from raylite._base.ipython import current_kernel
from raylite.data._task import Report
from raylite.util import documents

REFRESH_S = 0.25
_QUIET_S = 0.5  # A run that ends sooner shows nothing.
_ERROR_CHARACTERS = 4000
_WITH_TOTAL = "{percentage:3.0f}%|{bar:10}| {elapsed}, {n}/{total} tasks, {desc}"
_WITHOUT_TOTAL = "    |          | {elapsed}, {n} tasks, {desc}"


@dataclass
class StageStats:
    name: str
    tasks_total: int | None = None
    tasks_done: int = 0
    tasks_running: int = 0
    actors: int = 0
    blocks: int = 0
    rows: int = 0
    bytes: int = 0
    busy_s: float = 0.0

    def add(self, report: Report) -> None:
        self.blocks += 1
        self.rows += report.rows
        self.bytes += report.size
        self.busy_s += report.busy_s

    def __str__(self) -> str:
        actors = f" on {self.actors} actor{'s' * (self.actors > 1)}" if self.actors else ""
        return (
            f"{self.name}: {self.tasks_done:,} tasks{actors} took {self.busy_s:.2f} s, and made "
            f"{self.rows:,} rows, {self.bytes / 1e6:,.1f} MB, in {self.blocks:,} blocks"
        )


class Progress:
    def __init__(self, name: str, wants_bars: bool) -> None:
        self.stages: list[StageStats] = []
        self._name, self._wants_bars = name, wants_bars
        self._id = secrets.token_hex(8)
        self._start_time_ms = int(time.time() * 1000)
        self._began = time.monotonic()
        self._ended: float | None = None
        self._due = self._began + _QUIET_S
        self._is_published = self._is_drawn = False
        self._bars: list[Any] = []

    def add(self, name: str, task_count: int | None = None) -> StageStats:
        self.stages.append(StageStats(name, task_count))
        return self.stages[-1]

    def refresh(self, draws: bool) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + REFRESH_S
            self._publish("running", None)
            if draws:
                self._draw()

    def clear(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            for bar in self._bars:
                bar.clear()

    def finish(self, error: BaseException | None) -> None:
        self._ended = time.monotonic()
        is_failure = isinstance(error, Exception)
        if self._is_published and raylite.is_initialized():
            state = "failed" if is_failure else "stopped" if error else "finished"
            self._publish(state, str(error)[-_ERROR_CHARACTERS:] if is_failure else None)
        if self._bars:
            self._draw(is_finished=error is None)
        while self._bars:
            self._bars.pop(0).close()

    def __str__(self) -> str:
        return "\n".join([*map(str, self._begun), f"In all: {self._elapsed_s:.2f} s"])

    @property
    def _begun(self) -> list[StageStats]:
        return [s for s in self.stages if s.tasks_running or s.tasks_done or s.actors]

    @property
    def _elapsed_s(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def _draw(self, is_finished: bool = False) -> None:
        # A notebook cannot move the cursor up, so it gets one bar, for the latest stage.
        shown = self._begun[-1:] if current_kernel() else self._begun * sys.stderr.isatty()
        if not (shown and self._wants_bars and find_spec("tqdm")):
            return
        from tqdm import tqdm

        self._is_drawn = True
        self._bars += [tqdm(bar_format="{desc}") for _ in shown[len(self._bars) :]]
        for bar, stage in zip(self._bars, shown, strict=False):
            bar.desc, bar.n = f"{stage.rows:,} rows, {stage.name}", stage.tasks_done
            bar.total = stage.tasks_done if is_finished else stage.tasks_total
            bar.bar_format = _WITH_TOTAL if bar.total else _WITHOUT_TOTAL
            bar.refresh()

    def _publish(self, state: str, error: str | None) -> None:
        if not self.stages:
            return
        self._is_published = True
        summary = {
            "id": self._id,
            "name": self._name,
            "job_id": raylite.get_runtime_context().get_job_id(),
            "state": state,
            "error": error,
            "start_time_ms": self._start_time_ms,
            "elapsed_s": self._elapsed_s,
            "stages": list(map(asdict, self.stages)),
        }
        documents.publish("data", self._id, json.dumps(summary).encode())
