"""Opens a head's journal, and makes sure first that no other head is using it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._base import addresses
from raylite._daemon.head.journal import Backend, DurableJournal, Journal, decode_entry
from raylite._daemon.net.endpoint import Endpoint
from raylite._protocol import handshake
from raylite._protocol.greetings import Probe
from raylite._protocol.specs import NodeRow


def open_journal(
    folder: str,
    redis_url: str | None,
    name: str,
    call_on_loop: Callable[[Callable[[], None]], None],
    report: Callable[[str], None],
    stop: Callable[[str], None],
    check_nodes: Callable[[list[Any]], None] = lambda _: None,
) -> Journal:
    """Load the journal of the cluster `name` from Redis, or else from a file in `folder`.

    `stop` gets the reason if another head takes the journal over. Redis has no lock, so before this
    head takes the journal, `check_nodes` gets the rows of the nodes, and may raise.
    """
    backend: Backend
    if redis_url:
        from raylite._daemon.head.journal_redis import RedisBackend

        backend = RedisBackend(redis_url, name)
    else:
        from raylite._daemon.head.journal_file import FileBackend

        backend = FileBackend(folder, name, lambda text: call_on_loop(partial(report, text)))
    try:
        if redis_url:
            assert isinstance(backend, RedisBackend)
            check_nodes([decode_entry(backend, *item) for item in backend.peek("nodes").items()])
        return DurableJournal(backend, call_on_loop, report, stop)
    except BaseException:
        backend.close()
        raise


def cluster_id_of(journal: Journal) -> str:
    """Return the id that nodes know the cluster by. A new journal begins a new cluster."""
    cluster_id: str = journal.rows("cluster", str).get(b"id") or os.urandom(8).hex()
    journal.set("cluster", b"id", cluster_id)
    return cluster_id


def refuse_second_head(endpoint: Endpoint, is_ip_chosen: bool, rows: list[NodeRow]) -> None:
    """Raise if another head among the journal's nodes still answers."""
    for row in rows:
        facts = row["facts"]
        if facts is None or facts["role"] != "head" or row["reason"]:
            continue
        address = facts["ip"], facts["port"]
        if address[0] == endpoint.ip or (not is_ip_chosen and addresses.is_local(address[0])):
            continue  # That row is this head's own, from before its restart.
        try:
            endpoint.dial(address, 0, Probe())[0].close()
        except handshake.NotRayliteError:
            continue
        except handshake.HandshakeError as error:
            # A head with another token, TLS setting, version or Python has answered too.
            # Only a node that is no head refuses this hello.
            if not error.is_final or error.refusal is not None:
                continue
        except OSError:
            continue
        raise OSError(
            f"The head at {addresses.format_address(*address)} is running, and keeps its tables in "
            "the same Redis database. Stop it first, or give this head a database of its own, as "
            "in --redis redis://HOST:PORT/1."
        )
