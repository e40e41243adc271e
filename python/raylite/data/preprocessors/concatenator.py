"""Joins columns into one column of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylite.data import _columns, _kernels, _tables
from raylite.data.preprocessor import Preprocessor
from raylite.data.preprocessors import _columnwise


class Concatenator(Preprocessor):
    """Replaces columns by one that has a row's values in order.

    With `flatten`, lists and tensors give their items, as after `OneHotEncoder`. A column that is
    absent would shift the others, so it is an error whatever `raise_if_missing` says.
    """

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        output_column_name: str = "concat_out",
        dtype: Any = None,
        raise_if_missing: bool = False,
        flatten: bool = False,
    ) -> None:
        super().__init__()
        self.columns = _columnwise.names("columns", columns)
        self.output_column_name = output_column_name
        self.dtype = dtype
        self.raise_if_missing = raise_if_missing
        self.flatten = flatten

    def __repr__(self) -> str:
        return _columnwise.describe(self)

    def get_output_columns(self) -> list[str]:
        return [self.output_column_name]

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        parts = [self._to_numpy(name, _tables.column(table, name)) for name in self.columns]
        if self.flatten:
            flat = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
            joined = np.concatenate(flat, axis=1)
        elif len({part.shape for part in parts}) == 1:
            joined = np.stack(parts, axis=1)
        else:
            shapes = {name: part.shape[1:] for name, part in zip(self.columns, parts, strict=True)}
            raise ValueError(f"The columns' values differ in shape: {shapes}. Give flatten=True.")
        table = _columnwise.with_column(
            table, self.output_column_name, _columns.from_values(joined)
        )
        return table.drop_columns([x for x in self.columns if x != self.output_column_name])

    def _to_numpy(self, name: str, values: _kernels.Values) -> Any:
        values = _kernels.plain(values)
        if _columnwise.is_list(values):
            lengths = np.unique(_kernels.lengths(values))
            if len(lengths) > 1:
                raise ValueError(
                    f"Column {name!r} has lists of {lengths[0]} to {lengths[-1]} items. Pad or cut "
                    "them to one length first."
                )
            items = self._to_numpy(name, pc.list_flatten(values))
            return items.reshape(len(values), lengths.sum(), *items.shape[1:])
        if values.type == pa.null() or pa.types.is_decimal(values.type):
            values = values.cast(pa.float64())
        if pa.types.is_boolean(values.type) and values.null_count:
            values = values.cast(pa.float32())
        array = _tables.to_numpy(values)
        if self.dtype is not None and np.dtype(self.dtype).kind in "biu":
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError(
                    f"Column {name!r} has missing values, which {np.dtype(self.dtype)} cannot "
                    "hold. Fill them first with SimpleImputer, or give a dtype of floats."
                )
        elif array.dtype.kind not in "biufc" and self.dtype is None:
            raise TypeError(f"Column {name!r} holds {values.type}, not numbers. Encode it first.")
        return array if self.dtype is None else array.astype(self.dtype)
