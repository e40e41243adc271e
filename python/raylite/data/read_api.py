"""The sources that are not files: ranges, values in memory, refs, and any `Datasource`."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

import raylite
from raylite._base.validators import require, show
from raylite.data import _tables
from raylite.data._capacity import Capacity
from raylite.data._compute import check_count, placement
from raylite.data._pieces import Piece, View, even_counts, position_of, put
from raylite.data._plan import Blocks, Read
from raylite.data.block import BlockMetadata
from raylite.data.context import DataContext
from raylite.data.dataset import Dataset, MaterializedDataset
from raylite.data.datasource.datasource import Datasource, ReadTask

_CHUNK_BYTES = 1 << 20  # A range is made in such parts, so that a limit can stop it.


def _block_count(parallelism: int, override_num_blocks: int | None) -> int | None:
    if override_num_blocks not in (None, -1):
        return check_count("override_num_blocks", override_num_blocks)
    return None if parallelism == -1 else check_count("parallelism", parallelism)


def read_datasource(
    datasource: Datasource,
    *,
    parallelism: int = -1,
    override_num_blocks: int | None = None,
    **options: Any,
) -> Dataset:
    """Read a source of your own. The options are `concurrency` and those of a task."""
    require("datasource", datasource, (Datasource,), "a Datasource")
    count, name = _block_count(parallelism, override_num_blocks), f"Read{datasource.get_name()}"
    if not datasource._is_repeatable:
        options["ray_remote_args"] = {"max_retries": 0, **(options.get("ray_remote_args") or {})}
    return Dataset(Read(name, datasource, count, placement(**options)))


class RangeDatasource(Datasource):
    def __init__(self, count: int, shape: tuple[int, ...] | None) -> None:
        self._count, self._shape = check_count("n", count, 0), shape
        self._row_bytes = 8 * max(1, math.prod(shape or ()))

    def estimate_inmemory_data_size(self) -> int:
        return self._count * self._row_bytes

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        counts = even_counts(self._count, max(1, min(parallelism, self._count)))
        schema = self._table(0, 0).schema
        return [
            ReadTask(partial(self._read, start, end), BlockMetadata(end - start), schema)
            for start, end in pairwise([0, *accumulate(counts)])
        ]

    def _read(self, start: int, end: int) -> Iterator[pa.Table]:
        step = max(1, _CHUNK_BYTES // self._row_bytes)
        for first in builtins.range(start, end, step) or [start]:
            yield self._table(first, min(first + step, end))

    def _table(self, start: int, end: int) -> pa.Table:
        ids = np.arange(start, end, dtype=np.int64)
        if self._shape is None:
            return _tables.from_batch({"id": ids})
        tensors = ids.repeat(math.prod(self._shape)).reshape(len(ids), *self._shape)
        return _tables.from_batch({"data": tensors})


def range(n: int, **options: Any) -> Dataset:
    """Make a column "id" with the numbers below n. The options are `read_datasource`'s."""
    return read_datasource(RangeDatasource(n, None), **options)


def range_tensor(n: int, *, shape: tuple[int, ...] = (1,), **options: Any) -> Dataset:
    """Make a column "data" of tensors, each filled with its row's number."""
    return read_datasource(RangeDatasource(n, tuple(shape)), **options)


def _holding(
    name: str, tables: list[pa.Table], count: int | None = None, is_coarse: bool = False
) -> MaterializedDataset:
    """Store each table as a block, or as several if it is large, or all as `count` blocks."""
    if count is not None:
        tables = list(_cut(_tables.concat(tables), check_count("override_num_blocks", count)))
    elif any(_tables.bytes_of(table) > 1 << 20 for table in tables):
        most = 1.5 * Capacity(DataContext.get_current()).block_bytes
        tables = [
            part for t in tables for part in _cut(t, max(1, math.ceil(_tables.bytes_of(t) / most)))
        ]
    return MaterializedDataset(Blocks(name, list(map(put, tables)), is_coarse))


def _cut(table: pa.Table, parts: int) -> Iterator[pa.Table]:
    ends = accumulate(even_counts(len(table), parts))
    return (table.slice(start, end - start) for start, end in pairwise([0, *ends]))


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, (list, tuple)) else [values]


def from_items(
    items: Iterable[Any], *, parallelism: int = -1, override_num_blocks: int | None = None
) -> MaterializedDataset:
    """Make a row from each dict. Any other value goes in a column "item"."""
    if isinstance(items, (Mapping, str)) or hasattr(items, "columns"):
        raise TypeError(
            f"from_items needs a list of rows, not {show(items)}. For columns, use from_pandas or "
            "from_arrow."
        )
    rows = [item if isinstance(item, Mapping) else {"item": item} for item in items]
    count = _block_count(parallelism, override_num_blocks)
    fitting = count and min(count, max(len(rows), 1))
    return _holding("FromItems", [_tables.from_rows(rows)], fitting, is_coarse=count is None)


def _from_frame(frame: Any) -> pa.Table:
    if not hasattr(frame, "select_dtypes"):
        raise TypeError(f"from_pandas needs a DataFrame or a list of them, not {show(frame)}.")
    return _tables.from_given_frame(frame)


def _from_table(table: Any) -> pa.Table:
    if isinstance(table, bytes):
        return pa.ipc.open_stream(table).read_all()
    require("A table", table, (pa.Table, pa.RecordBatch), "a pyarrow Table")
    return _tables.from_batch(table)


def _from_array(array: Any) -> pa.Table:
    require("An array", array, (np.ndarray,), "a NumPy array")
    return _tables.from_batch({"data": array})


def from_pandas(dfs: Any, override_num_blocks: int | None = None) -> MaterializedDataset:
    """Take a DataFrame or a list of them. The index is dropped; `reset_index()` keeps it."""
    return _holding("FromPandas", list(map(_from_frame, _listed(dfs))), override_num_blocks)


def from_arrow(tables: Any, *, override_num_blocks: int | None = None) -> MaterializedDataset:
    return _holding("FromArrow", list(map(_from_table, _listed(tables))), override_num_blocks)


def from_numpy(ndarrays: Any) -> MaterializedDataset:
    """Make a column "data", with a row for each item along the arrays' first axis."""
    return _holding("FromNumpy", list(map(_from_array, _listed(ndarrays))))


def from_blocks(blocks: list[Any]) -> MaterializedDataset:
    tables = [_from_frame(each) if hasattr(each, "iloc") else _from_table(each) for each in blocks]
    return MaterializedDataset(Blocks("FromBlocks", list(map(put, tables))))


@raylite.remote(num_returns=2, scheduling_strategy="DEFAULT")
def adopt_block(convert: Callable[[Any], pa.Table], value: Any) -> tuple[Any, Any]:
    """Return the value as a table, or None if it is one already, and what a piece says of it."""
    table = convert(value)
    facts = table is value, len(table), _tables.bytes_of(table), table.schema, position_of(table)
    return None if table is value else table, facts


def _from_refs(name: str, convert: Callable[[Any], pa.Table], refs: Any) -> MaterializedDataset:
    refs, pieces = _listed(refs), []
    for ref in refs:
        require("Each ref", ref, (raylite.ObjectRef,), "an ObjectRef")
    adopted: list[Any] = [adopt_block.remote(convert, ref) for ref in refs]
    for ref, (table, facts) in zip(refs, adopted, strict=True):
        is_same, rows, size, schema, position = raylite.get(facts)
        view = View(0, rows, rows, position)
        pieces.append(Piece(ref if is_same else table, rows, size, schema, view))
    return MaterializedDataset(Blocks(name, pieces))


def from_pandas_refs(dfs: Any) -> MaterializedDataset:
    return _from_refs("FromPandas", _from_frame, dfs)


def from_arrow_refs(tables: Any) -> MaterializedDataset:
    return _from_refs("FromArrow", _from_table, tables)


def from_numpy_refs(ndarrays: Any) -> MaterializedDataset:
    return _from_refs("FromNumpy", _from_array, ndarrays)
