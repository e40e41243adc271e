"""Reports the errors of tasks whose refs were dropped unread, without a flood.

A job is shown the first error of each kind in full, up to a few in each period. The others are
counted, and the counts follow when the period or the job ends.
"""

from __future__ import annotations

from collections import Counter, deque
from functools import partial
from typing import Any

from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Kind
from raylite._core.serialization.decoder import decode_plain
from raylite._daemon.member.jobs import Jobs
from raylite._daemon.observe.reports import Reports

_PERIOD_S = 10.0
_SHOWN_IN_A_PERIOD = 5
_REMEMBERED_KINDS = 100
_COUNTED_NAMES = 10
_MEANT = {"TaskCancelledError", "TaskPlacementGroupRemoved", "ActorPlacementGroupRemoved"}


class _Period:
    def __init__(self) -> None:
        self.shown_count = 0
        self.counts: Counter[str] = Counter()


class UnreadErrors:
    def __init__(self, loop: Loop, jobs: Jobs, reports: Reports) -> None:
        self._loop = loop
        self._jobs = jobs
        self._reports = reports
        self._periods: dict[str, _Period] = {}  # By job.
        self._shown: deque[tuple[Any, ...]] = deque(maxlen=_REMEMBERED_KINDS)

    def report(self, label: tuple[str, int, str], error: bytes) -> None:
        name, task_kind, job_id = label
        job = self._jobs.running.get(job_id)
        if job is None or job.settings.get("ignores_unhandled_errors"):
            return
        kind, fields = decode_plain(error)
        if kind in _MEANT or fields.get("was_cancelled"):
            return
        if kind == "ActorDiedError" and not fields.get("has_failed"):
            return
        if job_id not in self._periods:
            self._periods[job_id] = _Period()
            self._loop.later(_PERIOD_S, partial(self.end_period, job_id))
        period, topic = self._periods[job_id], (job_id, name, fields.get("class_name", kind))
        if topic in self._shown or period.shown_count == _SHOWN_IN_A_PERIOD:
            is_listed = f"{name}()" in period.counts or len(period.counts) < _COUNTED_NAMES
            period.counts[f"{name}()" if is_listed else "others"] += 1
            return
        self._shown.append(topic)
        period.shown_count += 1
        if task_kind == Kind.CONSTRUCTOR:
            heading = "An actor could not be created"
        else:
            heading = "Unhandled error, since its ref was dropped unread"
        self._reports.tell_job(job, f"{heading}: {fields['message']}")

    def end_period(self, job_id: str) -> None:
        period, job = self._periods.pop(job_id, None), self._jobs.running.get(job_id)
        if period is not None and period.counts and job is not None:
            counts = ", ".join(f"{count} in {name}" for name, count in period.counts.most_common())
            self._reports.tell_job(
                job,
                f"More unhandled errors: {counts}. get() a ref to handle its error, or set "
                "RAYLITE_IGNORE_UNHANDLED_ERRORS=1 to hear of none.",
            )
