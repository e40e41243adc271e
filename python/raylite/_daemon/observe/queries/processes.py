"""The pid, title and private memory of each of this node's drivers and workers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raylite._base.memory import private_bytes
from raylite._daemon.observe.explanations import title_of

if TYPE_CHECKING:
    from raylite._daemon.cluster_requests import Later
    from raylite._daemon.node import Node


def answer(node: Node) -> Later:
    titles = {driver.pid: "driver" for driver in node.drivers.programs()}
    titles.update((w.pid, title_of(w)) for w in node.workers.processes if w.thread_of is None)

    def measure() -> list[dict[str, Any]]:
        return [
            {"node_id": node.node_id, "pid": pid, "title": title, "private_bytes": size}
            for pid, title in titles.items()
            if (size := private_bytes(pid))
        ]

    return lambda reply: node.threads.run_alone(measure, lambda rows, _: reply(rows or []))
