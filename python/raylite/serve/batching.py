"""`@serve.batch`: gathers single calls, so that a model runs once for several."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from raylite._base.validators import show
from raylite.serve import context
from raylite.serve._checks import not_negative, whole
from raylite.serve._methods import split_self
from raylite.serve._state import STREAM_LEAD
from raylite.serve.exceptions import RayServeException

__all__ = ["batch"]

_END = object()
_MAX_LAG = 4096  # Items by which one caller may fall behind the others of its batch.
_PAUSE_S = 0.005


@dataclass(eq=False)
class _Item:
    """One caller. Its queue gets (value, error) pairs."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size_input: Any
    group: tuple[Any, ...]  # Only calls with the same model and the same shape share a batch.
    arrived_at: float
    outputs: asyncio.Queue[tuple[Any, BaseException | None]] = field(default_factory=asyncio.Queue)
    has_left: bool = False

    @property
    def wants_more(self) -> bool:
        return not self.has_left and self.outputs.qsize() < STREAM_LEAD

    async def take(self) -> Any:
        value, error = await self.outputs.get()
        if error is not None:
            raise error
        return value


@dataclass
class _Settings:
    max_batch_size: int
    batch_wait_timeout_s: float
    max_concurrent_batches: int
    batch_size_fn: Callable[[list[Any]], float] | None

    def size_of(self, items: list[_Item]) -> float:
        if self.batch_size_fn is None:
            return len(items)
        return self.batch_size_fn([item.size_input for item in items])


class _Batcher:
    """The calls of one function or bound method, on one event loop."""

    def __init__(self, function: Callable[..., Any], settings: _Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self._function, self._settings = function, settings
        self._waiting: deque[_Item] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._timer: asyncio.Handle | None = None

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Item:
        if not (args or kwargs):
            raise TypeError(f"{self._function.__name__}() is batched, so it needs an argument.")
        group = context.get_multiplexed_model_id(), len(args), frozenset(kwargs)
        first = args[0] if args else next(iter(kwargs.values()))
        item = _Item(args, kwargs, first, group, self.loop.time())
        if (size := self._settings.size_of([item])) > self._settings.max_batch_size:
            raise RuntimeError(
                f"One call has the size {size}, and max_batch_size is "
                f"{self._settings.max_batch_size}. Split the input, or raise the limit."
            )
        self._waiting.append(item)
        is_sized = self._settings.batch_size_fn is not None
        if self._timer is None or is_sized or len(self._waiting) >= self._settings.max_batch_size:
            self._wake_soon()
        return item

    def _wake_soon(self) -> None:
        """Not at once, so that the calls that arrive in the same turn of the loop join in."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.loop.call_soon(self._dispatch, context=contextvars.Context())

    def _dispatch(self) -> None:
        self._timer, settings = None, self._settings
        self._waiting = deque(item for item in self._waiting if not item.has_left)
        while self._waiting and len(self._running) < settings.max_concurrent_batches:
            items, is_full = self._gather()
            due = items[0].arrived_at + settings.batch_wait_timeout_s
            if not is_full and due - self.loop.time() > 0.0005:  # Some loops count milliseconds.
                self._timer = self.loop.call_at(due, self._dispatch)
                return
            for item in items:
                self._waiting.remove(item)
            self._running.add(task := self.loop.create_task(self._run(items)))
            task.add_done_callback(self._end)

    def _gather(self) -> tuple[list[_Item], bool]:
        """Return the next batch, and whether it can take no more."""
        first, settings = self._waiting[0], self._settings
        alike = (item for item in self._waiting if item.group == first.group)
        if settings.batch_size_fn is None:
            items = list(islice(alike, settings.max_batch_size))
            return items, len(items) == settings.max_batch_size
        items = [next(alike)]
        for item in alike:
            try:
                if settings.size_of([*items, item]) > settings.max_batch_size:
                    return items, True
            except Exception:  # It gave a size for each item alone.
                return items, True
            items.append(item)
        return items, False

    def _end(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self._wake_soon()

    async def _run(self, items: list[_Item]) -> None:
        # The batch is a request of its own, so that one caller's leaving cancels nothing of it.
        request = context._Request(context._new_request_id(), items[0].group[0])
        context._request.set(request)
        args = [list(column) for column in zip(*(item.args for item in items), strict=True)]
        kwargs = {name: [item.kwargs[name] for item in items] for name in items[0].kwargs}
        try:
            result = self._function(*args, **kwargs)
            if inspect.isasyncgen(result):
                await self._stream(result, items)
            else:
                self._deliver(await result, items)
        except (Exception, asyncio.CancelledError) as error:
            for item in items:
                item.outputs.put_nowait((None, error))
        finally:
            request.end(is_cancelled=False)

    async def _stream(self, generator: Any, items: list[_Item]) -> None:
        async with aclosing(generator):
            async for values in generator:
                self._deliver(values, items)
                await asyncio.sleep(0)
                while not any(item.wants_more for item in items):  # The fastest sets the pace.
                    if all(item.has_left for item in items):
                        return
                    await asyncio.sleep(_PAUSE_S)
        self._deliver([_END] * len(items), items)

    def _deliver(self, values: Any, items: list[_Item]) -> None:
        count = len(values) if hasattr(values, "__len__") else None
        if count != len(items) or isinstance(values, (str, bytes, dict, set)):
            raise RayServeException(
                f"{self._function.__name__}() got a batch of {len(items)}, and must give a list "
                f"with a result for each, not {show(values)}."
            )
        for item, value in zip(items, values, strict=True):
            if not item.has_left and item.outputs.qsize() >= _MAX_LAG:
                item.has_left = True
                lag = f"This stream's reader fell {_MAX_LAG} items behind the others of its batch."
                item.outputs.put_nowait((None, RayServeException(lag)))
            if not item.has_left:
                item.outputs.put_nowait((value, None))


class _Batchers:
    """The batchers of one decorated function. It is pickled without them."""

    def __init__(self, function: Callable[..., Any], settings: _Settings) -> None:
        self.function, self.settings = function, settings
        self._batchers: dict[tuple[int, int], _Batcher] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batchers, (self.function, self.settings)

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Item:
        owner, args = split_self(self.function, args)
        # A batcher keeps its owner and its loop, so neither id can be used again meanwhile.
        key = id(owner), id(asyncio.get_running_loop())
        if key not in self._batchers:
            self._batchers = {k: v for k, v in self._batchers.items() if not v.loop.is_closed()}
            function = self.function if owner is None else self.function.__get__(owner)
            self._batchers[key] = _Batcher(function, self.settings)
        return self._batchers[key].add(args, kwargs)

    def set_max_batch_size(self, value: int) -> None:
        whole(1)("max_batch_size", value)
        self.settings.max_batch_size = value

    def set_batch_wait_timeout_s(self, value: float) -> None:
        not_negative("batch_wait_timeout_s", value)
        self.settings.batch_wait_timeout_s = value

    def _get_max_batch_size(self) -> int:
        return self.settings.max_batch_size

    def _get_batch_wait_timeout_s(self) -> float:
        return self.settings.batch_wait_timeout_s

    async def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        item = self.add(args, kwargs)
        try:
            return await item.take()
        finally:
            item.has_left = True

    async def stream(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AsyncIterator[Any]:
        item = self.add(args, kwargs)
        try:
            while True:
                value = await item.take()
                if value is _END or value is StopIteration or value is StopAsyncIteration:
                    return
                yield value
        finally:
            item.has_left = True


def batch(
    _func: Callable[..., Any] | None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> Any:
    """Make an async function of lists into one that is called with, and returns, single values.

    An async generator yields a list at each step. `StopIteration` in it ends that caller's stream.

    Args:
        max_batch_size: A batch runs when it has this many calls.
        batch_wait_timeout_s: Or else when its first call has waited this long.
        max_concurrent_batches: How many batches may run at once.
        batch_size_fn: Measures a list of first arguments, in place of counting them.
    """
    whole(1)("max_batch_size", max_batch_size)
    not_negative("batch_wait_timeout_s", batch_wait_timeout_s)
    whole(1)("max_concurrent_batches", max_concurrent_batches)
    if batch_size_fn is not None and not callable(batch_size_fn):
        raise TypeError(f"batch_size_fn must be a function of a list, not {show(batch_size_fn)}.")

    def decorate(function: Any) -> Any:
        if not (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)):
            raise TypeError(
                f"@serve.batch goes on an `async def` function, not on {show(function)}. Give its "
                "options by name."
            )
        limits = max_batch_size, batch_wait_timeout_s, max_concurrent_batches, batch_size_fn
        batchers = _Batchers(function, _Settings(*limits))

        async def call(*args: Any, **kwargs: Any) -> Any:
            return await batchers.call(args, kwargs)

        async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async with aclosing(batchers.stream(args, kwargs)) as values:  # type: ignore[type-var]
                async for value in values:
                    yield value

        wrapper = stream if inspect.isasyncgenfunction(function) else call
        functools.update_wrapper(wrapper, function)
        for name in ("max_batch_size", "batch_wait_timeout_s"):
            for verb in ("set_", "_get_"):
                setattr(wrapper, verb + name, getattr(batchers, verb + name))
        return wrapper

    return decorate if _func is None else decorate(_func)
