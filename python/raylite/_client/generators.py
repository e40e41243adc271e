"""The caller's side of generator tasks. pyx/scheduler/streams.pyx says how items are named."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from raylite._client.runtime import require_runtime
from raylite._core.client import results
from raylite._core.client.reader import Reader
from raylite._core.client.refs import ObjectRef

if TYPE_CHECKING:
    from raylite._core.client.client import Client

_T = TypeVar("_T")


def item_id(task_id: bytes, index: int) -> bytes:
    serial = int.from_bytes(task_id[8:], "little") + 1 + index
    return task_id[:8] + serial.to_bytes(8, "little")


class ObjectRefGenerator(Generic[_T]):
    """Gives a ref for each value that a generator task yields, as soon as it has.

    Use it with `for`, `async for`, `wait` or `cancel`. If the task fails, the last ref holds the
    error. If this object is dropped, the task runs to its end, and what it yields is freed.
    """

    def __init__(self, is_throttled: bool, client: Client, completed: ObjectRef[None]) -> None:
        self._client = client
        self._completed = completed
        self._reader = Reader(client, completed, is_throttled)

    def __iter__(self) -> ObjectRefGenerator[_T]:
        return self

    def __next__(self) -> ObjectRef[_T]:
        ref = self._next_sync()
        assert ref is not None
        return ref

    def __aiter__(self) -> ObjectRefGenerator[_T]:
        return self

    async def __anext__(self) -> ObjectRef[_T]:
        while True:
            ref = self._reader.next
            await self._client.runtime.future_for(ref, None).wrap()
            try:
                if (taken := self._reader.take(ref)) is not None:
                    return taken
            except StopIteration:
                raise StopAsyncIteration from None

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An ObjectRefGenerator can be read only by the process that made the call. Pass on "
            "the refs that it gives, or make the call where they are needed."
        )

    def completed(self) -> ObjectRef[None]:
        """Return a ref that is ready when the task has ended, and holds its error if it failed."""
        return self._completed

    def next_ready(self) -> bool:
        """Return whether `next()` would give a ref at once."""
        return self._is_ready(self._reader.next, 0) and not self._reader.is_spent()

    def is_finished(self) -> bool:
        """Return whether the task has ended, and all its refs have been taken."""
        return self._is_ready(self._reader.next, 0) and self._reader.is_spent()

    def _unsupported(self, *_: object) -> NoReturn:
        raise NotImplementedError(
            "A generator task can only be read: send, throw and close do not reach it. To stop it, "
            "use cancel()."
        )

    send = throw = close = asend = athrow = aclose = _unsupported

    def _next_sync(self, timeout_s: float | None = None) -> ObjectRef[_T] | None:
        while self._is_ready(ref := self._reader.next, timeout_s):
            if (taken := self._reader.take(ref)) is not None:
                return taken
        return None

    def _is_ready(self, ref: ObjectRef[Any], timeout_s: float | None) -> bool:
        return bool(results.wait(self._client, [ref], 1, timeout_s, False)[0])


class DynamicObjectRefGenerator:
    """The value of a task with `num_returns="dynamic"`. Iterating takes its refs out of it."""

    def __init__(self, refs: list[ObjectRef[Any]]) -> None:
        self._refs = deque(refs)

    def __iter__(self) -> Iterator[ObjectRef[Any]]:
        while self._refs:
            yield self._refs.popleft()

    def __len__(self) -> int:
        return len(self._refs)


class DynamicItems:
    """Unpickles as a `DynamicObjectRefGenerator`. The items' ids follow from the task's id."""

    def __init__(self, task_id: bytes, count: int) -> None:
        self._arguments = task_id, count

    def __reduce__(self) -> tuple[Any, ...]:
        return _list_items, self._arguments


def _list_items(task_id: bytes, count: int) -> DynamicObjectRefGenerator:
    resolve = require_runtime().client.refs.from_binary
    return DynamicObjectRefGenerator([resolve(item_id(task_id, index)) for index in range(count)])


def wait(
    client: Client, waitables: list[Any], count: int, timeout_s: float | None, fetch_local: bool
) -> tuple[list[Any], list[Any]]:
    """As `raylite.wait`, with generators, which are ready if `next()` would not wait."""
    refs = [
        each._reader.next if isinstance(each, ObjectRefGenerator) else each for each in waitables
    ]
    ready, others = results.wait(client, refs, count, timeout_s, fetch_local)
    given = dict(zip(refs, waitables, strict=True))
    return [given[ref] for ref in ready], [given[ref] for ref in others]
