"""The futures that stand for refs. Imported at first use: `concurrent.futures` is slow to load."""

from __future__ import annotations

import threading
from collections import deque
from concurrent import futures
from typing import Any

from raylite._base.locks import RLock

__all__ = ["AwaitedFuture", "Future", "Readiness"]


class _Condition(RLock, threading.Condition):  # type: ignore[misc]
    """A condition that is entered and left as its lock is.

    Python's own stays locked if Ctrl-C strikes inside its `__enter__` or `__exit__`. The service
    thread would then wait for it for good, and all futures and output with it.
    """

    def __init__(self) -> None:
        self._waiters: deque[object] = deque()


class Future(futures.Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()


class Readiness(Future):
    reads_value = False


class AwaitedFuture(Future):
    """A future for `await`, where a StopIteration would pass for a return value."""

    def set_exception(self, exception: BaseException | None) -> None:
        if isinstance(exception, StopIteration):
            cause = exception
            exception = RuntimeError(f"The awaited task raised StopIteration.\n{cause}")
            exception.__cause__ = cause
        super().set_exception(exception)
