"""Helper threads, for the work that would block the daemon's loop."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from raylite._base.calls import call
from raylite._core.node.loop import Loop

Done = Callable[[Any, Exception | None], None]


class Threads:
    """A pool whose threads all start now, since a limit on processes may refuse them later."""

    def __init__(self, loop: Loop, count: int) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Done | None]] = SimpleQueue()
        self._finished: deque[tuple[Done, Any, Exception | None]] = deque()
        self._event_fd = call(os.eventfd, 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        loop.watch(self._event_fd, self._call_back)
        for _ in range(count):
            threading.Thread(target=self._work, daemon=True).start()

    def run(self, job: Callable[[], Any], done: Done | None = None) -> None:
        """Run `job` on a thread, and then `done(result, error)` on the loop."""
        self._jobs.put((job, done))

    def run_alone(self, job: Callable[[], Any], done: Done | None = None) -> None:
        """Like `run`, but on a new thread, for a job that may wait for another machine."""
        try:
            threading.Thread(target=self._run_one, args=(job, done), daemon=True).start()
        except RuntimeError:
            self.run(job, done)

    def call_on_loop(self, callback: Callable[[], None]) -> None:
        """Have the loop run `callback`. Any thread may call this."""
        self._finish(lambda *_: callback(), None, None)

    def _work(self) -> None:
        while True:
            self._run_one(*self._jobs.get())

    def _run_one(self, job: Callable[[], Any], done: Done | None) -> None:
        result = failure = None
        try:
            result = job()
        except Exception as error:
            failure = error.with_traceback(None)
        if done is not None:
            self._finish(done, result, failure)

    def _finish(self, done: Done, result: Any, failure: Exception | None) -> None:
        self._finished.append((done, result, failure))
        os.eventfd_write(self._event_fd, 1)

    def _call_back(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._event_fd)
        while self._finished:
            done, result, error = self._finished.popleft()
            done(result, error)
