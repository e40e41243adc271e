"""Runs `init`'s daemon under gdb or another tool. No wait has a limit: a person is debugging."""

from __future__ import annotations

import select
import socket
import subprocess
from typing import Any

from raylite._base.exits import has_exited
from raylite._base.notices import say
from raylite._base.sessions import Session
from raylite._base.tools import choice
from raylite._base.tools.handover import Handover
from raylite._client import exceptions, launch
from raylite._protocol import control
from raylite._protocol.settings import ClusterSettings

_PATIENCE_S = 10.0


class WrappedDaemon:
    def __init__(self, tool: choice.Tool) -> None:
        self._handover = Handover(tool, "the daemon")
        self._pid: int | None = None
        self._session: Session | None = None

    def start(
        self, options: dict[str, Any], cluster: ClusterSettings | None
    ) -> tuple[socket.socket, Session]:
        """As `launch.start_daemon`. Return once the daemon has answered or ended."""
        self._session, config = launch.prepare_daemon(options, False, cluster)
        arguments = control.python_command("raylite._daemon.main")[2:]
        ours, theirs = control.socket_pair()
        try:
            with theirs:
                control.send(ours, ("config", self._session.path, config))
                fds = {control.CHILD_SOCKET_FD: theirs.fileno()}
                self._pid = self._handover.run(arguments, fds, is_worker=False)
            poller = select.poll()
            poller.register(ours, select.POLLIN)
            if not poller.poll(_PATIENCE_S * 1000):
                say(f"Still waiting for the daemon (pid {self._pid}) to start in its tool.")
                poller.poll()
        except BaseException as error:
            ours.close()
            if self._handover.process is not None:
                self._handover.process.terminate()
            if isinstance(error, ChildProcessError):
                raise exceptions.RaySystemError(str(error)) from None
            raise
        return ours, self._session

    def await_exit(self) -> None:
        """Wait for the tool, which may be writing a summary or sitting at a prompt."""
        process = self._handover.process
        if process is not None:
            try:
                process.wait(_PATIENCE_S)
            except subprocess.TimeoutExpired:
                say(f"Waiting for the daemon's tool (pid {process.pid}) to end.")
                process.wait()
        if self._session is not None and (self._pid is None or has_exited(self._pid)):
            self._session.remove_spill()


def from_environment() -> WrappedDaemon | None:
    tool = choice.from_environment("DAEMON")
    return None if tool is None else WrappedDaemon(tool)
