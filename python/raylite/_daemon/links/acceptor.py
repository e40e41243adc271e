"""Decides which connections to accept, and hands each to the part that serves its purpose."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from raylite._base.addresses import format_address
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.links.peers import Peers
from raylite._daemon.net.endpoint import DIAL_S
from raylite._daemon.threads import Threads
from raylite._protocol import greetings
from raylite._protocol.greetings import Accepted, Hello, HelloReply, Refused
from raylite._protocol.specs import Address, NodeRow

PORT_IS_OPEN = b"."  # The answer to `CheckPort`. Any other answer is the text of an error.

_Caller = tuple[socket.socket, int]  # A connection, and the key of the node that has dialled it.


class Acceptor:
    def __init__(
        self,
        threads: Threads,
        peers: Peers,
        rows: dict[int, NodeRow] | None,
        serve_object: Callable[[socket.socket, int, bytes, int], None],
    ) -> None:
        """`rows` is the table of nodes on the head, and None on any other node."""
        self._threads = threads
        self._peers = peers
        self._endpoint = peers.endpoint
        self._rows = rows
        self._purposes: Dispatcher[_Caller] = Dispatcher()
        on = self._purposes.on
        for kind in (greetings.OpenLink, greetings.OpenMemberLink):
            on(kind, lambda caller: peers.network.adopt(caller[1], caller[0]))
        on(
            greetings.Fetch,
            lambda caller, object_id, start: serve_object(caller[0], caller[1], object_id, start),
        )
        on(greetings.Probe, lambda caller: caller[0].close())
        on(greetings.Heartbeat, self._heartbeat)
        on(greetings.CheckPort, self._start_port_check)

    def reply_to(self, hello: Hello) -> HelloReply:
        endpoint = self._endpoint
        where = format_address(endpoint.ip, endpoint.port)
        if not hello.target and self._rows is None:
            text = f"{where} is a node, not the head. Use the address {endpoint.head_name}"
            return Refused("not_head", text)
        if hello.target not in (0, endpoint.key):
            return Refused("wrong_node", f"another raylite node answers at {where}")
        row = (self._rows or {}).get(hello.key)
        if row is not None and row["reason"] is not None:
            return Refused("drained" if row["successor"] else "fenced", row["reason"])
        if self._peers.is_dead(hello.key):
            return Refused("fenced", "the head has declared it dead")
        if hello.cluster_id not in ("", endpoint.cluster_id):
            return Refused("fenced", "the head began a new cluster")
        if hello.purpose == greetings.OpenMemberLink().wire:
            if self._rows is not None and row is None:
                return Refused(
                    "fenced", "the head has no record of it, so it was away for too long"
                )
            # If the dialer has only just joined, it goes through the head and dials again.
            if self._rows is None and not self._peers.is_announced(hello.key):
                return Refused("fenced", f"the node at {where} has not heard of it from the head")
        return Accepted(endpoint.key, endpoint.cluster_id)

    def accepted(self, sock: socket.socket, hello: Hello) -> None:
        self._purposes.dispatch((sock, hello.key), hello.purpose)

    def _heartbeat(self, caller: _Caller) -> None:
        self._peers.heard(caller[1])
        caller[0].close()

    def _start_port_check(self, caller: _Caller, address: Address) -> None:
        self._threads.run_alone(partial(self._check_port, *caller, address))

    def _check_port(self, sock: socket.socket, key: int, address: Address) -> None:
        verdict = PORT_IS_OPEN
        try:
            self._endpoint.dial(address, key, greetings.Probe())[0].close()
        except OSError as error:
            verdict = str(error).encode()[:4096]
        with sock, suppress(OSError):
            sock.settimeout(DIAL_S)
            sock.sendall(verdict)
