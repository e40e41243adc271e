"""What the topics about tasks, actors and objects share: long walks, times and errors."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from raylite._core.scheduler.records import Kind
from raylite._core.serialization.decoder import decode_plain

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Record
    from raylite._daemon.node import Node

Steps = Generator[None, None, Any]

TASK_TYPES = {
    int(Kind.FUNCTION): "NORMAL_TASK",
    int(Kind.CONSTRUCTOR): "ACTOR_CREATION_TASK",
    int(Kind.METHOD): "ACTOR_TASK",
}
# Of waiting tasks, and of small objects. There may be millions, and a search may match none.
SEARCHED_ROWS = 50_000
PAGE_ROWS = 128
_SLICE_S = 0.001
_PAGE_SLOTS = 512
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


def in_slices(node: Node, steps: Steps) -> Callable[[Callable[..., None]], None]:
    """Answer with what `steps` returns. Wherever it yields, the scheduler may take a turn."""

    def advance(reply: Callable[..., None]) -> None:
        deadline = time.monotonic() + _SLICE_S
        try:
            while time.monotonic() < deadline:
                next(steps)
        except StopIteration as end:
            reply(end.value)
        except Exception as error:
            node.output.log(traceback.format_exc())
            reply(None, f"could not answer: {error!r}. Its daemon's log has more.")
        else:
            node.loop.later(_SLICE_S, lambda: advance(reply))

    return advance


def record_pages(node: Node, only_id: str | None = None) -> Iterator[list[Record]]:
    if only_id is not None:
        is_id = re.fullmatch("[0-9a-f]{32}", only_id)
        record = node.scheduler.objects.lookup(bytes.fromhex(only_id)) if is_id else None
        yield [] if record is None else [record]
        return
    slot = 0
    while (page := node.scheduler.objects.page(slot, _PAGE_SLOTS)) is not None:
        yield page
        slot += _PAGE_SLOTS


def attempt_pages(node: Node) -> Iterator[list[tuple[int, Attempt]]]:
    """Yield the recorded attempts with their positions, newest first."""
    history = node.scheduler.tasks.history
    position = history.count
    while rows := history.rows_before(position, PAGE_ROWS):
        yield [(position - age, Attempt._make(row)) for age, row in enumerate(rows, 1)]
        position -= len(rows)
    older = [(at, Attempt._make(row)) for at, (row, _) in history.failures.items() if at < position]
    while older:
        yield older[: -PAGE_ROWS - 1 : -1]
        del older[-PAGE_ROWS:]


def clock_offset_ns() -> int:
    """Return what turns the monotonic times of the history into the time of day.

    It changes only when the clock is set, so that two answers give an event the same time.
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
