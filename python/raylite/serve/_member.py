"""What replicas and proxies share: an event loop, a link to the controller, and a server."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import raylite
from raylite.serve._link import Link
from raylite.serve._state import CONTROLLER_NAME, NAMESPACE, Table
from raylite.serve.config import HTTPOptions
from raylite.serve.context import DeploymentID

if TYPE_CHECKING:
    from raylite.serve._asgi import Message
    from raylite.serve._frontend import Frontend, Local
    from raylite.serve._server import Server

_POLL_S = 0.01


class Member:
    def __init__(self, member_id: str) -> None:
        self.id = member_id
        self._node_id = raylite.get_runtime_context().get_node_id()
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._frontend: Frontend | None = None
        self._server: Server | None = None
        self._link = Link(raylite.get_actor(CONTROLLER_NAME, NAMESPACE), self)

    @staticmethod
    def __loop_factory__() -> asyncio.AbstractEventLoop:
        if find_spec("uvloop") is None:  # The extra has it only where it has wheels.
            return asyncio.new_event_loop()
        import uvloop

        return uvloop.new_event_loop()

    def facts(self) -> dict[str, Any]:
        raise NotImplementedError

    def loads(self) -> dict[DeploymentID, float]:
        waiting = dict.copy(self._frontend.waiting) if self._frontend else {}
        return {key: count for key, count in waiting.items() if count}

    @property
    def _is_queueing(self) -> bool:
        return bool(Member.loads(self))

    def on_table(self, table: Table) -> None:
        """Routing follows at once, since the next report confirms the table."""
        if self._frontend is not None:
            self._frontend.table = table
        self._loop.call_soon_threadsafe(self._follow, table)

    async def receive_message(self, token: bytes) -> Message:
        if self._frontend is None:  # This is a new incarnation.
            return {"type": "websocket.disconnect", "code": 1006}
        return await self._frontend.forwarder.receive(token)

    def _follow(self, table: Table) -> None:
        raise NotImplementedError

    def _make_server(self, options: HTTPOptions, local: Local | None) -> Server:
        from raylite.serve._frontend import Frontend
        from raylite.serve._server import Server

        frontend = Frontend(self._link, self.id, self._node_id, options, local)
        self._server = Server(frontend, options)
        with self._link.lock:
            frontend.table, self._frontend = self._link.table, frontend
        return self._server

    async def _finish_requests(self, is_idle: Callable[[], bool], timeout_s: float) -> bool:
        """Return whether all requests ended in time. Otherwise the server's are cancelled.

        The time runs from when the last of them stopped waiting for a replica.
        """
        server, deadline = self._server, time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
            if self._is_queueing:
                deadline = time.monotonic() + timeout_s + _POLL_S
            if is_idle() and (server is None or server.is_idle):
                return True
        if server is not None and (tasks := list(server.state.tasks)):
            for connection in list(server.connections):
                if connection.exchange is not None:
                    connection.exchange.abort(503, "The server has stopped.")
            await asyncio.sleep(_POLL_S)
            for task in tasks:  # WebSockets and background tasks.
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
        return False
