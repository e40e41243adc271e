"""Lets the head see a node's death before its timeout: a dead daemon's port refuses connections."""

from __future__ import annotations

from raylite._daemon.head.head import Head
from raylite._daemon.links.peers import Peers
from raylite._daemon.threads import Threads
from raylite._protocol.greetings import Probe

_TRIES = 3


class Prober:
    def __init__(self, threads: Threads, peers: Peers, head: Head) -> None:
        self._threads = threads
        self._endpoint = peers.endpoint
        self._network = peers.network
        self._head = head
        peers.on_heard = head.heard
        peers.on_link_closed = self._link_closed

    def probe_all(self) -> None:
        """Probe every known node, since some may have died while there was no head."""
        for key in self._head.roster.rows:
            self._probe(key, _TRIES)

    def _link_closed(self, key: int) -> None:
        if key not in self._head.roster.rows:
            # The node never registered, so no death will end its channel. If it dials again, it
            # begins with its first frame.
            self._network.drop(key)
        elif self._head.roster.facts(key)["port"]:
            self._probe(key, _TRIES)
        else:
            self._head.hung_up(key)

    def _probe(self, key: int, tries: int) -> None:
        roster, network = self._head.roster, self._network
        if not roster.is_alive(key) or network.is_closed or network.is_connected(key):
            return
        address = roster.facts(key)["ip"], roster.facts(key)["port"]

        def probe() -> None:
            self._endpoint.dial(address, key, Probe())[0].close()

        def probed(_: None, error: Exception | None) -> None:
            if isinstance(error, ConnectionRefusedError) or getattr(error, "refusal", None):
                if not network.is_connected(key):
                    self._head.declare_dead(key, "its daemon was killed or has crashed")
            elif error is not None and tries > 1:
                self._probe(key, tries - 1)

        if address[1]:
            self._threads.run_alone(probe, probed)
