"""A node's proxy. It keeps the listening socket open, and serves it when no replica does.

That is so on a node with no ingress replica, and wherever several applications have routes, since
one application's stall, crash or update must not reach the requests of another.
"""

from __future__ import annotations

import asyncio
import socket
from typing import Any

import raylite
from raylite._base.addresses import format_address
from raylite.serve._member import Member
from raylite.serve._sharing import Lender
from raylite.serve._state import Table
from raylite.serve.config import HTTPOptions

_RETRY_S = 0.2
_GRACE_S = 20.0


class ServeProxy(Member):
    def __init__(self, options: HTTPOptions) -> None:
        super().__init__(raylite.get_runtime_context().get_node_id())
        self._options = options
        self._port: int | None = None
        self._problem = ""
        self._has_routes = False
        self._life = asyncio.create_task(self._live())

    async def run(self) -> None:
        await asyncio.shield(self._life)

    def facts(self) -> dict[str, Any]:
        return {"port": self._port, "problem": self._problem}

    def _follow(self, table: Table) -> None:
        if self.id not in table.members:
            self._stopping.set()
        else:
            self._has_routes = True
            self._decide()

    async def _live(self) -> None:
        server = self._make_server(self._options, None)
        self._lender = lender = Lender(self._node_id, self._decide, server.adopt)
        self._listen()
        self._link.open()
        await self._stopping.wait()
        server.leave(lambda _: False)
        if lender.listener is not None:
            lender.listener.close()
        await self._finish_requests(lambda: True, _GRACE_S)

    def _listen(self) -> None:
        """The port may be taken for a while, or held by replicas that are about to hand it back."""
        if self._lender.listener is not None or self._stopping.is_set():
            return
        host, port = self._options.host, self._options.port
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            self._problem = (
                f"Serve cannot listen on {format_address(host, port)}: {cause}. Stop the program "
                "that has the port, or give serve.start() other http_options."
            )
            self._loop.call_later(_RETRY_S, self._listen)
            return
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        listener.setblocking(False)
        self._lender.set_listener(listener)

    def _decide(self) -> None:
        listener = self._lender.listener
        if self._server is None or listener is None or self._stopping.is_set():
            return
        # A proxy that knows no routes yet would answer 404.
        is_needed = not self._lender.is_lent and self._has_routes
        self._server.accept_on(listener if is_needed else None)
        self._port, self._problem = listener.getsockname()[1], ""
