"""Stop the nodes that you started on this machine.

Only the nodes recorded in the temp folder are touched. A node that a program's init() started ends
with that program, and is left alone.
"""

from __future__ import annotations

import argparse
import os
import select
import signal
import time
from contextlib import suppress
from typing import Any

from raylite._base.commands import Failure, warn
from raylite._base.exits import has_exited, open_pidfd
from raylite._base.sessions import Session, temp_root
from raylite._base.syscalls import pidfd_send_signal
from raylite._cli.common import add_temp_dir
from raylite._client import discovery
from raylite._protocol import control

_LISTEN_S = 5.0  # A daemon has no socket while it starts or stops.
_KILL_S = 10.0
_POLL_S = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--force", action="store_true", help="kill them at once, with no exit handlers")
    add(
        "-g",
        "--grace-period",
        metavar="SECONDS",
        type=float,
        default=16.0,
        help="how long a node may take to stop before it is killed (default: 16)",
    )
    add_temp_dir(parser)


def run(options: dict[str, Any]) -> None:
    if not options["grace_period"] >= 0:
        raise ValueError(f"--grace-period must be 0 or more, not {options['grace_period']}.")
    root = temp_root(options["_temp_dir"])
    daemons, problems = [], []
    owner = os.environ.get(discovery.OWNER_VARIABLE)
    for session in reversed(discovery.standalone_sessions(root)):
        if owner and discovery.owner_of(session) != owner:
            continue
        try:
            if (pid := daemon_pid(session)) is not None:
                daemons.append(_Daemon(pid, session))
        except Failure as problem:
            problems.append(str(problem))

    left = daemons
    if not options["force"]:
        left = []
        for is_head in (False, True):  # The head goes last, to hear the other nodes leave.
            group = [daemon for daemon in daemons if daemon.is_head == is_head]
            left += _end(group, signal.SIGTERM, options["grace_period"])
        for daemon in left:
            warn(f"The node with pid {daemon.pid} did not stop in time, and will be killed.")
    left = _end(left, signal.SIGKILL, _KILL_S)
    for daemon in daemons:
        daemon.close()
        if daemon in left:
            problems.append(f"The node with pid {daemon.pid} was killed, but has not ended yet.")
        else:
            daemon.session.remove_spill()
            print(f"Stopped the node with pid {daemon.pid} ({daemon.session.path}).")
    if problems:
        raise Failure("\n".join(problems))
    if not daemons:
        print(f"No node of yours is running in {root}.")


class _Daemon:
    def __init__(self, pid: int, session: Session) -> None:
        self.pid = pid
        self.session = session
        self.is_head = discovery.node_record(session).get("role") == "head"
        self._pidfd = open_pidfd(pid)

    def send(self, number: int) -> None:
        # While the session is live, the pid cannot have passed to another process.
        if self.session.is_live():
            with suppress(ProcessLookupError):
                if self._pidfd is None:
                    os.kill(self.pid, number)
                else:
                    pidfd_send_signal(self._pidfd, number)

    def has_ended(self) -> bool:
        """A process shows as ended while its other threads still hold its lock and its port."""
        if self._pidfd is None:
            return has_exited(self.pid) and not self.session.is_live()
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)


def _end(daemons: list[_Daemon], number: int, patience_s: float) -> list[_Daemon]:
    """Signal the daemons, and return those that still run after `patience_s`."""
    for daemon in daemons:
        daemon.send(number)
        daemon.send(signal.SIGCONT)  # A paused daemon could not act on the first signal.
    deadline = time.monotonic() + patience_s
    while daemons := [daemon for daemon in daemons if not daemon.has_ended()]:
        if time.monotonic() > deadline:
            break
        time.sleep(_POLL_S)
    return daemons


def daemon_pid(session: Session) -> int | None:
    """Return the pid of a session's daemon, or None if it has ended.

    The kernel is asked who listens on the socket: a pid in a file may be stale, or be another
    pid namespace's.
    """
    deadline = time.monotonic() + _LISTEN_S
    while session.is_live():
        try:
            with session.connect() as sock:
                pid, uid = control.peer_of(sock)
        except (FileNotFoundError, ConnectionError):
            # A daemon has no socket while it waits to join its cluster again.
            recorded = discovery.node_record(session).get("pid")
            if recorded and session.is_held_by(recorded):
                return int(recorded)
            if time.monotonic() > deadline:
                raise Failure(
                    f"The node in {session.path} does not answer on its socket, so its pid is not "
                    f"certain and it was left alone. See {session.daemon_log}."
                ) from None
            time.sleep(_POLL_S)
            continue
        if not pid or uid != os.geteuid():
            raise Failure(
                f"The node in {session.path} runs in another container or as another user. Run "
                "this command where it was started."
            )
        return int(pid)
    return None
