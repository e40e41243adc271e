"""What is wrong on this node now, and what has gone wrong lately."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raylite._base.memory import cpu_seconds, format_bytes
from raylite._core.scheduler.history import row_of
from raylite._daemon.observe.explanations import describe_wait
from raylite._daemon.observe.queries import _shared
from raylite._daemon.observe.queries._shared import Attempt

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Task, Worker
    from raylite._daemon.node import Node
    from raylite._protocol.query import Row

_HOLDING_UP_S = 5.0
_ALONE_S = 60.0
_SAMPLE_S = 0.2
_SUSPECTS = 20
_FAILING_NAMES = 20
_NEAR_THRESHOLD = 0.95


def answer(node: Node) -> Any:
    history = node.history
    rows = [row for row, _ in history.stalls.values()]
    rows += [*_pressure(node), *history.problems, *_failures(node)]
    if node.head is not None and node.head.journal.outage is not None:
        rows.append(history.problem("stall", None, node.head.journal.outage, True))
    suspects = [pair for each in node.scheduler.local.workers if (pair := _suspect(each))]
    if not suspects:
        return rows
    before = [(worker, task, cpu_seconds(worker.pid)) for worker, task in suspects[:_SUSPECTS]]

    def finish(reply: Callable[[Any], None]) -> None:
        for worker, task, cpu_s in before:
            if worker.sent.first() is task and cpu_seconds(worker.pid) == cpu_s:
                rows.append(_idle(node, worker, task))
        reply(rows)

    return lambda reply: node.loop.later(_SAMPLE_S, lambda: finish(reply))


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


def _idle(node: Node, worker: Worker, task: Task) -> Row:
    count, running_s = _count_behind(worker), _running_s(task)
    behind = f", and {count} {'call waits' if count == 1 else 'calls wait'} behind it"
    text = (
        f"{describe_wait(node.agent, task)} It began {running_s:.0f} s ago and is using no "
        f"CPU{behind if count else ''}. `raylite stack` shows where it is."
    )
    row = node.history.problem("stall", worker.job, text, True)
    place = node.history.process_row(worker)
    row["time_ms"] -= running_s * 1000
    return row | {"task_id": task.result.hex(), **{k: place[k] for k in ("actor_id", "worker_id")}}


def _pressure(node: Node) -> list[Row]:
    texts = []
    usage = node.memory.gauge.usage()
    if usage.used_bytes > usage.limit_bytes * node.config["memory_threshold"] * _NEAR_THRESHOLD:
        texts.append(
            f"Memory is short on the {node.agent.me}: {usage.source} is using "
            f"{format_bytes(usage.used_bytes)} of its {format_bytes(usage.limit_bytes)}.\n"
            + node.memory.largest_users(usage)
        )
    if node.store.disk_bytes:
        texts.append(
            f"The object store of the {node.agent.me} has spilled "
            f"{format_bytes(node.store.disk_bytes)} to disk, which is slower. `raylite memory` "
            "shows what holds the objects. Delete refs, or raise object_store_memory."
        )
    return [node.history.problem("memory", None, text, True) for text in texts]


def _failures(node: Node) -> list[Row]:
    """Return a row for each name of task that has failed lately, with its latest error."""
    latest: dict[tuple[str, int, str], tuple[Attempt, bytes]] = {}
    counts: Counter[tuple[str, int, str]] = Counter()
    for row, error in reversed(node.scheduler.tasks.history.failures.values()):
        attempt = Attempt._make(row)
        if not attempt.was_cancelled:
            latest.setdefault(attempt.label, (attempt, error))
            counts[attempt.label] += 1
    rows = []
    for label, (attempt, error) in list(latest.items())[:_FAILING_NAMES]:
        kind, message = _shared.read_error(error)
        if counts[label] > 1 or kind != "TASK_EXECUTION_EXCEPTION":
            times = f" {counts[label]} times lately. The last error" if counts[label] > 1 else ""
            message = f"{_shared.task_name(label)}() has failed{times}:\n{message}"
        details = {
            "time_ms": (attempt.ended_ns + _shared.clock_offset_ns()) // 1000 / 1000,
            "job_id": label[2],
            "task_id": attempt.task.hex(),
            "actor_id": attempt.actor and attempt.actor.hex(),
            "worker_id": node.history.worker_id(attempt.worker) if attempt.worker else None,
        }
        if kind != "TASK_CANCELLED":
            rows.append(node.history.problem("failure", None, message) | details)
    return rows
