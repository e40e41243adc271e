"""Converts one column between Arrow and NumPy or Python, and defines the types that Arrow lacks.

Arrays of one shape are Arrow's own `fixed_shape_tensor`. Arrays of several shapes are a
`RaggedTensorType`. Whatever Arrow cannot hold exactly is pickled, as an `ObjectType`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raylite.util import pickling

_EXACT_IN_FLOAT = 1 << 53
_TENSOR_KINDS = "biufmMU"
# Arrow turns a value of one family into another where they share a column, as 5 into a date.
_FAMILIES: dict[str, type | tuple[type, ...]] = {
    "flag": (bool, np.bool_),
    "integer": (int, np.integer),
    "float": (float, np.floating),
    "decimal": Decimal,
    "text": str,
    "bytes": (bytes, bytearray),
    "time": datetime,
    "time of day": time,
    "duration": timedelta,
    "list": (list, tuple, np.ndarray),
    "dict": dict,
    "set": set,
}
_MIXABLE = ({"integer", "float"}, {"integer", "decimal"})
_NOT_CONVERTED = (pa.ArrowException, TypeError, ValueError, OverflowError)


class RaggedTensorType(pa.ExtensionType):  # type: ignore[misc]
    def __init__(self, value_type: pa.DataType) -> None:
        fields = {"data": pa.large_list(value_type), "shape": pa.list_(pa.int64())}
        super().__init__(pa.struct(fields), "raylite.ragged_tensor")

    @property
    def value_type(self) -> pa.DataType:
        return self.storage_type["data"].type.value_type

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, _: bytes) -> RaggedTensorType:
        return cls(storage["data"].type.value_type)


class ObjectType(pa.ExtensionType):  # type: ignore[misc]
    """It is not registered with Arrow, so that no file can make a reader unpickle its bytes."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "raylite.object")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_: object) -> ObjectType:
        return cls()


pa.register_extension_type(RaggedTensorType(pa.int8()))


def is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, (pa.FixedShapeTensorType, RaggedTensorType))


def is_special(kind: pa.DataType) -> bool:
    """Return whether Arrow's own conversions would show this type's storage, not its values."""
    return is_tensor(kind) or isinstance(kind, ObjectType)


def from_values(values: Any, like: pa.DataType | None = None) -> pa.Array | pa.ChunkedArray:
    """Make a column from an array, a tensor, a Series or a list.

    `like` is the type that the column had before a function saw it. It gives back what NumPy's and
    Python's values cannot say: a time zone, that arrays are lists, or that pairs are a map.
    """
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return values
    if (pandas := sys.modules.get("pandas")) and isinstance(values, (pandas.Series, pandas.Index)):
        if values.dtype != object:
            return _from_series(values)
        objects = values.to_numpy(copy=True)
        objects[pandas.isna(objects)] = None
        return _from_list(objects.tolist(), like)
    if not hasattr(values, "__array__"):
        return _from_list(list(values), like)
    if np.ma.is_masked(values) and values.ndim == 1:
        return pa.array(values)
    array = np.asarray(values)
    if array.dtype == object:
        return _from_list(array.tolist(), like)
    if array.ndim > 1:
        return _from_stacked(array)
    if array.dtype.kind in "US":  # Arrow would end each value at its first zero byte.
        return pa.array(array.tolist(), pa.string() if array.dtype.kind == "U" else pa.binary())
    try:
        column = pa.array(array)
    except _NOT_CONVERTED:
        return pickled(list(array))
    if array.dtype.kind == "M" and getattr(like, "tz", None) and hasattr(column.type, "unit"):
        return column.cast(pa.timestamp(column.type.unit, like.tz))  # type: ignore[union-attr]
    return column


def pickled(values: Sequence[Any]) -> pa.Array:
    data = [None if value is None else pickling.dumps(value) for value in values]
    return pa.ExtensionArray.from_storage(ObjectType(), pa.array(data, pa.large_binary()))


def ragged(
    arrays: Sequence[NDArray[Any] | None], value_type: pa.DataType | None = None
) -> pa.Array:
    present = [array.ravel() for array in arrays if array is not None]
    flat = pa.array(np.concatenate(present) if present else [], value_type)
    offsets = np.cumsum([0, *(0 if array is None else array.size for array in arrays)])
    shapes = [None if array is None else array.shape for array in arrays]
    kind = RaggedTensorType(flat.type)
    storage = pa.StructArray.from_arrays(
        [pa.LargeListArray.from_arrays(offsets, flat), pa.array(shapes, pa.list_(pa.int64()))],
        fields=list(kind.storage_type),
        mask=pa.array([array is None for array in arrays], pa.bool_()),
    )
    return pa.ExtensionArray.from_storage(kind, storage)


def _from_series(series: Any) -> pa.Array | pa.ChunkedArray:
    with suppress(*_NOT_CONVERTED):
        column = pa.array(series, from_pandas=True)
        # Arrow cannot give back categories of an extension type, such as the bins of `pd.cut`.
        if not isinstance(getattr(column.type, "value_type", None), pa.BaseExtensionType):
            return column
    return from_values(series.astype(object))


def _from_stacked(array: NDArray[Any]) -> pa.Array:
    if array.dtype.kind not in _TENSOR_KINDS:
        return pickled(list(array))
    if not (width := math.prod(array.shape[1:])):
        return ragged(list(array), pa.from_numpy_dtype(array.dtype))
    flat = pa.array(array.reshape(-1))
    kind = pa.fixed_shape_tensor(flat.type, array.shape[1:])
    return pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(flat, width))


def _from_list(values: list[Any], like: pa.DataType | None) -> pa.Array | pa.ChunkedArray:
    kinds = set(map(type, values)) - {type(None)}
    if (torch := sys.modules.get("torch")) and any(issubclass(k, torch.Tensor) for k in kinds):
        values = [v.numpy(force=True) if isinstance(v, torch.Tensor) else v for v in values]
        kinds = set(map(type, values)) - {type(None)}
    was_list = like is not None and pa.types.is_nested(like)
    if kinds == {np.ndarray} and not was_list:
        arrays = [value for value in values if value is not None]
        if all(array.dtype.kind in _TENSOR_KINDS for array in arrays):
            if not any(array.ndim for array in arrays):
                return pa.array([None if value is None else value[()] for value in values])
            is_even = len(arrays) == len(values) and len({array.shape for array in arrays}) == 1
            return _from_stacked(np.stack(arrays)) if is_even else ragged(values)
    for kind in _types_to_try(values, kinds, like):
        try:
            return pa.array(values, kind)
        except _NOT_CONVERTED:
            pass
    return pickled(values)


def _types_to_try(
    values: list[Any], kinds: set[type], like: pa.DataType | None
) -> list[pa.DataType | None]:
    """None has Arrow infer the type."""
    if kinds == {int}:
        return [pa.int64(), pa.uint64()]
    # Python's values say neither that pairs are a map, nor that times have nanoseconds.
    if kinds and kinds <= {list, dict} and any(mark in str(like) for mark in ("map<", "[ns")):
        with suppress(*_NOT_CONVERTED):
            if pa.array(values, like).to_pylist() == values:
                return [like]
    if _is_inferable(values, kinds):
        return [None]
    names = {kind.__name__ for kind in kinds}
    if names == {"Timestamp"} and len({v.tz is None for v in values if v is not None}) == 1:
        return [pa.timestamp("ns", pa.infer_type(values).tz)]
    return [pa.duration("ns")] if names == {"Timedelta"} else []


@cache
def _family(kind: type) -> str:
    return next((name for name, bases in _FAMILIES.items() if issubclass(kind, bases)), str(kind))


def _is_inferable(values: list[Any], kinds: set[type] | None = None) -> bool:
    """Return whether the type that Arrow would infer holds these values as they are."""
    kinds = set(map(type, values)) - {type(None)} if kinds is None else kinds
    families = set(map(_family, kinds))
    if len(families) != 1:
        return not families or families in _MIXABLE
    [family] = families
    if family == "list":
        lists = (value for value in values if isinstance(value, (list, tuple)))
        return _is_inferable(list(chain.from_iterable(lists)))
    if family not in ("dict", "time", "time of day", "duration"):
        return family != "set"
    present = [value for value in values if value is not None]
    if family == "dict":
        keys = set(chain.from_iterable(present))
        return all(_is_inferable([value.get(key) for value in present]) for key in keys)
    if family == "time of day":
        return all(value.tzinfo is None for value in present)
    if family == "duration":
        return not any(getattr(value, "nanoseconds", 0) for value in present)
    has_nanoseconds = any(getattr(value, "nanosecond", 0) for value in present)
    return not has_nanoseconds and len({value.tzinfo is None for value in present}) == 1


def to_numpy(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Return a read-only view where Arrow's layout allows one, and else a copy."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType) and not column.null_count:
        flat = column.storage.flatten().to_numpy(zero_copy_only=False)
        stacked: NDArray[Any] = flat.reshape(len(column), *kind.shape)
        order = kind.permutation
        return stacked.transpose(0, *(axis + 1 for axis in order)) if order else stacked
    if is_special(kind) or not _converts_exactly(column):
        return np.fromiter(to_list(column), object, len(column))
    if pa.types.is_dictionary(kind):
        return to_numpy(column.dictionary_decode())
    converted: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    return converted


def _converts_exactly(column: pa.Array, is_inner: bool = False) -> bool:
    """Return whether Arrow's own conversion to NumPy keeps the values.

    It gives floats for integers with nulls, and inside a list or struct it loses more.
    """
    kind = column.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _converts_exactly(column.flatten(), True)
    if is_inner:
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
        return kind in (pa.string(), pa.large_string()) or (is_number and not column.null_count)
    if column.null_count and pa.types.is_integer(kind):
        return all(abs(end or 0) <= _EXACT_IN_FLOAT for end in pc.min_max(column).as_py().values())
    return not (pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType))


def to_list(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return Python's values, with a NumPy array for each tensor."""
    kind = column.type
    if not is_special(kind):
        if not column.null_count and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            return to_numpy(column).tolist()  # type: ignore[no-any-return]
        return column.to_pylist()  # type: ignore[no-any-return]
    if isinstance(column, pa.ChunkedArray):
        return [value for chunk in column.chunks for value in to_list(chunk)]
    if isinstance(kind, ObjectType):
        return [data and pickling.loads(data) for data in column.storage.to_pylist()]
    if column.null_count:
        present = iter(to_list(column.drop_null()))
        return [next(present) if valid else None for valid in column.is_valid().to_pylist()]
    if isinstance(kind, pa.FixedShapeTensorType):
        return list(to_numpy(column))
    flat = column.storage.field("data").flatten().to_numpy(zero_copy_only=False)
    shapes = column.storage.field("shape").to_pylist()
    parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes], dtype=np.intp))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
