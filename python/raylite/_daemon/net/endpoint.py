"""A node's identity on the network: its key, port and credentials, and the address of its head."""

from __future__ import annotations

import socket
import time

from raylite._base import addresses
from raylite._base.addresses import format_address
from raylite._protocol import handshake
from raylite._protocol.greetings import Accepted, Hello, OpenLink, Purpose
from raylite._protocol.settings import ClusterSettings
from raylite._protocol.specs import Address

DIAL_S = 5.0
_REJOIN_PATIENCE_S = 3600.0


class Endpoint:
    """The constructor blocks until the head has answered, so call it before the loop runs."""

    def __init__(self, key: int, ip: str | None, settings: ClusterSettings) -> None:
        self.key = key
        self.role = role = settings["role"]
        self.credentials = handshake.Credentials(
            settings["token"], settings["tls"], is_acceptor=role != "driver"
        )
        self.listening: socket.socket | None = None
        self.port = 0
        head = settings["head"]
        if role != "driver":
            # A node is dialled back at the address from which it reaches the head.
            is_ipv6 = head is not None and ":" in head[0]
            self.listening = addresses.listen(ip or ("::" if is_ipv6 else None), settings["port"])
            self.port = self.listening.getsockname()[1]
        # A head takes the cluster's id from its journal, and other nodes take it from the head.
        self.cluster_id = ""
        self.head_key = key
        self.first_link: socket.socket | None = None
        self.link_purpose: Purpose = OpenLink()
        if head is None:
            self.ip = ip or addresses.default_ip()
            self.head_address: Address = self.ip, self.port
        else:
            self.head_address = head
            self.first_link = self._reach_head(_REJOIN_PATIENCE_S * settings["is_rejoining"])
            self.ip = ip or self.first_link.getsockname()[0]

    @property
    def head_name(self) -> str:
        return format_address(*self.head_address)

    def dial(
        self, address: Address, target: int, purpose: Purpose
    ) -> tuple[socket.socket, Accepted]:
        """Connect to the node with the key `target`, or with 0 to the head. This blocks."""
        return handshake.dial(address, self.credentials, self.hello(target, purpose), DIAL_S)

    def hello(self, target: int, purpose: Purpose) -> Hello:
        return Hello(self.key, target, self.cluster_id, purpose.wire)

    def _reach_head(self, patience_s: float) -> socket.socket:
        deadline = time.monotonic() + patience_s
        while True:
            try:
                sock, head = self.dial(self.head_address, 0, OpenLink())
            except OSError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(1)
            else:
                self.head_key, self.cluster_id = head.key, head.cluster_id
                return sock
