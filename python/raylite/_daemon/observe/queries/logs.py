"""This node's logs: `list`, `locate` and `read`, as in `raylite._base.log_reader`.

The answer is the result, why there is none, and the pid and title of each worker that may still
add to those logs, by the stem of their names.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base import log_reader
from raylite._base.limits import describe_failure
from raylite._daemon.observe.explanations import title_of

if TYPE_CHECKING:
    from raylite._daemon.cluster_requests import Later, Reply
    from raylite._daemon.node import Node

_ACTIONS: dict[str, Callable[..., Any]] = {
    "list": log_reader.list_files,
    "locate": log_reader.locate,
    "read": log_reader.read,
}


def answer(node: Node, action: str, *arguments: Any) -> Later:
    writers = {
        stem: (worker.pid, title_of(worker))
        for worker in node.workers.processes
        for stem in [f"worker-{worker.number}"]
        if action == "list" or arguments[0].startswith(f"{stem}.")
    }
    job = partial(_ACTIONS[action], node.session.logs, *arguments)

    def done(reply: Reply, result: Any, error: Exception | None) -> None:
        problem = error and describe_failure(f"read the logs of the {node.agent.me}", error)
        reply((result, problem, writers))

    return lambda reply: node.output.after_writes(job, partial(done, reply))
