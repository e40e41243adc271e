"""Drivers: letting them attach, and ending their jobs when they go."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from raylite._base.calls import call
from raylite._base.limits import describe_failure
from raylite._core.scheduler.records import Process
from raylite._daemon.exit_watch import ExitWatch
from raylite._protocol import control

if TYPE_CHECKING:
    from raylite._daemon.node import Node
    from raylite._daemon.workers.links import Link

_ACCEPT_PAUSE_S = 0.5
_VANISHED = "Its driver ended without shutting down: it was killed, or crashed."


class _Driver(NamedTuple):
    link: Link
    watch: ExitWatch | None
    owns_node: bool


class Drivers:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._drivers: dict[Process, _Driver] = {}
        self._listener = node.session.listen()
        self._listener.setblocking(False)
        self._listen()

    def processes(self) -> list[Process]:
        return list(self._drivers)

    def programs(self) -> list[Process]:
        """Those that have a job, and do more than ask things."""
        return [each for each in self._drivers if each.job and not each.job.settings["is_onlooker"]]

    def link_of(self, process: Process) -> Link:
        return self._drivers[process].link

    def admit(self, sock: socket.socket, owns_node: bool) -> None:
        """Welcome a driver. If it owns the node, the node ends with it."""
        node = self._node
        process = Process(node.scheduler.local.next_number())
        process.pid, uid = control.peer_of(sock)
        try:
            if uid != os.geteuid():
                raise PermissionError(f"the node belongs to user {os.geteuid()}, not {uid}")
            link = node.link(process, sock)
        except OSError as error:
            with sock, suppress(OSError):
                control.send(sock, ("refused", describe_failure("attach to the node", error)))
            if owns_node:
                node.stop("its driver could not attach")
            return
        link.on_hangup = gone = partial(self.drop, process, _VANISHED)
        # A driver in another pid namespace has no pid here.
        watch = ExitWatch(node.loop, process.pid, gone) if process.pid else None
        self._drivers[process] = _Driver(link, watch, owns_node)
        try:
            node.welcome(link)
        except OSError:
            gone()

    def join(self, process: Process, settings: dict[str, Any]) -> dict[str, Any]:
        settings["job_id"] = os.urandom(4).hex()
        command = settings.pop("entrypoint"), settings.pop("submission_id")
        self._node.agent.start_job(process, settings)
        if not settings["is_onlooker"]:
            self._node.history.job_began(process, *command)
        if "submission" in settings:
            driver = settings["submission"]["id"], settings["job_id"], process.pid
            self._node.agent.ask_head(None, "attach_submission", *driver)
        return settings

    def close(self) -> None:
        self._node.loop.unwatch(self._listener.fileno())
        self._listener.close()

    def listen_anew(self) -> None:
        """The socket's file has been removed."""
        listener = self._node.session.listen()
        listener.setblocking(False)
        self.close()
        self._listener = listener
        self._listen()

    def _listen(self) -> None:
        if not self._node.is_stopping:
            self._node.loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = call(self._listener.accept)
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._node.report_failure("accept a driver", error)
            self._node.loop.unwatch(self._listener.fileno())
            self._node.loop.later(_ACCEPT_PAUSE_S, self._listen)
            return
        self.admit(sock, owns_node=False)

    def drop(self, process: Process, failure: str) -> None:
        """Close its link and end its job, which has failed so unless it has ended already."""
        if process not in self._drivers:
            return
        link, watch, owns_node = self._drivers[process]
        if watch is not None:
            watch.close()
        link.close()
        del self._drivers[process]
        if process.job is not None:
            self._node.history.job_ended(process, failure)
            self._node.agent.end_job(process)
            self._node.reports.forget(process)
            process.peer = None  # The cycle would keep its job and rings until a collection.
        if owns_node:
            self._node.owner_gone()
