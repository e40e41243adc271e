"""What has run on this node and when, with users' spans."""

from __future__ import annotations

import time
from itertools import islice
from typing import Any

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.history import row_of
from raylite._daemon.observe.event_history import EventHistory
from raylite._daemon.observe.explanations import running_tasks
from raylite._daemon.queries import walks
from raylite._daemon.queries.walks import Attempt


def collect(cluster: Cluster, history: EventHistory, limit: int) -> walks.Steps:
    """Return the node's name, its clock's offset from the time of day, attempts and spans."""
    now_ns = time.monotonic_ns()
    running = [
        _brief(Attempt._make(row_of(task))._replace(ended_ns=now_ns), "RUNNING")
        for worker in cluster.scheduler.local.workers
        for task in running_tasks(worker)
        if worker.has_started
    ]
    spans = list(islice(reversed(history.spans), limit))
    ended: list[tuple[Any, ...]] = []
    for page in walks.attempt_pages(cluster.scheduler):
        ended += [_brief(a, "FAILED" if a.has_failed else "FINISHED") for _, a in page if a.worker]
        if len(ended) >= limit:
            break
        yield
    return cluster.bus.me.facts["name"], walks.clock_offset_ns(), running + ended[:limit], spans


def _brief(attempt: Attempt, state: str) -> tuple[Any, ...]:
    actor_class = attempt.actor and attempt.label[0].partition(".")[0]
    times = attempt.submitted_ns, attempt.started_ns, attempt.ended_ns
    name = walks.task_name(attempt.label)
    return name, attempt.worker, attempt.pid, actor_class, attempt.task, state, *times
