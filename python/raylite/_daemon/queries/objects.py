"""The largest of the objects that match a query, and what references each on this node."""

from __future__ import annotations

import heapq
from itertools import count
from typing import Any

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Kind, Member, Process, Record, Worker
from raylite._core.scheduler.scheduler import CODE, Scheduler
from raylite._daemon.member.jobs import Jobs
from raylite._daemon.observe.shortages import describe_worker
from raylite._daemon.queries import walks
from raylite._daemon.queries.tasks import state_of
from raylite._protocol.query import Query, Row
from raylite._protocol.specs import NodeFacts

_LISTED_HOLDERS = 8


def add_up(scheduler: Scheduler) -> walks.Steps:
    totals: dict[tuple[str, str], list[int]] = {}
    for page in walks.record_pages(scheduler):
        for record in page:
            if is_users(record) and location_of(record) != "elsewhere":
                total = totals.setdefault((producer_of(record), status_of(record)), [0, 0])
                total[0] += 1
                total[1] += record.value_bytes
        yield
    return totals


def is_users(record: Record) -> bool:
    """Whether a record is a user's object, and not a definition, an actor or pickled code."""
    producer = record.producer_label
    is_internal = producer is not None and (producer is CODE or producer[1] == Kind.CONSTRUCTOR)
    return not (is_internal or record.attachment is not None or record.data == b"")


def location_of(record: Record) -> str:
    if record.stored is not None:
        return "disk" if record.stored.block is None else "memory"
    if record.data is not None:
        return "inline"
    return "elsewhere" if record.is_ready or record.is_foreign else "pending"


def producer_of(record: Record) -> str:
    if record.producer_label is not None:
        return walks.task_name(record.producer_label)
    return "(another node)" if record.is_foreign else "put"


def status_of(record: Record) -> str:
    if record.task is not None and not record.is_ready:
        return state_of(record.task) or "SUBMITTED_TO_WORKER"
    return "NIL" if record.producer_label is None else "FAILED" if record.is_error else "FINISHED"


def largest(cluster: Cluster, jobs: Jobs, fields: tuple[Any, ...]) -> walks.Steps:
    query, holders = Query._make(fields), _Holders(cluster, jobs)
    heap: list[tuple[int, int, Row]] = []
    order, seen = count(), set()
    budget = walks.SEARCHED_ROWS
    for page in walks.record_pages(cluster.scheduler, query.required("object_id")):
        for record in page:
            if budget <= 0 and record.blob is None:
                continue
            size = record.value_bytes
            if (len(heap) < query.limit or size > heap[0][0]) and is_users(record):
                budget -= 1
                row = _row(cluster.bus.me.facts, record) | holders.describe(record)
                if query.matches(row) and row["object_id"] not in seen:
                    seen.add(row["object_id"])
                    add = heapq.heappush if len(heap) < query.limit else heapq.heappushpop
                    add(heap, (size, next(order), row))
                yield
        yield
    return [row for _, _, row in heap]


def _row(node: NodeFacts, record: Record) -> Row:
    return {
        "object_id": record.hex(),
        "object_size": record.value_bytes,
        "task_status": status_of(record),
        "node_id": node["node_id"],
        "ip": node["ip"],
        "location": location_of(record),
        "made_by": producer_of(record),
    }


class _Holders:
    def __init__(self, cluster: Cluster, jobs: Jobs) -> None:
        self._objects = cluster.scheduler.objects
        drivers, workers = jobs.drivers, cluster.scheduler.local.workers
        self._job_ids = {
            job.reference_holder: key for key, job in jobs.running.items() if job.driver
        }
        members = [each for each in cluster.bus.members.values() if each.is_alive]
        self._processes: list[Process] = [*drivers, *workers, *members, *self._job_ids]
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
            names.append("its owner node, as a copy")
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
        if process in self._job_ids:
            return f"job {self._job_ids[process]}, since a ref was pickled outside raylite"
        what = describe_worker(process) if isinstance(process, Worker) else "driver"
        return f"pid {process.pid} ({what})"
