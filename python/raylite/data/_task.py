"""What a worker does: it loads its input, passes it through a chain of steps, and stores blocks.

A task yields each block and then its `Report`, and at the end its count of rows. A retry or a
rebuild runs the task again from the start and keeps the blocks that exist, so it has to cut its
output in the same places. Cuts fall at powers of two rows for that reason: values that differ a
little in size do not move them. The driver and the readers check that none has moved.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from raylite.data import _tables
from raylite.data._pieces import Piece, View, opened, positioned
from raylite.data.context import DataContext

Columns: TypeAlias = frozenset[str] | None  # None is all of them.
Tables: TypeAlias = Iterable[pa.Table]
Load: TypeAlias = Callable[[list[pa.Table]], Tables]

_SMALL_CHUNK_BYTES = 256 << 10


class Job(NamedTuple):
    """One task's input. `load` makes tables from the pieces, or from nothing."""

    pieces: list[Piece]
    load: Load | None = None


class Task(NamedTuple):
    number: int  # Within its stage.
    rows_before: int  # In the pieces of the stage's earlier tasks.
    seed: int  # Drawn once for each run of the dataset.
    block_bytes: int
    views: list[View | None]
    load: Load | None


class Report(NamedTuple):
    number: int
    position: int
    rows: int
    size: int
    schema: pa.Schema | None  # None if it is that of the block before.
    is_only: bool
    busy_s: float


class Function(Protocol):
    """A user's function or class."""

    fn: Any

    def start(self) -> None: ...


def every_column(_: Columns) -> Columns:
    return None


@dataclass(frozen=True)
class Step:
    """An operator that works on each task's rows alone, and what the planner may assume of it."""

    name: str
    run: Callable[[Tables, Task], Tables]
    needs: Callable[[Columns], Columns] = every_column  # From the columns wanted of its output.
    function: Function | None = None
    keeps_rows: bool = False  # Each row gives one, so a limit can go before it.
    keeps_values: bool = False  # It only drops rows or columns, so a filter can go before it.
    predicate: Any = None  # An expression that is true of the rows that it keeps.
    min_rows: int = 0  # For each task.
    counts_rows: bool = False  # It reads `Task.rows_before`.
    is_light: bool = False  # It may run with any operator's resources.
    is_inner: bool = False  # It is part of another operator, and a printed plan leaves it out.
    is_write: bool = False  # It gives one row, with the "rows" and "bytes" that it wrote.


@dataclass(frozen=True)
class Chain:
    steps: tuple[Step, ...]
    context: DataContext
    keeps_blocks: bool  # Each table is stored as it is, and none is joined or cut.

    def start(self) -> None:
        DataContext._set_current(self.context)
        for step in self.steps:
            if step.function is not None:
                step.function.start()

    def run(self, task: Task, stored: tuple[pa.Table, ...]) -> Iterator[Any]:
        previous = DataContext._set_current(self.context)
        try:
            began = time.perf_counter()
            inputs = list(map(opened, stored, task.views))
            tables = inputs if task.load is None else task.load(inputs)
            for step in self.steps:
                tables = step.run(tables, task)
            kept = ((table, False) for table in tables)
            blocks = kept if self.keeps_blocks else cut(tables, task.block_bytes)
            yield from _reported(blocks, began)
        finally:
            DataContext._set_current(previous)


def _reported(blocks: Iterable[tuple[pa.Table | None, bool]], since: float) -> Iterator[Any]:
    position, last = 0, None
    for number, (table, is_last) in enumerate(blocks):
        if table is None:
            continue
        table = positioned(table, 0)
        size, schema, busy_s = _tables.bytes_of(table), table.schema, time.perf_counter() - since
        chunks = table.column(0).num_chunks if table.num_columns else 0
        if chunks > 1 and size < chunks * _SMALL_CHUNK_BYTES:
            table = table.combine_chunks()
        yield positioned(table, position)
        changed = None if last is not None and schema.equals(last) else schema
        yield Report(number, position, len(table), size, changed, is_last and not number, busy_s)
        position, last, since = position + len(table), schema, time.perf_counter()
    yield position


def cut(tables: Tables, block_bytes: int) -> Iterator[tuple[pa.Table, bool]]:
    """Yield at least one block, and with each whether it is the last."""
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        held.append(table)
        size += _tables.bytes_of(table)
        if size > 1.5 * block_bytes:
            rest = _tables.concat(held)
            while size > 1.5 * block_bytes and len(rest) > 1:
                rows = 1 << max(1, len(rest) * block_bytes // size).bit_length() - 1
                yield rest.slice(0, rows), False
                size, rest = size - size * rows // len(rest), rest.slice(rows)
            held = [rest]
    yield _tables.concat(held), True


def joined(tables: Tables, block_bytes: int) -> Iterator[pa.Table]:
    """Join small tables into blocks, and cut none."""
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        held.append(table)
        if (size := size + _tables.bytes_of(table)) >= block_bytes:
            yield _tables.concat(held)
            held, size = [], 0
    if held:
        yield _tables.concat(held)


def rebatched(tables: Tables, rows: int) -> Iterator[pa.Table]:
    """Yield tables of this many rows, and then one with the rest."""
    held: list[pa.Table] = []
    lacking = rows
    for table in tables:
        start, total = 0, len(table)
        while total - start >= lacking:
            yield _tables.concat([*held, table.slice(start, lacking)])
            held, start, lacking = [], start + lacking, rows
        if start < total:
            held.append(table.slice(start))
            lacking -= total - start
    if held:
        yield _tables.concat(held)
