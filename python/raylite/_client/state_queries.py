"""Sends state queries to the nodes of a cluster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from raylite._client import connecting, discovery
from raylite._client.connecting import describe_silence
from raylite._client.runtime import Runtime, connected_runtime
from raylite._protocol.queries import StateQuery
from raylite._protocol.requests import RunQuery

_T = TypeVar("_T")

_MARGIN_S = 2.0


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
    query: StateQuery[_T],
    *,
    node_id: str | None = None,
    timeout_s: float = 10.0,
) -> tuple[dict[str, _T], dict[str, str]]:
    """Ask one node, or all that live, which includes the daemons of outside drivers.

    Return the answers by node id, and for each node that gave none, a sentence that says why.
    """
    request = RunQuery(query.wire, node_id, timeout_s)
    try:
        return runtime.client.request(request, timeout_s=timeout_s + _MARGIN_S)
    except TimeoutError:
        raise TimeoutError(describe_silence(runtime.node["pid"], timeout_s)) from None
