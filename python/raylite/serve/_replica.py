"""The actor that is one replica of a deployment.

It takes its orders from the table, and tells its state in its reports. A replica lives for one
incarnation: if the core restarts it, it refuses every call until the controller kills it.
"""

from __future__ import annotations

import asyncio
import base64
import logging
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

import raylite
from raylite.serve import _forwarding, _pickling, context, multiplex
from raylite.serve._asgi import Message, Receive, Scope, Send
from raylite.serve._gate import Gate
from raylite.serve._member import Member
from raylite.serve._metrics import ReplicaMetrics
from raylite.serve._router import Refusal
from raylite.serve._servable import Servable, describe, is_stream
from raylite.serve._sharing import Borrower
from raylite.serve._state import NAMESPACE, STREAM_LEAD, Settings, Table
from raylite.serve.context import DeploymentID
from raylite.serve.exceptions import BackPressureError, DeploymentUnavailableError
from raylite.util import pickling

_FAILED_CHECKS = 3  # In a row, after which the replica is replaced.

logger = logging.getLogger("ray.serve")


class ServeReplica(Member):
    def __init__(self, replica_id: str, key: DeploymentID, launcher: str, code: str) -> None:
        self.key = key
        self.gate = Gate()
        self.is_public = self._is_ready = False
        self._life: asyncio.Task[str] | None = None
        self._frontend = None
        if raylite.get_runtime_context().was_current_actor_reconstructed:
            return
        super().__init__(replica_id)
        self._servable = Servable(key.name, self.gate)
        self._metrics = ReplicaMetrics(key)
        self._settings = Settings()
        self._changed = asyncio.Event()  # The settings have come, or changed.
        self._user_config: str | None = None
        self._rejected_config: tuple[str | None, str] | None = None
        self._problem = ""
        self._pinged_at: float | None = None  # While the event loop has yet to answer.
        self._borrower: Borrower | None = None
        self._peer_count = 0
        self._busy_s, self._last_load = 0.0, (time.monotonic(), 0.0, 0.0)
        self._life = asyncio.create_task(self._live(launcher, code))
        multiplex._on_change = self._link.report_now
        self._link.open()

    # Calls from the controller and from routers.

    async def run(self) -> str:
        """Return when the replica has ended, with the reason."""
        return "Its process has died." if self._life is None else await asyncio.shield(self._life)

    async def reserve(self) -> tuple[int, bool] | Refusal:
        """Return a ticket for the next free slot, and whether that is the last one."""
        if not self._is_open():
            return Refusal(True)
        return await self.gate.reserve(), not self.gate.has_room

    async def give_back(self, ticket: int) -> None:
        self.gate.give_back(ticket)

    async def call(self, request: tuple[Any, ...], arguments: Any) -> Any:
        ticket, method, request_id, model_id, inputs = request
        if (refusal := self._admit(ticket)) is not None:
            return refusal
        with _Running(self, request_id, model_id):
            args, kwargs = await _resolve(arguments, inputs)
            result = await self._servable.call(method, *args, **kwargs)
            if is_stream(result):
                raise TypeError(
                    f"{self.key.name}.{method}() is a generator. Call it through "
                    "handle.options(stream=True)."
                )
            return result

    @raylite.method(_generator_backpressure_num_objects=STREAM_LEAD)
    async def stream(self, request: tuple[Any, ...], arguments: Any) -> AsyncIterator[Any]:
        ticket, method, request_id, model_id, inputs = request
        if (refusal := self._admit(ticket)) is not None:
            raise refusal
        with _Running(self, request_id, model_id):
            args, kwargs = await _resolve(arguments, inputs)
            result = await self._servable.call(method, *args, **kwargs)
            if not is_stream(result):
                raise TypeError(
                    f"{self.key.name}.{method}() is not a generator. Call it without stream=True."
                )
            async with aclosing(self._servable.items(result)) as items:  # type: ignore[type-var]
                async for item in items:
                    yield item
                    _end_if_unread()

    @raylite.method(_generator_backpressure_num_objects=4)
    async def forward(self, request: tuple[Any, ...], source: Any) -> AsyncIterator[list[Message]]:
        ticket, scope, request_id, model_id = request
        if (refusal := self._admit(ticket)) is not None:
            raise refusal
        respond = partial(self.respond, scope, request_id=request_id, model_id=model_id)
        async with aclosing(_forwarding.relay(respond, source)) as batches:  # type: ignore[type-var]
            async for batch in batches:
                yield batch
                _end_if_unread()

    # What the frontend and the link use.

    async def respond(
        self, scope: Scope, receive: Receive, send: Send, request_id: str, model_id: str
    ) -> tuple[int, str] | None:
        """Run an HTTP request that has a slot. Return the error to answer with, if any."""
        try:
            with _Running(self, request_id, model_id):
                await self._servable.respond(scope, receive, send)
        except (BackPressureError, DeploymentUnavailableError):
            return 503, "A deployment that this request needs is overloaded or unavailable."
        except Exception as error:
            where = f"{scope.get('method', 'WebSocket')} {scope['path']!r}"
            logger.error("The request %r (%s) failed:\n%s", request_id, where, describe(error))
            return 500, "Internal Server Error"
        return None

    def has_model(self, model_id: str) -> bool:
        return model_id in multiplex._model_ids

    def facts(self) -> dict[str, Any]:
        self._watch_loop()
        return {
            "app": self.key.app_name,
            "is_ready": self._is_ready,
            "is_delayed": self._stopping.is_set() and self._is_queueing,
            "node_id": self._node_id,
            "user_config": self._user_config,
            "rejected_config": self._rejected_config,
            "problem": self._problem,
            "awaits_socket": self._should_accept(self._link.table)
            and (self._server is None or self._server.listener is None),
            "models": multiplex._model_ids,
        }

    def loads(self) -> dict[DeploymentID, float]:
        """Short requests, which a sample would miss, count by the time that they took."""
        now, (then, busy_s, mean) = time.monotonic(), self._last_load
        if now - then >= self._link.table.report_s / 2:
            mean = (self._busy_s - busy_s) / (now - then)
            self._last_load = now, self._busy_s, mean
        loads = super().loads()
        limit = self._settings.max_ongoing_requests
        if load := max(self.gate.ongoing, min(mean, limit)):
            loads[self.key] = loads.get(self.key, 0) + load
        return loads

    def on_table(self, table: Table) -> None:
        row = table.rows.get(self.key)
        self.is_public = any(t.id == self.id and t.is_public for t in (row.targets if row else ()))
        super().on_table(table)

    # Its life.

    def _watch_loop(self) -> None:
        """Runs on the link's thread. A blocked event loop cannot time its own health check."""
        now, pinged_at = time.monotonic(), self._pinged_at
        if pinged_at is None and self._is_ready:
            self._pinged_at = now
            self._loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        elif pinged_at and now - pinged_at > (timeout_s := self._settings.health_check_timeout_s):
            self._pinged_at = now
            problem = f"A coroutine has blocked the event loop for over {timeout_s:g} s."
            if self._servable.has("check_health"):
                self._problem = f"check_health() cannot run. {problem}"
            else:
                logger.warning("%s `raylite stack` shows it. Slow code belongs in a def.", problem)

    def _is_open(self) -> bool:
        return self._is_ready and not self._stopping.is_set()

    def _admit(self, ticket: int | None) -> Refusal | None:
        if self.gate.redeem(ticket):
            return None
        if not self._is_open():
            return Refusal(True)
        return None if self.gate.try_enter() else Refusal(False)

    def _follow(self, table: Table) -> None:
        if (settings := table.members.get(self.id)) is None:
            self._stopping.set()
        else:
            if settings != self._settings or not self._is_ready:
                self._settings = settings
                self._changed.set()
            self.gate.set_limit(settings.max_ongoing_requests)
            logger.setLevel(settings.log_level)
        if self._should_accept(table):
            self._listen(table)
        elif self._server is not None and self._borrower is not None:
            self._server.leave(self._borrower.hand_over)
            self._borrower.give_back()

    def _should_accept(self, table: Table) -> bool:
        is_alone = [key for _, key in table.routes] == [self.key]
        has_proxy = self._node_id in table.members
        return is_alone and has_proxy and self.is_public and self.id in table.members

    def _on_listener(self, listener: socket.socket) -> None:
        assert self._server is not None
        self._server.accept_on(listener)
        self._loop.call_soon(self._link.report_now)  # After the proxy has been told.

    def _listen(self, table: Table) -> None:
        assert table.http is not None
        server = self._server or self._make_server(table.http, self)
        self._borrower = self._borrower or Borrower(self._node_id, self._on_listener)
        self._borrower.borrow()
        count = sum(
            t.is_public and t.node_id == self._node_id for t in table.rows[self.key].targets
        )
        if count > self._peer_count > 0:
            server.generation += 1  # Its clients connect again, and so reach the new replicas too.
        self._peer_count, server.has_peers = count, count > 1

    async def _live(self, launcher: str, code: str) -> str:
        _set_up_logger()
        starting = asyncio.create_task(self._start(launcher, code))
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not starting.done():
            return "It was stopped as it started."
        if failure := starting.result():
            return failure
        self._is_ready = True
        self._link.report_now()
        chores = [asyncio.create_task(each) for each in (self._configure(), self._check_health())]
        await stopping
        for chore in chores:
            chore.cancel()
        timeout_s = self._settings.graceful_shutdown_timeout_s
        if not await self._finish_requests(lambda: not self.gate.ongoing, timeout_s):
            logger.warning(
                "Requests were still running %g s after the replica was told to stop, and fail. To "
                "give them longer, raise graceful_shutdown_timeout_s.",
                timeout_s,
            )
        try:
            await self._servable.end()
        except Exception as error:
            logger.error("The deployment failed as it ended:\n%s", describe(error))
        sys.stdout.flush()
        return "It was stopped."

    async def _start(self, launcher: str, code: str) -> str:
        """Return the traceback, if the deployment cannot start."""
        context._replica = own = context.ReplicaContext(context.ReplicaID(self.id, self.key))
        try:
            payload = await raylite.get_actor(launcher, NAMESPACE).payload.remote(self.key.name)
            await self._changed.wait()
            await self._servable.construct(*_pickling.load(payload, self.key.app_name, code))
            own.servable_object = self._servable.object
            await self._servable.start_app()
            await self._reconfigure(self._settings.user_config)
            if self._servable.has("check_health"):
                await self._servable.call("check_health")
        except (Exception, SystemExit) as error:
            return describe(error)
        return ""

    async def _reconfigure(self, user_config: str | None) -> None:
        if user_config is not None:
            await self._servable.call("reconfigure", pickling.loads(base64.b64decode(user_config)))
        self._user_config = user_config

    async def _configure(self) -> None:
        while True:
            self._changed.clear()
            wanted, rejected = self._settings.user_config, self._rejected_config
            # A `reconfigure` that raised may have done half its work, so the old one runs again.
            if wanted != (rejected[0] if rejected else self._user_config):
                try:
                    await self._reconfigure(wanted)
                    self._rejected_config = None
                except Exception as error:
                    self._rejected_config = wanted, f"reconfigure() failed:\n{describe(error)}"
                self._link.report_now()
            await self._changed.wait()

    async def _check_health(self) -> None:
        failed_count = 0
        while self._servable.has("check_health") and failed_count < _FAILED_CHECKS:
            await asyncio.sleep(self._settings.health_check_period_s)
            timeout_s = self._settings.health_check_timeout_s
            check = asyncio.create_task(self._servable.call("check_health"))
            await asyncio.wait([check], timeout=timeout_s)
            if check.cancel():
                problem = f"check_health() took over {timeout_s:g} s (health_check_timeout_s)."
            elif (error := check.exception()) is not None:
                problem = f"check_health() failed:\n{describe(error)}"
            else:
                failed_count = 0
                continue
            if (failed_count := failed_count + 1) == _FAILED_CHECKS:
                self._problem = problem
                self._link.report_now()


class _Running(context._Request):
    """The time that a request has its slot: its context, its metrics, and the slot's release."""

    __slots__ = ("_began_at", "_replica")

    def __init__(self, replica: ServeReplica, request_id: str, model_id: str) -> None:
        self._replica, self._began_at = replica, time.monotonic()
        self.id, self.model_id, self.children, self.on_end = request_id, model_id, set(), []

    def __enter__(self) -> None:
        context._request.set(self)  # Each request is a task, with a context of its own.

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        replica, seconds = self._replica, time.monotonic() - self._began_at
        replica.gate.leave()
        replica._busy_s += seconds
        replica._metrics.count(seconds)
        if kind is None and not self.on_end:
            self.on_end = None
        elif kind is not None and issubclass(kind, Exception):
            replica._metrics.errors.inc()
            self.end(is_cancelled=False)
        else:
            self.end(is_cancelled=kind is not None)


async def _resolve(arguments: Any, inputs: dict[Any, Any]) -> tuple[Any, Any]:
    """Put the results of other requests in their places, and replace refs by their values."""
    args, kwargs = arguments
    for place, value in (*enumerate(args), *kwargs.items()):
        given = inputs.get(place, value)
        if isinstance(given, raylite.ObjectRef):
            given = await given
        if given is not value:
            (args if isinstance(place, int) else kwargs)[place] = given
    return args, kwargs


def _end_if_unread() -> None:
    """A reader that has died cannot cancel its stream, which would keep its slot for ever."""
    if raylite.get_runtime_context().is_stream_dropped():
        raise asyncio.CancelledError


def _set_up_logger() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False
