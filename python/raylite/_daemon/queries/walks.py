"""What the queries about tasks, actors and objects share: long walks, times and errors."""

from __future__ import annotations

import re
import time
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any, NamedTuple

from raylite._core.scheduler.records import Kind, Record
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.serialization.decoder import decode_plain

Steps = Generator[None, None, Any]

TASK_TYPES = {
    int(Kind.FUNCTION): "NORMAL_TASK",
    int(Kind.CONSTRUCTOR): "ACTOR_CREATION_TASK",
    int(Kind.METHOD): "ACTOR_TASK",
}
# The most waiting tasks, or small objects, that a search looks at. There may be millions, and a
# search may match none.
SEARCHED_ROWS = 50_000
PAGE_ROWS = 128
_CLOCK_STEP_NS = 1_000_000
_ERROR_TYPES = {
    "RayTaskError": "TASK_EXECUTION_EXCEPTION",
    "WorkerCrashedError": "WORKER_DIED",
    "TaskUnschedulableError": "TASK_UNSCHEDULABLE_ERROR",
    "ActorUnschedulableError": "ACTOR_UNSCHEDULABLE_ERROR",
    "RuntimeEnvSetupError": "RUNTIME_ENV_SETUP_FAILED",
}

_offset_ns = 0


class Attempt(NamedTuple):
    """A row of `raylite._core.scheduler.history`."""

    task: bytes
    parent: bytes | None
    actor: bytes | None
    label: tuple[str, int, str]
    number: int
    worker: int
    pid: int
    submitted_ns: int
    started_ns: int
    ended_ns: int
    has_failed: bool
    was_cancelled: bool


def record_pages(scheduler: Scheduler, only_id: str | None = None) -> Iterator[list[Record]]:
    if only_id is not None:
        is_id = re.fullmatch("[0-9a-f]{32}", only_id)
        record = scheduler.objects.lookup(bytes.fromhex(only_id)) if is_id else None
        yield [] if record is None else [record]
        return
    records = scheduler.objects.walk()
    while page := list(islice(records, PAGE_ROWS)):
        yield page


def attempt_pages(scheduler: Scheduler) -> Iterator[list[tuple[int, Attempt]]]:
    """Yield the recorded attempts with their positions, newest first."""
    history = scheduler.tasks.history
    position = history.count
    while rows := history.rows_before(position, PAGE_ROWS):
        yield [(position - age, Attempt._make(row)) for age, row in enumerate(rows, 1)]
        position -= len(rows)
    older = [(at, Attempt._make(row)) for at, (row, _) in history.failures.items() if at < position]
    while older:
        yield older[: -PAGE_ROWS - 1 : -1]
        del older[-PAGE_ROWS:]


def clock_offset_ns() -> int:
    """Return the offset that turns the monotonic times of the history into the time of day.

    The offset changes only when the clock is set, so that two answers give an event the same time.
    """
    global _offset_ns
    readings = sorted(time.time_ns() - time.monotonic_ns() for _ in range(3))
    if abs(readings[1] - _offset_ns) > _CLOCK_STEP_NS:
        _offset_ns = readings[1]
    return _offset_ns


def task_name(label: tuple[str, int] | tuple[str, int, str]) -> str:
    return f"{label[0]}.__init__" if label[1] == Kind.CONSTRUCTOR else label[0]


def read_error(error: bytes) -> tuple[str, str]:
    """Return Ray's word for the kind of error, and its message."""
    kind, fields = decode_plain(error)
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind.removesuffix("Error")).upper()
    return _ERROR_TYPES.get(kind, words), fields["message"]
