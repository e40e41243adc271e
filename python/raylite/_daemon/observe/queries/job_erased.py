"""Nothing, once this node has removed the files of a deleted job that nothing else uses."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylite._daemon.cluster_requests import Later
    from raylite._daemon.node import Node


def answer(node: Node, job: dict[str, Any]) -> Later:
    return lambda reply: node.erasure.job_deleted(job, partial(reply, None))
