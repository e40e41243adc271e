"""The daemon's fork servers: one process for each environment, from which workers are forked."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from raylite._base.exits import describe_exit, kill_group
from raylite._base.limits import describe_failure
from raylite._base.logfile import log_tail
from raylite._base.machine import THREAD_VARIABLES
from raylite._core.node.forks import reap_children
from raylite._core.node.loop import Loop
from raylite._protocol import control
from raylite._protocol.runtime_env import SPEC_VARIABLE
from raylite._protocol.variables import Environment, process_variables

# The command for a fork server in another interpreter. It is empty for the node's own interpreter.
Command = tuple[str, ...]

_MODULE = "raylite._worker.fork_server"
_DEFAULT_KEY = (), 1, ()
_FORKS_IN_FLIGHT = 8
_UNUSED_LIFE_S = 10.0


class PendingWorker(Protocol):
    """A worker that is to be forked, or has been."""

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

    def died(self, code: int) -> None:
        while self._read():
            pass
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        log = self._log_path
        for worker in list(self.workers):
            worker.orphan(
                f"The fork server that starts workers (pid {self.pid}) {describe_exit(code)}. "
                f"Its log is {log}.{log_tail(log)}"
            )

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
        self._fork_servers: dict[tuple[Environment, int, Command], ForkServer] = {}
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
        if key not in self._fork_servers:
            self._fork_servers[key] = ForkServer(self._loop, self._log_path, self._exited, *key)
            if self._uses_numpy:
                self._fork_servers[key].preload_numpy()
        return self._fork_servers[key]

    def pids(self) -> list[int]:
        return [fork_server.pid for fork_server in self._fork_servers.values()]

    def reap(self) -> None:
        """Collect the daemon's children: fork servers, and the workers of dead fork servers."""
        for pid, code in reap_children():
            key = next((k for k, each in self._fork_servers.items() if each.pid == pid), None)
            if key is None:
                self._exited(pid, code)
            else:
                self._fork_servers.pop(key).died(code)

    def _exited(self, pid: int, code: int) -> None:
        self.on_exit(pid, code)

    def retire_unused(self) -> None:
        now = time.monotonic()
        for key, fork_server in self._fork_servers.items():
            if fork_server.workers:
                fork_server.last_used_at = now
            elif key != _DEFAULT_KEY and now - fork_server.last_used_at > _UNUSED_LIFE_S:
                kill_group(fork_server.pid)

    def close(self) -> None:
        for pid in self.pids():
            kill_group(pid)
        for pid in self.pids():
            os.waitpid(pid, 0)
        reap_children()
