"""Converts Arrow tables to and from rows and batches, and joins tables whose columns differ."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from raylite._base.extras import import_extra
from raylite._base.validators import show
from raylite.data._columns import (
    ObjectType,
    RaggedTensorType,
    from_values,
    is_special,
    is_tensor,
    pickled,
    ragged,
    to_list,
)
from raylite.data._columns import to_numpy as to_numpy
from raylite.data.context import DataContext

# What a task gives when it has no rows, and so may not know its columns.
NOTHING = pa.Table.from_arrays([], [])
ROWS_AT_ONCE = 4096  # That exist as Python objects.
# Marks the metadata of a DataFrame that a user gave, which comes back with the dtypes that it had.
_GIVEN_AS_PANDAS = b"raylite.given_as_pandas"
# Arrow can neither filter nor sort its views.
_UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_FORMATS = {"default": "numpy", "numpy": "numpy", "pandas": "pandas", "pyarrow": "pyarrow"}


class NoSuchColumn(KeyError, ValueError):
    """Ray raises either of these, depending on the operator."""

    __str__ = ValueError.__str__


def require_columns(schema: pa.Schema, names: Iterable[str]) -> None:
    known = schema.names
    for name in names:
        if name not in known:
            raise NoSuchColumn(f"There is no column {show(name)}. The columns are {known}.")


def column(table: pa.Table, name: str) -> pa.ChunkedArray:
    require_columns(table.schema, [name])
    return table[name]


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    """Replace a column where it stands, or add it at the end."""
    index = table.schema.get_field_index(name)
    return table.append_column(name, values) if index < 0 else table.set_column(index, name, values)


def checked_format(batch_format: str | None) -> str:
    if batch_format is not None and batch_format not in _FORMATS:
        raise ValueError(
            f"batch_format must be 'numpy', 'pandas' or 'pyarrow', not {show(batch_format)}."
        )
    return _FORMATS[batch_format or "pyarrow"]


def to_batch(table: pa.Table, batch_format: str) -> Any:
    if batch_format == "numpy":
        return dict(zip(table.schema.names, map(to_numpy, table.columns), strict=True))
    return to_pandas(table) if batch_format == "pandas" else table


def to_rows(table: pa.Table) -> list[dict[str, Any]]:
    names = table.schema.names
    columns = map(to_list, table.columns)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def iter_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for start in range(0, len(table), ROWS_AT_ONCE):
        yield from to_rows(table.slice(start, ROWS_AT_ONCE))


def to_pandas(table: pa.Table, context: DataContext | None = None) -> Any:
    pandas = import_extra("pandas", "A pandas batch", "data")
    special = {i: f.name for i, f in enumerate(table.schema) if is_special(f.type)}
    plain = table.drop_columns(list(special.values()))
    if _GIVEN_AS_PANDAS in (table.schema.metadata or ()):
        frame = plain.to_pandas(use_threads=False, integer_object_nulls=True)
    else:
        is_backed = (context or DataContext.get_current()).enable_arrow_backed_pandas_conversion
        frame = plain.to_pandas(
            use_threads=False,
            ignore_metadata=True,  # It could turn a column into the index.
            types_mapper=lambda kind: (
                pandas.ArrowDtype(kind) if is_backed and not _has_own_dtype(kind) else None
            ),
        )
    for index, name in special.items():
        values = pandas.Series(to_list(table[name]), dtype=object)
        frame = frame.reindex(values.index) if len(frame) != len(values) else frame
        frame.insert(index, name, values)
    return frame


def _has_own_dtype(kind: pa.DataType) -> bool:
    is_extension = isinstance(kind, pa.BaseExtensionType)
    return is_extension or pa.types.is_dictionary(kind) or pa.types.is_null(kind)


def from_rows(rows: Sequence[Mapping[str, Any]], like: pa.Schema | None = None) -> pa.Table:
    """A row that lacks one of the others' keys has a null there."""
    names = dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)
    return from_batch({name: [row.get(name) for row in rows] for name in names}, like)


def from_batch(batch: Any, like: pa.Schema | None = None) -> pa.Table:
    """Convert a batch of any format. `like` is the schema of the batch that it was made from."""
    if isinstance(batch, pa.RecordBatch):
        batch = pa.Table.from_batches([batch])
    if isinstance(batch, pa.Table):
        for at, field in enumerate(batch.schema):
            if unviewed := _UNVIEWED.get(field.type.id):
                batch = batch.set_column(at, field.name, batch[at].cast(unviewed))
        return batch
    pandas = sys.modules.get("pandas")
    if not (isinstance(batch, Mapping) or (pandas and isinstance(batch, pandas.DataFrame))):
        raise ValueError(
            "A batch must be a dict of columns, a pandas DataFrame or a pyarrow Table, not "
            f"{show(batch)}. Wrap an array or a list as {{'data': values}}."
        )
    columns = {}
    for name, values in batch.items():
        if not isinstance(name, str) or name in columns:
            raise ValueError(
                f"Columns need distinct names that are strings, and one is {show(name)}. Rename it."
            )
        is_scalar = not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
        if is_scalar or isinstance(values, (str, bytes, Mapping)):
            raise ValueError(
                f"The column {name!r} of a batch must be a list or an array, with a value for each "
                f"row, not {show(values)}."
            )
        index = -1 if like is None else like.get_field_index(name)
        columns[name] = from_values(values, like.field(index).type if like and index >= 0 else None)
    if len(set(map(len, columns.values()))) > 1:
        lengths = {name: len(values) for name, values in columns.items()}
        raise ValueError(f"The columns of a batch must be equally long, not {lengths}.")
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def from_given_frame(frame: Any) -> pa.Table:
    """Like `from_batch`, but `to_pandas` gives the same dtypes back. The index is dropped."""
    table = from_batch(frame)
    typed = frame.select_dtypes(exclude=object).head(0)
    typed = typed[[name for name in typed if not is_special(table[name].type)]]
    metadata = pa.Schema.from_pandas(typed, preserve_index=False).metadata
    return table.replace_schema_metadata({**metadata, _GIVEN_AS_PANDAS: b""})


def unify(schemas: Iterable[pa.Schema], *, may_pickle: bool = False) -> pa.Schema:
    """Return a schema with all these columns, each of a type that holds all its values.

    Where there is no such type, the column holds Python objects if `may_pickle`.
    """
    distinct: list[pa.Schema] = []
    for schema in schemas:
        if len(schema) and not any(schema.equals(seen) for seen in distinct[-8:]):
            distinct.append(schema)
    if len(distinct) < 2:
        return distinct[0] if distinct else NOTHING.schema
    kinds: dict[str, pa.DataType] = {}
    for field in (field for schema in distinct for field in schema):
        earlier = kinds.get(field.name, field.type)
        kinds[field.name] = kind = common_type(earlier, field.type)
        if kind is None and may_pickle:
            kinds[field.name] = ObjectType()
        elif kind is None:
            raise ValueError(
                f"The column {field.name!r} is {earlier} in some rows and {field.type} in others. "
                "Give it one type, or leave it out."
            )
    return pa.schema(kinds)


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if {first.id, second.id} == {pa.int64().id, pa.uint64().id}:
        return pa.uint64()  # As for hashes, which are int64 in a block where all happen to fit.
    if is_tensor(first) and is_tensor(second):
        value_type = common_type(first.value_type, second.value_type)
        if value_type is None:
            return None
        if (shape := getattr(first, "shape", None)) and shape == getattr(second, "shape", None):
            return pa.fixed_shape_tensor(value_type, shape)
        return RaggedTensorType(value_type)
    schemas = [
        pa.schema({"": kind.value_type if pa.types.is_dictionary(kind) else kind})
        for kind in (first, second)
    ]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give a table a schema that `unify` made from its own."""
    if table.schema.equals(schema):
        return table
    names = set(table.schema.names)
    columns = [
        _cast(table[f.name], f) if f.name in names else pa.nulls(len(table), f.type) for f in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(values: pa.ChunkedArray, field: pa.Field) -> pa.Array | pa.ChunkedArray:
    kind = field.type
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if isinstance(kind, ObjectType):
        return pickled(to_list(values))
    if isinstance(kind, RaggedTensorType):
        return ragged(to_list(values), kind.value_type)
    try:
        if is_tensor(kind):
            return kind.wrap_array(values.cast(values.type.storage_type).cast(kind.storage_type))
        return values.cast(kind)
    except pa.ArrowException as error:
        raise ValueError(
            f"The column {field.name!r} is {values.type} in some rows, which do not fit the {kind} "
            f"of the others: {error}. Give it one type."
        ) from None


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables end to end. Nothing is copied if their schemas agree."""
    if len(tables) == 1:
        return tables[0]
    tables = [table for table in tables if len(table)] or tables
    schema = unify((table.schema for table in tables), may_pickle=True)
    return pa.concat_tables([conform(t, schema) for t in tables]) if len(schema) else NOTHING
