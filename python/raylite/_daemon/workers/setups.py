"""Runtime environments on this node: each is set up by a process, while its workers wait.

The daemon keeps the locks of the cache's entries, so that no other session removes what is in use.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from raylite._base.env_cache import package_keys
from raylite._base.exits import describe_exit, kill_group
from raylite._base.limits import describe_failure
from raylite._base.logfile import log_tail
from raylite._base.sessions import Session
from raylite._base.syscalls import memfd_create
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Job
from raylite._daemon.member.head_client import HeadClient
from raylite._daemon.observe.reports import Reports
from raylite._daemon.workers.erasure import Erasure
from raylite._daemon.workers.fork_servers import ForkServers
from raylite._daemon.workers.log_retention import LogRetention
from raylite._protocol import control, messages
from raylite._protocol.jobs import submitted_id
from raylite._protocol.runtime_env import (
    DEFAULT_TIMEOUT_S,
    EMPTY_CONTEXT,
    INSTALLERS,
    SPEC_VARIABLE,
    digests_in,
    variables_in,
)
from raylite._protocol.variables import Environment, process_variables

_FIRST_REPORT_S = 5.0
_LONGEST_PAUSE_S = 120.0  # The longest pause between reports.
# A failure is remembered this long, so that a stream of tasks does not run the installer once for
# each task.
_FAILURE_LIFE_S = 2.0
_UNUSED_LIFE_S = 30.0
_KEPT_UNUSED = 16  # How many set-ups that have no workers are kept, running or finished.
_SHOWN_LINES = 10
_NEEDS_PROCESS = ("working_dir", "py_modules", "py_executable", *INSTALLERS)
_BUILD_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_ARGS")


class WaitingWorker(Protocol):
    def fork(self, context: dict[str, Any] | None) -> None: ...
    def give_up(self, cause: str) -> None: ...


class Setup:
    """One runtime_env of one job, from its first use until it has long had no workers."""

    def __init__(self, setups: Setups, job: Job, spec: str) -> None:
        self.job = job
        self.pid = 0
        self.context: dict[str, Any] | None = None
        self.failure: str | None = None
        self.workers: dict[WaitingWorker, None] = {}
        self._setups = setups
        self._loop = setups.loop
        self._reports = setups.reports
        self._spec = spec
        self._where = setups.where
        self._socket: socket.socket | None = None
        self._lifeline, self._locks = ExitStack(), ExitStack()
        self._started_at = self._used_at = time.monotonic()
        self._report_at_s = _FIRST_REPORT_S
        self._timeout_s = -1
        self._is_closed = False
        self._activity = "starting"
        self._lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        self._log_stem = f"runtime_env-{os.urandom(4).hex()}"
        self._log = f"{setups.session.logs}/{self._log_stem}.log"
        setups.retention.begin(self._log_stem)

    def start(self, variables: dict[str, str], install_variables: dict[str, str]) -> None:
        spec = json.loads(self._spec)
        if not any(key in spec for key in _NEEDS_PROCESS):
            self.context = EMPTY_CONTEXT
            return
        self._timeout_s = spec.get("config", {}).get("setup_timeout_seconds", DEFAULT_TIMEOUT_S)
        order: dict[str, Any] = {
            "spec": self._spec,
            "variables": variables,
            "install_variables": install_variables,
            # A submitted job's command and its tasks share one copy of the files.
            "job_id": submitted_id(self.job.settings) or self.job.settings["job_id"],
            "folder": self.job.settings["folder"],
            "session": self._setups.session.path,
            "log": self._log,
        }
        keys = [key for each in digests_in(spec) for key in package_keys(order["job_id"], each)]
        self._setups.erasure.note_setup(self.job, keys, self._log)
        try:
            self._spawn(json.dumps(order).encode())
        except OSError as error:
            self._fail(describe_failure("start a process for it", error))

    def admit(self, process: WaitingWorker) -> None:
        self.workers[process] = None
        if self.context is not None:
            process.fork(self.context)
        elif self.failure is not None:
            self._loop.later(0, self._fail_workers)  # The scheduler is in mid-turn.

    def exited(self, code: int) -> None:
        while self._read():
            pass
        self.pid = 0
        if self.context is None and self.failure is None and not self._is_closed:
            self._fail(f"its process {describe_exit(code)}.{log_tail(self._log)}")
        self._hang_up()

    def keep_house(self, now: float) -> bool:
        """Enforce the time limit, report progress, and return whether the set-up is needed."""
        if self.failure is not None:
            return now - self._used_at < _FAILURE_LIFE_S
        if self.workers:
            self._used_at = now
        if self.context is not None:
            return now - self._used_at < _UNUSED_LIFE_S
        waited_s = now - self._started_at
        if 0 < self._timeout_s <= waited_s:
            self._fail(
                f"after {self._timeout_s} s it was still {self._activity}. If it needs longer, "
                f"raise runtime_env['config']['setup_timeout_seconds'].{self._output()}"
            )
        elif waited_s >= self._report_at_s:
            self._report_at_s = waited_s + min(3 * waited_s, _LONGEST_PAUSE_S)
            last = f" Last line: {self._lines[-1].strip()}" if self._lines else ""
            self._reports.problem(
                self.job,
                f"A runtime_env is still being set up on {self._where}, after {waited_s:.0f} s: "
                f"{self._activity}. Its log is {self._log}.{last}",
            )
        # An install goes on after a cancellation, since the job is likely to need the environment
        # again.
        return bool(self.workers) or self.job.driver is not None

    def close(self) -> None:
        self._is_closed = True
        self._stop()
        if self.context is not None and self.context["command"]:
            self._setups.fork_servers.retire_unused_of(tuple(self.context["command"]))
        self._locks.close()
        self._setups.retention.end(self._log_stem, self.failure is not None)

    def _spawn(self, order: bytes) -> None:
        with ExitStack() as theirs:
            self._socket, their_socket = control.socket_pair()
            theirs.enter_context(their_socket)
            self._socket.setblocking(False)
            self._loop.watch(self._socket.fileno(), self._read)
            reader, writer = os.pipe()
            theirs.callback(os.close, reader)
            self._lifeline.callback(os.close, writer)
            self._send(("set_up",), order, reader)
            module, variables = "raylite._worker.runtime_env.setup", process_variables(())
            self.pid = control.spawn(module, their_socket, 2, variables)
            self._setups.by_pid[self.pid] = self

    def _send(self, message: tuple[Any, ...], data: bytes, *fds: int) -> None:
        """Send a message to the set-up process, with `data` in a file, since it may be large."""
        assert self._socket is not None
        with open(memfd_create("raylite-runtime-env"), "wb") as file:
            file.write(data)
            file.flush()
            control.send(self._socket, message, [*fds, file.fileno()])

    def _read(self) -> bool:
        if self._socket is None:
            return False
        try:
            message, fds = control.receive(self._socket)
        except BlockingIOError:
            return False
        except OSError as error:
            self._fail(describe_failure("keep it in the cache", error))
            return False
        if not message:
            self._loop.unwatch(self._socket.fileno())
            return False
        kind, value, *rest = message
        if kind == "activity":
            self._activity = value
        elif kind == "line":
            self._lines.append(value)
        elif kind == "has_job_files":
            self._setups.erasure.note_setup(self.job, [value], self._log)
        elif kind == "fetch":
            self._setups.head.ask(messages.GetPackage(value, *rest), self._pass_on)
        elif kind == "lock" and rest[0]:
            self._setups.keep_for_job(self.job, value, fds[0])
        elif kind == "lock":
            self._locks.callback(os.close, fds[0])
        elif kind == "failed":
            self._fail(value)
        else:
            self.context, self._used_at = value, time.monotonic()
            for process in list(self.workers):
                process.fork(value)
        return True

    def _pass_on(self, answer: tuple[int, bytes]) -> None:
        if self._socket is not None:
            try:
                with suppress(ConnectionError):  # The process has died, and `exited` will say how.
                    self._send(("chunk", answer[0]), answer[1])
            except OSError as error:
                self._fail(describe_failure("fetch its files", error))

    def _fail(self, cause: str) -> None:
        self._stop()
        self._used_at = time.monotonic()
        self.failure = f"{cause}\nIts log is {self._log}."
        text = f"A runtime_env could not be set up on {self._where}: {self.failure}"
        if self.workers:
            self._reports.log(text)
        else:
            self._reports.problem(self.job, text)
        self._loop.later(0, self._fail_workers)

    def _fail_workers(self) -> None:
        assert self.failure is not None
        for process in list(self.workers):
            process.give_up(self.failure)

    def _stop(self) -> None:
        if self.pid:
            kill_group(self.pid)
        self._hang_up()

    def _hang_up(self) -> None:
        if self._socket is not None:
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._socket = None
            self._lifeline.close()

    def _output(self) -> str:
        return "\n".join([" Its output ends:", *self._lines]) if self._lines else ""


class Setups:
    def __init__(
        self,
        loop: Loop,
        session: Session,
        head: HeadClient,
        reports: Reports,
        erasure: Erasure,
        retention: LogRetention,
        fork_servers: ForkServers,
        where: str,
    ) -> None:
        """`where` names this node in messages."""
        self.loop = loop
        self.session = session
        self.head = head
        self.reports = reports
        self.erasure = erasure
        self.retention = retention
        self.fork_servers = fork_servers
        self.where = where
        self.by_pid: dict[int, Setup] = {}
        # The least recently used is first.
        self._setups: dict[tuple[Job, str, Environment], Setup] = {}
        self._job_locks: dict[tuple[Job, str], int] = {}

    def get(self, job: Job, environment: Environment) -> Setup:
        """Environments that differ only in variables that no installer reads share a set-up."""
        spec = dict(environment)[SPEC_VARIABLE]
        variables, named = process_variables(environment), {*variables_in(spec), *_BUILD_VARIABLES}
        relevant = {
            name: value
            for name, value in sorted(variables.items())
            if name in named or name.startswith(("PIP_", "UV_"))
        }
        key = job, spec, tuple(relevant.items())
        if key in self._setups:
            self._setups[key] = self._setups.pop(key)
        else:
            self._close_unused(_KEPT_UNUSED - 1)
            self._setups[key] = Setup(self, job, spec)
            self._setups[key].start(variables, relevant)
        return self._setups[key]

    def keep_for_job(self, job: Job, name: str, fd: int) -> None:
        """Keep a cache entry locked while the job runs, even when the job has no workers.

        The job may have written files in its working_dir, and those must stay.
        """
        if self._job_locks.setdefault((job, name), fd) != fd:
            os.close(fd)

    def keep_house(self, now: float) -> None:
        for key, setup in list(self._setups.items()):
            if not setup.keep_house(now):
                self._setups.pop(key).close()
        self._close_unused(_KEPT_UNUSED)
        self._let_go({job for job, _ in self._job_locks if job.driver is None})

    def _close_unused(self, kept_count: int) -> None:
        unused = [key for key, setup in self._setups.items() if not setup.workers]
        for key in unused[:-kept_count]:
            self._setups.pop(key).close()

    def release(self, supervisor_job_id: str) -> None:
        """A submitted job is deleted. Unlock its files, unless a worker still runs in them."""
        jobs = {key[0] for key in self._setups} | {job for job, _ in self._job_locks}
        self._let_go({job for job in jobs if submitted_id(job.settings) == supervisor_job_id})

    def _let_go(self, jobs: set[Job]) -> None:
        jobs -= {setup.job for setup in self._setups.values() if setup.workers}
        for job, name in [key for key in self._job_locks if key[0] in jobs]:
            os.close(self._job_locks.pop((job, name)))
        for key in [key for key in self._setups if key[0] in jobs]:
            self._setups.pop(key).close()

    def close(self) -> None:
        for pid in self.by_pid:
            kill_group(pid)
            os.waitpid(pid, 0)
