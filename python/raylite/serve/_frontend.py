"""The ASGI application of every server: finds a request's deployment, and a replica for it.

In a replica, a request for its own deployment runs in place. One that finds it full waits for a
slot here and for one in any other replica, and takes the first.
"""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from typing import Any, Protocol

from raylite.exceptions import RayError
from raylite.serve import _metrics
from raylite.serve._asgi import Receive, Scope, Send, replay, send_body
from raylite.serve._exchange import Exchange
from raylite.serve._forwarding import Forwarder
from raylite.serve._gate import Gate
from raylite.serve._link import Link
from raylite.serve._router import Lease, Router
from raylite.serve._state import EMPTY_TABLE, Table
from raylite.serve.config import HTTPOptions
from raylite.serve.context import DeploymentID
from raylite.serve.exceptions import DeploymentUnavailableError

MAX_WAITING = 1000  # For each deployment, unless it sets max_queued_requests.


class Local(Protocol):
    """The replica that a frontend is in."""

    key: DeploymentID
    gate: Gate
    is_public: bool

    def has_model(self, model_id: str) -> bool: ...

    async def respond(
        self, scope: Scope, receive: Receive, send: Send, request_id: str, model_id: str
    ) -> tuple[int, str] | None: ...


class _Turn:
    """Its future gets a lease from a router, None from the local gate, or an error."""

    def __init__(self, model_id: str) -> None:
        self.model_id = model_id
        self.can_fail = True  # Not while it also waits at the local gate.
        self._loop = asyncio.get_running_loop()
        self.future: asyncio.Future[Any] = self._loop.create_future()

    def grant(self, lease: Lease) -> None:
        self._loop.call_soon_threadsafe(self._take, lease)

    def fail(self, error: BaseException) -> None:
        if self.can_fail:
            self._loop.call_soon_threadsafe(self._take, error)

    def _take(self, outcome: Lease | BaseException) -> None:
        if not self.future.done():
            self.future.set_result(outcome)
        elif isinstance(outcome, Lease):
            outcome.abandon()


class Frontend:
    def __init__(
        self, link: Link, member_id: str, node_id: str, options: HTTPOptions, local: Local | None
    ) -> None:
        self.table: Table = EMPTY_TABLE
        self.waiting: Counter[DeploymentID] = Counter()
        self.forwarder = Forwarder()
        self._link, self._id, self._node_id = link, member_id, node_id
        self._options, self._local = options, local
        self._loop = asyncio.get_running_loop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, timer, key = Exchange(scope, receive, send), None, None
        if (timeout_s := self._options.request_timeout_s) and exchange.is_http:
            text = f"The request took over {timeout_s:g} s (request_timeout_s)."
            timer = self._loop.call_later(timeout_s, exchange.abort, 408, text)
        try:
            path = scope["path"][len(self._options.root_path) :]
            failure = exchange.failure
            if failure is not None or (path[:3] == "/-/" and await self._describe(path, exchange)):
                pass
            elif (key := self._route(path, scope)) is None:
                failure = 404, "No application has this path. /-/routes lists their prefixes."
            elif (local := self._runs_here(key, exchange)) is not None and local.gate.try_enter():
                failure = await local.respond(
                    scope, exchange.receive, exchange.send, exchange.id, exchange.model_id
                )
            else:
                failure = await self._serve_later(path, key, scope, exchange)
        except asyncio.CancelledError:
            failure = 500, "Internal Server Error"
        finally:
            if timer is not None:
                timer.cancel()
        if (failure := exchange.failure or failure) is not None:
            await exchange.fail(*failure)
        if (status := exchange.status or (failure[0] if failure else 0)) >= 400:
            _metrics.count_http_error(key, status)

    def _route(self, path: str, scope: Scope) -> DeploymentID | None:
        for prefix, key in self.table.routes:
            if prefix == "/":
                return key
            if path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/"):
                scope["root_path"] = self._options.root_path + prefix
                return key
        return None

    async def _describe(self, path: str, exchange: Exchange) -> bool:
        if not exchange.is_http or path not in ("/-/routes", "/-/healthz"):
            return False
        if self._node_id in self.table.draining_nodes:
            await send_body(exchange.send, 503, b"This node is being drained.")
        elif path == "/-/healthz":
            await send_body(exchange.send, 200, b"success")
        else:
            routes = json.dumps({prefix: key.app_name for prefix, key in self.table.routes})
            await send_body(exchange.send, 200, routes.encode(), b"application/json")
        return True

    def _router(self, key: DeploymentID) -> Router:
        return self._link.router(key, None, self._id)

    def _runs_here(self, key: DeploymentID, exchange: Exchange) -> Local | None:
        local = self._local
        if local is None or key != local.key:
            return None
        model_id = exchange.model_id
        if model_id and not local.has_model(model_id) and self._router(key).has_model(model_id):
            return None
        # A stopping replica may hold the resources that its successor waits for.
        return local if local.is_public or not self._router(key).has_replicas else None

    async def _serve_later(
        self, path: str, key: DeploymentID, scope: Scope, exchange: Exchange
    ) -> tuple[int, str] | None:
        row = self.table.rows.get(key)
        limit = row.max_queued_requests if row and row.max_queued_requests > 0 else MAX_WAITING
        body, has_waited = None, False
        while True:
            turn, router, local = _Turn(exchange.model_id), self._router(key), None
            outcome: Any = router.try_lease(turn)
            if outcome is None:
                if not has_waited and self.waiting[key] >= limit:
                    return 503, f"Too many requests wait (max_queued_requests={limit})."
                local = self._runs_here(key, exchange)
                outcome = await self._wait(turn, key, router, local, exchange, has_waited)
                has_waited = True
            if local is not None and outcome is None:
                receive = exchange.receive if body is None or not exchange.is_http else replay(body)
                return await local.respond(
                    scope, receive, exchange.send, exchange.id, exchange.model_id
                )
            if isinstance(outcome, DeploymentUnavailableError):
                # An update may have given the route to a deployment of another name.
                if (successor := self._route(path, scope)) is None or successor == key:
                    return 503, "The deployment is unavailable. serve.status() says why."
                key = successor
                continue
            try:
                if body is None:
                    body = await self.forwarder.read_body(exchange)
            except BaseException:
                outcome.abandon()
                raise
            try:
                has_begun, failure = await self.forwarder.send(outcome, scope, body, exchange)
            except RayError:  # The controller reports the death, with its cause.
                return 500, "The replica was lost while it had this request."
            if has_begun:
                return failure

    async def _wait(
        self,
        turn: _Turn,
        key: DeploymentID,
        router: Router,
        local: Local | None,
        exchange: Exchange,
        is_retry: bool,
    ) -> Any:
        future, timeout_s = turn.future, self._options.queue_timeout_s
        text = "No replica took the request in time (queue_timeout_s)."
        timer = self._loop.call_later(timeout_s, exchange.abort, 503, text)
        self.waiting[key] += 1
        if local is not None:
            local.gate.join(future)
            turn.can_fail = False
        router.submit(turn, is_retry)
        try:
            return await future
        except asyncio.CancelledError:
            if future.cancelled():
                pass
            elif isinstance(outcome := future.result(), Lease):
                outcome.abandon()
            elif outcome is None and local is not None:
                local.gate.leave()
            raise
        finally:
            timer.cancel()
            self.waiting[key] -= 1
            if local is not None:
                local.gate.withdraw(future)
            router.withdraw(turn)
