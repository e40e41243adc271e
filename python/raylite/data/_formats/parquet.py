"""Parquet. Every file's footer is read first, for the schema, the row count and the row groups."""

from __future__ import annotations

import copy
import inspect
import json
import pickletools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raylite._base import validators
from raylite.data import _columns, _tables
from raylite.data._compute import check_count
from raylite.data._formats.options import refuse_unknown
from raylite.data.datasource import _paths
from raylite.data.datasource.datasink import TaskContext
from raylite.data.datasource.datasource import Datasource, ReadTask
from raylite.data.datasource.file_based_datasource import (
    File,
    FileBasedDatasource,
    describe,
    shares,
)
from raylite.data.datasource.file_datasink import (
    BlockBasedFileDatasink,
    refuse_objects,
)
from raylite.data.datasource.partitioning import hive_folder

_BUFFER_BYTES = 1 << 20  # Of each column, so that a huge row group is never held whole.
_MAX_BATCH_ROWS = 1 << 18
_DICTIONARY_SAMPLE_ROWS = 8192


class ParquetDatasource(FileBasedDatasource):
    def __init__(
        self,
        paths: Any,
        *,
        columns: list[str] | None,
        tensors: dict[str, Any],
        arrow_args: dict[str, Any],
        **options: Any,
    ) -> None:
        super().__init__(paths, **options)
        self._tensors, self._arrow_args, self._predicate = tensors, arrow_args, None
        footers = _paths.each(self._footer, self._files, self._files[0].location)
        self._groups = {  # The rows and the encoded bytes of each row group.
            file.location: groups for file, (_, groups) in zip(self._files, footers, strict=True)
        }
        self._is_typed = self._schema is not None
        self._stored = self._schema if self._is_typed else self._unified([s for s, _ in footers])
        self._widths = self._measured_widths()
        self._schema = self._with_path_columns(_empty(self._stored), self._files[0]).schema
        if columns is not None:
            validators.require("columns", columns, (list, tuple), "a list of names")
            _tables.require_columns(self._schema, columns)
            names = dict.fromkeys([*columns, *["path"] * self._include_paths])
            self._schema = pa.schema([self._schema.field(name) for name in names])

    def _narrowed(self, columns: list[str] | None, predicate: Any) -> Datasource:
        narrowed = copy.copy(self)
        if columns is not None:  # One column stays, since it carries the number of rows.
            wanted = set(columns)
            fields = [field for field in self._schema if field.name in wanted]
            cheapest = sorted(self._schema, key=lambda field: self._widths.get(field.name, 1 << 30))
            if len(fields) == len(wanted):  # Or else the error is to list all the columns.
                narrowed._schema = pa.schema(fields or cheapest[:1])
        if predicate is not None:
            try:
                narrowed._predicate = predicate.to_pyarrow()
            except (TypeError, ValueError):
                narrowed._predicate = None
        return narrowed

    def _bytes_in_memory(self, file: File) -> int:
        return sum(self._group_bytes(*group) for group in self._groups[file.location])

    def _tasks(
        self, reader: Any, files: list[File], count: int, block_bytes: int
    ) -> list[ReadTask]:
        reader._groups = {}
        pieces = [
            (file, index, rows, self._group_bytes(rows, size))
            for file in files
            for index, (rows, size) in enumerate(self._groups[file.location] or [(0, 0)])
        ]
        tasks = []
        for share, size in shares(pieces, (piece[3] for piece in pieces), count, block_bytes):
            work = [
                (file, [index for _, index, rows, _ in run if rows])
                for file, run in groupby(share, lambda piece: piece[0])
            ]
            rows = None if self._predicate is not None else sum(piece[2] for piece in share)
            metadata = describe([file for file, _ in work], rows, size)
            tasks.append(ReadTask(partial(reader._read_groups, work), metadata, self._schema))
        return tasks

    def _read_groups(self, work: list[tuple[File, list[int]]]) -> Iterator[pa.Table]:
        wanted = set(self._schema.names)
        stored = pa.schema([field for field in self._stored if field.name in wanted])
        is_empty = True
        for file, indexes in work:
            with self._opened(file) as parquet:
                own = parquet.schema_arrow
                names = [name for name in stored.names if own.get_field_index(name) >= 0]
                for index in self._matching(file, own, indexes):
                    group = parquet.metadata.row_group(index)
                    size = self._group_bytes(group.num_rows, group.total_byte_size)
                    rows = min(self._chunk_bytes * group.num_rows // (size + 1), _MAX_BATCH_ROWS)
                    for batch in parquet.iter_batches(rows or 1, [index], names, use_threads=False):
                        yield self._finished(batch, stored, file)
                        is_empty = False
        if is_empty:
            yield _empty(self._schema)

    def _finished(self, batch: pa.RecordBatch, stored: pa.Schema, file: File) -> pa.Table:
        if batch.num_columns:
            table = self._decoded(pa.Table.from_batches([batch]))
        else:  # A table without columns loses its number of rows.
            table = pa.Table.from_arrays([pa.nulls(len(batch))], ["\0"])
        present = set(table.column_names)
        for field in stored:
            if field.name not in present:
                table = table.append_column(field.name, pa.nulls(len(table), field.type))
        if stored:
            table = table.select(stored.names)
            table = table.cast(stored) if self._is_typed else _tables.conform(table, stored)
        return self._with_path_columns(table, file).select(self._schema.names)

    def _matching(self, file: File, own: pa.Schema, indexes: list[int]) -> list[int]:
        """Leave out row groups that the predicate rejects by their statistics or their folders."""
        if self._predicate is None or not indexes:
            return indexes
        import pyarrow.dataset as ds

        # Statistics leave out NaN, so floats have no bounds. A column that is absent here makes
        # Arrow refuse the predicate, and then every row group is read.
        known = [f for f in own if f.equals(self._stored_field(f)) and not _has_floats(f.type)]
        known = [f for f in known if f.name not in self._path_columns]  # Folders fill their nulls.
        known = [f for f in known if not pa.types.is_dictionary(f.type)]  # Arrow 21 misses theirs.
        guarantee = pc.scalar(True)
        for key, kind in self._path_columns.items():
            if key not in self._stored.names:
                value = pa.scalar(file.values.get(key), kind)
                guarantee &= pc.field(key) == value if value.is_valid else pc.field(key).is_null()
                known.append(pa.field(key, kind))
        filesystem, path = file.location.arrow_filesystem(), file.location.path
        fragment = ds.ParquetFileFormat().make_fragment(path, filesystem, guarantee, indexes)
        try:
            return [g.id for g in fragment.subset(self._predicate, pa.schema(known)).row_groups]
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            return indexes

    def _stored_field(self, field: pa.Field) -> pa.Field:
        index = self._stored.get_field_index(field.name)
        return self._stored.field(index) if index >= 0 else field.with_type(pa.null())

    @contextmanager
    def _opened(self, file: File) -> Iterator[pq.ParquetFile]:
        at = file.location
        # A store answers few large requests faster than many small ones.
        options = {"buffer_size": _BUFFER_BYTES * (1 if at.is_local else 8), "pre_buffer": False}
        with _paths.naming("read", at), at.arrow_filesystem().open_input_file(at.path) as source:
            yield pq.ParquetFile(source, **options | self._arrow_args)

    def _footer(self, file: File) -> tuple[pa.Schema, list[tuple[int, int]]]:
        with self._opened(file) as parquet:
            groups = map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups))
            schema = parquet.schema_arrow
            if len(set(schema.names)) < len(schema):
                raise ValueError(f"Some of its columns have the same name: {schema.names}.")
            if self._tensors or any(field.metadata for field in schema):
                schema = self._decoded(_empty(schema)).schema
            return schema.remove_metadata(), [(g.num_rows, g.total_byte_size) for g in groups]

    def _unified(self, schemas: list[pa.Schema]) -> pa.Schema:
        unified = schemas[0]
        for file, (before, schema) in zip(self._files[1:], pairwise(schemas), strict=True):
            if not schema.equals(before):
                try:
                    unified = _tables.unify([unified, schema])
                except ValueError as error:
                    raise ValueError(
                        f"{_paths.shown(file.location)} does not match the files before it. "
                        f"{error} Or pass schema= with the types to convert them all to."
                    ) from None
        return unified

    def _measured_widths(self) -> dict[str, float]:
        """Return the bytes a row of each column. A footer understates those of repeated values."""
        file = max(self._files, key=lambda file: file.size)
        groups = self._groups[file.location]
        rows = _BUFFER_BYTES * sum(n for n, _ in groups) // (sum(size for _, size in groups) + 1)
        with self._opened(file) as parquet:
            batches = parquet.iter_batches(min(rows + 1, 256), use_threads=False) if groups else ()
            batch = next(iter(batches), None)
        if not batch:
            return {}
        return {name: batch[name].nbytes / len(batch) for name in batch.schema.names}

    def _group_bytes(self, rows: int, encoded_bytes: int) -> int:
        whole = sum(self._widths.values()) or 1
        wanted = sum(self._widths.get(name, 8) for name in self._schema.names)
        return int(max(rows * wanted, encoded_bytes * min(wanted / whole, 1)))

    def _decoded(self, table: pa.Table) -> pa.Table:
        """Turn Ray Data's tensors into ours. Any other unknown extension is left as its storage."""
        for index, field in enumerate(table.schema):
            metadata, column = field.metadata or {}, table.column(index)
            kind = metadata.get(b"ARROW:extension:name")
            if field.name in self._tensors:
                column = _tensors_from_bytes(column, *self._tensors[field.name])
            elif kind in (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2"):
                shape = _stored_shape(metadata[b"ARROW:extension:metadata"])
                tensor = pa.fixed_shape_tensor(field.type.value_type, shape)
                column = _wrapped(tensor, column)
            elif kind == b"ray.data.arrow_variable_shaped_tensor":
                column = _wrapped(_columns.RaggedTensorType(field.type[0].type.value_type), column)
            elif kind is None:
                continue
            table = table.set_column(index, field.name, column)
        return table.replace_schema_metadata()


class ParquetDatasink(BlockBasedFileDatasink):
    def __init__(
        self,
        path: Any,
        *,
        partition_cols: list[str] | None,
        max_rows_per_file: int | None,
        get_args: Callable[[], dict[str, Any]],
        **options: Any,
    ) -> None:
        super().__init__(path, file_format="parquet", **options)
        validators.require("partition_cols", partition_cols, (list, type(None)), "a list of names")
        validators.optional(check_count)("max_rows_per_file", max_rows_per_file)
        if max_rows_per_file and max_rows_per_file < (self._min_rows_per_file or 0):
            raise ValueError("min_rows_per_file cannot be more than max_rows_per_file.")
        self._keys, self._max_rows, self._get_args = partition_cols, max_rows_per_file, get_args
        known = {*inspect.signature(pq.write_table).parameters, "schema", "partitioning_flavor"}
        refuse_unknown("write_parquet", (args := get_args()), known - {"table", "where", "kwargs"})
        hive = validators.refused("Partitions are written as key=value.", "hive")
        hive("partitioning_flavor", args.get("partitioning_flavor"))

    def _file_contents(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        schema = self._get_args().get("schema")
        for table in map(refuse_objects, super()._file_contents(tables)):
            if schema is not None:
                if set(table.column_names) != set(schema.names):
                    raise ValueError(f"schema has {schema.names}, the rows {table.column_names}.")
                table = table.select(schema.names).cast(schema)
            for part in _partitions(table, self._keys) if self._keys else [table]:
                step = self._max_rows or len(part)
                yield from (part.slice(start, step) for start in range(0, len(part), step))

    def write_block(self, block: Any, block_index: int, ctx: TaskContext) -> None:
        table, keys, args = block.to_arrow(), self._keys or [], self._get_args()
        texts = [table[key][:1].cast(pa.string())[0].as_py() for key in keys]
        table = table.drop_columns(keys)
        args = {name: args[name] for name in args.keys() - {"schema", "partitioning_flavor"}}
        if "use_dictionary" not in args and "column_encoding" not in args:
            args["use_dictionary"] = _worth_a_dictionary(table)
        folder = "/".join(map(hive_folder, keys, texts))
        with self._new_file(ctx, *[block_index] * (block_index > 0), folder=folder) as file:
            pq.write_table(table, file, **args)

    def _filename(self, write_id: str, task_index: int) -> str:
        name = super()._filename(write_id, task_index).replace("{i}", "0")
        return name.removesuffix(".parquet") + ".parquet"  # read_parquet skips other names.


def _partitions(table: pa.Table, keys: list[str]) -> Iterator[pa.Table]:
    _tables.require_columns(table.schema, keys)
    if set(keys) == set(table.column_names):
        raise ValueError(f"partition_cols={keys} leaves no column for the files. Leave one out.")
    for key in keys:
        if pa.types.is_nested(kind := table[key].type) or isinstance(kind, pa.BaseExtensionType):
            raise ValueError(f"The column {key!r} is a {kind}, which cannot name a folder.")
    names = [f"key {number}" for number in range(len(keys))]
    columns = [table[key].cast(pa.string()) for key in keys]
    numbered = pa.table([*columns, np.arange(len(table))], [*names, "row"])
    groups = numbered.group_by(names, use_threads=False).aggregate([("row", "list")])
    table = table.combine_chunks()  # Else each `take` would join the chunks again.
    return (table.take(rows.values) for rows in groups["row_list"])


def _worth_a_dictionary(table: pa.Table) -> list[str] | bool:
    """Arrow would build a dictionary for each column, which is slow if the values are distinct."""
    if any(pa.types.is_nested(field.type) for field in table.schema):
        return True  # A list of names would have to name each leaf.
    names = []
    for name in table.column_names:
        sample = table[name][:_DICTIONARY_SAMPLE_ROWS]
        with suppress(pa.ArrowNotImplementedError):  # Tensors, for example, cannot be compared.
            if pa.types.is_dictionary(sample.type) or len(sample.unique()) < 0.9 * len(sample):
                names.append(name)
    return names


def _has_floats(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    inner = (_has_floats(kind.field(i).type) for i in range(kind.num_fields))
    return pa.types.is_floating(kind) or any(inner)


def _empty(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([], schema)


def _wrapped(kind: Any, column: pa.ChunkedArray) -> pa.ChunkedArray:
    # Given a whole column that has no chunks, wrap_array aborts the process.
    return pa.chunked_array(
        [kind.wrap_array(c.cast(kind.storage_type)) for c in column.chunks], kind
    )


def _stored_shape(stored: bytes) -> list[Any]:
    """Ray Data stores JSON, and in some versions a pickle, which is only scanned for numbers."""
    if stored.startswith(b"\x80"):
        return [n for op, n, _ in pickletools.genops(stored) if op.name.startswith("BININT")]
    return list(json.loads(stored))


def _tensors_from_bytes(column: pa.ChunkedArray, dtype: Any, shape: Any) -> Any:
    kind = pa.fixed_shape_tensor(pa.from_numpy_dtype(dtype), shape)
    rows = [None if raw is None else np.frombuffer(raw, dtype) for raw in column.to_pylist()]
    return kind.wrap_array(pa.array(rows, kind.storage_type))
