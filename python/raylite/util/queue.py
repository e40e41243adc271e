"""A queue that tasks, actors and drivers share. An actor keeps the items."""

from __future__ import annotations

import asyncio
import os
import queue
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import raylite
from raylite import exceptions
from raylite._base.validators import require, show
from raylite.actor import ActorClass, ActorHandle, exit_actor

__all__ = ["Empty", "Full", "Queue"]

# Each waiting caller takes a concurrency slot. With none left, no call could start to release them.
_CONCURRENCY = 1 << 30

_Outcome = tuple[Any] | None  # The item, or None for a call that gave up.
_Waiters = OrderedDict[bytes, tuple["asyncio.Future[_Outcome]", Any]]


class Empty(queue.Empty):
    """There was no item to get in the time allowed."""


class Full(queue.Full):
    """There was no room for the item in the time allowed."""


class Queue:
    """First in, first out. It can be passed anywhere, and ends with its last copy.

    Args:
        maxsize: How many items it holds before `put` waits. 0 sets no limit.
        actor_options: The options of the actor that keeps the items.
    """

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        if not hasattr(maxsize, "__float__"):
            raise TypeError(f"maxsize must be a number, or 0 for no limit, not {show(maxsize)}.")
        self.maxsize = maxsize
        options = {"max_concurrency": _CONCURRENCY, **(actor_options or {})}
        self.actor: ActorHandle | None = _actor_class.options(**options).remote(float(maxsize))

    def __len__(self) -> int:
        return self.qsize()

    def size(self) -> int:
        return self.qsize()

    def qsize(self) -> int:
        return int(raylite.get(self._living_actor.qsize.remote()))

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.qsize()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Raise `Full` if there is no room: at once, or after `timeout` seconds."""
        with self._calling("put", block, timeout, item) as ref:
            outcome = raylite.get(ref)
        self._check_put(outcome)

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        with self._calling("put", block, timeout, item) as ref:
            outcome = await ref
        self._check_put(outcome)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take an item. Raise `Empty` if there is none: at once, or after `timeout` seconds."""
        with self._calling("get", block, timeout) as ref:
            outcome = raylite.get(ref)
        return _item(outcome)

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        with self._calling("get", block, timeout) as ref:
            outcome = await ref
        return _item(outcome)

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all the items, or none of them and raise `Full`."""
        require("items", items, (Iterable,), "an iterable")
        batch = list(items)
        if not raylite.get(self._living_actor.put_batch.remote(batch)):
            raise Full(f"The queue has no room for {len(batch)} items (maxsize={self.maxsize}).")

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Take this many items, or none and raise `Empty`."""
        require("num_items", num_items, (int,), "an int")
        if num_items < 0:
            raise ValueError(f"num_items must be 0 or more, not {num_items}.")
        batch: list[Any] | None = raylite.get(self._living_actor.get_batch.remote(num_items))
        if batch is None:
            raise Empty(f"The queue has fewer than {num_items} items.")
        return batch

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the queue for all who have it. Calls that wait on it raise `ActorDiedError`."""
        actor, self.actor = self.actor, None
        if actor is None:
            return
        wait = partial(raylite.wait, timeout=grace_period_s, fetch_local=False)
        if force or wait([actor.exit.remote()])[1]:
            raylite.kill(actor)

    @property
    def _living_actor(self) -> ActorHandle:
        if self.actor is None:
            raise exceptions.RayActorError(error_msg="This queue was shut down. Make a new one.")
        return self.actor

    @contextmanager
    def _calling(
        self, method: str, block: bool, timeout: float | None, *item: Any
    ) -> Iterator[Any]:
        """Make a call that may wait. No item is lost if the caller stops waiting."""
        if block and timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a non-negative number or None, not {timeout!r}.")
        actor, ticket = self._living_actor, os.urandom(12)
        ref = getattr(actor, method).remote(ticket, timeout if block else 0, *item)
        try:
            yield ref
        except (KeyboardInterrupt, asyncio.CancelledError):
            if raylite.is_initialized():
                # Not cancel(), which would discard a result that is on its way.
                with suppress(exceptions.RayError):
                    actor.withdraw.remote(ticket)
                    if method == "get":
                        actor.restore.remote(ref)
            raise

    def _check_put(self, outcome: _Outcome) -> None:
        if outcome is None:
            raise Full(f"The queue is full (maxsize={self.maxsize}).")


def _item(outcome: _Outcome) -> Any:
    if outcome is None:
        raise Empty("The queue is empty.")
    return outcome[0]


class _QueueActor:
    """Waiting callers are served in order. An item is handed over with no `await`."""

    def __init__(self, maxsize: float) -> None:
        self._limit = maxsize if maxsize > 0 else float("inf")
        self._items: deque[Any] = deque()
        self._getters: _Waiters = OrderedDict()
        self._putters: _Waiters = OrderedDict()

    def qsize(self) -> int:
        return len(self._items)

    async def put(self, ticket: bytes, timeout: float | None, item: Any) -> _Outcome:
        return await self._wait(self._putters, ticket, timeout, item)

    async def get(self, ticket: bytes, timeout: float | None) -> _Outcome:
        return await self._wait(self._getters, ticket, timeout, None)

    def put_batch(self, items: list[Any]) -> bool:
        fits = len(self._items) + len(items) <= self._limit
        if fits:
            self._items.extend(items)
            self._settle()
        return fits

    def get_batch(self, count: int) -> list[Any] | None:
        if count > len(self._items):
            return None
        batch = [self._items.popleft() for _ in range(count)]
        self._settle()
        return batch

    def withdraw(self, ticket: bytes) -> None:
        entry = self._getters.pop(ticket, None) or self._putters.pop(ticket, None)
        if entry is not None:
            entry[0].set_result(None)

    def restore(self, outcome: _Outcome) -> None:
        self._items.extendleft(outcome or ())
        self._settle()

    def exit(self) -> None:
        exit_actor()

    async def _wait(
        self, waiters: _Waiters, ticket: bytes, timeout: float | None, item: Any
    ) -> _Outcome:
        waiter: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        waiters[ticket] = waiter, item
        self._settle()
        try:
            if not waiter.done() and timeout != 0:
                await asyncio.wait([waiter], timeout=timeout)
        finally:
            self.withdraw(ticket)
        return waiter.result()

    def _settle(self) -> None:
        while True:
            if self._items and self._getters:
                waiter, _ = self._getters.popitem(last=False)[1]
                waiter.set_result((self._items.popleft(),))
            elif self._putters and len(self._items) < self._limit:
                waiter, item = self._putters.popitem(last=False)[1]
                self._items.append(item)
                waiter.set_result((None,))
            else:
                return


_actor_class = ActorClass(_QueueActor, {"num_cpus": 0})
