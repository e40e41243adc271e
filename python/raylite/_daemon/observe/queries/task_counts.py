"""How many attempts of each name are in each state. The cost does not grow with their number."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from raylite._core.scheduler.history import OTHER_NAMES
from raylite._core.scheduler.records import TaskState
from raylite._daemon.observe.explanations import running_tasks
from raylite._daemon.observe.queries._shared import TASK_TYPES, task_name

if TYPE_CHECKING:
    from raylite._daemon.node import Node


def answer(node: Node) -> list[tuple[str, str, dict[str, int]]]:
    """Return the name, the type and the counts of each."""
    counts = {
        key: Counter(
            PENDING_ARGS_AVAIL=tally.count(TaskState.WAITING),
            PENDING_NODE_ASSIGNMENT=tally.count(TaskState.QUEUED),
            SUBMITTED_TO_WORKER=tally.count(TaskState.SENT) - tally.away_count,
            FINISHED=tally.finished_count,
            FAILED=tally.failed_count,
        )
        for key, tally in node.scheduler.tasks.history.tallies.items()
    }
    for worker in node.scheduler.local.workers:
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
