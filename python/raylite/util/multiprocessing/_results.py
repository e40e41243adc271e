"""What a pool's methods return. Each stands for the futures of one or more chunks."""

from __future__ import annotations

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from multiprocessing import TimeoutError
from queue import Empty, SimpleQueue
from typing import Any

from raylite import exceptions
from raylite._base.locks import RLock
from raylite._client.futures import RefFuture

Chunk = futures.Future[list[Any]]


class AsyncResult:
    """The result of `apply_async`, `map_async` or `starmap_async`.

    It is ready when all its calls have ended, and its callback has returned.
    """

    def __init__(
        self,
        chunks: list[Chunk],
        callback: Callable[[Any], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
        single_result: bool = False,
    ) -> None:
        self._chunks = chunks
        self._callback = callback
        self._error_callback = error_callback
        self._is_single = single_result
        self._outcome = RefFuture()
        self._countdown = list(range(len(chunks) + 1))  # `pop` is atomic.
        for chunk in chunks:
            chunk.add_done_callback(self._count)
        self._count(None)

    def wait(self, timeout: float | None = None) -> None:
        futures.wait([self._outcome], timeout)

    def get(self, timeout: float | None = None) -> Any:
        """Return the result, or raise the first error, or `multiprocessing.TimeoutError`."""
        self.wait(timeout)
        if not self.ready():
            raise TimeoutError(f"The result was not ready within {timeout} s.")
        return self._outcome.result()

    def ready(self) -> bool:
        return self._outcome.done()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready. Call wait() first.")
        return self._outcome.exception() is None

    def _count(self, _: Chunk | None) -> None:
        if self._countdown.pop():
            return
        chunks, self._chunks = self._chunks, []
        error = next((error for error in map(_error, chunks) if error is not None), None)
        if error is not None:
            _call_back(self._error_callback, error)
            self._outcome.set_exception(error)
            return
        values = [value for chunk in chunks for value in chunk.result()]
        result = values[0] if self._is_single else values
        _call_back(self._callback, result)
        self._outcome.set_result(result)


class IMapIterator:
    """The results of `imap` or `imap_unordered`. The input is read as results are taken."""

    def __init__(self, chunks: Iterator[Chunk], window: int, is_ordered: bool) -> None:
        """Advancing `chunks` submits a chunk."""
        self._chunks = chunks
        self._window = window
        self._is_ordered = is_ordered
        self._lock = RLock()
        self._untaken_count = 0
        self._waiting: deque[Chunk] = deque()  # If ordered: chunks behind an unfinished one.
        self._ended: SimpleQueue[Chunk] = SimpleQueue()
        self._order_lock = RLock()
        self._values: deque[Any] = deque()

    def __iter__(self) -> IMapIterator:
        return self

    def __next__(self) -> Any:
        return self.next()

    def next(self, timeout: float | None = None) -> Any:
        """Return the next result. After an error or a timeout, the iterator goes on."""
        if not self._values:
            self._feed(self._window)
            if not self._untaken_count:
                raise StopIteration
            try:
                chunk = self._ended.get(timeout=timeout)
            except Empty:
                raise TimeoutError(f"No result was ready within {timeout} s.") from None
            with self._lock:
                self._untaken_count -= 1
            if (error := _error(chunk)) is not None:
                raise error
            self._values.extend(chunk.result())
        return self._values.popleft()

    def _feed(self, limit: float) -> None:
        with self._lock:
            while self._untaken_count < limit:
                try:
                    chunk = next(self._chunks)
                except StopIteration:
                    return
                except (
                    Exception
                ) as error:  # The input raised. Deliver that in order, like a result.
                    chunk = RefFuture()
                    chunk.set_exception(error)
                self._untaken_count += 1
                if self._is_ordered:
                    self._waiting.append(chunk)
                chunk.add_done_callback(self._release if self._is_ordered else self._ended.put)

    def _release(self, _: Chunk) -> None:
        with self._order_lock:
            while self._waiting and self._waiting[0].done():
                self._ended.put(self._waiting.popleft())


def terminated() -> Exception:
    return exceptions.RayActorError(
        error_msg="The pool was terminated before this call ran. Take the results inside the "
        "`with` block, or call close() and join() first."
    )


def _error(chunk: Chunk) -> BaseException | None:
    return terminated() if chunk.cancelled() else chunk.exception()


def _call_back(callback: Callable[[Any], object] | None, value: Any) -> None:
    if callback is not None:
        try:
            callback(value)
        except Exception:
            print(f"A pool's callback failed:\n{traceback.format_exc()}", end="", file=sys.stderr)
