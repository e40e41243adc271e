"""How a node's proxy shares its listening socket with the replicas there.

Each such replica has a Unix connection to the proxy, over which descriptors travel. The proxy
accepts only while no replica does, and learns of a replica's death from the kernel, so the socket
is served whatever becomes of the controller. A new proxy gets the socket back from a replica.
"""

from __future__ import annotations

import asyncio
import os
import socket
import struct
from collections.abc import Callable

_LISTENER, _CONNECTION, _ACCEPTING, _RESTING = b"L", b"C", b"A", b"R"
_RETRY_S = 0.05


def _address(node_id: str) -> str:
    return f"\0raylite-serve-{node_id}"


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _is_own_user(peer: socket.socket) -> bool:
    """An abstract address has no permissions, so both ends ask the kernel who the other is."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _send(peer: socket.socket, word: bytes, *fds: int) -> bool:
    try:
        socket.send_fds(peer, [word], fds) if fds else peer.send(word)
    except OSError:  # The peer has died, which its reader learns, or it is behind.
        return False
    return True


def _receive(peer: socket.socket) -> tuple[bytes, socket.socket | None]:
    """Return the next word, which is empty at the end, and the socket that came with it."""
    try:
        word, fds, _, _ = socket.recv_fds(peer, 1, 1)
    except ConnectionError:
        return b"", None
    sock = socket.socket(fileno=fds[0]) if fds else None
    if sock is not None:
        sock.setblocking(False)
        sock.set_inheritable(False)
    return word, sock


class Lender:
    """The proxy's end."""

    def __init__(
        self, node_id: str, on_change: Callable[[], None], adopt: Callable[[socket.socket], None]
    ) -> None:
        self.listener: socket.socket | None = None
        self._loop = asyncio.get_running_loop()
        self._on_change, self._adopt = on_change, adopt
        self._peers: dict[socket.socket, bool] = {}  # Whether each accepts.
        self._socket = _new_socket()
        self._socket.bind(_address(node_id))
        self._socket.listen(socket.SOMAXCONN)
        self._loop.add_reader(self._socket.fileno(), self._greet)

    @property
    def is_lent(self) -> bool:
        return any(self._peers.values())

    def set_listener(self, listener: socket.socket) -> None:
        self.listener = listener
        for peer in self._peers:
            _send(peer, _LISTENER, listener.fileno())
        self._on_change()

    def _greet(self) -> None:
        peer, _ = self._socket.accept()
        if not _is_own_user(peer):
            peer.close()
            return
        peer.setblocking(False)
        self._peers[peer] = False
        self._loop.add_reader(peer.fileno(), self._read, peer)
        if self.listener is not None:
            _send(peer, _LISTENER, self.listener.fileno())

    def _read(self, peer: socket.socket) -> None:
        word, sock = _receive(peer)
        if not word:
            self._loop.remove_reader(peer.fileno())
            del self._peers[peer]
            peer.close()
        elif sock is None:
            self._peers[peer] = word == _ACCEPTING
        elif word == _CONNECTION:
            self._adopt(sock)
        elif self.listener is None:
            self.set_listener(sock)
        else:
            sock.close()
        self._on_change()


class Borrower:
    """A replica's end. It has the listening socket from `borrow` until `give_back`."""

    def __init__(self, node_id: str, on_listener: Callable[[socket.socket], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._node_id, self._on_listener = node_id, on_listener
        self._peer: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._is_wanted = False

    def borrow(self) -> None:
        if not self._is_wanted:
            self._is_wanted = True
            self._connect()

    def give_back(self) -> None:
        """The server must have stopped accepting. Connections can still be handed over."""
        self._is_wanted = False
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        if self._peer is not None and not _send(self._peer, _RESTING):
            self._disconnect()

    def hand_over(self, fd: int) -> bool:
        return self._peer is not None and _send(self._peer, _CONNECTION, fd)

    def _connect(self) -> None:
        if not self._is_wanted:
            return
        self._disconnect()
        peer = _new_socket()
        if peer.connect_ex(_address(self._node_id)) or not _is_own_user(peer):
            peer.close()
            self._loop.call_later(_RETRY_S, self._connect)
            return
        self._peer = peer
        self._loop.add_reader(peer.fileno(), self._read, peer)
        if self._listener is not None:
            _send(peer, _LISTENER, self._listener.fileno())

    def _disconnect(self) -> None:
        if self._peer is not None:
            self._loop.remove_reader(self._peer.fileno())
            self._peer.close()
            self._peer = None

    def _read(self, peer: socket.socket) -> None:
        _, listener = _receive(peer)
        if listener is None:
            self._disconnect()
            self._loop.call_later(_RETRY_S, self._connect)
            return
        if self._is_wanted and self._listener is None:
            self._listener = listener
            self._on_listener(listener)
        else:
            listener.close()
        if self._is_wanted:
            _send(peer, _ACCEPTING)
