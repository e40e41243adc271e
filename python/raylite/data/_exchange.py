"""Brings rows with equal keys together, in the order of the keys: a sample sort of tasks.

A round samples the keys, picks splitters, and has each task cut its rows into buckets, which are
ordinary objects that spill and are rebuilt. A bucket that is still too large gets another round.
Bounding the buckets of one round keeps the count of objects near the count of blocks, where a
single round would square it. A key that is a splitter gets a bucket of its own, so that no skew can
keep a round from making progress.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raylite.data import _keys, _tables
from raylite.data._execution import Execution, Flow
from raylite.data._pieces import Piece, Stream, bundled, collect, rows_of, size_of
from raylite.data._plan import schema_of
from raylite.data._task import Job, Load, Tables

_FAN_OUT = 128
_SAMPLES_PER_BUCKET = 100
_LEAST_PARTITION_BYTES = 4 << 20  # Less is not worth a round, unless a user's function follows.


@dataclass(frozen=True)
class Side:
    """An input of an exchange. A join has two."""

    schema: pa.Schema
    keys: Sequence[str]

    def table(self, tables: Tables) -> pa.Table:
        conformed = [_tables.conform(table, self.schema) for table in tables if len(table)]
        return pa.concat_tables(conformed) if conformed else self.schema.empty_table()

    def key_table(self, table: pa.Table) -> pa.Table:
        return _keys.key_table(table, self.keys)


class Partition(NamedTuple):
    pieces: list[list[Piece]]  # For each side.
    key: pa.Table | None = None  # If it is too large but has just one key, that key.

    @property
    def size(self) -> int:
        return sum(map(size_of, self.pieces))


class Exchange:
    """It makes about `count` partitions, or more to use the CPUs and keep each to its size."""

    def __init__(
        self, execution: Execution, name: str, descending: Sequence[bool], count: int | None = None
    ) -> None:
        self._execution = execution
        self._count = count or 1
        self._descending = descending
        self._stats = execution.progress.add(f"{name}: exchange")
        self._fan_out = min(max(_FAN_OUT, 2 * execution.capacity.cpus), 10_000)
        self.block_bytes = execution.capacity.partition_bytes
        self.sides: list[Side] = []

    def partitions(self, inputs: list[list[Piece]]) -> Iterator[Partition | None]:
        """Yield the partitions in the order of their keys. It empties `inputs`."""
        whole = Partition([[piece for piece in pieces if piece.rows] for pieces in inputs])
        for pieces in inputs:
            pieces.clear()
        useful = min(2 * self._execution.capacity.cpus, whole.size // _LEAST_PARTITION_BYTES)
        target = max(1, min(self.block_bytes, whole.size // max(self._count, useful)))
        return self._divided(whole, target, 1.5) if any(whole.pieces) else iter([whole])

    def _divided(self, whole: Partition, target: int, slack: float) -> Iterator[Partition | None]:
        if whole.size <= slack * target:
            yield whole
            return
        wanted = math.ceil(whole.size / target)
        while wanted > self._fan_out:
            wanted = math.ceil(wanted / self._fan_out)
        bundles = [
            deque(bundled(pieces, min(self.block_bytes, max(target, 1 << 20))))
            for pieces in whole.pieces
        ]
        for pieces in whole.pieces:
            pieces.clear()  # Each block is freed once it has been cut.
        splitters = yield from self._splitters(bundles, wanted)
        buckets = deque(Partition([[] for _ in bundles]) for _ in range(2 * len(splitters) + 1))
        for at, side in enumerate(self.sides):
            load = partial(_cut, side, splitters, self._descending)
            for piece in self._run(bundles[at], load):
                if piece is None:
                    yield None
                else:
                    buckets[piece.number].pieces[at].append(piece)
        held = Partition([[] for _ in bundles])
        for number in range(len(buckets)):
            bucket = buckets.popleft()
            is_large = bucket.size > 2 * target
            if any(held.pieces) and (is_large or held.size + bucket.size / 2 > target):
                yield held
                held = Partition([[] for _ in bundles])
            if is_large and number % 2:
                yield bucket._replace(key=splitters.slice(number // 2, 1))
            elif is_large:
                yield from self._divided(bucket, target, 2)
            else:
                for pieces, more in zip(held.pieces, bucket.pieces, strict=True):
                    pieces += more
        if any(held.pieces):
            yield held

    def _splitters(
        self, bundles: list[deque[list[Piece]]], count: int
    ) -> Generator[None, None, pa.Table]:
        """Sample in proportion to bytes, from a few bundles for each bucket."""
        stride = 1 + sum(map(len, bundles)) // (4 * count + 32)
        chosen = [list(each)[::stride] for each in bundles]
        size = sum(size_of(bundle) for each in chosen for bundle in each)
        rate = count * _SAMPLES_PER_BUCKET / size

        def jobs() -> Iterator[Job]:
            for side, each in zip(self.sides, chosen, strict=True):
                for bundle in each:
                    rows = min(rows_of(bundle), 1 + int(rate * size_of(bundle)))
                    yield Job(bundle, partial(_sample, side, rows))

        pieces = yield from collect(self._execution.stream(Flow(jobs(), ("",)), self._stats))
        keys = pa.concat_tables([piece.fetch() for piece in pieces])
        return _keys.splitters(keys, count, self._descending)

    def _run(self, bundles: deque[list[Piece]], load: Load) -> Stream:
        jobs = (Job(bundles.popleft(), load) for _ in range(len(bundles)))
        return self._execution.stream(
            Flow(jobs, ("",), keeps_blocks=True, is_collected=True), self._stats
        )


def _sample(side: Side, rows: int, tables: list[pa.Table]) -> Tables:
    table = side.table(tables).select(list(dict.fromkeys(side.keys)))
    chosen = np.random.default_rng(len(table)).integers(len(table), size=rows)
    return [side.key_table(table.take(chosen))] if len(table) else []


def _cut(
    side: Side, splitters: pa.Table, descending: Sequence[bool], tables: list[pa.Table]
) -> Iterator[pa.Table | None]:
    table = side.table(tables).combine_chunks()
    for indices in _keys.buckets(side.key_table(table), splitters, descending):
        yield table.take(indices) if len(indices) else None


def sorted_table(side: Side, descending: Sequence[bool], tables: list[pa.Table]) -> Tables:
    table = side.table(tables).combine_chunks()
    return [table.take(_keys.order(side.key_table(table), descending))]


def by_key(exchange: Exchange, stream: Stream, keys: Sequence[str]) -> Iterator[Partition | None]:
    """Exchange one stream. One that has no columns gives no partition."""
    pieces = yield from collect(stream)
    if len(schema := schema_of(pieces)):
        _keys.check(schema, keys)
        exchange.sides.append(Side(schema, keys))
        yield from exchange.partitions([pieces])


def sort(
    name: str,
    keys: Sequence[str],
    descending: Sequence[bool],
    execution: Execution,
    stream: Stream,
    *,
    keeps_groups: bool = False,
    count: int | None = None,
) -> Flow:
    """If `keeps_groups`, all the rows of a key reach one task, however many they are."""
    exchange = Exchange(execution, name, descending, count)

    def jobs() -> Iterator[Job | None]:
        for partition in by_key(exchange, stream, keys):
            if partition is None:
                yield None
                continue
            if not keeps_groups:
                _keys.check_order(exchange.sides[0].schema, keys)
            [pieces], load = partition.pieces, partial(sorted_table, exchange.sides[0], descending)
            is_sorted = partition.key is not None and not keeps_groups
            for bundle in bundled(pieces, exchange.block_bytes) if is_sorted else [pieces]:
                yield Job(bundle, load)

    return Flow(jobs(), (name,), is_coarse=not keeps_groups, keeps_blocks=keeps_groups)
