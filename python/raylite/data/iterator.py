"""Iterators over a dataset, or over one part of a `streaming_split`. Workers can take them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

import raylite
from raylite._base.notices import say
from raylite.data._batching import Batching
from raylite.data._capacity import Capacity
from raylite.data._consuming import Consuming, Schema, fetched
from raylite.data._pieces import Piece, even_counts, rows_of, size_of, take_rows
from raylite.data.context import DataContext
from raylite.exceptions import RayError

__all__ = ["DataIterator"]


class DataIterator(Batching):
    def __init__(
        self, dataset: Consuming, pieces: Callable[..., Iterator[Piece]], stats: Callable[[], str]
    ) -> None:
        self._dataset = dataset
        self._pieces = pieces
        self._stats = stats

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("A DataIterator is not iterable. Use its iter_rows() or iter_batches().")

    def schema(self) -> Schema | None:
        return self._dataset.schema()

    def stats(self) -> str:
        return self._stats()

    def get_context(self) -> DataContext:
        return self._dataset.context

    def materialize(self) -> Any:
        """Return a dataset of the rows of one pass."""
        return self._dataset._holding(list(self._pieces()))

    def _tables(self, prefetches: bool = True) -> Iterator[pa.Table]:
        return fetched(self._pieces(prefetches=prefetches, is_loop=True))


@dataclass
class _Epoch:
    pieces: Iterator[Piece]
    queues: dict[int, list[Piece]]  # For each part that has not gone on to a later epoch.
    spare: deque[Piece] = field(default_factory=deque)
    dealing: threading.Lock = field(default_factory=threading.Lock)
    has_more: bool = True
    error: Exception | None = None


class Splitter:
    """The actor that runs a dataset once for each epoch, and deals its rows to the parts.

    Each part gets the same rows whatever its pace, and none waits for another to begin an epoch.
    What is dealt to a part that lags stays in the store, and spills. The actor has threads, since a
    new epoch may be waiting for the GPUs that the last one holds until every part has left it.
    """

    def __init__(self, dataset: Consuming, count: int, is_equal: bool) -> None:
        self._dataset, self._count, self._is_equal = dataset, count, is_equal
        self._lock = threading.RLock()  # For the epochs and their queues. It is never held to wait.
        self._epochs: dict[int, _Epoch] = {}
        self._begun = [0] * count  # How many epochs each part has begun.
        self._round_bytes = Capacity(dataset.context).budget_bytes // 2

    def stats(self) -> str:
        return self._dataset.stats()

    def begin(self, part: int) -> int:
        with self._lock:
            self.leave(part, self._begun[part])
            self._begun[part] = number = self._begun[part] + 1
            if number not in self._epochs:
                queues: dict[int, list[Piece]] = {each: [] for each in range(self._count)}
                self._epochs[number] = _Epoch(self._dataset._pieces(), queues)
                if len(self._epochs) == 4:
                    say(
                        f"Part {self._begun.index(min(self._begun))} of a streaming_split is three "
                        "epochs behind, and its rows are piling up. Read every part, or make fewer."
                    )
        return number

    def take(self, part: int, number: int) -> list[Piece] | None:
        """Return a part's next pieces, which are none at the end, or None if it has left."""
        while True:
            with self._lock:
                epoch = self._epochs.get(number)
                if epoch is None or part not in epoch.queues:
                    return None
                if epoch.queues[part] or not epoch.has_more:
                    pieces, epoch.queues[part] = epoch.queues[part], []
                    return pieces
            with epoch.dealing:
                if epoch.error is not None:
                    raise epoch.error
                if epoch.has_more and epoch.queues.get(part) == []:
                    self._deal(epoch)

    def leave(self, part: int, number: int) -> None:
        """The run of an epoch is cancelled when its last part leaves."""
        with self._lock:
            if epoch := self._epochs.get(number):
                epoch.queues.pop(part, None)
                if not epoch.queues:
                    del self._epochs[number]

    def _deal(self, epoch: _Epoch) -> None:
        """Deal about a block to each part, so that few blocks are read by two."""
        has_more = False
        try:
            for drawn, piece in enumerate(epoch.pieces, 1):
                epoch.spare.append(piece)
                if has_more := drawn >= self._count or size_of(epoch.spare) >= self._round_bytes:
                    break
        except Exception as error:
            epoch.error = error
            return
        rows = rows_of(epoch.spare)
        if has_more or self._is_equal:
            rows -= rows % self._count
        with self._lock:
            for part, count in enumerate(even_counts(rows, self._count)):
                epoch.queues.get(part, []).extend(take_rows(epoch.spare, count))
            epoch.has_more = has_more


def split(dataset: Consuming, count: int, is_equal: bool) -> list[DataIterator]:
    actor = raylite.remote(num_cpus=0, scheduling_strategy="DEFAULT", max_concurrency=2 * count + 2)
    splitter = actor(Splitter).remote(dataset, count, is_equal)
    parts = (partial(_part_pieces, splitter, part) for part in range(count))
    return [DataIterator(dataset, pieces, partial(_stats, splitter)) for pieces in parts]


def _stats(splitter: Any) -> str:
    return str(raylite.get(splitter.stats.remote()))


def _part_pieces(splitter: Any, part: int, prefetches: bool = False, **_: bool) -> Iterator[Piece]:
    number = raylite.get(splitter.begin.remote(part))
    asked = splitter.take.remote(part, number)
    try:
        while pieces := raylite.get(asked):
            asked = splitter.take.remote(part, number)
            if prefetches:
                raylite.wait([*{piece.ref for piece in pieces[:2]}], timeout=0)
            yield from pieces
    finally:
        with suppress(RayError, RuntimeError, ValueError):  # An iterator may outlive its session.
            if raylite.is_initialized():
                splitter.leave.remote(part, number)
    if pieces is None:
        raise RuntimeError(
            "Another loop has begun on this part of the streaming_split. Give each reader a part "
            "of its own."
        )
