"""Scalers subtract a centre from each column and divide by a spread, as scikit-learn's do.

They fit without the missing values, and keep those missing.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from raylite.data._kernels import Values
from raylite.data.aggregate import AbsMax, Max, Mean, Min, Quantile, Std
from raylite.data.preprocessor import Preprocessor
from raylite.data.preprocessors._columnwise import (
    Columnwise,
    aggregate_numbers,
    as_precise_as,
    floats,
)

if TYPE_CHECKING:
    from raylite.data.dataset import Dataset


class _Scaler(Columnwise):
    def _aggregates(self, name: str) -> list[Any]:
        raise NotImplementedError

    def _centre_and_spread(self, *stats: float) -> tuple[float, float]:
        """Take the results of `_aggregates`, in their order."""
        raise NotImplementedError

    def _fit(self, ds: Dataset) -> Preprocessor:
        aggregates = [each for name in self.columns for each in self._aggregates(name)]
        self.stats_ = aggregate_numbers(ds, self.columns, aggregates)
        return self

    def _transform_column(self, name: str, values: Values) -> Values:
        stats = [self.stats_[each.name] for each in self._aggregates(name)]
        if None in stats:
            return pa.nulls(len(values), pa.float64())
        centre, spread = map(float, self._centre_and_spread(*stats))
        # The spread of a constant column is zero, or an error of rounding.
        if spread <= 10 * sys.float_info.epsilon * abs(centre):
            spread = 1.0
        return as_precise_as(pc.divide(pc.subtract(floats(name, values), centre), spread), values)


class StandardScaler(_Scaler):
    """Gives each column a mean of 0 and a standard deviation of 1."""

    def _aggregates(self, name: str) -> list[Any]:
        return [Mean(name), Std(name, ddof=0)]

    def _centre_and_spread(self, *stats: float) -> tuple[float, float]:
        mean, std = stats
        return mean, std


class MinMaxScaler(_Scaler):
    """Maps each column's range to that from 0 to 1."""

    def _aggregates(self, name: str) -> list[Any]:
        return [Min(name), Max(name)]

    def _centre_and_spread(self, *stats: float) -> tuple[float, float]:
        low, high = stats
        return low, high - low


class MaxAbsScaler(_Scaler):
    """Divides each column by its largest absolute value."""

    def _aggregates(self, name: str) -> list[Any]:
        return [AbsMax(name)]

    def _centre_and_spread(self, *stats: float) -> tuple[float, float]:
        return 0, stats[0]


class RobustScaler(_Scaler):
    """Subtracts the median, and divides by the distance between two quantiles.

    The quantiles are exact, which meets any `quantile_precision`.
    """

    def __init__(
        self,
        columns: Sequence[str],
        quantile_range: tuple[float, float] = (0.25, 0.75),
        output_columns: Sequence[str] | None = None,
        quantile_precision: int = 800,
    ) -> None:
        super().__init__(columns, output_columns)
        if len(quantile_range) != 2 or not 0 <= quantile_range[0] < quantile_range[1] <= 1:
            raise ValueError(
                f"quantile_range is {quantile_range!r}. Give two rising fractions between 0 and 1, "
                "such as (0.25, 0.75)."
            )
        self.quantile_range = quantile_range
        self.quantile_precision = quantile_precision

    def _aggregates(self, name: str) -> list[Any]:
        low, high = self.quantile_range
        levels = {"low_quantile": low, "median": 0.5, "high_quantile": high}
        return [Quantile(name, q=q, alias_name=f"{key}({name})") for key, q in levels.items()]

    def _centre_and_spread(self, *stats: float) -> tuple[float, float]:
        low, median, high = stats
        return median, high - low
