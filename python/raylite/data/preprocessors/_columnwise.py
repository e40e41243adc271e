"""What the built-in preprocessors share. To all of them, both null and NaN are missing values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from raylite.data import _tables
from raylite.data._kernels import Values, plain
from raylite.data.datatype import DataType
from raylite.data.preprocessor import Preprocessor

if TYPE_CHECKING:
    from raylite.data.dataset import Dataset


class Columnwise(Preprocessor):
    """Makes an output column from each input column, by default in its place."""

    def __init__(self, columns: Sequence[str], output_columns: Sequence[str] | None = None) -> None:
        super().__init__()
        self.columns = names("columns", columns)
        self.output_columns = names("output_columns", output_columns or self.columns)
        if len(self.output_columns) != len(self.columns):
            raise ValueError(
                f"output_columns is {self.output_columns}. Give one for each of {self.columns}."
            )

    def __repr__(self) -> str:
        return describe(self)

    def _transform_column(self, name: str, values: Values) -> Values:
        raise NotImplementedError

    def _transform_columns(self, table: pa.Table) -> list[Values]:
        return [
            self._transform_column(name, plain(_tables.column(table, name)))
            for name in self.columns
        ]

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        for name, values in zip(self.output_columns, self._transform_columns(table), strict=True):
            table = with_column(table, name, values)
        return table


def names(option: str, given: Iterable[str]) -> list[str]:
    listed = [] if isinstance(given, str) else list(given)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"{option} takes a list of different names of columns, not {given!r}.")
    return listed


def describe(preprocessor: Preprocessor) -> str:
    options = (f"{k}={v!r}" for k, v in vars(preprocessor).items() if "_" not in (k[0], k[-1]))
    return f"{type(preprocessor).__name__}({', '.join(options)})"


def with_column(table: pa.Table, name: str, values: Values) -> pa.Table:
    # From the metadata, pandas would restore the type of the column that this replaces.
    return _tables.with_column(table.replace_schema_metadata(), name, values)


def is_list(values: Values) -> bool:
    return DataType(values.type).is_list_type()


def is_missing(values: Values) -> Values:
    return pc.is_null(values, nan_is_null=True)


def floats(name: str, values: Values) -> Values:
    kind = DataType(values.type)
    if not (kind.is_numerical_type() or kind.is_boolean_type() or kind.is_null_type()):
        raise TypeError(
            f"Column {name!r} holds {values.type}, not numbers. Cast it, encode it, or leave it "
            "out of `columns`."
        )
    return plain(values).cast(pa.float64(), safe=False)


def as_precise_as(result: Values, source: Values) -> Values:
    return result.cast(pa.float32()) if source.type == pa.float32() else result


def aggregate_numbers(ds: Dataset, columns: list[str], aggregates: list[Any]) -> dict[str, Any]:
    def without_nan(table: pa.Table) -> pa.Table:
        numbers = [floats(name, table[name]) for name in columns]
        return pa.table([pc.if_else(pc.is_nan(each), None, each) for each in numbers], columns)

    prepared = ds.select_columns(columns).map_batches(without_nan, batch_format="pyarrow")
    results = prepared.aggregate(*aggregates) or {}
    return {each.name: results.get(each.name) for each in aggregates}


def count_values(ds: Dataset, columns: list[str], flatten: bool) -> dict[str, Counter[Any]]:
    """Count in one pass. Missing values count as None, and lists as tuples or by their items."""

    def count(table: pa.Table) -> pa.Table:
        row = {}
        for index, name in enumerate(columns):
            values = plain(table[name])
            if flatten and is_list(values):
                values = pc.list_flatten(values)
            if is_list(values) or values.type == pa.null():  # Arrow cannot count these.
                values = pa.table({"values": values, "counts": pa.repeat(1, len(values))})
                counts = values.to_struct_array().combine_chunks()
            else:
                counts = pc.value_counts(values)
            row[str(index)] = pa.LargeListArray.from_arrays([0, len(counts)], counts)
        return pa.table(row)

    totals: dict[str, Counter[Any]] = {name: Counter() for name in columns}
    partial = ds.select_columns(columns).map_batches(count, batch_format="pyarrow")
    for batch in partial.iter_batches(batch_size=None, batch_format="pyarrow"):
        for index, total in enumerate(totals.values()):
            for entry in pc.list_flatten(batch[str(index)]).to_pylist():
                total[as_key(entry["values"])] += entry["counts"]
    return totals


def as_key(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(as_key, value))
    return None if value != value else value


def most_frequent(counts: Counter[Any], limit: int) -> list[Any]:
    """Of equally frequent values the smaller comes first, however the rows were divided."""
    return sorted(counts, key=lambda value: (-counts[value], value))[:limit]
