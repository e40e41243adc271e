"""Sends state queries to the nodes of a cluster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from raylite._client import connecting, discovery
from raylite._client.connecting import describe_silence
from raylite._client.runtime import Runtime, connected_runtime

_MARGIN_S = 2.0


class Answers(NamedTuple):
    values: dict[str, Any]  # By node id. The daemons of outside drivers are asked too.
    gaps: dict[str, str]  # For each node that has no value, a sentence that says why.


@contextmanager
def reach(
    address: str | None = None, timeout_s: float = connecting.OBSERVER_TIMEOUT_S
) -> Iterator[Runtime]:
    """Yield this program's own link, or one to the cluster at `address`. Never start a session."""
    current = connected_runtime()
    if current is not None:
        names = None, "auto", current.node["address"], current.session.path
        if address in names:
            yield current
            return
    with connecting.observe(discovery.find_cluster(address, None), timeout_s=timeout_s) as runtime:
        yield runtime


def ask(
    runtime: Runtime,
    topic: str,
    *arguments: Any,
    node_id: str | None = None,
    timeout_s: float = 10.0,
) -> Answers:
    """Ask one node, or all that live. Arguments and values are plain: no class but the builtins."""
    question = "inquire", topic, arguments, node_id, timeout_s
    try:
        return Answers(*runtime.client.request(*question, timeout_s=timeout_s + _MARGIN_S))
    except TimeoutError:
        raise TimeoutError(describe_silence(runtime.node["pid"], timeout_s)) from None
