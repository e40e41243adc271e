"""Results in the order in which they are ready."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from raylite._api.objects import get, wait
from raylite._api.parallel.calls import positive
from raylite._core.client.refs import ObjectRef

__all__ = ["as_completed", "map_unordered"]

DEFAULT_CHUNK_SIZE = 10
DEFAULT_BACKPRESSURE_SIZE = 100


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
    pending = list(refs)
    del refs  # So that each object can be freed once it has been yielded.
    while pending:
        yield from _next_chunk(pending, chunk_size, yield_obj_refs, kwargs)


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
    pending: list[ObjectRef[Any]] = []
    while True:
        room = None if limit is None else limit - len(pending)
        pending += [fn.remote(item) for item in islice(remaining, room)]
        if not pending:
            return
        yield from _next_chunk(pending, chunk_size, yield_obj_refs, kwargs)


def _check(chunk_size: int, wait_options: dict[str, Any]) -> None:
    positive("chunk_size", chunk_size)
    if "num_returns" in wait_options:
        raise ValueError("num_returns cannot be passed on to wait(). Use chunk_size instead.")


def _next_chunk(
    pending: list[ObjectRef[Any]], size: int, as_refs: bool, wait_options: dict[str, Any]
) -> Iterator[Any]:
    ready, pending[:] = wait(pending, num_returns=min(size, len(pending)), **wait_options)
    # One by one, so that an error does not take the values before it along.
    return iter(ready) if as_refs else (get(ref) for ref in ready)
