"""The largest of the objects that match a query, and what holds each on this node."""

from __future__ import annotations

import heapq
from itertools import count
from typing import TYPE_CHECKING, Any

from raylite._core.scheduler.records import Kind, Member, Worker
from raylite._core.scheduler.scheduler import CODE
from raylite._daemon.observe.queries import _shared
from raylite._daemon.observe.queries.tasks import state_of
from raylite._daemon.observe.shortages import describe_worker
from raylite._protocol.query import Query, Row

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Process, Record
    from raylite._daemon.node import Node

_LISTED_HOLDERS = 8


def answer(node: Node, query: tuple[Any, ...]) -> Any:
    return _shared.in_slices(node, _largest(node, Query._make(query)))


def is_users(record: Record) -> bool:
    """Definitions, actors and pickled code are records too."""
    maker = record.maker
    is_internal = maker is not None and (maker is CODE or maker[1] == Kind.CONSTRUCTOR)
    return not (is_internal or record.attachment is not None or record.data == b"")


def size_of(record: Record) -> int:
    if record.blob is not None:
        return record.blob.size
    return record.size if record.data is None else len(record.data)


def location_of(record: Record) -> str:
    if record.blob is not None:
        return "disk" if record.blob.block is None else "memory"
    if record.data is not None:
        return "inline"
    return "elsewhere" if record.is_ready or record.is_foreign else "pending"


def maker_of(record: Record) -> str:
    if record.maker is not None:
        return _shared.task_name(record.maker)
    return "(another node)" if record.is_foreign else "put"


def status_of(record: Record) -> str:
    if record.task is not None and not record.is_ready:
        return state_of(record.task) or "SUBMITTED_TO_WORKER"
    return "NIL" if record.maker is None else "FAILED" if record.is_error else "FINISHED"


def _largest(node: Node, query: Query) -> _shared.Steps:
    holders = _Holders(node)
    heap: list[tuple[int, int, Row]] = []
    order, seen = count(), set()
    budget = _shared.SEARCHED_ROWS
    for page in _shared.record_pages(node, query.required("object_id")):
        for record in page:
            if budget <= 0 and record.blob is None:
                continue
            size = size_of(record)
            if (len(heap) < query.limit or size > heap[0][0]) and is_users(record):
                budget -= 1
                row = _row(node, record) | holders.describe(record)
                if query.matches(row) and row["object_id"] not in seen:
                    seen.add(row["object_id"])
                    add = heapq.heappush if len(heap) < query.limit else heapq.heappushpop
                    add(heap, (size, next(order), row))
                yield
        yield
    return [row for _, _, row in heap]


def _row(node: Node, record: Record) -> Row:
    return {
        "object_id": record.hex(),
        "object_size": size_of(record),
        "task_status": status_of(record),
        "node_id": node.node_id,
        "ip": node.ip,
        "location": location_of(record),
        "made_by": maker_of(record),
    }


class _Holders:
    def __init__(self, node: Node) -> None:
        self._objects = node.scheduler.objects
        drivers, workers = node.drivers.processes(), node.scheduler.local.workers
        self._keepers = {job.keeper: key for key, job in node.agent.jobs.items() if job.driver}
        members = [each for each in node.agent.bus.members.values() if each.is_alive]
        self._processes: list[Process] = [*drivers, *workers, *members, *self._keepers]
        self._viewers: dict[bytes, list[Process]] = {}
        for process in (*drivers, *workers):
            for object_id in process.peer.pinned_ids() if process.peer else ():
                self._viewers.setdefault(object_id, []).append(process)

    def describe(self, record: Record) -> Row:
        refs = self._objects.holders(record, self._processes)
        views = self._viewers.get(record.binary(), [])
        names = [self._name(each) for each in refs]
        names += [f"{self._name(each)}, through an array" for each in views if each not in refs]
        others = record.ref_count - len(refs) - len(views) - (record.task is not None)
        if others > 0:
            names.append("a pending task or another object" + f" x {others}" * (others > 1))
        if record.task is not None:
            names.append("the task that makes it")
        if record.is_kept:
            names.append("its home node, as a copy")
        if len(names) > _LISTED_HOLDERS:
            names[_LISTED_HOLDERS:] = [f"{len(names) - _LISTED_HOLDERS} more"]
        pid = next((each.pid for each in (*refs, *views) if each.pid), None)
        if views:
            kind = "PINNED_IN_MEMORY"
        elif refs:
            kind = "LOCAL_REFERENCE"
        else:
            kind = "CAPTURED_IN_OBJECT" if others > 0 else "UNKNOWN_STATUS"
        return {"holders": names, "pid": pid, "reference_type": kind}

    def _name(self, process: Process) -> str:
        if isinstance(process, Member):
            return f"the {process}"
        if process in self._keepers:
            return f"job {self._keepers[process]}, since a ref was pickled outside raylite"
        what = describe_worker(process) if isinstance(process, Worker) else "driver"
        return f"pid {process.pid} ({what})"
