"""Converts Arrow tables to and from rows and batches, and joins tables whose columns differ."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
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
# Most of Arrow's functions forget the length of a table with no columns, so it gets this one.
_STAND_IN = "__raylite_no_columns__"
# In the metadata of a DataFrame that a user gave: each column's type then. While a column has that
# type, it comes back with the dtype that it had.
_GIVEN_AS_PANDAS = b"raylite.given_as_pandas"
# Arrow can neither filter nor sort its views.
_UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_FORMATS = {"default": "numpy", "numpy": "numpy", "pandas": "pandas", "pyarrow": "pyarrow"}


class NoSuchColumn(KeyError, ValueError):
    """Ray raises either of these, depending on the operator."""

    __str__ = ValueError.__str__


def require_columns(schema: pa.Schema, names: Iterable[str]) -> None:
    for name in names:
        if not schema.get_all_field_indices(name):
            known = visible(schema).names
            raise NoSuchColumn(f"There is no column {show(name)}. The columns are {known}.")


def without_columns(rows: int) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(rows)], [_STAND_IN]) if rows else NOTHING


def visible(value: Any) -> Any:
    """Return a table or a schema without the column that stands in for none."""
    index = getattr(value, "schema", value).get_field_index(_STAND_IN)
    if index < 0:
        return value
    return value.remove(index) if isinstance(value, pa.Schema) else value.remove_column(index)


def bytes_of(table: pa.Table) -> int:
    """Return the bytes that a table takes. A slice counts only its share of a dictionary."""
    if not any(map(pa.types.is_dictionary, table.schema.types)):
        return int(table.nbytes)
    size = 0
    for chunk in (chunk for values in table.columns for chunk in values.chunks):
        if pa.types.is_dictionary(chunk.type):
            share = min(1, len(chunk) / max(len(chunk.dictionary), 1))
            size += chunk.indices.nbytes + int(chunk.dictionary.nbytes * share)
        else:
            size += chunk.nbytes
    return size


def column(table: pa.Table, name: str) -> pa.ChunkedArray:
    require_columns(table.schema, [name])
    return table[name]


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    """Replace a column where it stands, or add it at the end."""
    if (index := table.schema.get_field_index(name)) >= 0:
        return table.set_column(index, name, values)
    return visible(table.append_column(name, values))


def checked_format(batch_format: str | None) -> str:
    if batch_format is not None and batch_format not in _FORMATS:
        raise ValueError(
            f"batch_format must be 'numpy', 'pandas' or 'pyarrow', not {show(batch_format)}."
        )
    return _FORMATS[batch_format or "pyarrow"]


def to_batch(table: pa.Table, batch_format: str) -> Any:
    table = visible(table)
    if batch_format == "numpy":
        return dict(zip(table.schema.names, map(to_numpy, table.columns), strict=True))
    return to_pandas(table) if batch_format == "pandas" else table


def to_rows(table: pa.Table) -> list[dict[str, Any]]:
    count, table = len(table), visible(table)
    if not (names := table.schema.names):
        return [{} for _ in range(count)]
    # In a DataFrame's plain floats, what Arrow holds as null was NaN.
    floats = {each["name"] for each in _given_dtypes(table) if each["numpy_type"][:5] == "float"}
    columns = (
        to_list(values.fill_null(math.nan) if name in floats else values)
        for name, values in zip(names, table.columns, strict=True)
    )
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def iter_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for start in range(0, len(table), ROWS_AT_ONCE):
        yield from to_rows(table.slice(start, ROWS_AT_ONCE))


def to_pandas(table: pa.Table, context: DataContext | None = None) -> Any:
    pandas = import_extra("pandas", "A pandas batch", "data")
    table, is_given = visible(table), _GIVEN_AS_PANDAS in (table.schema.metadata or ())
    special = {
        index: field.name
        for index, field in enumerate(table.schema)
        if is_special(field.type)
        or field.type == pa.uuid()
        or (is_given and pa.types.is_nested(field.type))
    }
    plain = table.drop_columns(list(special.values()))
    if is_given:
        notes = {**table.schema.pandas_metadata, "columns": _given_dtypes(plain)}
        plain = plain.replace_schema_metadata({"pandas": json.dumps(notes)})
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
    if not names:
        return without_columns(len(rows))
    return from_batch({name: [row.get(name) for row in rows] for name in names}, like)


def from_batch(batch: Any, like: pa.Schema | None = None) -> pa.Table:
    """Convert a batch of any format. `like` is the schema of the batch that it was made from."""
    if isinstance(batch, pa.RecordBatch):
        batch = pa.Table.from_batches([batch])
    if isinstance(batch, pa.Table):
        for at, field in enumerate(batch.schema):
            if unviewed := _UNVIEWED.get(field.type.id):
                batch = batch.set_column(at, field.name, batch[at].cast(unviewed))
        return batch if batch.num_columns else without_columns(len(batch))
    pandas = sys.modules.get("pandas")
    if not (isinstance(batch, Mapping) or (pandas and isinstance(batch, pandas.DataFrame))):
        raise ValueError(
            "A batch must be a dict of columns, a pandas DataFrame or a pyarrow Table, not "
            f"{show(batch)}. Wrap an array or a list as {{'data': values}}."
        )
    columns = {}
    for label, values in batch.items():
        if (name := str(label)) in columns:
            raise ValueError(f"Two columns have the name {show(name)}. Rename one.")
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
    frame = frame.set_axis(visible(table.schema).names, axis=1)
    names = [name for name, dtype in frame.dtypes.items() if dtype != np.dtype(object)]
    typed = frame.head(0)[[name for name in names if not is_special(table[name].type)]]
    metadata = pa.Schema.from_pandas(typed, preserve_index=False).metadata
    kinds = json.dumps({field.name: str(field.type) for field in table.schema})
    return table.replace_schema_metadata({**metadata, _GIVEN_AS_PANDAS: kinds})


def _given_dtypes(table: pa.Table) -> list[dict[str, Any]]:
    """Return pandas' notes on the columns that still have the type that they were given with."""
    metadata = table.schema.metadata or {}
    if _GIVEN_AS_PANDAS not in metadata:
        return []
    given = json.loads(metadata[_GIVEN_AS_PANDAS])
    same = {field.name for field in table.schema if given.get(field.name) == str(field.type)}
    return [each for each in table.schema.pandas_metadata["columns"] if each["name"] in same]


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
    return visible(pa.schema(kinds)) if len(kinds) > 1 else pa.schema(kinds)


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
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None
    # Arrow would turn text into bytes, and round decimals to floats.
    is_lossy = any(w in f"{first}{second}" and w not in str(kind) for w in ("string", "decimal"))
    return None if is_lossy else kind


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
