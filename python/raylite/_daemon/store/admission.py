"""Makes a client wait before it sends more, while the daemon cannot take more.

The intake sets a word in the client's channel, and the client then asks for room. It waits while:

- small values come faster than they leave the heap. The disk always catches up, or fails.
- its task's results come faster than their owner node takes them.
- it submits many tasks, the node has too many open, and memory is short. Those tasks may be waiting
  for a later one, so the limit rises for as long as they get no fewer.
"""

from __future__ import annotations

import time
from collections import deque
from functools import partial
from typing import NamedTuple

from raylite._base.memory import MemoryGauge
from raylite._core.node.intake import EXCESS_LIMIT, UNSENT_LIMIT_BYTES, Intake
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Process, Task
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.observe.reports import Reports
from raylite._protocol import requests
from raylite._protocol.requests import Later, Reply

_POLL_S = 0.002
_TASK_BYTES = 640  # About what an open task and its result take, in the daemon and in its caller.
_TASKS_SHARE = 1 / 32  # Of the node's memory.
_SHORT_SHARE = 1 / 5  # Memory is short once this much of it is in use.
_MEASURE_S = 0.05
_PATIENCE_S = 10.0
_REMEMBERED_REPORTS = 1000


class _Writer(NamedTuple):
    process: Process
    task: Task | None
    is_submitting: bool
    since: float
    reply: Reply[bytes | None]


class Admission:
    def __init__(
        self,
        loop: Loop,
        scheduler: Scheduler,
        intake: Intake,
        gauge: MemoryGauge,
        heap_bytes: int,
        reports: Reports,
    ) -> None:
        """`heap_bytes` is the most that the daemon's address space can spare for tasks."""
        self._loop = loop
        self._scheduler = scheduler
        self._packs = scheduler.objects.packs
        self._gauge = gauge
        self._reports = reports
        self._most_tasks = heap_bytes // _TASK_BYTES
        share_bytes = min(int(gauge.limit_bytes() * _TASKS_SHARE), heap_bytes)
        self._step = self._task_limit = intake.task_limit = share_bytes // _TASK_BYTES
        self._writers: list[_Writer] = []
        self._reported: deque[int] = deque(maxlen=_REMEMBERED_REPORTS)  # Numbers of processes.
        self._is_short, self._measured_at = False, 0.0
        self._fewest_open, self._progress_at = 0, 0.0

    def serve(self, dispatcher: Dispatcher[Process]) -> None:
        dispatcher.on(requests.AwaitRoom, self._await_room)

    def keep_house(self) -> None:
        self._packs.retry()
        if self._scheduler.tasks.open_count < self._step:
            self._task_limit = self._step

    def _await_room(self, process: Process, task_id: bytes | None) -> Later[bytes | None]:
        record = None if task_id is None else self._scheduler.objects.lookup(task_id)
        return partial(self._add, process, None if record is None else record.task)

    def _add(self, process: Process, task: Task | None, reply: Reply[bytes | None]) -> None:
        now = time.monotonic()
        is_submitting = process.peer.excess_count >= EXCESS_LIMIT and self._has_too_many_tasks(now)
        if is_submitting and task is not None:
            self._scheduler.lend_cpus(task, True)
        self._writers.append(_Writer(process, task, is_submitting, now, reply))
        if len(self._writers) == 1:
            self._fewest_open, self._progress_at = self._scheduler.tasks.open_count, now
            self._poll()

    def _poll(self) -> None:
        now, count = time.monotonic(), self._scheduler.tasks.open_count
        if count < self._fewest_open:  # Other tasks may come and go beside a stuck backlog.
            self._fewest_open, self._progress_at = count, now
        if now - self._progress_at > _PATIENCE_S and any(w.is_submitting for w in self._writers):
            self._task_limit, self._progress_at = max(self._task_limit, count) + self._step, now
        self._writers = [writer for writer in self._writers if not self._answer(writer, now)]
        if self._writers:
            self._loop.later(_POLL_S, self._poll)

    def _answer(self, writer: _Writer, now: float) -> bool:
        """Answer a writer that need wait no longer, and return whether it is done with."""
        process, task, peer = writer.process, writer.task, writer.process.peer
        if peer is None or not peer.is_open:
            return True
        if self._packs.must_writers_wait():
            if self._packs.failure is None:
                return False
        elif (cause := self._obstacle(writer, now)) is not None:
            if now - writer.since > _PATIENCE_S / 2:
                self._report(writer, cause)
            return False
        else:
            peer.let_write()
        if writer.is_submitting and task is not None and task.worker is process:
            self._scheduler.lend_cpus(task, False)
        writer.reply(self._packs.failure if self._packs.must_writers_wait() else None)
        return True

    def _obstacle(self, writer: _Writer, now: float) -> str | None:
        owner = writer.task and writer.task.owner_node
        if owner and owner.is_alive and owner.unacknowledged_bytes >= UNSENT_LIMIT_BYTES:
            return f"to send a result, since the {owner} is slow to take the earlier ones."
        if writer.is_submitting and self._has_too_many_tasks(now):
            return (
                f"in .remote(), since its node has {self._fewest_open:,} unfinished tasks and "
                "little memory for more. It goes on as they end, and slowly even if none does. "
                "Submit fewer at a time, with wait(), or give each task more to do."
            )
        return None

    def _has_too_many_tasks(self, now: float) -> bool:
        count = self._scheduler.tasks.open_count
        if count <= self._task_limit:
            return False
        if now - self._measured_at > _MEASURE_S:
            usage, self._measured_at = self._gauge.usage(_SHORT_SHARE), now
            self._is_short = usage.used_bytes > usage.limit_bytes * _SHORT_SHARE
        return self._is_short or count > self._most_tasks

    def _report(self, writer: _Writer, cause: str) -> None:
        if writer.process.number not in self._reported:
            self._reported.append(writer.process.number)
            name = "The driver" if writer.task is None else f"{writer.task.definition.name}()"
            self._reports.problem(
                writer.process.job,
                f"{name} (pid {writer.process.pid}) is waiting {cause}",
                "memory",
            )
