"""Fills in missing values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from raylite.data._kernels import Values, plain
from raylite.data.aggregate import Mean
from raylite.data.preprocessor import Preprocessor
from raylite.data.preprocessors import _columnwise

if TYPE_CHECKING:
    from raylite.data.dataset import Dataset


class SimpleImputer(_columnwise.Columnwise):
    """Replaces null and NaN by the "mean", the "most_frequent" value, or a "constant".

    A batch that lacks a column gets one, filled likewise.
    """

    def __init__(
        self,
        columns: Sequence[str],
        strategy: str = "mean",
        fill_value: Any = None,
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if strategy not in ("mean", "most_frequent", "constant"):
            raise ValueError(
                f"strategy must be 'mean', 'most_frequent' or 'constant', not {strategy!r}."
            )
        if strategy == "constant" and fill_value is None:
            raise ValueError("strategy='constant' needs a fill_value.")
        self.strategy = strategy
        self.fill_value = fill_value
        self._is_fittable = strategy != "constant"

    def _fit(self, ds: Dataset) -> Preprocessor:
        if self.strategy == "mean":
            means = [Mean(name) for name in self.columns]
            self.stats_ = _columnwise.aggregate_numbers(ds, self.columns, means)
            return self
        for name, counts in _columnwise.count_values(ds, self.columns, flatten=False).items():
            del counts[None]
            [self.stats_[f"most_frequent({name})"]] = _columnwise.most_frequent(counts, 1) or [None]
        return self

    def _transform_columns(self, table: pa.Table) -> list[Values]:
        absent = pa.nulls(len(table))
        return [
            self._transform_column(name, table[name] if name in table.column_names else absent)
            for name in self.columns
        ]

    def _transform_column(self, name: str, values: Values) -> Values:
        value = self.stats_[f"{self.strategy}({name})"] if self._is_fittable else self.fill_value
        if value is None:
            raise ValueError(
                f"Column {name!r} had only missing values in the fit. Use strategy='constant'."
            )
        if pa.types.is_dictionary(values.type):
            return self._transform_column(name, plain(values)).dictionary_encode()
        filler = pa.scalar(value)
        if values.type == pa.null():
            return pa.repeat(filler, len(values))
        if pa.types.is_floating(filler.type) and not pa.types.is_floating(values.type):
            values = _columnwise.floats(name, values)
        try:
            return pc.if_else(_columnwise.is_missing(values), filler.cast(values.type), values)
        except (NotImplementedError, ValueError):
            raise ValueError(
                f"Column {name!r} holds {values.type}, so {value!r} cannot fill it. Cast the "
                "column, or give it a SimpleImputer of its own."
            ) from None
