"""The node's TCP port. Until a connection has proved the token, it can cost only a little."""

from __future__ import annotations

import socket
from collections.abc import Callable, Generator
from functools import partial
from typing import Generic, TypeVar

from raylite._base.calls import call
from raylite._core.node.loop import Loop, Timer
from raylite._core.wire.messages import Message
from raylite._protocol import handshake
from raylite._protocol.greetings import HelloReply

_HANDSHAKE_S = 5.0
_PENDING_LIMIT = 128
_ACCEPT_PAUSE_S = 0.2
_LOGGED_PER_MINUTE = 10

_Hello = TypeVar("_Hello", bound=Message)


class Listener(Generic[_Hello]):
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        credentials: handshake.Credentials,
        kind: type[_Hello],
        reply_to: Callable[[_Hello], HelloReply],
        accepted: Callable[[socket.socket, _Hello], None],
        log: Callable[[str], None],
        report_failure: Callable[[str, Exception], None] = lambda *_: None,
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._credentials = credentials
        self._kind = kind
        self._reply_to = reply_to
        self._accepted = accepted
        self._log = log
        self._report_failure = report_failure
        self._refusal_count = 0  # In the present minute.
        # The handshakes under way, by descriptor, oldest first.
        self._pending: dict[
            int, tuple[Generator[bool, None, tuple[socket.socket, _Hello]], Timer]
        ] = {}
        self._listen()

    def close(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        for fd in list(self._pending):
            self._end(fd)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.watch(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = call(self._socket.accept)
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._report_failure("accept a connection", error)
            self._loop.unwatch(self._socket.fileno())
            self._loop.later(_ACCEPT_PAUSE_S, self._listen)
            return
        if len(self._pending) >= _PENDING_LIMIT:
            self._end(next(iter(self._pending)))
        sock.setblocking(False)
        fd = sock.fileno()
        steps = handshake.accept(sock, self._credentials, self._kind, self._reply_to)
        self._pending[fd] = steps, self._loop.later(_HANDSHAKE_S, partial(self._end, fd))
        self._step(fd)

    def _step(self, fd: int) -> None:
        self._loop.unwatch(fd)  # The step may close the descriptor.
        try:
            wants_write = next(self._pending[fd][0])
        except StopIteration as finished:
            self._end(fd)
            self._accepted(*finished.value)
        except OSError as error:
            self._end(fd)
            if isinstance(error, handshake.HandshakeError) and error.is_final:
                self._note_refusal(str(error))
        else:
            self._loop.watch(fd, partial(self._step, fd), not wants_write, wants_write)

    def _note_refusal(self, text: str) -> None:
        """Log a refusal, at a rate at which strangers cannot rotate the rest of the log away."""
        if not self._refusal_count:
            self._loop.later(60, self._sum_up_refusals)
        self._refusal_count += 1
        if self._refusal_count <= _LOGGED_PER_MINUTE:
            self._log(text)

    def _sum_up_refusals(self) -> None:
        unlogged, self._refusal_count = self._refusal_count - _LOGGED_PER_MINUTE, 0
        if unlogged > 0:
            self._log(f"{unlogged} more connections were refused in the last minute.")

    def _end(self, fd: int) -> None:
        steps, timer = self._pending.pop(fd)
        self._loop.unwatch(fd)
        timer.cancel()
        steps.close()
