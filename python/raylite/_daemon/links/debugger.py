"""Keeps a daemon in its cluster while a debugger is attached, and tells other nodes of it.

The head needs no heartbeat proxy, since only the head declares deaths, and it discounts its own
pauses.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable

from raylite._base.exits import has_exited
from raylite._base.limits import describe_failure
from raylite._base.tracing import tracer_of
from raylite._core.cluster.bus import MessageBus
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Member
from raylite._daemon.net.endpoint import Endpoint
from raylite._protocol import control, messages
from raylite._protocol.greetings import Heartbeat

_LOOK_S = 0.25

# Called with None once the node is guarded, or with why it cannot be.
Ready = Callable[[str | None], None]


class DebuggerGuard:
    def __init__(self, loop: Loop, endpoint: Endpoint, bus: MessageBus, log_path: str) -> None:
        self._loop = loop
        self._endpoint = endpoint
        self._bus = bus
        self._log_path = log_path
        self._debuggers: set[int] = set()  # The pids of debuggers, which may not have attached yet.
        self._told: set[Member] = set()
        self._proxy: socket.socket | None = None
        self._waiting: list[Ready] = []  # The callbacks that wait for the heartbeat proxy to start.
        self._is_on = False

    def expect(self, debugger_pid: int, ready: Ready) -> None:
        """Guard the node until `debugger_pid` has ended, and no debugger is attached."""
        self._debuggers.add(debugger_pid)
        if not self._is_on:
            self._is_on = True
            self._look()
        if self._waiting:
            self._waiting.append(ready)
        elif self._endpoint.role == "head" or self._proxy is not None:
            ready(None)
        else:
            self._waiting.append(ready)
            try:
                self._start_proxy()
            except OSError as error:
                self._answer(
                    describe_failure("start a process to send the node's heartbeats", error)
                )

    def _start_proxy(self) -> None:
        endpoint = self._endpoint
        token, use_tls = endpoint.credentials.token, endpoint.credentials.use_tls
        hello = endpoint.hello(0, Heartbeat()).wire
        ours, theirs = control.socket_pair()
        with theirs:
            try:
                control.send(ours, (endpoint.head_address, token, use_tls, hello))
                control.spawn("raylite._daemon.links.heartbeat_proxy", theirs, 2, os.environ)
            except OSError:
                ours.close()
                raise
        self._proxy = ours
        self._loop.watch(ours.fileno(), self._read)

    def _read(self) -> None:
        assert self._proxy is not None
        if control.receive(self._proxy)[0]:
            self._answer(None)
        else:
            self._end_proxy()

    def _end_proxy(self) -> None:
        if self._proxy is not None:
            self._loop.unwatch(self._proxy.fileno())
            self._proxy.close()
            self._proxy = None
        self._answer(f"Its heartbeat proxy has ended. See {self._log_path}.")

    def _answer(self, problem: str | None) -> None:
        waiting, self._waiting = self._waiting, []
        for ready in waiting:
            ready(problem)

    def _look(self) -> None:
        self._debuggers = {pid for pid in self._debuggers if pid and not has_exited(pid)}
        self._is_on = bool(self._debuggers or tracer_of(os.getpid()))
        if self._is_on:
            living = set(self._bus.living())
            for member in living - self._told:
                self._bus.send(member, messages.DebuggerChanged(True))
            self._told = living
            self._loop.later(_LOOK_S, self._look)
        else:
            while self._told:
                self._bus.send(self._told.pop(), messages.DebuggerChanged(False))
            self._end_proxy()
