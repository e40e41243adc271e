"""Carries a request from the server that has its connection to a replica in another process.

The body goes whole, with the call. The response's ASGI messages come back as a stream of lists.
A WebSocket's replica asks the server for each incoming message, and so notices its death.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import raylite
from raylite.exceptions import RayError
from raylite.serve._asgi import Message, Receive, Scope, Send, plain_scope, replay
from raylite.serve._router import Lease, never_began

Failure = tuple[int, str] | None

_END = "raylite.end"
_DISCONNECT: Message = {"type": "websocket.disconnect", "code": 1006}
_BATCH = 8  # Messages. Then the application waits until the server has taken them.
_BEAT_S = 1.0  # A silent request yields empty lists, since only a yield notices a dead server.


class Forwarder:
    """The server's side."""

    def __init__(self) -> None:
        self._websockets: dict[bytes, Receive] = {}

    async def read_body(self, exchange: Any) -> bytes:
        pieces = []
        while exchange.is_http:
            message = await exchange.receive()
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            pieces.append(message.get("body", b""))
            if not message.get("more_body", False):
                break
        return b"".join(pieces)

    async def send(
        self, lease: Lease, scope: Scope, body: bytes, exchange: Any
    ) -> tuple[bool, Failure]:
        """Return whether the replica began the request, and the error to answer with, if any."""
        source: Any = body
        token = b""
        if not exchange.is_http:
            token = os.urandom(16)  # Not a count, which a restarted proxy would give out again.
            self._websockets[token] = exchange.receive
            source = raylite.get_runtime_context().current_actor, token
        request = lease.ticket, plain_scope(scope), exchange.id, exchange.model_id
        try:
            batches = lease.actor.forward.remote(request, source)
        except BaseException:  # The store may have no room for the body.
            lease.abandon()
            self._websockets.pop(token, None)
            raise
        completed = batches.completed().future()
        completed.add_done_callback(lambda done: lease.end(done.exception()))
        try:
            async for batch in batches:
                for message in await batch:
                    if message["type"] == _END:
                        return True, message["failure"]
                    await exchange.send(message)
            raise AssertionError("A forwarded response has no end.")
        except BaseException as error:
            if never_began(error):
                with suppress(RayError):  # So that the router knows before it chooses again.
                    await asyncio.shield(asyncio.wrap_future(completed))
                return False, None
            raylite.cancel(batches, recursive=False)
            if isinstance(error, OSError):  # A WebSocket's client has left.
                return True, None
            raise
        finally:
            self._websockets.pop(token, None)

    async def receive(self, token: bytes) -> Message:
        receive = self._websockets.get(token)
        return _DISCONNECT if receive is None else await receive()


async def relay(
    respond: Callable[[Receive, Send], Awaitable[Failure]], source: Any
) -> AsyncIterator[list[Message]]:
    """The replica's side: run a request, and yield what it sends."""
    pending: list[Message] = []
    filled, emptied = asyncio.Event(), asyncio.Event()

    async def send(message: Message) -> None:
        while len(pending) >= _BATCH:
            emptied.clear()
            await emptied.wait()
        pending.append(message)
        filled.set()

    async def run() -> None:
        failure: Failure = 500, "Internal Server Error"
        try:
            receive = replay(source) if isinstance(source, bytes) else _receiver(*source)
            failure = await respond(receive, send)
        finally:
            pending.append({"type": _END, "failure": failure})
            filled.set()

    task = asyncio.create_task(run())
    try:
        while not task.done() or pending:
            beat = task.get_loop().call_later(_BEAT_S, filled.set)
            await filled.wait()
            beat.cancel()
            batch, pending[:] = pending[:], []
            filled.clear()
            emptied.set()
            yield batch
    finally:
        task.cancel()  # It has begun, since it was scheduled before any cancellation of this one.


def _receiver(server: Any, token: bytes) -> Receive:
    asked: list[asyncio.Future[Message]] = []  # It outlives a cancelled wait, or a message is lost.

    async def receive() -> Message:
        if not asked:
            asked.append(server.receive_message.remote(token).as_future())
        try:
            message = await asyncio.shield(asked[0])
        except RayError:
            message = _DISCONNECT
        asked.clear()
        return message

    return receive
