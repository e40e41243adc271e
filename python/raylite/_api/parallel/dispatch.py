"""A queue of calls in this process, of which only so many are with the node at a time.

The queue gives `Future.cancel` its usual meaning: cancelling succeeds only while the call is still
queued, and the call then never runs. The dispatcher has no thread of its own. The thread that
submits a call, or that completes one, starts the next.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from raylite import exceptions
from raylite._api.lifecycle import is_initialized
from raylite._base.locks import RLock
from raylite._client.futures import RefFuture
from raylite._core.client.refs import ObjectRef

Start = Callable[[], "ObjectRef[Any]"]


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a worker raised. Its text says where."""


class Dispatcher:
    def __init__(
        self,
        limit: Callable[[], int],
        on_end: Callable[[ObjectRef[Any], BaseException | None], None] | None = None,
    ) -> None:
        """`on_end` is called for each finished call, before the next call starts."""
        self._limit = limit
        self._on_end = on_end
        self._lock = RLock()
        self._queued: deque[tuple[RefFuture, Start, Context]] = deque()
        self._started: dict[RefFuture, ObjectRef[Any] | None] = {}
        # Calls whose callbacks have yet to return, and the thread that is running the callbacks.
        self._unsettled: dict[RefFuture, int | None] = {}
        self._joiners: list[RefFuture] = []
        self._is_starting = False
        self._stop: Callable[[ObjectRef[Any]], None] | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._queued or self._started)

    def add(self, start: Start) -> RefFuture:
        """Queue a call. `advance` must follow."""
        future = RefFuture()
        # The context says which task is the parent, whichever thread starts the call.
        with self._lock:
            self._unsettled[future] = None
            self._queued.append((future, start, copy_context()))
        return future

    def advance(self) -> None:
        """Start what there is room for. One thread does so at a time, which keeps the order."""
        is_mine = False
        try:
            while True:
                with self._lock:
                    if self._is_starting and not is_mine:
                        return
                    if not (self._queued and self._has_room()):
                        self._is_starting = is_mine = False
                        return
                    self._is_starting = is_mine = True
                    future, start, context = self._queued.popleft()
                    if not future.set_running_or_notify_cancel():
                        self._settled(future)
                        continue
                    self._started[future] = None
                context.run(self._start, future, start)
        finally:
            if is_mine:
                self._is_starting = False

    def cancel_queued(self) -> None:
        with self._lock:
            dropped = [future for future, _, _ in self._queued]
            self._queued.clear()
        for future in dropped:
            future.cancel()
            future.set_running_or_notify_cancel()
            self._settled(future)

    def abort(self, stop: Callable[[ObjectRef[Any]], None]) -> None:
        """Cancel the queued calls, and apply `stop` to those that have started."""
        self.cancel_queued()
        with self._lock:
            self._stop = stop
            refs = [ref for ref in self._started.values() if ref is not None]
        if is_initialized():
            for ref in refs:
                stop(ref)

    def join(self) -> None:
        """Wait for every call, and for its callbacks."""
        self.advance()  # Ctrl-C may have interrupted the thread that was starting calls.
        with self._lock:
            if not self._unsettled:
                return
            if threading.get_ident() in self._unsettled.values():
                raise RuntimeError(
                    "A callback cannot wait for its own executor or pool, since it holds up the "
                    "other results. Use shutdown(wait=False) or close() there."
                )
            self._joiners.append(all_settled := RefFuture())
        all_settled.result()

    def _has_room(self) -> bool:
        try:
            return len(self._started) < self._limit()
        except exceptions.RayError:
            return True  # The node has gone, and `_start` will say so.

    def _start(self, future: RefFuture, start: Start) -> None:
        try:
            if not is_initialized():  # Otherwise the call would start a new node.
                raise exceptions.RaySystemError(
                    "raylite was shut down, or its node died, before this call could start. "
                    "Wait for the results before shutdown()."
                )
            ref = start()
            with self._lock:
                self._started[future], stop = ref, self._stop
            if stop is not None:
                stop(ref)
            outcome = ref.future()
        except BaseException as error:
            self._end(future, None, error)
            if not isinstance(error, Exception):
                raise
        else:
            outcome.add_done_callback(partial(self._finish, future))

    def _finish(self, future: RefFuture, outcome: futures.Future[Any]) -> None:
        error = outcome.exception()
        # The result first: a callback that cancels the rest must be in time to do so.
        self._end(future, outcome.result() if error is None else None, error)
        self.advance()

    def _end(self, future: RefFuture, value: Any, error: BaseException | None) -> None:
        ref = self._started[future]
        if ref is not None and self._on_end is not None:
            self._on_end(ref, error)
        with self._lock:
            del self._started[future]
            self._unsettled[future] = threading.get_ident()
        try:
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(_original(error))
        finally:
            self._settled(future)

    def _settled(self, future: RefFuture) -> None:
        with self._lock:
            del self._unsettled[future]
            while self._joiners and not self._unsettled:
                self._joiners.pop().set_result(None)


def _original(error: BaseException) -> BaseException:
    """Return what the function itself raised, as Python's own pools do."""
    if not isinstance(error, exceptions.RayTaskError) or not isinstance(error.cause, Exception):
        return error
    error.cause.__cause__ = RemoteTraceback(f"\n{error}")
    return error.cause
