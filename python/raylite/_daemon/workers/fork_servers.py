"""The daemon's fork servers, from which workers are forked.

A fork server is started with its workers' variables, since Python, the C library and other
libraries read theirs at start-up or on import. Only the most recently used fork servers are kept.
One that is retired leaves its workers running, and the daemon becomes their parent.
"""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from raylite._base.exits import describe_exit, kill_group
from raylite._base.limits import describe_failure
from raylite._base.logfile import log_tail
from raylite._base.machine import THREAD_VARIABLES
from raylite._base.syscalls import adopt_orphans
from raylite._core.node.forks import reap_children
from raylite._core.node.loop import Loop
from raylite._protocol import control
from raylite._protocol.runtime_env import SPEC_VARIABLE
from raylite._protocol.variables import Environment, process_variables

# The command for a fork server in another interpreter. It is empty for the node's own interpreter.
Command = tuple[str, ...]
_Key = tuple[Environment, int, Command]

_MODULE = "raylite._worker.fork_server"
_DEFAULT_KEY = (), 1, ()
_FORKS_IN_FLIGHT = 8
_KEPT_SERVERS = 8
_UNUSED_LIFE_S = 10.0


class PendingWorker(Protocol):
    """A worker that is to be forked, or has been."""

    def has_started(self) -> bool: ...
    def open_descriptors(self) -> list[int]: ...
    def forked(self, pid: int) -> None: ...
    def refuse(self, report: str) -> None: ...
    def orphan(self, report: str) -> None: ...


class ForkServer:
    def __init__(
        self,
        loop: Loop,
        log_path: str,
        on_exit: Callable[[int, int], None],
        environment: Environment,
        thread_count: int,
        command: Command,
    ) -> None:
        variables = process_variables(environment)
        # Most pools fall back on OMP_NUM_THREADS, so a user who sets that has set them all.
        given = variables.get("OMP_NUM_THREADS", "")
        for name in THREAD_VARIABLES:
            variables.setdefault(name, given if given.isdigit() else str(thread_count))
        # With larger thread pools, importing numpy starts threads, which do not survive a fork.
        self._may_preload = all(variables[name] == "1" for name in THREAD_VARIABLES[:4])
        self._preloaded: set[str] = set()
        self._loop = loop
        self._log_path = log_path
        self._on_exit = on_exit
        self._waiting: deque[PendingWorker] = deque()
        self._forking: deque[PendingWorker] = deque()
        self.workers: set[PendingWorker] = set()
        self.last_used_at = time.monotonic()
        self._socket, theirs = control.socket_pair()
        with theirs:
            try:
                self.pid = control.spawn(list(command) or _MODULE, theirs, 2, variables)
            except BaseException:
                self._socket.close()
                raise
        self._socket.setblocking(False)
        loop.watch(self._socket.fileno(), self._read)

    def preload_numpy(self) -> None:
        if self._may_preload:
            self._may_preload = False
            with suppress(OSError):
                control.send(self._socket, ("preload",))

    def preload(self, modules: list[str]) -> None:
        for name in set(modules) - self._preloaded:
            with suppress(OSError):
                control.send(self._socket, ("preload_module", name))
                self._preloaded.add(name)

    def fork(self, worker: PendingWorker) -> None:
        self.workers.add(worker)
        self._waiting.append(worker)
        self._ask()

    def retire(self) -> None:
        if self.workers:
            # The fork server exits by itself, so it first reports each worker that it has reaped.
            self._socket.shutdown(socket.SHUT_WR)
        else:
            kill_group(self.pid)

    def died(self, code: int) -> None:
        while self._read():
            pass
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        log, report = self._log_path, ""
        for worker in list(self.workers):
            if not (report or worker.has_started()):
                report = (
                    f"The fork server that starts workers (pid {self.pid}) {describe_exit(code)}. "
                    f"Its log is {log}.{log_tail(log)}"
                )
            worker.orphan(report)

    def _ask(self) -> None:
        while self._waiting and len(self._forking) < _FORKS_IN_FLIGHT:
            worker = self._waiting.popleft()
            try:
                fds = worker.open_descriptors()
                try:
                    control.send(self._socket, ("fork",), fds)
                finally:
                    control.close_all(fds)
            except ConnectionError:
                return  # The fork server has died, and `died` will say how.
            except OSError as error:
                worker.refuse(describe_failure("start a worker", error))
            else:
                self._forking.append(worker)

    def _read(self) -> bool:
        try:
            message, _ = control.receive(self._socket)
        except BlockingIOError:
            return False
        if not message:
            self._loop.unwatch(self._socket.fileno())
            return False
        if message[0] == "exited":
            self._on_exit(*message[1:])
        elif message[0] == "forked":
            self._forking.popleft().forked(message[1])
        else:
            self._forking.popleft().refuse(message[1])
        self._ask()
        return True


class ForkServers:
    def __init__(self, loop: Loop, log_path: str) -> None:
        self._loop = loop
        self._log_path = log_path
        # Gets the pid and exit code of a worker, or of another child of the daemon.
        self.on_exit: Callable[[int, int], None] = lambda pid, code: None
        # Those that take requests, the least recently used first.
        self._fork_servers: dict[_Key, ForkServer] = {}
        self._by_pid: dict[int, ForkServer] = {}  # Retired ones too, until they are reaped.
        # When a fork server ends, its workers become the daemon's children.
        self._adopts_workers = adopt_orphans()
        self._uses_numpy = False

    def prepare(self, uses_numpy: bool) -> None:
        """Start the fork server that most tasks use, so that it is ready for the first task."""
        self.get(*_DEFAULT_KEY)
        if uses_numpy:
            self.preload_numpy()

    def preload_numpy(self) -> None:
        """Import numpy in the fork servers. A client has imported it, so workers likely will."""
        if not self._uses_numpy:
            self._uses_numpy = True
            for fork_server in self._fork_servers.values():
                fork_server.preload_numpy()

    def get(self, environment: Environment, thread_count: int, command: Command) -> ForkServer:
        # Workers enter their folders after the fork, so files alone need no fork server of their
        # own.
        key = tuple(item for item in environment if item[0] != SPEC_VARIABLE), thread_count, command
        if (fork_server := self._fork_servers.pop(key, None)) is None:
            self._retire_down_to(_KEPT_SERVERS - 1)
            fork_server = ForkServer(self._loop, self._log_path, self._exited, *key)
            self._by_pid[fork_server.pid] = fork_server
            if self._uses_numpy:
                fork_server.preload_numpy()
        self._fork_servers[key] = fork_server
        return fork_server

    def pids(self) -> list[int]:
        return list(self._by_pid)

    def reap(self) -> None:
        """Collect the daemon's children: fork servers, and the workers of dead fork servers."""
        for pid, code in reap_children():
            if (dead := self._by_pid.pop(pid, None)) is None:
                self._exited(pid, code)
            else:
                self._fork_servers = {k: v for k, v in self._fork_servers.items() if v is not dead}
                dead.died(code)

    def _exited(self, pid: int, code: int) -> None:
        self.on_exit(pid, code)

    def retire_unused(self) -> None:
        now = time.monotonic()
        for key, fork_server in list(self._fork_servers.items()):
            if fork_server.workers:
                fork_server.last_used_at = now
            elif key != _DEFAULT_KEY and now - fork_server.last_used_at > _UNUSED_LIFE_S:
                self._fork_servers.pop(key).retire()
        self._retire_down_to(_KEPT_SERVERS)

    def retire_unused_of(self, command: Command) -> None:
        """The interpreter of this command may now be removed from the cache."""
        for key, fork_server in list(self._fork_servers.items()):
            if key[2] == command and not fork_server.workers:
                self._fork_servers.pop(key).retire()

    def _retire_down_to(self, count: int) -> None:
        for key, fork_server in list(self._fork_servers.items()):
            if len(self._fork_servers) <= count:
                return
            # A worker that is starting may still be in its fork server's process group. A command
            # may be a wrapper, such as a sandbox, whose end would end the workers.
            can_leave_workers = self._adopts_workers and not key[2]
            if key != _DEFAULT_KEY and all(
                can_leave_workers and worker.has_started() for worker in fork_server.workers
            ):
                self._fork_servers.pop(key).retire()

    def close(self) -> None:
        for pid in self.pids():
            kill_group(pid)
        for pid in self.pids():
            os.waitpid(pid, 0)
        reap_children()
