"""`@serve.multiplexed`: each replica keeps the few models that it was last asked for."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from raylite._base.validators import nonempty_text, show
from raylite.serve import context
from raylite.serve._checks import limit
from raylite.serve._methods import split_self

__all__ = ["multiplexed"]

_counts: Counter[str] = Counter()  # How many caches in this process have each model.
_model_ids: frozenset[str] = frozenset()
_on_change: Callable[[], None] | None = None  # Tells the routers.


def _count(model_id: str, step: int) -> None:
    global _counts, _model_ids
    _counts[model_id] += step
    _counts = +_counts
    _model_ids = frozenset(_counts)
    if _on_change is not None:
        _on_change()


class _Entry:
    def __init__(self, loading: asyncio.Task[Any]) -> None:
        self.loading = loading
        self.user_count = 0  # The requests that have asked for the model, and still run.


class _Cache:
    """A model is dropped only when no request uses it, so there may be more for a while."""

    def __init__(self, function: Callable[..., Any], capacity: int) -> None:
        self._function, self._capacity = function, capacity
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._unloading: set[asyncio.Task[None]] = set()

    async def get(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, given = split_self(self._function, args)
        if len(given := (*given, *kwargs.values())) != 1:
            raise TypeError(f"{self._function.__name__}() takes one argument, the model's id.")
        model_id = given[0]
        if model_id == "":
            raise ValueError(
                "The request names no model. Send the header serve_multiplexed_model_id, or use "
                "handle.options(multiplexed_model_id=...)."
            )
        nonempty_text("A model's id", model_id)
        if (entry := self._entries.get(model_id)) is None:
            self._trim(room=1)
            loading = self._load(model_id, args, kwargs)
            entry = _Entry(contextvars.Context().run(asyncio.create_task, loading))
            self._entries[model_id] = entry
            _count(model_id, 1)
        self._entries.move_to_end(model_id)
        entry.user_count += 1
        release, request = functools.partial(self._release, entry), context._request.get()
        try:
            return await asyncio.shield(entry.loading)
        finally:
            if request is None or request.on_end is None:
                release()
            else:
                request.on_end.append(release)

    async def _load(self, model_id: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context._request.set(request := context._Request(context._new_request_id(), model_id))
        try:
            await asyncio.gather(*self._unloading, return_exceptions=True)  # It frees memory.
            return await self._function(*args, **kwargs)
        except BaseException:
            del self._entries[model_id]
            _count(model_id, -1)
            raise
        finally:
            request.end(is_cancelled=False)

    def _release(self, entry: _Entry) -> None:
        entry.user_count -= 1
        self._trim(room=0)

    def _trim(self, room: int) -> None:
        excess = len(self._entries) + room - self._capacity
        if self._capacity == -1 or excess <= 0:
            return
        idle = [key for key, e in self._entries.items() if not e.user_count and e.loading.done()]
        for model_id in idle[:excess]:
            self._unloading.add(task := asyncio.create_task(_unload(self._entries.pop(model_id))))
            task.add_done_callback(self._unloading.discard)
            _count(model_id, -1)


async def _unload(entry: _Entry) -> None:
    """Python calls a plain `__del__` when the model is dropped, but awaits no async one."""
    if inspect.iscoroutinefunction(finalize := getattr(entry.loading.result(), "__del__", None)):
        await finalize()


def multiplexed(func: Callable[..., Any] | None = None, max_num_models_per_replica: int = 3) -> Any:
    """Cache the models that an async function of a model's id loads.

    Requests for a model then go to the replicas that have it. Beyond `max_num_models_per_replica`,
    the least recently used model is dropped, once no request uses it.
    """
    limit("max_num_models_per_replica", max_num_models_per_replica)

    def decorate(function: Any) -> Any:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(
                f"@serve.multiplexed goes on an `async def` function, not on {show(function)}."
            )
        caches = _Caches(function, max_num_models_per_replica)

        @functools.wraps(function)
        async def get_model(*args: Any, **kwargs: Any) -> Any:
            return await caches.of(args).get(args, kwargs)

        return get_model

    return decorate if func is None else decorate(func)


class _Caches:
    """One cache for a function, or for each instance of a method's class. None is pickled."""

    def __init__(self, function: Callable[..., Any], capacity: int) -> None:
        self._arguments = function, capacity
        self._caches: dict[int, tuple[Any, _Cache]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Caches, self._arguments

    def of(self, args: tuple[Any, ...]) -> _Cache:
        owner, _ = split_self(self._arguments[0], args)
        if id(owner) not in self._caches:
            self._caches[id(owner)] = owner, _Cache(*self._arguments)
        return self._caches[id(owner)][1]
