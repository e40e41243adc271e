"""Orders and groups a table's rows by key columns. NaNs and then nulls always come last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raylite.data import _tables
from raylite.data._columns import ObjectType, is_special

Indices = NDArray[np.intp]


def check(schema: pa.Schema, names: Sequence[str]) -> None:
    _tables.require_columns(schema, names)
    for name in names:
        kind = schema.field(name).type
        if pa.types.is_nested(kind) or is_special(kind):
            held = (
                "Python objects or values of several types"
                if isinstance(kind, ObjectType)
                else kind
            )
            raise TypeError(
                f"The column {name!r} holds {held}, which cannot be a key. Make a column of "
                "numbers, text, bytes or times from it, and use that."
            )


def check_order(schema: pa.Schema, names: Sequence[str]) -> None:
    for name in names:
        if getattr(schema.field(name).type, "ordered", False):
            raise TypeError(
                f"The column {name!r} has ordered categories, which would be compared as plain "
                "values. Use a column of their codes, or make them plain values first."
            )


def is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return pa.types.is_null(kind) or any(test(kind) for test in tests)


def decoded(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values in a type that Arrow can sort and aggregate."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return decoded(values.cast(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType) and not is_special(kind):
        return values.cast(kind.storage_type)
    return values.cast(pa.float32()) if pa.types.is_float16(kind) else values


def comparable(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return decoded values whose hashes are equal if they are."""
    values = decoded(values)
    if pa.types.is_floating(kind := values.type):  # -0.0 becomes 0.0, and every NaN the same one.
        zero, nan = pa.scalar(0, kind), pa.scalar(float("nan"), kind)
        return pc.if_else(pc.is_nan(values), nan, pc.add(values, zero))
    return values


def key_table(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return the keys alone, in columns that are named by their place."""
    check(table.schema, names)
    return pa.table({str(at): comparable(table[name]) for at, name in enumerate(names)})


def order(keys: pa.Table, descending: Sequence[bool]) -> Indices:
    """Return the indices of a stable sort."""
    if keys.num_columns == 1 and len(keys) < 1 << 31 and _is_plain_number(keys[0]):
        return _order_of_numbers(keys[0].to_numpy(), descending[0])
    ways = ["descending" if flag else "ascending" for flag in descending]
    ordering = list(zip(keys.column_names, ways, strict=True))
    indices: NDArray[Any] = pc.sort_indices(keys.combine_chunks(), ordering).to_numpy()
    return indices.astype(np.intp)


def _order_of_numbers(values: NDArray[Any], is_descending: bool) -> Indices:
    """NumPy's unstable sort uses SIMD. It is far faster than Arrow's even with a pass for ties."""
    indices = np.argsort(values)[:: -1 if is_descending else 1]
    ordered = values[indices]
    is_new = ordered[1:] != ordered[:-1]
    if is_new.all():
        return indices
    runs = np.concatenate([[0], np.cumsum(is_new, dtype=np.int64)])
    stable: Indices = (np.sort(runs << 32 | indices) & 0xFFFFFFFF).astype(np.intp)
    return stable


def grouped(keys: pa.Table, aggregation: str) -> pa.Table:
    """Return the distinct keys, and as "rows" this aggregation of each one's row numbers."""
    numbered = keys.append_column("row", pa.array(np.arange(len(keys))))
    groups = numbered.group_by(keys.column_names, use_threads=False)
    return groups.aggregate([("row", aggregation)]).rename_columns({f"row_{aggregation}": "rows"})


def group_starts(table: pa.Table, names: Sequence[str]) -> list[int]:
    """Return where each group begins in a table that is sorted by these keys."""
    return sorted(grouped(key_table(table, names), "min")["rows"].to_pylist())


def splitters(sample: pa.Table, count: int, descending: Sequence[bool]) -> pa.Table:
    """Return the sorted, distinct keys that cut a sample of keys into about `count` ranges."""
    picked = sample.take(order(sample, descending)[np.arange(1, count) * len(sample) // count])
    return picked.take(group_starts(picked, picked.column_names))


def buckets(keys: pa.Table, splitters: pa.Table, descending: Sequence[bool]) -> list[Indices]:
    """Return the rows before the first splitter, those equal to it, those before the next, ...

    The splitters are sorted and distinct. Rows with equal keys stay in their order.
    """
    count, rows = len(splitters), len(keys)
    if keys.num_columns == 1 and all(map(_is_plain_number, (keys[0], splitters[0]))):
        values, bounds = keys[0].to_numpy(), np.sort(splitters[0].to_numpy())
        below = np.searchsorted(bounds, values)
        numbers = 2 * below + (bounds[np.minimum(below, count - 1)] == values)
        numbers = (2 * count - numbers if descending[0] else numbers).astype(np.uint16)
        ends = np.cumsum(np.bincount(numbers, minlength=2 * count + 1))[:-1]
        return np.split(np.argsort(numbers, kind="stable"), ends)
    # A stable sort puts one copy of each splitter before the rows that equal it, and one after.
    indices = order(pa.concat_tables([splitters, keys, splitters]), descending) - count
    is_row = (indices >= 0) & (indices < rows)
    return np.split(indices[is_row], np.flatnonzero(~is_row) - np.arange(2 * count))


def _is_plain_number(values: pa.ChunkedArray) -> bool:
    if values.null_count:
        return False
    if pa.types.is_floating(values.type):
        return not pc.any(pc.is_nan(values)).as_py()
    return bool(pa.types.is_integer(values.type))
