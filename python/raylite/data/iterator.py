"""Iterators over a dataset, or over one part of a `streaming_split`. Workers can take them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

import raylite
from raylite._base.notices import say
from raylite.data import _tables
from raylite.data._batching import Batching
from raylite.data._consuming import Consuming, Schema, fetched
from raylite.data._pieces import Piece, rows_of, take_rows
from raylite.data._task import Tables
from raylite.data.context import DataContext
from raylite.exceptions import RayError
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy

__all__ = ["DataIterator"]

# A part's share of a round starts small, so that the first batch comes soon. It doubles up to about
# a block, so that few blocks are read by several parts.
_FIRST_SHARE_ROWS = 64
_SHARE_BYTES = 32 << 20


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


class _Share(NamedTuple):
    """What one part is dealt in one round."""

    pieces: list[Piece]
    is_odd: bool = False  # Whether this is a last row, which some other part lacks.


class _Part(DataIterator):
    def __init__(self, dataset: Consuming, splitter: Any, part: int, equal_batches: bool) -> None:
        self._begun = [0]  # The number of its latest epoch.
        shares = partial(_shares, splitter, part, self._begun)
        super().__init__(dataset, partial(_pieces, shares), partial(_stats, splitter))
        self._shares = shares if equal_batches else None

    def _batches(self, cut: Callable[[Tables], Tables], prefetches: bool, drops: bool) -> Tables:
        if (shares := self._shares) is None:
            yield from super()._batches(cut, prefetches, drops)
            return
        odd: list[pa.Table] = []

        def blocks() -> Tables:
            for pieces, is_odd in shares(prefetches):
                table = _tables.concat([piece.fetch() for piece in pieces])
                if is_odd:
                    odd.append(table)
                else:
                    yield table

        last: list[pa.Table] = []
        for table in cut(blocks()):
            yield from last
            last = [table]
        if last := last if drops else last + odd:
            yield _tables.concat(last)


@dataclass
class _Epoch:
    pieces: Iterator[Piece]
    queues: dict[int, list[_Share]]  # For each part that has not gone on to a later epoch.
    spare: deque[Piece] = field(default_factory=deque)
    dealing: threading.Lock = field(default_factory=threading.Lock)
    share_rows: int = _FIRST_SHARE_ROWS
    most_rows: int = _SHARE_BYTES  # In a share. The first row of each round may lower it.
    has_more: bool = True
    error: Exception | None = None


class Splitter:
    """The actor that runs a dataset once for each epoch, and deals its rows to the parts.

    Each part gets the same rows whatever its pace, and however the cluster's size has cut the rows
    into blocks. None waits for another to begin an epoch. What is dealt to a part that lags stays
    in the store, and spills. The actor has threads, since a new epoch may be waiting for the GPUs
    that the last one holds until every part has left it.
    """

    def __init__(self, dataset: Consuming, count: int, is_equal: bool) -> None:
        self._dataset, self._count, self._is_equal = dataset, count, is_equal
        self._lock = threading.RLock()  # For the epochs and their queues. It is never held to wait.
        self._epochs: dict[int, _Epoch] = {}
        self._begun = [0] * count  # How many epochs each part has begun.

    def stats(self) -> str:
        return self._dataset.stats()

    def begin(self, part: int) -> int:
        with self._lock:
            self.leave(part, self._begun[part])
            self._begun[part] = number = self._begun[part] + 1
            if number not in self._epochs:
                queues: dict[int, list[_Share]] = {each: [] for each in range(self._count)}
                self._epochs[number] = _Epoch(self._dataset._pieces(), queues)
                if len(self._epochs) == 4:
                    say(
                        f"Part {self._begun.index(min(self._begun))} of a streaming_split is three "
                        "epochs behind, and its rows are piling up. Read every part, or make fewer."
                    )
        return number

    def take(self, part: int, number: int) -> list[_Share] | None:
        """Return a part's next shares, which are none at the end, or None if it has left."""
        while True:
            with self._lock:
                epoch = self._epochs.get(number)
                if epoch is None or part not in epoch.queues:
                    return None
                if epoch.queues[part] or not epoch.has_more:
                    shares, epoch.queues[part] = epoch.queues[part], []
                    return shares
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
        try:
            has_more = self._draw(epoch)
        except Exception as error:
            epoch.error = error
            return
        rows = epoch.share_rows if has_more else rows_of(epoch.spare) // self._count
        with self._lock:
            for part in range(self._count if rows else 0):
                epoch.queues.get(part, []).append(_Share(take_rows(epoch.spare, rows)))
            for part in range(0 if has_more or self._is_equal else rows_of(epoch.spare)):
                epoch.queues.get(part, []).append(_Share(take_rows(epoch.spare, 1), is_odd=True))
            epoch.share_rows = min(2 * epoch.share_rows, epoch.most_rows)
            epoch.has_more = has_more

    def _draw(self, epoch: _Epoch) -> bool:
        """Have the rows of a whole round spare, and return False if there are not so many left."""
        if not _draw_rows(epoch, 1):
            return False
        if epoch.share_rows < epoch.most_rows:
            # A block's size would depend on how the rows were cut, as does its dictionaries'.
            row = epoch.spare[0].slice(0, 1).fetch().take([0])
            size = sum(each.nbytes for each in row.columns if not pa.types.is_dictionary(each.type))
            epoch.most_rows = max(1, min(epoch.most_rows, _SHARE_BYTES >> size.bit_length()))
            epoch.share_rows = min(epoch.share_rows, epoch.most_rows)
        return _draw_rows(epoch, epoch.share_rows * self._count)


def _draw_rows(epoch: _Epoch, wanted: int) -> bool:
    lacking = wanted - rows_of(epoch.spare)
    while lacking > 0 and (piece := next(epoch.pieces, None)) is not None:
        epoch.spare.extend([piece] if piece.rows else [])
        lacking -= piece.rows
    return lacking <= 0


def split(
    dataset: Consuming, count: int, is_equal: bool, equal_batches: bool
) -> list[DataIterator]:
    if not raylite.is_initialized():
        raylite.init()
    # On another node it could be lost while its maker and all its readers live.
    here = NodeAffinitySchedulingStrategy(raylite.get_runtime_context().get_node_id(), soft=True)
    actor = raylite.remote(num_cpus=0, scheduling_strategy=here, max_concurrency=2 * count + 2)
    splitter = actor(Splitter).remote(dataset, count, is_equal)
    return [_Part(dataset, splitter, part, equal_batches) for part in range(count)]


def _stats(splitter: Any) -> str:
    return str(raylite.get(splitter.stats.remote()))


def _pieces(shares: Any, prefetches: bool = False, **_: bool) -> Iterator[Piece]:
    for share in shares(prefetches):
        yield from share.pieces


def _shares(splitter: Any, part: int, begun: list[int], prefetches: bool) -> Iterator[_Share]:
    number = begun[0] = raylite.get(splitter.begin.remote(part))
    asked = splitter.take.remote(part, number)
    try:
        while shares := raylite.get(asked):
            asked = splitter.take.remote(part, number)
            if prefetches:
                raylite.wait([*{piece.ref for piece in shares[0].pieces}], timeout=0)
            yield from shares
    finally:
        with suppress(RayError, RuntimeError, ValueError):  # An iterator may outlive its session.
            if raylite.is_initialized():
                splitter.leave.remote(part, number)
    if shares is None:
        raise RuntimeError(
            "Another loop has begun on this part of the streaming_split. Give each reader a part "
            "of its own."
        )
