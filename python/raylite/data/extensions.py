"""Ray's names for columns of tensors.

Calling a type here makes the Arrow type that raylite uses, and `isinstance` recognises that one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from raylite.data import _columns

__all__ = [
    "ArrowTensorArray",
    "ArrowTensorType",
    "ArrowTensorTypeV2",
    "ArrowVariableShapedTensorType",
]


class _Alias(type):
    _stands_for: type

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls._stands_for)


class ArrowTensorType(metaclass=_Alias):
    """Arrow's own `fixed_shape_tensor`."""

    _stands_for = pa.FixedShapeTensorType

    def __new__(cls, shape: Sequence[int], dtype: pa.DataType) -> Any:
        return pa.fixed_shape_tensor(dtype, shape)


ArrowTensorTypeV2 = ArrowTensorType


class ArrowVariableShapedTensorType(metaclass=_Alias):
    """Tensors that differ in shape. The type leaves `ndim` open too."""

    _stands_for = _columns.RaggedTensorType

    def __new__(cls, dtype: pa.DataType, ndim: int | None = None) -> Any:
        return _columns.RaggedTensorType(dtype)


class ArrowTensorArray(metaclass=_Alias):
    _stands_for = pa.FixedShapeTensorArray

    @staticmethod
    def from_numpy(arr: Any) -> pa.Array:
        """Make a column from an array whose first axis is the rows, or from a list of arrays."""
        return _columns.from_values(arr)
