"""Plans a write to a `Datasink`. Each task gives one row: its counts and what it returned."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from raylite.data import _columns, _tables
from raylite.data._compute import Placement
from raylite.data._execution import Execution, Flow, passed_on
from raylite.data._pieces import Piece, Stream
from raylite.data._plan import Combine, Map, Node, on_this_node
from raylite.data._task import Step, Tables, Task
from raylite.data.datasource.datasink import Datasink, TaskContext, WriteResult


def plan(node: Node, sink: Datasink[Any], placement: Placement) -> Node:
    if sink._needs_schema and type(sink).on_write_start is not Datasink.on_write_start:
        node = Combine("StartWrite", (node,), partial(_starting, sink))
    else:
        sink.on_write_start(None)
    name = f"Write{sink.get_name()}"
    step = Step(
        name, partial(_write, name, sink), min_rows=sink.min_rows_per_write or 0, is_write=True
    )
    return Map(
        node, step, placement if sink.supports_distributed_writes else on_this_node(placement)
    )


def _starting(sink: Datasink[Any], _: Execution, stream: Stream) -> Flow:
    """Call `on_write_start` before a block goes on. The sink is pickled only for the first task."""

    def pieces() -> Stream:
        last: Piece | None = None
        for piece in stream:
            if piece is None:
                yield None
            elif (last := piece).rows:
                break
        sink.on_write_start(last.schema if last and len(last.schema) else None)
        yield from [last] if last else []
        del last, piece
        yield from stream

    return passed_on(pieces())


def _write(name: str, sink: Datasink[Any], tables: Tables, task: Task) -> Tables:
    counts = {"rows": 0, "bytes": 0}

    def counted() -> Iterator[pa.Table]:
        for table in filter(len, tables):
            counts["rows"] += len(table)
            counts["bytes"] += _tables.bytes_of(table)
            yield _tables.visible(table)

    returned = sink.write(counted(), TaskContext(task.number, name))
    columns = {name: [count] for name, count in counts.items()}
    return [pa.table({**columns, "returned": _columns.pickled([returned])})]


def result(rows: list[dict[str, Any]]) -> WriteResult[Any]:
    totals = (sum(row[name] for row in rows) for name in ("rows", "bytes"))
    return WriteResult(next(totals), next(totals), [row["returned"] for row in rows])
