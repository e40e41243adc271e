"""The type of a column, for `Expr.cast` and `udf`."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

__all__ = ["DataType"]

_TEMPORAL_UNITS = {"timestamp": "us", "duration": "us", "time32": "s", "time64": "us"}


def _constant(kind: pa.DataType) -> staticmethod[[], DataType]:
    return staticmethod(lambda: DataType(kind))


def _test(*predicates: Callable[[pa.DataType], bool]) -> Callable[[DataType], bool]:
    def test(self: DataType) -> bool:
        kind = self._to_arrow_or_none()
        if kind is not None and pa.types.is_dictionary(kind):
            kind = kind.value_type
        return kind is not None and any(predicate(kind) for predicate in predicates)

    return test


@dataclass(frozen=True, repr=False)
class DataType:
    """An Arrow type, a NumPy dtype or a Python class."""

    _physical_dtype: Any

    def __post_init__(self) -> None:
        if not isinstance(self._physical_dtype, pa.DataType | np.dtype | type):
            raise TypeError(
                f"{self._physical_dtype!r} is not a type. Give one such as DataType.int64(), "
                "pyarrow.int64(), numpy.dtype('int64') or int."
            )

    def __repr__(self) -> str:
        if self.is_python_type():
            return f"DataType(python:{self._physical_dtype.__name__})"
        return f"DataType({'arrow' if self.is_arrow_type() else 'numpy'}:{self._physical_dtype})"

    @classmethod
    def from_arrow(cls, arrow_type: pa.DataType) -> DataType:
        return cls(arrow_type)

    @classmethod
    def from_numpy(cls, numpy_dtype: Any) -> DataType:
        return cls(np.dtype(numpy_dtype))

    def is_arrow_type(self) -> builtins.bool:
        return isinstance(self._physical_dtype, pa.DataType)

    def is_numpy_type(self) -> builtins.bool:
        return isinstance(self._physical_dtype, np.dtype)

    def is_python_type(self) -> builtins.bool:
        return isinstance(self._physical_dtype, type)

    def to_arrow_dtype(self) -> pa.DataType:
        if (kind := self._to_arrow_or_none()) is None:
            raise TypeError(f"{self} has no Arrow type. Give one, such as DataType.int64().")
        return kind

    def to_numpy_dtype(self) -> np.dtype[Any]:
        if not self.is_arrow_type():
            return np.dtype(self._physical_dtype if self.is_numpy_type() else object)
        dtype: np.dtype[Any] = pa.nulls(0, self._physical_dtype).to_numpy(False).dtype
        return dtype

    def to_python_type(self) -> type:
        if not isinstance(self._physical_dtype, type):
            raise ValueError(f"{self} is no Python class. Use to_arrow_dtype or to_numpy_dtype.")
        return self._physical_dtype

    def _to_arrow_or_none(self) -> pa.DataType | None:
        if self.is_arrow_type():
            return self._physical_dtype
        dtype = np.dtype(self._physical_dtype)
        return None if dtype.kind in "OVc" else pa.from_numpy_dtype(dtype)

    is_binary_type = _test(
        pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary
    )
    is_boolean_type = _test(pa.types.is_boolean)
    is_floating_type = _test(pa.types.is_floating)
    is_integer_type = _test(pa.types.is_integer)
    is_list_type = _test(pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    is_map_type = _test(pa.types.is_map)
    is_nested_type = _test(pa.types.is_nested)
    is_null_type = _test(pa.types.is_null)
    is_numerical_type = _test(pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    is_string_type = _test(pa.types.is_string, pa.types.is_large_string)
    is_struct_type = _test(pa.types.is_struct)
    is_temporal_type = _test(pa.types.is_temporal)

    @classmethod
    def temporal(
        cls, temporal_type: str, unit: str | None = None, tz: str | None = None
    ) -> DataType:
        """Take "timestamp", "duration", "date32", "date64", "time32" or "time64"."""
        name = temporal_type.lower()
        if name in ("date32", "date64"):
            return cls(getattr(pa, name)())
        if name not in _TEMPORAL_UNITS:
            known = ", ".join([*_TEMPORAL_UNITS, "date32", "date64"])
            raise ValueError(f"Unknown temporal_type {temporal_type!r}. Choose from: {known}.")
        zone = [tz] if name == "timestamp" else []
        return cls(getattr(pa, name)(unit or _TEMPORAL_UNITS[name], *zone))

    @classmethod
    def tensor(cls, shape: Sequence[int], dtype: DataType) -> DataType:
        return cls(pa.fixed_shape_tensor(dtype.to_arrow_dtype(), shape))

    @classmethod
    def struct(cls, fields: Iterable[tuple[str, DataType]]) -> DataType:
        return cls(pa.struct([(name, dtype.to_arrow_dtype()) for name, dtype in fields]))

    @classmethod
    def map(cls, key_type: DataType, value_type: DataType) -> DataType:
        return cls(pa.map_(key_type.to_arrow_dtype(), value_type.to_arrow_dtype()))

    @classmethod
    def list(cls, value_type: DataType) -> DataType:
        return cls(pa.list_(value_type.to_arrow_dtype()))

    @classmethod
    def large_list(cls, value_type: DataType) -> DataType:
        return cls(pa.large_list(value_type.to_arrow_dtype()))

    @classmethod
    def fixed_size_list(cls, value_type: DataType, list_size: int) -> DataType:
        return cls(pa.list_(value_type.to_arrow_dtype(), list_size))

    int8 = _constant(pa.int8())
    int16 = _constant(pa.int16())
    int32 = _constant(pa.int32())
    int64 = _constant(pa.int64())
    uint8 = _constant(pa.uint8())
    uint16 = _constant(pa.uint16())
    uint32 = _constant(pa.uint32())
    uint64 = _constant(pa.uint64())
    float32 = _constant(pa.float32())
    float64 = _constant(pa.float64())
    string = _constant(pa.string())
    binary = _constant(pa.binary())
    bool = _constant(pa.bool_())
