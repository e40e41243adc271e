"""A template: a process that has imported raylite, and forks workers when the daemon asks.

It has no threads, no user modules and no CUDA state. It reports each worker's pid and exit.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, NoReturn

from setproctitle import setproctitle

from raylite import _control
from raylite._core.serialization import pickling
from raylite._system.calls import call
from raylite._system.cgroups import read_text
from raylite._system.exits import reap_children
from raylite._system.limits import describe_failure
from raylite._worker import main as worker

# A template that forks often imports these once, to spare each short-lived worker doing so.
_WARM_MODULES = (
    "raylite.util",
    "raylite.tune._host",
    "raylite.compat._ray",
    "raylite.compat._members",
)
_WARM_AFTER_FORKS = 8
_TOOL_VARIABLES = "RAYLITE_WORKER_GDB", "RAYLITE_WORKER_WRAP", "RAYLITE_WORKER_PRINT_COMMAND"


def main(exec_command: list[str] | None = None) -> None:
    """`exec_command` starts a worker that cannot be a plain fork, in another interpreter."""
    sock = _control.inherited_socket()
    setproctitle("raylite::template")
    pickling.dumps(lambda: None, [])  # What this loads and caches, every worker shares.
    wakeup, wakeup_writer = call(os.pipe2, os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    fork_count = 0
    with suppress(ConnectionError):
        while True:
            readable, _, _ = select.select([sock.fileno(), wakeup], [], [])
            if wakeup in readable:
                os.read(wakeup, 4096)
                for pid, code in reap_children():
                    _control.send(sock, ("exited", pid, code))
            if sock.fileno() in readable:
                try:
                    message, fds = _control.receive(sock)
                except OSError as error:  # No room for the descriptors of a fork.
                    _control.send(sock, ("refused", describe_failure("fork a worker", error)))
                    continue
                if not message:
                    break
                if message[0] == "preload":
                    _preload_numpy()
                else:
                    own_fds = [sock.fileno(), wakeup, wakeup_writer]
                    _control.send(sock, _fork(fds, own_fds, exec_command))
                    fork_count += 1
                    for name in _WARM_MODULES if fork_count == _WARM_AFTER_FORKS else ():
                        __import__(name)
    os._exit(0)


def _preload_numpy() -> None:
    with suppress(ImportError):
        import numpy  # noqa: F401


def _fork(fds: list[int], own_fds: list[int], exec_command: list[str] | None) -> tuple[Any, ...]:
    gc.freeze()
    try:
        # A thread here (from sitecustomize, say) may hold a lock that a child would never get.
        must_exec = _has_threads() or os.environ.get("RAYLITE_WORKER_START") == "exec"
        pid = call(os.fork)
    except OSError as error:
        return "refused", describe_failure("fork a worker", error)
    else:
        if pid == 0:
            _become_worker(fds, own_fds, must_exec, exec_command)
        return "forked", pid
    finally:
        _control.close_all(fds)


def _has_threads() -> bool:
    # An emulator's own threads are in /proc/self/task, but not in the count that it gives here.
    fields = read_text("/proc/self/stat").rpartition(")")[2].split()
    return not fields or int(fields[17]) > 1


def _become_worker(
    fds: list[int], own_fds: list[int], must_exec: bool, exec_command: list[str] | None
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _control.close_all(own_fds)
        for fd, target in zip(fds, (_control.CHILD_SOCKET_FD, 1, 2), strict=True):
            os.dup2(fd, target)
            os.close(fd)
        if any(os.environ.get(name) for name in _TOOL_VARIABLES):
            from raylite._debug.tooled_worker import stand_in

            stand_in(is_other_interpreter=exec_command is not None)
        if must_exec:
            command = exec_command or _control.python_command("raylite._worker.main")
            os.execv(command[0], command)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        os.set_inheritable(_control.CHILD_SOCKET_FD, False)
        worker.run(socket.socket(fileno=_control.CHILD_SOCKET_FD))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
