"""Keeps a daemon in its cluster while a debugger is attached, and tells the others why it is slow.

The head needs no voucher, since only it declares deaths, and it discounts its own pauses.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from raylite._base.exits import has_exited
from raylite._base.limits import describe_failure
from raylite._base.tracing import tracer_of
from raylite._protocol import control

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.node import Node

_LOOK_S = 0.25

Ready = Callable[[str | None], None]  # It is given the reason, if the node cannot be guarded.


class Guard:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._debuggers: set[int] = set()  # They may not have attached yet.
        self._told: set[Member] = set()
        self._voucher: socket.socket | None = None
        self._waiting: list[Ready] = []  # For the voucher to start.
        self._is_on = False

    def expect(self, debugger_pid: int, ready: Ready) -> None:
        """Guard the node until that process has ended, and no other is attached."""
        self._debuggers.add(debugger_pid)
        if not self._is_on:
            self._is_on = True
            self._look()
        if self._waiting:
            self._waiting.append(ready)
        elif self._node.role == "head" or self._voucher is not None:
            ready(None)
        else:
            self._waiting.append(ready)
            try:
                self._start_voucher()
            except OSError as error:
                self._answer(describe_failure("start a process to vouch for the node", error))

    def _start_voucher(self) -> None:
        membership = self._node.membership
        assert membership is not None
        token, use_tls = membership.credentials.token, membership.credentials.use_tls
        hello = membership.hello(0, "vouch")
        ours, theirs = control.socket_pair()
        with theirs:
            try:
                control.send(ours, (membership.head_address, token, use_tls, hello))
                control.spawn("raylite._daemon.member.heartbeat_proxy", theirs, 2, os.environ)
            except OSError:
                ours.close()
                raise
        self._voucher = ours
        self._node.loop.watch(ours.fileno(), self._read)

    def _read(self) -> None:
        assert self._voucher is not None
        if control.receive(self._voucher)[0]:
            self._answer(None)
        else:
            self._end_voucher()

    def _end_voucher(self) -> None:
        if self._voucher is not None:
            self._node.loop.unwatch(self._voucher.fileno())
            self._voucher.close()
            self._voucher = None
        self._answer(f"Its voucher has ended. See {self._node.session.daemon_log}.")

    def _answer(self, problem: str | None) -> None:
        waiting, self._waiting = self._waiting, []
        for ready in waiting:
            ready(problem)

    def _look(self) -> None:
        agent = self._node.agent
        self._debuggers = {pid for pid in self._debuggers if pid and not has_exited(pid)}
        self._is_on = bool(self._debuggers or tracer_of(os.getpid()))
        if self._is_on:
            for member in set(agent.living()) - self._told:
                self._told.add(member)
                agent.bus.send(member, ("debugged", True))
            self._node.loop.later(_LOOK_S, self._look)
        else:
            while self._told:
                agent.bus.send(self._told.pop(), ("debugged", False))
            self._end_voucher()
