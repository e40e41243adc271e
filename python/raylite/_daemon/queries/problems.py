"""What is wrong on this node now, and what has gone wrong lately."""

from __future__ import annotations

import time
from collections import Counter

from raylite._base.memory import cpu_seconds, format_bytes
from raylite._core.cluster.cluster import Cluster
from raylite._core.node.loop import Loop
from raylite._core.scheduler.history import row_of
from raylite._core.scheduler.records import Member, Task, Worker
from raylite._core.store.store import Store
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.head.journal import Journal
from raylite._daemon.observe.event_history import EventHistory
from raylite._daemon.observe.explanations import describe_wait
from raylite._daemon.queries import walks
from raylite._daemon.queries.walks import Attempt
from raylite._daemon.workers.memory_monitor import MemoryMonitor
from raylite._protocol import queries
from raylite._protocol.query import Row
from raylite._protocol.requests import Later, Reply

_HOLDING_UP_S = 5.0
_ALONE_S = 60.0
_SAMPLE_S = 0.2
_SUSPECTS = 20
_FAILING_NAMES = 20
_NEAR_THRESHOLD = 0.95


class Problems:
    def __init__(
        self,
        loop: Loop,
        cluster: Cluster,
        history: EventHistory,
        store: Store,
        memory: MemoryMonitor,
        journal: Journal | None,
    ) -> None:
        self._loop = loop
        self._cluster = cluster
        self._history = history
        self._store = store
        self._memory = memory
        self._journal = journal

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(queries.ListProblems, self._list)

    def _list(self, _: Member) -> list[Row] | Later[list[Row]]:
        history = self._history
        rows = [row for row, _ in history.stalls.values()]
        rows += [*self._pressure(), *history.problems, *self._failures()]
        if self._journal is not None and self._journal.outage is not None:
            rows.append(history.problem("stall", None, self._journal.outage, True))
        suspects = [
            pair for each in self._cluster.scheduler.local.workers if (pair := _suspect(each))
        ]
        if not suspects:
            return rows
        before = [(worker, task, cpu_seconds(worker.pid)) for worker, task in suspects[:_SUSPECTS]]

        def finish(reply: Reply[list[Row]]) -> None:
            for worker, task, cpu_s in before:
                if worker.sent.first() is task and cpu_seconds(worker.pid) == cpu_s:
                    rows.append(self._idle(worker, task))
            reply(rows)

        return lambda reply: self._loop.later(_SAMPLE_S, lambda: finish(reply))

    def _idle(self, worker: Worker, task: Task) -> Row:
        count, running_s = _count_behind(worker), _running_s(task)
        behind = f", and {count} {'call waits' if count == 1 else 'calls wait'} behind it"
        text = (
            f"{describe_wait(self._cluster, task)} It began {running_s:.0f} s ago and is using "
            f"no CPU{behind if count else ''}. `raylite stack` shows where it is."
        )
        row = self._history.problem("stall", worker.job, text, True)
        place = self._history.process_row(worker)
        row["time_ms"] -= running_s * 1000
        return row | {
            "task_id": task.result.hex(),
            **{k: place[k] for k in ("actor_id", "worker_id")},
        }

    def _pressure(self) -> list[Row]:
        texts = []
        usage = self._memory.gauge.usage()
        if usage.used_bytes > usage.limit_bytes * self._memory.threshold * _NEAR_THRESHOLD:
            texts.append(
                f"Memory is short on the {self._cluster.bus.me}: {usage.source} is using "
                f"{format_bytes(usage.used_bytes)} of its {format_bytes(usage.limit_bytes)}.\n"
                + self._memory.largest_users(usage)
            )
        if self._store.disk_bytes:
            texts.append(
                f"The object store of the {self._cluster.bus.me} has spilled "
                f"{format_bytes(self._store.disk_bytes)} to disk, which is slower. `raylite "
                "memory` shows what holds the objects. Delete refs, or raise object_store_memory."
            )
        return [self._history.problem("memory", None, text, True) for text in texts]

    def _failures(self) -> list[Row]:
        """Return a row for each name of task that has failed lately, with its latest error."""
        latest: dict[tuple[str, int, str], tuple[Attempt, bytes]] = {}
        counts: Counter[tuple[str, int, str]] = Counter()
        for row, error in reversed(self._cluster.scheduler.tasks.history.failures.values()):
            attempt = Attempt._make(row)
            if not attempt.was_cancelled:
                latest.setdefault(attempt.label, (attempt, error))
                counts[attempt.label] += 1
        rows = []
        for label, (attempt, error) in list(latest.items())[:_FAILING_NAMES]:
            kind, message = walks.read_error(error)
            if counts[label] > 1 or kind != "TASK_EXECUTION_EXCEPTION":
                times = (
                    f" {counts[label]} times lately. The last error" if counts[label] > 1 else ""
                )
                message = f"{walks.task_name(label)}() has failed{times}:\n{message}"
            details = {
                "time_ms": (attempt.ended_ns + walks.clock_offset_ns()) // 1000 / 1000,
                "job_id": label[2],
                "task_id": attempt.task.hex(),
                "actor_id": attempt.actor and attempt.actor.hex(),
                "worker_id": self._history.worker_id(attempt.worker) if attempt.worker else None,
            }
            if kind != "TASK_CANCELLED":
                rows.append(self._history.problem("failure", None, message) | details)
        return rows


def _suspect(worker: Worker) -> tuple[Worker, Task] | None:
    """Find a call that has run for long, and waits for nothing that raylite knows of."""
    task, actor = worker.sent.first(), worker.actor
    if task is None or not worker.has_started or task.awaited or task.stream:
        return None
    if actor is not None and actor.concurrency > 1:  # Such calls often wait by design.
        return None
    limit_s = _HOLDING_UP_S if _count_behind(worker) else _ALONE_S
    return (worker, task) if _running_s(task) >= limit_s else None


def _count_behind(worker: Worker) -> int:
    return 0 if worker.actor is None else worker.sent.count - 1 + worker.actor.ready.count


def _running_s(task: Task) -> float:
    return (time.monotonic_ns() - Attempt._make(row_of(task)).started_ns) / 1e9
