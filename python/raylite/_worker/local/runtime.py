"""The driver's side of local mode: it starts a worker whenever the daemon hands it a socket."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress
from contextvars import Context
from typing import Any

from raylite._base.green_threads import refuse_green_sockets
from raylite._base.validators import show, warn_ignored
from raylite._client.environment import check_env_vars
from raylite._client.runtime import Runtime
from raylite._client.worker_context import WorkerContext
from raylite._core.client.execution import Call
from raylite._protocol import control
from raylite._protocol.requests import BeginJob
from raylite._protocol.settings import Welcome
from raylite._worker.local import debugger
from raylite._worker.local.worker import ThreadWorker, current_worker

_EXIT_S = 5.0  # For idle actors' exit handlers, unless the daemon gives up on them sooner.
_UNWIND_S = 0.5  # For killed threads. A thread inside native code is left behind.


def local_options(address: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `init`, less what one process cannot honour."""
    if address not in (None, "local"):
        raise ValueError(
            f"local_mode=True runs everything in this process, so it cannot use "
            f"address={show(address)}. Leave out one of the two."
        )
    refuse_green_sockets()
    env = dict(options["runtime_env"] or {})
    env_vars = env.pop("env_vars", None)
    if unused := [key for key, value in env.items() if value is not None]:
        warn_ignored(f"runtime_env's {', '.join(unused)} in local mode", "it has only this process")
    return {**options, "env_vars": check_env_vars(env_vars)}


class LocalRuntime(Runtime):
    def __init__(self, sock: socket.socket, welcome: Welcome, fds: list[int]) -> None:
        super().__init__(sock, welcome, fds)
        self.client.running_here = _RunningHere()
        self._workers: dict[ThreadWorker, threading.Thread] = {}
        self._old_variables: dict[str, str | None] = {}
        self._spawner: threading.Thread | None = None

    @property
    def worker(self) -> WorkerContext | None:
        """The worker on whose behalf the caller runs."""
        return current_worker.get(None)

    @worker.setter
    def worker(self, _: WorkerContext | None) -> None:
        pass

    def join(self, request: BeginJob, timeout_s: float | None = None) -> None:
        super().join(request, timeout_s)
        variables = self.job["env_vars"]
        self._old_variables = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        debugger.install()
        spawner = threading.Thread(target=self._spawn_workers, name="raylite-spawner", daemon=True)
        spawner.start()
        self._spawner = spawner

    def leave(self) -> None:
        debugger.await_prompt()
        super().leave()

    def close(self) -> None:
        debugger.uninstall()
        super().close()  # The daemon then ends the workers, as it would processes.
        self._await_workers()
        for name, value in self._old_variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def after_fork(self, in_child: bool) -> None:
        super().after_fork(in_child)
        if in_child:
            current_worker.set(None)
            debugger.forget()
            for worker in list(self._workers):
                worker.forked()
            self._workers, self._old_variables, self._spawner = {}, {}, None

    def daemon_lost(self) -> None:
        Context().run(super().daemon_lost)  # As the driver, whichever thread has noticed.

    def _spawn_workers(self) -> None:
        while True:
            try:
                message, fds = control.receive(self.socket)
            except OSError:
                if self.client.closed:
                    return
                continue  # Out of descriptors. The daemon sees the worker's socket close.
            if not message:
                return
            with suppress(OSError, RuntimeError):  # The daemon then reports the limit.
                self._start_worker(socket.socket(fileno=fds[0]))

    def _start_worker(self, sock: socket.socket) -> None:
        def supervise() -> None:
            try:
                worker.supervise()
            finally:
                del self._workers[worker]

        worker = ThreadWorker.connect(sock, self.client)
        thread = threading.Thread(target=supervise, name="raylite-supervisor", daemon=True)
        self._workers[worker] = thread
        try:
            thread.start()
        except RuntimeError:
            del self._workers[worker]
            worker.disconnect()
            raise

    def _await_workers(self) -> None:
        if self._spawner is not None:
            self._spawner.join()
        workers = dict(self._workers)
        deadline = time.monotonic() + _EXIT_S
        for worker in workers:
            worker.is_over.wait(deadline - time.monotonic())
            worker.end()
        deadline = time.monotonic() + _UNWIND_S
        for thread in workers.values():
            thread.join(deadline - time.monotonic())


class _RunningHere:
    """Tells the driver's client which task it is acting for."""

    def get(self, default: None) -> Call | None:
        worker = current_worker.get(None)
        return default if worker is None or worker.client.closed else worker.current_call()
