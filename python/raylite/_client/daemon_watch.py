"""Notices that the daemon's loop has stopped, while a driver waits for it."""

from __future__ import annotations

import time
from collections.abc import Callable

from raylite._base.exits import BY_SIGNAL, describe_stop
from raylite._client import exceptions
from raylite._core.wire.channel import Board

_LONGEST_STEP_S = 1.5  # After a longer gap, this process was not waiting, or was itself stopped.
_STOPPED_S = 2.0
_SILENT_S = 10.0  # For a daemon that is not stopped, and may only be short of CPU.


class DaemonWatch:
    def __init__(self, board: Board, pid: int, report: Callable[[str], None]) -> None:
        self._board = board
        self._pid = pid
        self._report = report
        self._heartbeat = -1
        self._looked_at = self._silent_s = 0.0
        self._has_reported = False

    def describe(self) -> str:
        stop = describe_stop(self._pid)
        if stop is None:
            cause = "It may be frozen, or short of CPU or memory."
        else:
            cause = f"It is {stop}."
            cause += f" Resume it with `kill -CONT {self._pid}`." if stop == BY_SIGNAL else ""
        return f"The raylite daemon (pid {self._pid}) does not answer. {cause}"

    def look(self, stall_timeout: float | None) -> None:
        """Call this often during a wait. It reports a silence once, and raises at the timeout."""
        now, heartbeat = time.monotonic(), self._board.heartbeat
        step_s, self._looked_at = now - self._looked_at, now
        if heartbeat != self._heartbeat:
            self._heartbeat, self._silent_s, self._has_reported = heartbeat, 0.0, False
            return
        self._silent_s += min(step_s, _LONGEST_STEP_S)
        if self._silent_s < _STOPPED_S:
            return
        stop = describe_stop(self._pid)
        if stop is None and self._silent_s < _SILENT_S:
            return
        if not self._has_reported:
            self._has_reported = True
            self._report(self.describe())
        is_late = stall_timeout is not None and self._silent_s >= stall_timeout
        if is_late and stop in (None, BY_SIGNAL):
            raise exceptions.RaySystemError(f"stall_timeout has passed. {self.describe()}")
