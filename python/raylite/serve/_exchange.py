"""One HTTP request or WebSocket on a connection: its limits, its id, and how it ends."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable

from raylite.serve._asgi import Message, Receive, Scope, Send, send_body
from raylite.serve._server import MAX_HEAD_BYTES, STALL_S, Connection
from raylite.serve.context import _new_request_id

_READ_HEADERS = {
    b"content-length",
    b"transfer-encoding",
    b"x-request-id",
    b"serve_multiplexed_model_id",
    b"serve-multiplexed-model-id",  # Some gateways drop headers with underscores.
}
_LEFT = 499, "The client has left."
_CLOSE = b"connection", b"close"


class Exchange:
    """Wraps `receive` and `send`. To end the request early, it cancels the request's task."""

    __slots__ = """
        _declared_bytes _has_more_body _limit _read_bytes _receive _response_headers _scope _send
        _sent_bytes _task connection failure id is_complete is_http model_id status
    """.split()  # noqa: SIM905

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.connection: Connection = scope["state"].pop("connection")
        self.is_http = scope["type"] == "http"
        self._scope, self._receive, self._send = scope, receive, send
        self.status = 0  # Of the response, once that has begun.
        self.failure: tuple[int, str] | None = None  # What to answer, after `abort`.
        self.is_complete = self._has_more_body = False
        self.model_id = ""
        self._declared_bytes = self._read_bytes = self._sent_bytes = 0
        self._response_headers: Iterable[tuple[bytes, bytes]] = ()
        self._task = asyncio.current_task(self.connection.server.loop)
        self._limit = self.connection.server.options.max_body_bytes
        request_id, head_bytes = None, len(scope["path"]) + len(scope["query_string"])
        for name, value in scope["headers"]:
            head_bytes += len(name) + len(value)
            if name not in _READ_HEADERS:
                continue
            if name == b"content-length":
                self._declared_bytes = int(value)
                self._has_more_body |= self._declared_bytes > 0
            elif name == b"transfer-encoding":
                self._has_more_body = True
            elif name == b"x-request-id":
                request_id = value.decode("latin-1")
            else:
                self.model_id = value.decode(errors="replace")
        self.id = request_id or _new_request_id()
        if self.connection.transport.is_closing():
            self.failure = _LEFT
        elif head_bytes > MAX_HEAD_BYTES:
            self.failure = 431, f"The path and headers may have {MAX_HEAD_BYTES} bytes."
        elif self._declared_bytes > self._limit:
            self.failure = self._too_large()
        if self.is_http:
            self.connection.begin(self)
        else:
            self.connection.server.connections.discard(self.connection)
            self.connection.head_bytes = 0

    async def receive(self) -> Message:
        if not self._has_more_body or self.is_complete:
            return await self._receive()
        self.connection.deadline = time.monotonic() + STALL_S
        try:
            message = await self._receive()
        finally:
            if not self.is_complete:
                self.connection.deadline = math.inf
        self._read_bytes += len(message.get("body", b""))
        self._has_more_body = message.get("more_body", False)
        if self._read_bytes > self._limit:
            self.abort(*self._too_large())
            await asyncio.sleep(0)  # The request's own task is cancelled here.
            raise asyncio.CancelledError
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            headers = [*message.get("headers", ()), (b"x-request-id", self.id.encode("latin-1"))]
            self._response_headers = headers
            server = self.connection.server
            if server.listener is None or server.generation != self.connection.generation:
                headers.append(_CLOSE)
            self.status = message["status"]
            await self._send({**message, "headers": headers})
        elif kind != "http.response.body":
            self.status = self.status or message.get("status", 101)
            await self._send(message)
        elif message.get("more_body", False) and self._scope["method"] == "HEAD":
            # The client has all that it will get, and the stream might never end.
            if not self.is_complete and self._task is not None:
                await self.send({"type": kind})
                self._task.cancel()
            await asyncio.sleep(0)
        elif message.get("more_body", False):
            self._sent_bytes += len(message.get("body", b""))
            await self._send(message)
        else:
            await self._send(message)
            self.is_complete = True
            # uvicorn discards the rest of a body, which must not pass for an endless head.
            unread_bytes = self._declared_bytes - self._read_bytes if self._declared_bytes else None
            self.connection.finish(unread_bytes if self._has_more_body else 0)

    async def fail(self, status: int, text: str) -> None:
        """Answer with an error, or break the connection if part of a response has been sent."""
        if self.is_complete:
            return
        self.failure = status, text  # Nothing may cancel the task from here on.
        if not self.is_http:
            code = 1013 if status == 503 else 1011  # "Try again later", or "internal error".
            try:
                await self._send({"type": "websocket.close", "code": code})
            except (OSError, RuntimeError):  # One side has closed it already.
                return
            self.status = self.status or status
        elif self.status or self.connection.transport.is_closing():
            self.connection.transport.abort()
            while not self.connection.is_lost:  # Or uvicorn would complain of a missing response.
                await asyncio.sleep(0)
        else:
            await send_body(self.send, status, text.encode())

    def abort(self, status: int, text: str) -> None:
        if not self.is_complete and self.failure is None and self._task is not None:
            self.failure = status, text
            self._task.cancel()

    def on_disconnect(self) -> None:
        """A client that has its whole response may leave before the application's last message."""
        lengths = [value for name, value in self._response_headers if name == b"content-length"]
        has_all = self._scope["method"] == "HEAD" or lengths == [b"%d" % self._sent_bytes]
        if not (self.status and has_all):
            self.abort(*_LEFT)

    def _too_large(self) -> tuple[int, str]:
        return 413, f"The body may have {self._limit} bytes (max_body_bytes)."
