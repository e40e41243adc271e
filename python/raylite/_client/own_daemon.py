"""Waits for the daemon that this program started to exit, and relays its last messages."""

from __future__ import annotations

import os
from contextlib import suppress

from raylite._base.syscalls import memfd_create
from raylite._client import exceptions, launch
from raylite._client.runtime import Runtime
from raylite._protocol import control
from raylite._protocol.shutdown_log import ShutdownLog


class OwnDaemon:
    def __init__(self, runtime: Runtime, pid: int) -> None:
        self._runtime = runtime
        self._pid = pid
        self._log: ShutdownLog | None = None
        self._losses = ""
        self._reason = "it was killed or crashed"

    def close(self) -> None:
        """Close the runtime, and wait. Raise if the daemon ended before its drain was complete."""
        runtime = self._runtime
        with suppress(OSError):  # The daemon has gone, or this process is out of descriptors.
            self._log = ShutdownLog(memfd_create("raylite-shutdown"))
            control.send(runtime.socket, ("shutdown_log",), [self._log.fd])
        try:
            runtime.close()
            launch.await_exit(self._pid, runtime.session, self._read_log)
            self._read_log()
        finally:
            if self._log is not None:
                os.close(self._log.fd)
        if self._losses:
            raise exceptions.RaySystemError(
                f"The cluster has not taken over {self._losses}. This program's daemon ended "
                f"first, because {self._reason.rstrip('.')}. Run the program again once the "
                "cluster is well, or on one of its nodes. The daemon's log is "
                f"{runtime.session.daemon_log}."
            )

    def _read_log(self) -> bool:
        """Return whether there was anything new."""
        entries = [] if self._log is None else list(self._log.new_entries())
        for kind, *details in entries:
            if kind == "losses":
                (self._losses,) = details
            elif kind == "stopping":
                (self._reason,) = details
            elif kind != "alive":
                self._runtime.service.handlers[kind](*details)
        return bool(entries)
