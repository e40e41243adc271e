"""The futures that stand for refs. Imported at first use: `concurrent.futures` is slow to load."""

from __future__ import annotations

import threading
from collections import deque
from concurrent import futures
from typing import Any

from raylite._base.locks import RLock

__all__ = ["AwaitedFuture", "Readiness", "RefFuture"]


class _Condition(RLock, threading.Condition):  # type: ignore[misc]
    """A condition that is entered and left as its lock is.

    `threading.Condition` stays locked if Ctrl-C arrives inside its `__enter__` or `__exit__`. The
    service thread would then block for ever, which would stop all futures and all output.
    """

    def __init__(self) -> None:
        self._waiters: deque[object] = deque()


class RefFuture(futures.Future[Any]):
    reads_value = True

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()

    def is_waited_for(self) -> bool:
        """Whether a thread is in `result`, or in `concurrent.futures.wait`, for this future."""
        return bool(self._condition._waiters or self._waiters)  # type: ignore[attr-defined]


class AwaitedFuture(RefFuture):
    """A future for `await`, where a StopIteration would pass for a return value."""

    def is_waited_for(self) -> bool:
        return True

    def set_exception(self, exception: BaseException | None) -> None:
        if isinstance(exception, StopIteration):
            cause = exception
            exception = RuntimeError(f"The awaited task raised StopIteration.\n{cause}")
            exception.__cause__ = cause
        super().set_exception(exception)


class Readiness(AwaitedFuture):
    reads_value = False
