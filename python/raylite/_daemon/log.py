"""The daemon's own log, and the one thread that writes all of the node's logs in order."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._base.logfile import RotatingLog
from raylite._core.node.loop import Loop
from raylite._daemon.threads import Done, Threads

LOG_BYTES = 16 << 20
LOG_BACKUPS = 3
_BEHIND_BYTES = 4 << 20
_FINISH_S = 2.0


class Log:
    def __init__(self, loop: Loop, path: str) -> None:
        self.path = path
        self.on_written: Callable[[], None] = lambda: None
        self.on_first_failure: Callable[[Exception], None] = lambda _: None
        self._thread = Threads(loop, 1)
        self._file = RotatingLog(path, LOG_BYTES, LOG_BACKUPS)
        self._unwritten_bytes = 0
        self._has_failed = False

    @property
    def is_behind(self) -> bool:
        """Whether so much waits for the disk that writers should pause."""
        return self._unwritten_bytes > _BEHIND_BYTES

    def write(self, text: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n"
        self.append(self._file, line.encode(errors="backslashreplace"))

    def append(self, file: RotatingLog, data: bytes) -> None:
        self._unwritten_bytes += len(data)
        self._thread.run(partial(file.write, data), partial(self._written, len(data)))

    def after_writes(self, job: Callable[[], Any], done: Done | None = None) -> None:
        """Run a job on the log's thread, once the files have all that has been appended so far."""
        self._thread.run(job, done)

    def finish(self) -> None:
        """Wait, after the loop has stopped, until the logs are written."""
        written = threading.Event()
        self._thread.run(written.set)
        written.wait(_FINISH_S)

    def _written(self, size: int, _: object, error: Exception | None) -> None:
        self._unwritten_bytes -= size
        self.on_written()
        if error is not None and not self._has_failed:
            self._has_failed = True
            self.on_first_failure(error)
