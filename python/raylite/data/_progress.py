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
        self._is_shown = False
        self._bars: list[Any] = []

    def add(self, name: str, task_count: int | None = None) -> StageStats:
        self.stages.append(StageStats(name, task_count))
        return self.stages[-1]

    def refresh(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + REFRESH_S
            self._show("running", None)

    def finish(self, error: BaseException | None) -> None:
        self._ended = time.monotonic()
        is_failure = isinstance(error, Exception)
        if self._is_shown and raylite.is_initialized():
            state = "failed" if is_failure else "stopped" if error else "finished"
            self._show(state, str(error)[-_ERROR_CHARACTERS:] if is_failure else None)
        for bar in self._bars:
            bar.close()
        self._bars.clear()

    def __str__(self) -> str:
        return "\n".join([*map(str, self.stages), f"In all: {self._elapsed_s:.2f} s"])

    @property
    def _elapsed_s(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def _show(self, state: str, error: str | None) -> None:
        if not self.stages:
            return
        if not self._is_shown and self._wants_bars:
            self._open_bars()
        self._is_shown = True
        if len(self._bars) == 1:  # It shows the last stage that has begun.
            shown = [stage for stage in self.stages if stage.tasks_running or stage.tasks_done][-1:]
        else:
            shown = self.stages
        for bar, stage in zip(self._bars, shown, strict=False):
            bar.desc, bar.n = stage.name, stage.tasks_done
            bar.total = stage.tasks_done if state == "finished" else stage.tasks_total
            bar.set_postfix_str(f"{stage.rows:,} rows, {stage.tasks_running} running")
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

    def _open_bars(self) -> None:
        # A notebook cannot move the cursor up, so it gets one bar.
        count = 1 if current_kernel() else len(self.stages) if sys.stderr.isatty() else 0
        if count and find_spec("tqdm"):
            from tqdm import tqdm

            self._bars = [tqdm(desc=stage.name, unit=" tasks") for stage in self.stages[:count]]
