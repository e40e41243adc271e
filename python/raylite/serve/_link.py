"""A process's link to the controller: a thread that sends reports and receives tables.

The last table stays in force while the controller is away, so traffic does not depend on it.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import raylite
from raylite.exceptions import ActorDiedError, RayError, TaskCancelledError
from raylite.serve._router import Router
from raylite.serve._state import CONTROLLER_NAME, EMPTY_TABLE, NAMESPACE, Report, Table
from raylite.serve.context import DeploymentID
from raylite.serve.exceptions import RayServeException

_RETRY_S = 1.0


class Member(Protocol):
    """A replica or a proxy. The link's thread calls these methods."""

    id: str

    def facts(self) -> dict[str, Any]: ...

    def loads(self) -> dict[DeploymentID, float]: ...

    def on_table(self, table: Table) -> None: ...


class Link:
    def __init__(self, controller: Any, member: Member | None = None) -> None:
        self.controller = controller
        self.table = EMPTY_TABLE
        self.is_closed = False
        self._member = member
        self.id = member.id if member else os.urandom(8).hex()
        self._serials = itertools.count(time.time_ns())  # A restarted proxy keeps its id.
        self._routers: dict[tuple[DeploymentID, str | None, str | None], Router] = {}
        self.lock = threading.RLock()

    def open(self) -> Link:
        """Start the thread, and make this the link that the process's handles use."""
        global _current
        _current = self
        threading.Thread(target=self._follow, name="raylite-serve-link", daemon=True).start()
        return self

    def router(self, key: DeploymentID, code: str | None, server: str | None = None) -> Router:
        """Return the router for the handles of one version or of none, or for a server."""
        if (router := self._routers.get((key, code, server))) is None:
            with self.lock:
                router = self._routers.setdefault(
                    (key, code, server), Router(key, code, server, self.report_now)
                )
                router.update(self.table.rows.get(key))
        return router

    def apply(self, table: Table | None) -> None:
        with self.lock:
            if table is None or table.number <= self.table.number or self.is_closed:
                return
            # The routes come first: a request whose router fails it looks for its route again.
            if self._member is not None:
                self._member.on_table(table)
            for router in list(self._routers.values()):
                router.update(table.rows.get(router.key))
            self.table = table

    def report_now(self, then: Callable[[], None] = lambda: None) -> None:
        """Report without waiting. `then` is called once this process has the latest table."""

        def take(answer: Any) -> None:
            if answer.exception() is None:
                self.apply(answer.result())
            then()

        if (controller := self.controller) is None:
            then()
        else:
            controller.sync.remote(self._report(), False).future().add_done_callback(take)

    def close(self) -> None:
        with self.lock:
            # The handles would keep the records of dead actors.
            self.is_closed, self.controller, self.table = True, None, EMPTY_TABLE
            for router in list(self._routers.values()):
                router.close()

    def _report(self) -> Report:
        number, member = self.table.number, self._member
        loads = member.loads() if member else {}
        for router in list(self._routers.values()):
            if count := router.queued_calls:
                loads[router.key] = loads.get(router.key, 0) + count
        facts = member.facts() if member else {}
        return Report(self.id, next(self._serials), number, loads, facts)

    def _follow(self) -> None:
        while (controller := self.controller) is not None:
            try:
                self.apply(controller.sync.remote(self._report(), True).future().result())
            except TaskCancelledError:  # Along with the task that first used a handle here.
                pass
            except ActorDiedError:
                if self._member is None:
                    break
                time.sleep(_RETRY_S)  # Someone has killed it. Its successor adopts this process.
                self.controller = find_controller() or controller
            except RayError:
                if not raylite.is_initialized():
                    break
                time.sleep(_RETRY_S)
            except ValueError:  # The session has ended.
                break
        self.close()


_current: Link | None = None
_opening = threading.RLock()


def find_controller() -> Any:
    with suppress(ValueError):
        return raylite.get_actor(CONTROLLER_NAME, NAMESPACE)
    return None


def link_to(controller: Any) -> Link:
    with _opening:
        link = _current
        if link is not None and not link.is_closed:
            if link.controller == controller or link._member is not None:
                return link
            link.close()
        return Link(controller).open()


def current() -> Link:
    if (link := _current) is not None and not link.is_closed:
        return link
    if (controller := find_controller()) is None:
        raise RayServeException("Serve is not running on this cluster. Call serve.run() first.")
    return link_to(controller)
