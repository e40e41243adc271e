"""The jobs of this node's drivers, and on the head those of all nodes and the submitted ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raylite._daemon.cluster_requests import Later
    from raylite._daemon.node import Node
    from raylite._protocol.query import Row


def answer(node: Node) -> list[Row] | Later:
    rows = list(node.history.jobs.values())
    if node.head is None:
        return rows
    return lambda reply: node.agent.ask_head(
        lambda records: reply([*rows, *map(_submitted, records)]), "submissions"
    )


def _submitted(record: Row) -> Row:
    same = "job_id", "submission_id", "status", "entrypoint", "message", "start_time", "end_time"
    pid = record["driver"] and record["driver"][1]
    row = {"type": "SUBMISSION", "node_id": record["node_id"], "pid": pid, "is_record": True}
    return row | {name: record[name] for name in same}
