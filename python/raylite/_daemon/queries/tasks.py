"""Searches and counts the attempts of tasks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.history import OTHER_NAMES, row_of
from raylite._core.scheduler.records import Task, TaskState
from raylite._core.scheduler.scheduler import Scheduler
from raylite._daemon.observe.event_history import EventHistory
from raylite._daemon.observe.explanations import describe_wait, is_running, running_tasks
from raylite._daemon.queries import walks
from raylite._daemon.queries.walks import TASK_TYPES, Attempt, Steps, task_name
from raylite._protocol.query import Query, Row

_OWN_COLUMNS = "task_id", "parent_task_id", "creation_time_ms", "start_time_ms", "end_time_ms"
_WAITING_STATES = {
    TaskState.WAITING: "PENDING_ARGS_AVAIL",
    TaskState.QUEUED: "PENDING_NODE_ASSIGNMENT",
    TaskState.SENT: "SUBMITTED_TO_WORKER",
}


def search(cluster: Cluster, history: EventHistory, query: tuple[Any, ...]) -> Steps:
    return _Search(cluster, history, Query._make(query)).run()


def count_states(scheduler: Scheduler) -> list[tuple[str, str, dict[str, int]]]:
    """Count the tasks of each name by state. The cost does not grow with the number of tasks."""
    counts = {
        key: Counter(
            PENDING_ARGS_AVAIL=task_counts.count(TaskState.WAITING),
            PENDING_NODE_ASSIGNMENT=task_counts.count(TaskState.QUEUED),
            SUBMITTED_TO_WORKER=task_counts.count(TaskState.SENT) - task_counts.away_count,
            FINISHED=task_counts.finished_count,
            FAILED=task_counts.failed_count,
        )
        for key, task_counts in scheduler.tasks.history.counts_by_name.items()
    }
    for worker in scheduler.local.workers:
        for task in running_tasks(worker) if worker.has_started else ():
            name, kind, _ = task.definition.label
            states = counts[(name, kind) if (name, kind) in counts else (OTHER_NAMES, kind)]
            states["SUBMITTED_TO_WORKER"] -= 1
            states["RUNNING" if task.awaited is None else "RUNNING_IN_RAY_GET"] += 1
    return [
        (task_name(key), TASK_TYPES[key[1]], dict(+states))
        for key, states in counts.items()
        if +states
    ]


def state_of(task: Task) -> str | None:
    """Return Ray's word for an open task's state, or None if the task was sent to another node."""
    if task.executing_node is not None:
        return None
    if task.worker is not None and task.worker.has_started and is_running(task):
        return "RUNNING" if task.awaited is None else "RUNNING_IN_RAY_GET"
    return _WAITING_STATES.get(task.state)


class _Search:
    def __init__(self, cluster: Cluster, history: EventHistory, query: Query) -> None:
        self._cluster = cluster
        self._scheduler = cluster.scheduler
        self._history = history
        self._query = query
        self._offset_ns = walks.clock_offset_ns()
        self._rows: dict[tuple[bytes, int, int], Row] = {}
        self._only_id = query.required("task_id")
        self._shared_part = query._replace(
            filters=[each for each in query.filters if each[0] not in _OWN_COLUMNS]
        )
        self._verdicts: dict[tuple[Any, ...], bool] = {}  # By actor, label, attempt and worker.

    def run(self) -> Steps:
        for _ in self._steps():
            if len(self._rows) >= self._query.limit:
                break
            yield
        return list(self._rows.values())[: self._query.limit]

    def _steps(self) -> Iterator[None]:
        scheduler, allows = self._scheduler, self._query.allows
        for worker in list(scheduler.local.workers):
            for task in running_tasks(worker):
                self._add_open(task)
            yield
        if scheduler.tasks.open_count and allows("state", *_WAITING_STATES.values()):
            yield from self._waiting()
        outcomes = {False: allows("state", "FINISHED"), True: allows("state", "FAILED")}
        for attempts in walks.attempt_pages(scheduler) if any(outcomes.values()) else ():
            for position, attempt in attempts:
                if outcomes[attempt.has_failed] and self._may_match(attempt):
                    self._add_ended(position, attempt)
            yield

    def _may_match(self, attempt: Attempt) -> bool:
        """Rule out most successes without making their rows, which differ little but in ids."""
        task_id, search = attempt.task.hex(), self._query.search
        if self._only_id not in (None, task_id):
            return False
        if attempt.has_failed or (
            search and search in f"{task_id} {(attempt.parent or b'').hex()}"
        ):
            return True
        kind = attempt[2:7]
        if kind not in self._verdicts:
            self._verdicts[kind] = self._shared_part.matches(
                self._row(attempt, "FINISHED") | dict.fromkeys(_OWN_COLUMNS)
            )
        return self._verdicts[kind]

    def _waiting(self) -> Iterator[None]:
        budget = walks.SEARCHED_ROWS
        is_wanted = cache(lambda label: self._query.allows("name", walks.task_name(label)))
        for page in walks.record_pages(self._scheduler, self._only_id):
            for record in page:
                task = record.task
                if task is not None and task.result is record and is_wanted(task.definition.label):
                    self._add_open(task)
                    budget -= 1
                    yield
            if budget <= 0:
                break
            yield

    def _add_open(self, task: Task) -> None:
        if self._only_id not in (None, task.result.hex()) or (state := state_of(task)) is None:
            return
        attempt = Attempt._make(row_of(task))
        if not state.startswith("RUNNING"):
            attempt = attempt._replace(started_ns=0)
        row = self._row(attempt, state)
        if self._query.matches(row):
            if self._query.detail:
                row["waiting_for"] = describe_wait(self._cluster, task)
            self._rows[attempt.task, attempt.number, 0] = row

    def _add_ended(self, position: int, attempt: Attempt) -> None:
        row = self._row(attempt, "FAILED" if attempt.has_failed else "FINISHED")
        failure = self._scheduler.tasks.history.failures.get(position)
        if failure is not None:
            row["error_type"], row["error_message"] = walks.read_error(failure[1])
            if attempt.was_cancelled and row["error_type"] != "TASK_TIMEOUT":
                row["error_type"] = "TASK_CANCELLED"
        elif attempt.has_failed:
            row["error_message"] = "Later failures have displaced its error, or its job is deleted."
        if self._query.matches(row):
            if not self._query.detail:
                row["error_message"] = None
            # The attempt may have been listed as open, and have ended since.
            self._rows.pop((attempt.task, attempt.number, 0), None)
            self._rows[attempt.task, attempt.number, position + 1] = row

    def _row(self, attempt: Attempt, state: str) -> Row:
        name, node_id = walks.task_name(attempt.label), self._cluster.bus.me.facts["node_id"]
        return {
            "task_id": attempt.task.hex(),
            "attempt_number": attempt.number,
            "name": name,
            "state": state,
            "job_id": attempt.label[2],
            "actor_id": attempt.actor and attempt.actor.hex(),
            "type": walks.TASK_TYPES[attempt.label[1]],
            "func_or_class_name": name,
            "parent_task_id": attempt.parent and attempt.parent.hex(),
            "node_id": node_id if attempt.worker else None,
            "worker_id": self._history.worker_id(attempt.worker) if attempt.worker else None,
            "worker_pid": attempt.pid or None,
            "error_type": None,
            "creation_time_ms": self._ms(attempt.submitted_ns),
            "start_time_ms": self._ms(attempt.started_ns),
            "end_time_ms": self._ms(attempt.ended_ns),
            "error_message": None,
            "waiting_for": None,
        }

    def _ms(self, time_ns: int) -> float | None:
        return (time_ns + self._offset_ns) // 1000 / 1000 if time_ns else None
