"""Results in the order in which they are ready."""

from __future__ import annotations

import math
import threading
import time
from _queue import Empty, SimpleQueue
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from raylite._api.objects import get, wait
from raylite._api.parallel.calls import positive
from raylite._client.generators import ObjectRefGenerator
from raylite._client.runtime import require_runtime
from raylite._core.client.refs import ObjectRef

if TYPE_CHECKING:
    from concurrent.futures import Future

__all__ = ["as_completed", "map_unordered"]

DEFAULT_CHUNK_SIZE = 10
DEFAULT_BACKPRESSURE_SIZE = 100
_SHORT_LIST = 2000  # Up to here, `wait` costs less than futures do.


def as_completed(
    refs: Iterable[ObjectRef[Any]],
    *,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Yield the values of refs, or with `yield_obj_refs` the refs, as they are ready.

    It waits for `chunk_size` of them at a time. Other keywords go to `wait`.
    """
    _check(chunk_size, kwargs)
    with closing(_Pending(kwargs)) as pending:
        pending.add(refs)
        del refs  # So that each object can be freed once it has been yielded.
        while pending:
            yield from _read(pending.take(chunk_size), yield_obj_refs)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = DEFAULT_BACKPRESSURE_SIZE,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Yield the results of `fn.remote(item)` as `as_completed` does.

    At most `backpressure_size` calls are pending at a time; None sets no limit.
    """
    _check(chunk_size, kwargs)
    limit = None if backpressure_size is None else positive("backpressure_size", backpressure_size)
    if not hasattr(fn, "remote"):
        raise TypeError(
            f"map_unordered() takes a remote function or an actor's method, but got {fn!r:.80}. "
            "Apply @remote to it, or use raylite.map()."
        )
    remaining = iter(items)
    with closing(_Pending(kwargs)) as pending:
        while True:
            room = None if limit is None else limit - len(pending)
            pending.add(fn.remote(item) for item in islice(remaining, room))
            if not pending:
                return
            yield from _read(pending.take(chunk_size), yield_obj_refs)


class _Pending:
    """Refs that have yet to be taken.

    A call of `wait` costs a pass over its list. So that list is kept short: of many refs, it gets
    only those that are ready, as a future for each tells.
    """

    def __init__(self, wait_options: dict[str, Any]) -> None:
        self._options = wait_options
        self._listed: list[Any] = []
        self._futures: dict[Future[Any], Any] = {}
        self._done: SimpleQueue[Future[Any]] = SimpleQueue()

    def __len__(self) -> int:
        return len(self._listed) + len(self._futures)

    def add(self, refs: Iterable[Any]) -> None:
        self._listed += refs
        if len(self._listed) <= _SHORT_LIST and not self._futures:
            return
        listed, self._listed = self._listed, []
        wait(listed, timeout=0, fetch_local=False)  # Raises for what is not a list of refs.
        for each in listed:
            ref = each._reader.next if isinstance(each, ObjectRefGenerator) else each
            future = require_runtime().future_for(ref, None)
            self._futures[future] = each
            future.add_done_callback(self._done.put)

    def take(self, size: int) -> list[Any]:
        """Return `size` refs that are ready, or fewer after the timeout of the options."""
        count, options = min(size, len(self)), self._options
        if self._futures:
            options = self._list_ready(count)
            count = min(count, len(self._listed))
        ready, self._listed = wait(self._listed, num_returns=count, **options)
        return ready

    def close(self) -> None:
        while self._futures:
            self._futures.popitem()[0].cancel()

    def _list_ready(self, count: int) -> dict[str, Any]:
        """Return the options for `wait`, with what is left of the timeout."""
        wait([], **self._options)  # Raises for wrong options.
        timeout_s = self._options.get("timeout")
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)

        def left_s() -> float | None:
            left_s = max(deadline - time.monotonic(), 0)
            return None if left_s > threading.TIMEOUT_MAX else left_s

        with suppress(Empty):
            while len(self._listed) < count:
                self._listed.append(self._futures.pop(self._done.get(timeout=left_s())))
        return {**self._options, "timeout": left_s()}


def _check(chunk_size: int, wait_options: dict[str, Any]) -> None:
    positive("chunk_size", chunk_size)
    if "num_returns" in wait_options:
        raise ValueError("num_returns cannot be passed on to wait(). Use chunk_size instead.")


def _read(ready: list[ObjectRef[Any]], as_refs: bool) -> Iterator[Any]:
    # One by one, so that an error does not take the values before it along.
    return iter(ready) if as_refs else (get(ref) for ref in ready)
