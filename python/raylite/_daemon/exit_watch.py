"""Notices the exit of a process that is not the daemon's child.

Waiting for the process's socket to close is not enough, since a forked child may keep the socket
open.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from raylite._base.exits import has_exited, open_pidfd
from raylite._core.node.loop import Loop, Timer

_POLL_S = 0.25


class ExitWatch:
    def __init__(self, loop: Loop, pid: int, on_exit: Callable[[], None]) -> None:
        self._loop = loop
        self._pid = pid
        self._on_exit = on_exit
        self._timer: Timer | None = None
        self._pidfd = open_pidfd(pid)
        if self._pidfd is None:
            self._timer = loop.later(0, self._poll)
        else:
            loop.watch(self._pidfd, self._exited)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._pidfd is not None:
            self._loop.unwatch(self._pidfd)
            os.close(self._pidfd)
        self._timer = self._pidfd = None

    def _poll(self) -> None:
        if has_exited(self._pid):
            self._exited()
        else:
            self._timer = self._loop.later(_POLL_S, self._poll)

    def _exited(self) -> None:
        self.close()
        self._on_exit()
