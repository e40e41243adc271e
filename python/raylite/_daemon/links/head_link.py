"""A node's link to a remote head: joining the cluster, and redialling when the link is lost."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from functools import partial

from raylite._base.addresses import format_address
from raylite._daemon.lifetime import Lifetime
from raylite._daemon.links.acceptor import PORT_IS_OPEN
from raylite._daemon.links.peers import Peers
from raylite._daemon.member.agent import Agent
from raylite._daemon.net.endpoint import DIAL_S
from raylite._daemon.observe.reports import Reports
from raylite._daemon.threads import Threads
from raylite._protocol.greetings import Accepted, CheckPort
from raylite._protocol.handshake import HandshakeError
from raylite._protocol.settings import ClusterSettings

_NOTICE_S = 3.0
_PATIENCE_S = {"node": 3600.0, "driver": 120.0}
_PAUSED_HEAD_PATIENCE_S = 86400.0


class HeadLink:
    def __init__(
        self,
        threads: Threads,
        peers: Peers,
        agent: Agent,
        reports: Reports,
        lifetime: Lifetime,
        settings: ClusterSettings,
    ) -> None:
        self._threads = threads
        self._peers = peers
        self._endpoint = peers.endpoint
        self._agent = agent
        self._reports = reports
        self._lifetime = lifetime
        self._outwaits_head = settings["outwaits_head"]
        self._lost_at: float | None = None
        self._is_dialling = self._has_reported_loss = self._has_reported_refusal = False
        peers.on_link_closed = self._link_closed

    @property
    def is_lost(self) -> bool:
        return self._lost_at is not None

    def join(self, failed: Callable[[str], None]) -> None:
        """Register with the head, once the head has checked that it can dial this node."""
        endpoint = self._endpoint
        assert endpoint.first_link is not None
        self._peers.network.adopt(endpoint.head_key, endpoint.first_link)

        def checked(problem: str | None, error: Exception | None) -> None:
            if problem or error:
                failed(problem or str(error))
            else:
                self._agent.head_found(endpoint.head_key)

        if endpoint.role == "node":
            self._threads.run_alone(self._have_port_checked, checked)
        else:
            checked(None, None)

    def tick(self) -> None:
        if not self._peers.network.is_connected(self._endpoint.head_key):
            self._seek_head()
            return
        if self._has_reported_loss:
            self._reports.problem(None, "The head can be reached again.")
        self._lost_at = None
        self._has_reported_loss = self._has_reported_refusal = False

    def _have_port_checked(self) -> str | None:
        endpoint = self._endpoint
        address = endpoint.ip, endpoint.port
        sock, _ = endpoint.dial(endpoint.head_address, 0, CheckPort(address))
        with sock:
            sock.settimeout(2 * DIAL_S)
            verdict = sock.recv(4096)
        if verdict == PORT_IS_OPEN:
            return None
        return (
            f"This node reaches the head at {endpoint.head_name}, but the head cannot reach this "
            f"node at {format_address(*address)}. Give an address that other nodes can reach with "
            "--node-ip-address, or open a port in the firewall and name it with "
            f"--node-manager-port. The head says: {verdict.decode(errors='replace')}"
        )

    def _link_closed(self, key: int) -> None:
        # A head that is only paused would have kept the link open.
        if key == self._endpoint.head_key and key in self._peers.debugged:
            self._peers.debugged.remove(key)
            self._lost_at = None

    def _seek_head(self) -> None:
        endpoint, now = self._endpoint, time.monotonic()
        self._lost_at = self._lost_at or now
        lost_s, where = now - self._lost_at, endpoint.head_name
        is_paused = endpoint.head_key in self._peers.debugged
        patience_s = _PAUSED_HEAD_PATIENCE_S if is_paused else _PATIENCE_S[endpoint.role]
        if lost_s > patience_s and not self._outwaits_head:
            self._lifetime.stop(f"the head at {where} could not be reached for {patience_s:.0f} s")
            return
        if lost_s > _NOTICE_S and not (self._has_reported_loss or is_paused):
            self._has_reported_loss = True
            limit = "" if self._outwaits_head else f", for up to {patience_s:.0f} s"
            self._reports.problem(
                None,
                f"The head at {where} cannot be reached. Running work goes on; what needs the head "
                f"or its node waits{limit}. If the head has died, start it again with the same "
                "command.",
            )
        if not self._is_dialling:
            self._is_dialling = True
            dial = partial(endpoint.dial, endpoint.head_address, 0, endpoint.link_purpose)
            self._threads.run_alone(dial, self._dialled)

    def _dialled(
        self, result: tuple[socket.socket, Accepted] | None, error: Exception | None
    ) -> None:
        self._is_dialling = False
        if result is not None:
            sock, head = result
            is_new, self._endpoint.head_key = head.key != self._endpoint.head_key, head.key
            self._peers.network.adopt(head.key, sock)
            if is_new:
                self._agent.head_found(head.key)
        elif isinstance(error, HandshakeError) and error.is_final:
            if error.refusal is not None and error.refusal.code in ("fenced", "drained"):
                self._agent.left(error.refusal.text, was_drained=error.refusal.code == "drained")
            elif not self._has_reported_refusal:
                self._has_reported_refusal = self._has_reported_loss = True
                self._reports.problem(None, f"This node cannot go back to its head. {error}")
