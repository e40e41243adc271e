"""The futures that stand for refs. Imported at first use: `concurrent.futures` is slow to load."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

__all__ = ["AwaitedFuture", "Future"]


class AwaitedFuture(Future[Any]):
    """A future for `await`, where a StopIteration would pass for a return value."""

    def set_exception(self, exception: BaseException | None) -> None:
        if isinstance(exception, StopIteration):
            cause = exception
            exception = RuntimeError(f"The awaited task raised StopIteration.\n{cause}")
            exception.__cause__ = cause
        super().set_exception(exception)
