"""The descriptors that tie one client to the daemon."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._core.wire.cursor import MalformedError
from raylite._daemon.workers.disconnect import disconnect_garbled
from raylite._protocol import control

if TYPE_CHECKING:
    from raylite._core.node.outbox import Peer
    from raylite._core.wire.ids import IdTable
    from raylite._daemon.node import Node


class Link:
    def __init__(
        self, node: Node, peer: Peer, sock: socket.socket, channel_fd: int, service_fd: int
    ) -> None:
        self.peer = peer
        self.on_hangup: Callable[[], None] | None = None
        self._node = node
        self._socket = sock
        self._fds = [service_fd, channel_fd]
        self._keepers: deque[int] = deque()
        self._buffers: deque[int] = deque()
        sock.setblocking(False)
        node.loop.watch(sock.fileno(), self._read)

    def welcome(self, facts: dict[str, Any], board: int, doorbell: int, arena: int) -> None:
        service, channel = self._fds
        control.send(self._socket, ("welcome", facts), [channel, board, doorbell, service, arena])
        os.close(self._fds.pop())

    def hand_over(self, sock: socket.socket) -> None:
        """Send a driver in local mode the socket of a worker that it is to run."""
        control.send(self._socket, ("worker",), [sock.fileno()])

    def keep_pins(self) -> None:
        """Keep the client's present pins until the pipe that it has just sent is closed.

        That is how array views outlive a fork, or a `shutdown` on a node that goes on.
        """
        if (fd := self._take(self._keepers)) is not None:
            pins = self._node.server.storage.copy_pins(self.peer)
            self._node.loop.watch(fd, partial(self._drop_pins, fd, pins))

    def take_metrics_buffer(self) -> int | None:
        """Return the file of metrics that the client has just sent."""
        return self._take(self._buffers)

    def close(self) -> None:
        """Handle what the client has sent, and then let go of it."""
        if self.peer.is_open:
            self._node.server.drain(self.peer)
            self._node.server.disconnect(self.peer)
            self._node.loop.unwatch(self._socket.fileno())
            self._socket.close()
            control.close_all([*self._fds, *self._keepers, *self._buffers])
            self._node.telemetry.process_gone(self.peer.process)

    def _take(self, fds: deque[int]) -> int | None:
        while not fds and self._read():
            pass
        return fds.popleft() if fds else None

    def _drop_pins(self, fd: int, pins: IdTable) -> None:
        self._node.loop.unwatch(fd)
        os.close(fd)
        self._node.server.storage.unpin_all(pins)

    def _read(self) -> bool:
        """Return whether there was a message."""
        try:
            message, fds = control.receive(self._socket)
        except BlockingIOError:
            return False
        except MalformedError as error:  # It has written to a descriptor that is not its own.
            self._node.loop.unwatch(self._socket.fileno())
            disconnect_garbled(self._node, self.peer.process, str(error))
            return False
        except OSError:
            # With no descriptor to learn of their end by, the pins can only be kept for good.
            self._node.server.storage.copy_pins(self.peer)
            return False
        if message == ("shutdown_log",):
            self._node.reports.open_shutdown_log(self.peer.process, *fds)
        else:
            (self._buffers if message == ("metrics",) else self._keepers).extend(fds)
        if not message:
            self._node.loop.unwatch(self._socket.fileno())
            if self.on_hangup is not None:
                self._node.loop.later(0, self.on_hangup)
        return bool(message)
