"""Accepts HTTP connections on a socket that other processes share, and runs uvicorn on them.

uvicorn speaks the protocols. This module adds what a server needs that is replaced while it is
busy: deadlines, a limit on heads, and a way to give up a connection without losing a request.
"""

from __future__ import annotations

import asyncio
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from email.utils import formatdate
from typing import Any

import uvicorn
from uvicorn.server import ServerState

from raylite._base.limits import raise_descriptor_limit
from raylite.serve._asgi import ASGIApp
from raylite.serve.config import HTTPOptions

MAX_HEAD_BYTES = 64 << 10
MAX_CONNECTIONS = 10_000
HEAD_S = 30.0  # For a request's line and headers.
STALL_S = 60.0  # For the next piece of a body, in either direction.

_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n"
_PIPELINE_BYTES = 8 << 20
_SWEEP_S = 1.0
_LEAVING_SWEEP_S = 0.02
_LAST_CHANCE_S = 1.0  # An idle connection that cannot be handed over is closed after this.
_YIELD_S = 0.001
_ACCEPTS = 4  # At a time.


class Connection(asyncio.Protocol):
    """Stands in front of uvicorn's protocol, until that is replaced by a WebSocket's."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.generation = server.generation
        self.exchange: Any = None  # The request that has no complete response yet.
        self.head_bytes = 0  # Since the last request. Below 0 while its unread body arrives.
        self.idle_since = time.monotonic()
        self.deadline = self.idle_since + HEAD_S
        self.unsent = 0, math.inf  # Bytes at the last sweep, and since when there are so many.
        self._body_bytes = 0
        self.was_idle = False  # At the last sweep, and ever since.
        self._http: Any = server.config.http_protocol_class(  # type: ignore[call-arg]
            config=server.config,
            server_state=server.state,
            app_state={"connection": self},
            _loop=server.loop,
        )

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        self.server.connections.add(self)
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self.exchange is None:
            if self.head_bytes <= 0:
                self.deadline, self.was_idle = time.monotonic() + HEAD_S, False
            self.head_bytes += len(data)
            self._http.data_received(data)
            if self.head_bytes > MAX_HEAD_BYTES:  # The data may hold a whole head, and a body.
                self.server.loop.call_soon(self._refuse_endless_head)
            return
        # This bounds what the application does not read: the head of a pipelined request.
        self._body_bytes += len(data)
        if self._body_bytes > 2 * self.server.options.max_body_bytes + _PIPELINE_BYTES:
            self.transport.abort()
        else:
            self._http.data_received(data)

    def eof_received(self) -> None:
        self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self.unsent = 0, math.inf
        self._http.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        # Given an error, uvicorn would keep the connection's state until its keep-alive timeout.
        self._http.connection_lost(None)
        self._http = None
        if self.exchange is not None:
            self.exchange.on_disconnect()

    @property
    def is_lost(self) -> bool:
        return self._http is None

    def begin(self, exchange: Any) -> None:
        self.exchange, self.deadline, self.was_idle = exchange, math.inf, False
        self._body_bytes = 0

    def finish(self, unread_bytes: int | None) -> None:
        """`unread_bytes` is of the request's body, and None if that is in chunks."""
        if unread_bytes == 0 or self.is_lost or not self._http.cycle.more_body:
            unread_bytes = 0
        elif unread_bytes is None:
            unread_bytes = self.server.options.max_body_bytes
        else:  # uvicorn has the part that has arrived.
            unread_bytes = max(unread_bytes - len(self._http.cycle.body), 0)
        self.exchange, self.head_bytes = None, -unread_bytes
        self.idle_since = time.monotonic()
        self.deadline = self.idle_since + self.server.options.keep_alive_timeout_s

    def is_write_stalled(self, now: float) -> bool:
        if (count := self.transport.get_write_buffer_size()) != self.unsent[0] or not count:
            self.unsent = count, now
        return now - self.unsent[1] > STALL_S

    def _refuse_endless_head(self) -> None:
        is_endless = self.exchange is None and self.head_bytes > MAX_HEAD_BYTES
        if is_endless and not self.transport.is_closing():
            self.transport.write(_TOO_LARGE)
            self.transport.close()


class Server:
    """A connection of an earlier `generation` is closed with its next response."""

    def __init__(self, app: ASGIApp, options: HTTPOptions) -> None:
        raise_descriptor_limit()
        self.options = options
        self.loop = asyncio.get_running_loop()
        self.config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            root_path=options.root_path,
            timeout_keep_alive=math.ceil(options.keep_alive_timeout_s),
            h11_max_incomplete_event_size=4 * MAX_HEAD_BYTES,
            ssl_keyfile=options.ssl_keyfile,
            ssl_certfile=options.ssl_certfile,
            ssl_ca_certs=options.ssl_ca_certs,
        )
        self.config.load()
        self.state = ServerState()
        self.connections: set[Connection] = set()
        self.generation = 0
        self.listener: socket.socket | None = None  # While it accepts.
        self.has_peers = False  # Other processes accept on the same socket.
        self._hand_over: Callable[[int], bool] | None = None
        self._opening: set[asyncio.Task[Any]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._timer = self.loop.call_later(0, self._sweep)
        self._set_date()

    @property
    def is_idle(self) -> bool:
        return not (self.connections or self._opening or self.state.tasks)

    def accept_on(self, listener: socket.socket | None) -> None:
        if listener is self.listener:
            return
        if self.listener is not None:
            self.loop.remove_reader(self.listener.fileno())
            self.generation += 1
        if self._pause is not None:
            self._pause.cancel()
        self.listener = listener
        if listener is not None:
            self._hand_over = None
            self._watch()

    def leave(self, hand_over: Callable[[int], bool]) -> None:
        """Stop accepting, and give up each connection as soon as it is between two requests."""
        self.accept_on(None)
        self._hand_over = hand_over
        self._timer.cancel()
        self._sweep()

    def adopt(self, sock: socket.socket) -> None:
        opening = self.loop.connect_accepted_socket(
            lambda: Connection(self), sock, ssl=self.config.ssl
        )
        self._opening.add(task := Context().run(self.loop.create_task, opening))
        task.add_done_callback(self._opened)

    def _opened(self, task: asyncio.Task[Any]) -> None:
        self._opening.discard(task)
        if not task.cancelled():
            task.exception()  # A failed TLS handshake concerns only its client.

    def _watch(self) -> None:
        assert self.listener is not None
        self.loop.add_reader(self.listener.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        if not self.has_peers:
            self._accept(_ACCEPTS)
        elif self.connections or self._opening:
            self._rest(_YIELD_S, _ACCEPTS)  # A peer with no connection gets the first chance.
        else:
            self._accept(1)

    def _rest(self, seconds: float, accepts: int) -> None:
        def resume() -> None:
            self._watch()
            self._accept(accepts)

        assert self.listener is not None
        self.loop.remove_reader(self.listener.fileno())
        self._pause = self.loop.call_later(seconds, resume)

    def _accept(self, count: int) -> None:
        assert self.listener is not None
        try:
            for _ in range(count):
                if len(self.connections) + len(self._opening) >= MAX_CONNECTIONS:
                    raise OSError("This process has its limit of connections.")
                self.adopt(self.listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError:  # Or no descriptor is left. New connections wait in the kernel.
            self._rest(0.1, 0)

    def _set_date(self) -> None:
        self.state.default_headers = [(b"date", formatdate(usegmt=True).encode())]

    def _sweep(self) -> None:
        is_leaving = self._hand_over is not None and not self.is_idle
        self._timer = self.loop.call_later(
            _LEAVING_SWEEP_S if is_leaving else _SWEEP_S, self._sweep
        )
        self._set_date()
        now = time.monotonic()
        for connection in list(self.connections):
            if connection.transport.get_protocol() is not connection:
                self.connections.discard(connection)  # A WebSocket that failed its handshake.
            elif connection.is_write_stalled(now):
                connection.transport.abort()
            elif now > connection.deadline and connection.exchange is not None:
                connection.exchange.abort(408, f"The body stalled for {STALL_S:g} s.")
            elif now > connection.deadline:
                connection.transport.close()
            elif is_leaving and connection.exchange is None and connection.head_bytes <= 0:
                # After one sweep, a pipelined request that uvicorn had queued would have begun.
                if connection.was_idle:
                    self._give_up(connection, now)
                connection.was_idle = True

    def _give_up(self, connection: Connection, now: float) -> None:
        transport = connection.transport
        if transport.is_closing() or transport.get_write_buffer_size():
            return
        assert self._hand_over is not None
        can_move = self.config.ssl is None and connection.head_bytes == 0
        if can_move and self._hand_over(transport.get_extra_info("socket").fileno()):
            with suppress(RuntimeError):
                transport.pause_reading()
            transport.close()
        elif now - connection.idle_since > _LAST_CHANCE_S:
            transport.close()
