"""The operators that move rows between blocks without comparing them: union, zip, repartition."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import pyarrow as pa

from raylite.data import _tables
from raylite.data._exchange import Exchange, by_key, sorted_table
from raylite.data._execution import Execution, Flow, passed_on
from raylite.data._pieces import (
    Piece,
    Stream,
    collect,
    divided,
    even_counts,
    next_rows,
    rows_of,
)
from raylite.data._task import Job, Tables


def one_block(tables: list[pa.Table]) -> Tables:
    return [_tables.concat(tables)]


def union(_: Execution, *streams: Stream) -> Flow:
    return passed_on(piece for stream in streams for piece in stream)


def shuffled_blocks(seed: int | None, _: Execution, stream: Stream) -> Flow:
    def pieces() -> Stream:
        collected = yield from collect(stream)
        random.Random(seed).shuffle(collected)
        while collected:
            yield collected.pop()

    return passed_on(pieces())


def _blocks(jobs: Iterator[Job | None], count: int | None = None) -> Flow:
    return Flow(jobs, ("Repartition",), task_count=count, keeps_blocks=True)


def into_count(count: int, _: Execution, stream: Stream) -> Flow:
    def jobs() -> Iterator[Job | None]:
        pieces = yield from collect(stream)
        runs = deque(divided(pieces, even_counts(rows_of(pieces), count)))
        del pieces
        while runs:
            yield Job(runs.popleft(), one_block)

    return _blocks(jobs(), count)


def into_rows(rows: int, _: Execution, stream: Stream) -> Flow:
    def jobs() -> Iterator[Job | None]:
        spare: deque[Piece] = deque()
        while pieces := (yield from next_rows(stream, spare, rows)):
            yield Job(pieces, one_block)

    return _blocks(jobs())


def by_keys(keys: Sequence[str], count: int, execution: Execution, stream: Stream) -> Flow:
    """Make `count` sorted blocks, of which no two have the same key."""
    ascending = [False] * len(keys)
    exchange = Exchange(execution, "Repartition", ascending, 2 * count)

    def jobs() -> Iterator[Job | None]:
        partitions = yield from collect(by_key(exchange, stream, keys))
        total, before = sum(rows_of(each.pieces[0]) for each in partitions), 0
        runs: deque[list[Piece]] = deque([] for _ in range(count))
        for [pieces], _ in partitions:
            runs[(2 * before + rows_of(pieces)) * count // (2 * total + 1)] += pieces
            before += rows_of(pieces)
        load = partial(sorted_table, exchange.sides[0], ascending) if partitions else one_block
        del partitions
        while runs:
            yield Job(runs.popleft(), load)

    return _blocks(jobs(), count)


def zipped(_: Execution, first: Stream, *others: Stream) -> Flow:
    def jobs() -> Iterator[Job | None]:
        spares: list[deque[Piece]] = [deque() for _ in others]
        totals = [0] * (1 + len(others))
        for piece in first:
            if piece is None:
                yield None
            elif piece.rows:
                parts = [[piece.slice(0, piece.rows)]]
                for other, spare in zip(others, spares, strict=True):
                    parts.append((yield from next_rows(other, spare, piece.rows)))
                totals = [total + rows_of(part) for total, part in zip(totals, parts, strict=True)]
                if len(set(totals)) == 1:
                    counts = list(map(len, parts))
                    yield Job([each for part in parts for each in part], partial(_zip, counts))
        for at, (other, spare) in enumerate(zip(others, spares, strict=True), 1):
            totals[at] += rows_of(spare) + rows_of((yield from collect(other)))
        if len(set(totals)) > 1:
            raise ValueError(f"Only datasets with as many rows can be zipped. These have {totals}.")

    return Flow(jobs(), ("Zip",))


def _zip(counts: list[int], tables: list[pa.Table]) -> Tables:
    columns: dict[str, pa.ChunkedArray] = {}
    rest = iter(tables)
    for table in (_tables.concat(list(islice(rest, count))) for count in counts):
        for name in _tables.visible(table).column_names:
            free, number = name, 0
            while free in columns or (number and free in table.column_names):
                number += 1
                free = f"{name}_{number}"
            columns[free] = table[name]
    return [pa.table(columns) if columns else _tables.without_columns(len(tables[0]))]
