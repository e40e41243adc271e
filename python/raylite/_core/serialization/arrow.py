"""Arrow's arrays and tables, in its IPC format, which holds only the rows that a slice shows.

pyarrow's own pickles hold every buffer whole. IPC cuts buffers to size without copying them, and
every version of pyarrow reads it. What it leaves whole is trimmed here: dictionaries, the text
behind string and binary views, the offsets of an array or child with no rows, and the children of a
list view or dense union whose slice begins at row 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

pa: Any = import_module("pyarrow")

_KEPT_BYTES = 16 << 10  # A dictionary, or a view's text, of up to this size is never trimmed.
_FRAMING_BYTES = 4096  # More than IPC adds to the buffers of one array.
_PADDING_BYTES = 64
_VIEW_BYTES = 16
_WRITING = pa.ipc.IpcWriteOptions(allow_64bit=True, use_threads=False)
_READING = pa.ipc.IpcReadOptions(use_threads=False)
_KINDS = {
    kind.__reduce__: kind.__name__ for kind in (pa.Array, pa.ChunkedArray, pa.RecordBatch, pa.Table)
}
# For each type of view that this pyarrow has, the type that holds the same values end to end.
_UNVIEWED = {
    getattr(pa, f"{name}_view")().id: getattr(pa, f"large_{name}")()
    for name in ("string", "binary")
    if hasattr(pa, f"{name}_view")
}


def reduce(value: Any, gather: Callable[[list[Any]], object]) -> Any:
    """Return how to pickle an object of pyarrow's, or None to leave that to the object."""
    kind = _KINDS.get(type(value).__reduce__)
    try:
        if kind is None:
            return _reduce_scalar(value) if type(value) is pa.DictionaryScalar else None
        if not getattr(value, "is_cpu", True):
            return None
        if kind in ("Array", "ChunkedArray"):
            schema = pa.schema([("", value.type)])
            chunks = [value] if kind == "Array" else value.chunks
            batches = [pa.RecordBatch.from_arrays([chunk], schema=schema) for chunk in chunks]
        else:
            schema = value.schema
            batches = [value] if kind == "RecordBatch" else value.to_batches()
            if kind == "Table" and any(each.num_chunks != len(batches) for each in value.columns):
                return None  # The columns go one by one, and so keep their own chunks.
        types = [inner for outer in schema.types for inner in _types_in(outer)]
        if len(batches) > 1 and any(map(_is_dictionary_of_floats, types)):
            return None  # IPC would reuse one chunk's dictionary for the next, taking -0.0 for 0.0.
        if any(map(_is_dictionary_of_extension, types)):
            return None  # Such as `pd.cut`'s. An IPC reader takes the dictionary for its storage.
        if any(each.num_fields or _is_indirect(each) for each in types) or not all(batches):
            batches = [_map_columns(batch, schema, _trim) for batch in batches]
        # IPC names an extension type only as it is registered, and the reader may not have done so.
        is_extended = any(isinstance(each, pa.BaseExtensionType) for each in types)
        return read_arrow, (kind, gather(_write(schema, batches)), schema if is_extended else None)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # IPC limits nesting, for one.
        return None


def read_arrow(kind: str, data: Any, schema: Any) -> Any:
    reader = pa.ipc.RecordBatchStreamReader(pa.py_buffer(data), options=_READING)
    batches = list(reader)
    if schema is None:
        schema = reader.schema
    else:
        batches = [_map_columns(batch, schema, _as_type) for batch in batches]
    if kind == "Table":
        return pa.Table.from_batches(batches, schema)
    if kind == "ChunkedArray":
        return pa.chunked_array([batch.column(0) for batch in batches], schema.types[0])
    return batches[0].column(0) if kind == "Array" else batches[0]


class _Parts(list[Any]):
    """A file that keeps what is written to it as it is: an array's buffers are not copied."""

    closed = False
    write = list.append


def _write(schema: Any, batches: list[Any]) -> list[Any]:
    parts = _Parts()
    writer = pa.ipc.RecordBatchStreamWriter(pa.PythonFile(parts, "w"), schema, options=_WRITING)
    for batch in batches:
        writer.write_batch(batch)
    writer.close()
    return list(parts)


def _types_in(outer: Any) -> Iterator[Any]:
    yield outer
    if isinstance(outer, pa.BaseExtensionType):
        yield from _types_in(outer.storage_type)
    elif isinstance(outer, pa.DictionaryType):
        yield from _types_in(outer.value_type)
    else:
        for index in range(outer.num_fields):
            yield from _types_in(outer.field(index).type)


def _map_columns(batch: Any, schema: Any, change: Callable[[Any, Any], Any]) -> Any:
    return pa.RecordBatch.from_arrays(list(map(change, batch.columns, schema.types)), schema=schema)


def _as_type(array: Any, kind: Any) -> Any:
    """Put back the extension types of which IPC has kept only the storage."""
    if array.type == kind:
        return array
    if isinstance(kind, pa.BaseExtensionType):
        storage = _as_type(getattr(array, "storage", array), kind.storage_type)
        return pa.ExtensionArray.from_storage(kind, storage)
    if isinstance(kind, pa.DictionaryType):
        entries = _as_type(array.dictionary, kind.value_type)
        return pa.DictionaryArray.from_arrays(array.indices, entries, ordered=kind.ordered)
    types = [kind.field(index).type for index in range(kind.num_fields)]
    return _with_children(array, kind, list(map(_as_type, _children(array), types)))


def _is_dictionary_of_floats(kind: Any) -> bool:
    return isinstance(kind, pa.DictionaryType) and any(map(pa.types.is_floating, _types_in(kind)))


def _is_dictionary_of_extension(kind: Any) -> bool:
    return isinstance(kind, pa.DictionaryType) and isinstance(kind.value_type, pa.BaseExtensionType)


def _is_indirect(kind: Any) -> bool:
    return isinstance(kind, pa.DictionaryType) or kind.id in _UNVIEWED


def _trim(array: Any, kind: Any) -> Any:
    """Drop what only other parts of a sliced array use, and IPC would write."""
    total_bytes, types = array.get_total_buffer_size(), list(_types_in(kind))
    if total_bytes <= _KEPT_BYTES:
        return array
    if not (len(array) and any(each.num_fields for each in types)):
        return _trim_inside(array, array)
    # After a round trip through IPC, a nested array's children have only its own rows.
    batch = pa.RecordBatch.from_arrays([array], [""])
    parts = _write(batch.schema, [batch])
    written_bytes = sum(map(len, parts))
    is_whole = abs(written_bytes - total_bytes) <= _FRAMING_BYTES
    if (is_whole or written_bytes <= _KEPT_BYTES) and not any(map(_is_indirect, types)):
        return array
    return _trim_inside(read_arrow("Array", b"".join(parts), batch.schema), array)


def _trim_inside(array: Any, original: Any) -> Any:
    """`original` has the buffers that `array` was cut from, which show whether it is a slice."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _trim_inside(array.storage, original.storage))
    if _is_indirect(kind):
        row_bytes = _VIEW_BYTES if kind.id in _UNVIEWED else kind.bit_width // 8
        rows = original.buffers()[1]
        if rows is None or rows.size <= len(array) * row_bytes + _PADDING_BYTES:
            return array
        return _unviewed(array).cast(kind) if kind.id in _UNVIEWED else _trim_dictionary(array)
    if not kind.num_fields:
        return array if len(array) else pa.nulls(0, kind)
    if not len(array):
        array, children = pa.nulls(0, kind), [child[:0] for child in _children(array)]
    elif hasattr(array, "sizes"):  # A list view, which older versions of pyarrow lack.
        array = pa.concat_arrays([array])
        children = [array.values]
    elif isinstance(kind, pa.DenseUnionType):
        end = import_module("pyarrow.compute").max(array.offsets).as_py() + 1
        children = [child[:end] for child in _children(array)]
    else:
        children = _children(array)
    return _with_children(array, kind, list(map(_trim_inside, children, _children(original))))


def _with_children(array: Any, kind: Any, children: list[Any]) -> Any:
    buffers = array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(array), buffers, children=children)


def _children(array: Any) -> list[Any]:
    if isinstance(array, (pa.StructArray, pa.UnionArray)):
        return [array.field(index) for index in range(array.type.num_fields)]
    return [array.run_ends, array.values] if array.type.num_fields == 2 else [array.values]


def _unviewed(array: Any) -> Any:
    return array.cast(_UNVIEWED[array.type.id]) if array.type.id in _UNVIEWED else array


def _trim_dictionary(array: Any) -> Any:
    """Keep only the entries in use, in their order, if the rest are the larger part of the array.

    That renumbers the indices, so it is not done for a small gain.
    """
    kind, dictionary = array.type, array.dictionary
    if dictionary.get_total_buffer_size() <= max(_KEPT_BYTES, len(array) * kind.bit_width // 8):
        return array
    used = array.indices.unique().drop_null().sort()
    if 2 * len(used) > len(dictionary):
        return array
    indices = import_module("pyarrow.compute").index_in(array.indices, used).cast(kind.index_type)
    entries = _unviewed(dictionary).take(used).cast(kind.value_type)
    return pa.DictionaryArray.from_arrays(indices, entries, ordered=kind.ordered)


def _reduce_scalar(scalar: Any) -> Any:
    """The other scalars pickle their own value alone, and this one its whole dictionary."""
    indices = pa.array([scalar.index.as_py() if scalar.is_valid else None], scalar.type.index_type)
    array = pa.DictionaryArray.from_arrays(indices, scalar.dictionary, ordered=scalar.type.ordered)
    return _trim_dictionary(array)[0].__reduce__()
