"""`raylite.Executor`."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import closing
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from raylite._api.lifecycle import is_initialized
from raylite._api.objects import cancel
from raylite._api.parallel import calls
from raylite._api.parallel.dispatch import Dispatcher
from raylite._base.locks import RLock
from raylite._core.client.refs import ObjectRef
from raylite.remote_function import RemoteFunction

_T = TypeVar("_T")
_CALLS_PER_WORKER = 2  # One running, and one queued behind it.
_KEPT_FUNCTIONS = 64

_dispatchers: WeakSet[Dispatcher] = WeakSet()


class Executor(futures.Executor):
    """A `concurrent.futures.Executor` whose calls are tasks.

    Args:
        max_workers: How many calls may run at once. By default, as many as the cluster can.
        options: The options of each task, such as `num_gpus=1`.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        calls.check_options(options)
        limit = None if max_workers is None else calls.positive("max_workers", max_workers)
        calls.connect()
        self._capacity = capacity = calls.Capacity(options)
        self._limit = limit
        self._dispatcher = Dispatcher(lambda: limit or _CALLS_PER_WORKER * capacity())
        self._task_for = lru_cache(_KEPT_FUNCTIONS)(partial(_task_for, options))
        self._call = RemoteFunction(call, options)
        self._lock = RLock()
        self._is_shut_down = False
        _dispatchers.add(self._dispatcher)

    @property
    def _max_workers(self) -> int:
        """Dask and others read this of any executor."""
        return self._limit or self._capacity()

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> futures.Future[_T]:
        """Schedule `fn(*args, **kwargs)`. `fn` is any callable, or a remote function."""
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            future = self._dispatcher.add(partial(self._start, fn, args, kwargs))
        self._dispatcher.advance()
        return future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **newer_options: Any,
    ) -> Iterator[_T]:
        """Like the built-in `map`. It submits everything now, `chunksize` items to a task."""
        if calls.positive("chunksize", chunksize) == 1:
            return super().map(fn, *iterables, timeout=timeout, **newer_options)
        plain, options = calls.unwrap(fn)
        task: Any = calls.as_task(plain, options, is_chunked=True)
        chunks = calls.chunks(zip(*iterables, strict=False), chunksize)
        return _flatten(super().map(task, chunks, timeout=timeout, **newer_options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. The node, which others may be using, goes on."""
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            self._dispatcher.cancel_queued()
        if wait:
            self._dispatcher.join()
            self._task_for.cache_clear()

    def kill_workers(self) -> None:
        """Shut down at once. Calls that have started are killed, with `TaskCancelledError`."""
        self.shutdown(wait=False)
        self._dispatcher.abort(partial(cancel, force=True))

    def _start(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ObjectRef[Any]:
        if _is_constant(fn):
            return cast("ObjectRef[Any]", self._task_for(fn).remote(*args, **kwargs))
        return cast("ObjectRef[Any]", self._call.remote(fn, *args, **kwargs))


def call(fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    return fn(*args, **kwargs)


def _is_constant(fn: Any) -> bool:
    """Return whether it is enough to send `fn` once. A callable with state goes each time."""
    if isinstance(fn, FunctionType):
        return fn.__closure__ is None and "<" not in fn.__qualname__
    if isinstance(fn, BuiltinFunctionType):
        return isinstance(fn.__self__, ModuleType)
    return isinstance(fn, RemoteFunction)


def _task_for(options: dict[str, Any], fn: Any) -> RemoteFunction:
    plain, own_options = calls.unwrap(fn)
    return calls.as_task(plain, {**own_options, **options})


def _flatten(chunks: Any) -> Iterator[Any]:
    with closing(chunks):  # Closing cancels the remaining calls.
        for chunk in chunks:
            yield from chunk


@atexit.register
def _finish_pending_calls() -> None:
    """Wait for pending calls at exit, as Python's executors do. This runs before `shutdown`."""
    if is_initialized():
        for dispatcher in list(_dispatchers):
            dispatcher.join()
