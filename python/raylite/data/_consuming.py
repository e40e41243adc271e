"""The methods of a dataset that run it, and return something other than a dataset."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

import raylite
from raylite._base.validators import require
from raylite.data import _aggregation, _columns, _exports, _steps, _tables, _writing
from raylite.data._batching import Batching
from raylite.data._compute import check_count, placement
from raylite.data._execution import Execution
from raylite.data._formats.writers import Writers
from raylite.data._pieces import Piece, Stream, View, opened, size_of
from raylite.data._plan import (
    Limit,
    Map,
    Node,
    Read,
    Wanted,
    schema_of,
)
from raylite.data._progress import Progress
from raylite.data.aggregate import AggregateFn, Max, Mean, Min, Std, Sum, Unique
from raylite.data.block import BlockMetadata
from raylite.data.context import DataContext
from raylite.data.datasource.datasink import Datasink

On = str | list[str] | None


class Schema:
    """A dataset's columns. `base_schema` is Arrow's."""

    def __init__(self, base_schema: pa.Schema) -> None:
        self.base_schema = _tables.visible(base_schema)

    @property
    def names(self) -> list[str]:
        return list(self.base_schema.names)

    @property
    def types(self) -> list[Any]:
        kinds = self.base_schema.types
        return [object if isinstance(kind, _columns.ObjectType) else kind for kind in kinds]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and (self.names, self.types) == (other.names, other.types)

    def __repr__(self) -> str:
        rows = [("Column", "Type"), ("------", "----"), *zip(self.names, self.types, strict=True)]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {kind}" for name, kind in rows)


class BlockEntry(NamedTuple):
    ref: raylite.ObjectRef[Any]
    metadata: BlockMetadata


class RefBundle(NamedTuple):
    blocks: tuple[BlockEntry, ...]
    schema: pa.Schema

    @property
    def block_refs(self) -> list[raylite.ObjectRef[Any]]:
        return [block.ref for block in self.blocks]

    @property
    def metadata(self) -> list[BlockMetadata]:
        return [block.metadata for block in self.blocks]

    def num_rows(self) -> int:
        return sum(block.metadata.num_rows or 0 for block in self.blocks)

    def size_bytes(self) -> int:
        return sum(block.metadata.size_bytes or 0 for block in self.blocks)


def fetched(pieces: Iterator[Piece]) -> Iterator[pa.Table]:
    return (piece.fetch() for piece in pieces)


def column_names(name: str, value: Any) -> list[str]:
    names = [value] if isinstance(value, str) else value
    require(name, names, (list, tuple), "a column's name or a list of them")
    for each in names:
        require(f"Each of {name}", each, (str,), "a column's name")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{name} must name one or more columns, each once, not {list(names)}.")
    return list(names)


class Consuming(Batching, Writers):
    def __init__(self, node: Node, context: DataContext | None = None) -> None:
        self._node = node
        self._context = context or DataContext.get_current().copy()
        self._name: str | None = None
        self._schema: pa.Schema | None = None
        self._progress: Progress | str = "This dataset has not run yet."

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_progress": self.stats()}

    @abstractmethod
    def _holding(self, pieces: list[Piece]) -> Any:
        """Return a materialized dataset with these rows."""

    @property
    def context(self) -> DataContext:
        return self._context

    @property
    def name(self) -> str | None:
        return self._name

    def set_name(self, name: str | None) -> None:
        """Set the name under which the dashboard shows this dataset and those made from it."""
        self._name = name

    def _start(self, node: Node, collects: bool = False) -> tuple[Execution, Stream]:
        execution = Execution(self._name or self._node.name, self._context)
        return execution, execution.stream(
            replace(node.lower(execution, Wanted()), is_collected=collects)
        )

    def _pieces(
        self, node: Node | None = None, collects: bool = False, **how: bool
    ) -> Iterator[Piece]:
        """Run this dataset, or a plan that is built on it."""
        execution, stream = self._start(node or self._node, collects)
        if execution.progress.stages:
            self._progress = execution.progress
        return execution.drive(stream, **how)

    def _tables(self, prefetches: bool = True) -> Iterator[pa.Table]:
        return fetched(self._pieces(prefetches=prefetches, is_loop=True))

    def _rows(self, node: Node) -> list[dict[str, Any]]:
        return [row for table in fetched(self._pieces(node)) for row in _tables.iter_rows(table)]

    def take(self, limit: int = 20) -> list[dict[str, Any]]:
        return self._rows(Limit(self._node, check_count("limit", limit, 0)))

    def take_all(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Return every row. Raises `ValueError` if there are more than `limit`."""
        return [row for table in self._all(limit) for row in _tables.iter_rows(table)]

    def take_batch(self, batch_size: int = 20, *, batch_format: str | None = "default") -> Any:
        batch_format = _tables.checked_format(batch_format)
        node = Limit(self._node, check_count("batch_size", batch_size))
        if not len(table := _tables.concat(list(fetched(self._pieces(node))))):
            raise ValueError("The dataset is empty.")
        return _tables.to_batch(table, batch_format)

    def show(self, limit: int = 20) -> None:
        for row in self.take(limit):
            print(row)

    def to_pandas(self, limit: int | None = None) -> Any:
        return _tables.to_pandas(_tables.concat(self._all(limit)), self._context)

    def _all(self, limit: int | None) -> list[pa.Table]:
        node = (
            self._node if limit is None else Limit(self._node, check_count("limit", limit, 0) + 1)
        )
        tables = list(fetched(self._pieces(node, collects=True)))
        if limit is not None and sum(map(len, tables)) > limit:
            raise ValueError(
                f"The dataset has more than the given limit of {limit} rows. Raise the limit, or "
                "keep only the first rows with limit()."
            )
        return tables

    def count(self) -> int:
        known = self._node.known_rows(self._context)
        if known is not None:
            return known
        return sum(row["rows"] for row in self._rows(Map(self._node, _steps.count())))

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        """Return the columns. If no source states them, this runs as far as the first row."""
        if self._schema is None:
            self._schema = self._node.known_schema(self._context)
        if self._schema is None and fetch_if_missing:
            self._schema = schema_of(list(self._pieces(Limit(self._node, 1))))
        return Schema(self._schema) if self._schema else None

    def columns(self, fetch_if_missing: bool = True) -> list[str] | None:
        return schema.names if (schema := self.schema(fetch_if_missing)) else None

    def size_bytes(self) -> int:
        estimate = None
        if isinstance(self._node, Read):
            estimate = self._node.source.estimate_inmemory_data_size()
        return size_of(self._pieces()) if estimate is None else estimate

    def input_files(self) -> list[str]:
        files: dict[str, None] = {}
        nodes = [self._node]
        for node in nodes:
            nodes += node.inputs
            for task in node.tasks(self._context) if isinstance(node, Read) else ():
                files.update(dict.fromkeys(task.metadata.input_files or ()))
        return list(files)

    def stats(self) -> str:
        """Return what each stage did in the latest run."""
        return str(self._progress)

    def explain(self) -> None:
        """Print the plan, and the stages that it becomes. Operators joined by -> share tasks."""
        stages = [stage.name for stage in self._start(self._node)[0].progress.stages]
        print("Plan:", *self._node.describe(), "", "Stages:", *stages or ["None"], sep="\n")

    def aggregate(self, *aggs: AggregateFn) -> dict[str, Any] | None:
        """Return each aggregate's result under its name, or None if there are no rows."""
        return next(iter(self._rows(_aggregation.aggregated(self._node, [], aggs))), None)

    def unique(self, column: str, ignore_nulls: bool = False) -> list[Any]:
        return self._aggregate_on(partial(Unique, ignore_nulls=ignore_nulls), column) or []

    def sum(self, on: On = None, ignore_nulls: bool = True) -> Any:
        """Return a number for one column, and a dict for several. None is all the columns."""
        return self._aggregate_on(partial(Sum, ignore_nulls=ignore_nulls), on)

    def min(self, on: On = None, ignore_nulls: bool = True) -> Any:
        return self._aggregate_on(partial(Min, ignore_nulls=ignore_nulls), on)

    def max(self, on: On = None, ignore_nulls: bool = True) -> Any:
        return self._aggregate_on(partial(Max, ignore_nulls=ignore_nulls), on)

    def mean(self, on: On = None, ignore_nulls: bool = True) -> Any:
        return self._aggregate_on(partial(Mean, ignore_nulls=ignore_nulls), on)

    def std(self, on: On = None, ddof: int = 1, ignore_nulls: bool = True) -> Any:
        return self._aggregate_on(partial(Std, ddof=ddof, ignore_nulls=ignore_nulls), on)

    def _aggregate_on(self, kind: partial[Any], on: On) -> Any:
        names = self.columns() if on is None else column_names("on", on)
        results = self.aggregate(*map(kind, names)) if names else None
        return next(iter(results.values())) if results and len(results) == 1 else results

    def iter_internal_ref_bundles(self) -> Iterator[RefBundle]:
        for piece in self._pieces():
            entry = BlockEntry(_ref(piece), BlockMetadata(piece.rows, piece.size))
            yield RefBundle((entry,), piece.schema)

    def to_arrow_refs(self) -> list[raylite.ObjectRef[Any]]:
        return list(map(_ref, self._pieces(collects=True)))

    def to_pandas_refs(self) -> list[raylite.ObjectRef[Any]]:
        return _converted(self._pieces(), partial(_tables.to_pandas, context=self._context))

    def to_numpy_refs(self, *, column: str | None = None) -> list[raylite.ObjectRef[Any]]:
        """Return a ref for each block: to a dict of arrays, or to the array of one column."""
        return _converted(self._pieces(), partial(_to_numpy, column))

    def to_dask(self, meta: Any = None, verify_meta: bool = True) -> Any:
        return _exports.to_dask(self, meta, verify_meta)

    def to_modin(self) -> Any:
        return _exports.to_modin(self)

    def write_datasink(
        self,
        datasink: Datasink[Any],
        *,
        ray_remote_args: dict[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None:
        require("datasink", datasink, (Datasink,), "a Datasink")
        where = placement(concurrency=concurrency, ray_remote_args=ray_remote_args)
        execution, stream = self._start(_writing.plan(self._node, datasink, where))
        self._progress = execution.progress
        try:
            tables = list(fetched(execution.drive(stream)))
            datasink.on_write_complete(_writing.result(_tables.to_rows(_tables.concat(tables))))
        except BaseException as error:
            execution.await_cancelled()  # Or a task could write after the sink has cleaned up.
            datasink.on_write_failed(error)  # type: ignore[arg-type]
            raise


def _to_numpy(column: str | None, table: pa.Table) -> Any:
    if column is None or not table.num_columns:
        return _tables.to_batch(table, "numpy")
    return _tables.to_numpy(_tables.column(table, column))


@raylite.remote(scheduling_strategy="DEFAULT")
def convert_block(stored: pa.Table, view: View | None, convert: Any = None) -> Any:
    table = opened(stored, view)
    return convert(table) if convert else table


def _ref(piece: Piece) -> raylite.ObjectRef[Any]:
    return piece.ref if piece.is_whole else convert_block.remote(piece.ref, piece.view)


def _converted(pieces: Iterable[Piece], convert: Any) -> list[raylite.ObjectRef[Any]]:
    return [convert_block.remote(piece.ref, piece.view, convert) for piece in pieces]
