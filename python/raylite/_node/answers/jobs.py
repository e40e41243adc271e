"""The jobs of this node's drivers, and on the head those of all nodes and the submitted ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raylite._node.daemon import Node
    from raylite._query import Row


def answer(node: Node) -> list[Row]:
    records = [] if node.head is None else node.head.submissions.records()
    return [*node.chronicle.jobs.values(), *map(_submitted, records)]


def _submitted(record: Row) -> Row:
    same = "job_id", "submission_id", "status", "entrypoint", "message", "start_time", "end_time"
    pid = record["driver"] and record["driver"][1]
    row = {"type": "SUBMISSION", "node_id": record["node_id"], "pid": pid, "is_record": True}
    return row | {name: record[name] for name in same}
