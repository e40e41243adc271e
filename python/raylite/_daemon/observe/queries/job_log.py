"""More of a job's output: the bytes, the place after them, and what went wrong if anything did.

The folder may be that of an earlier node on this machine. A missing file has no place.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base import log_reader
from raylite._base.limits import describe_failure

if TYPE_CHECKING:
    from raylite._daemon.cluster_requests import Later, Reply
    from raylite._daemon.node import Node


def answer(node: Node, folder: str, name: str, place: log_reader.Place | None) -> Later:
    def done(reply: Reply, result: Any, error: Exception | None) -> None:
        if error is None:
            reply((*result[:2], None))
        else:
            reply((b"", None, describe_failure(f"read {name} on the {node.agent.me}", error)))

    job = partial(log_reader.read, folder, name, place)
    return lambda reply: node.threads.run(job, partial(done, reply))
