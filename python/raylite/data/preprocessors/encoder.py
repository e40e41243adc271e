"""Encoders number the categories of a column in sorted order.

A category that the fit did not see becomes null, or a vector of zeros. A missing value is an
error, except to `Categorizer`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylite.data import _kernels, _tables
from raylite.data._kernels import Values
from raylite.data.preprocessor import Preprocessor
from raylite.data.preprocessors import _columnwise
from raylite.data.preprocessors._columnwise import Columnwise, is_list

if TYPE_CHECKING:
    from raylite.data.dataset import Dataset


class _Encoder(Columnwise):
    _flattens_lists = True

    def _limit(self, name: str) -> int | None:
        return None

    def _fit(self, ds: Dataset) -> Preprocessor:
        for name, counts in _columnwise.count_values(
            ds, self.columns, self._flattens_lists
        ).items():
            if None in counts:
                raise _missing(name)
            if not counts:
                raise ValueError(f"Column {name!r} has no values. Fit on a dataset with rows.")
            limit = self._limit(name)
            kept = sorted(counts if limit is None else _columnwise.most_frequent(counts, limit))
            self.stats_[f"unique_values({name})"] = {value: i for i, value in enumerate(kept)}
        return self

    def _categories(self, name: str) -> dict[Any, int]:
        return dict(self.stats_[f"unique_values({name})"])

    def _codes(self, name: str, values: Values) -> Values:
        categories = self._categories(name)
        if is_list(values):
            keys = map(_columnwise.as_key, values.to_pylist())
            return pa.array([categories.get(key) for key in keys], pa.int64())
        places = _places(values, pa.array(list(categories)))
        return pa.array(categories.values(), pa.int64()).take(places)

    def _transform_column(self, name: str, values: Values) -> Values:
        if pc.any(_columnwise.is_missing(values)).as_py():
            raise _missing(name)
        return self._encode(name, _kernels.whole(values))

    def _encode(self, name: str, values: Values) -> Values:
        if self._flattens_lists and is_list(values):
            return _kernels.with_items(values, self._codes(name, pc.list_flatten(values)))
        return self._codes(name, values)


class OrdinalEncoder(_Encoder):
    """Replaces each category by its number. Without `encode_lists`, a list is one category."""

    def __init__(
        self,
        columns: Sequence[str],
        *,
        encode_lists: bool = True,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.encode_lists = self._flattens_lists = encode_lists


class LabelEncoder(_Encoder):
    """Replaces each label by its number."""

    def __init__(self, label_column: str, *, output_column: str | None = None) -> None:
        if not isinstance(label_column, str):
            raise TypeError(f"label_column takes the name of one column, not {label_column!r}.")
        self.label_column = label_column
        self.output_column = output_column or label_column
        super().__init__([self.label_column], [self.output_column])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.label_column!r}, output_column={self.output_column!r})"

    def inverse_transform(self, ds: Dataset) -> Dataset:
        """Fill the label column from the numbers in the output column."""
        self._check_fitted("inverse_transform")
        source, target = self.output_column, self.label_column
        categories = self._categories(target)

        def decode(table: pa.Table) -> pa.Table:
            places = _places(_tables.column(table, source), pa.array(categories.values()))
            return _columnwise.with_column(table, target, pa.array(list(categories)).take(places))

        return ds.map_batches(decode, batch_format="pyarrow")


class _VectorEncoder(_Encoder):
    _dtype: type[np.integer[Any]]

    def __init__(
        self,
        columns: Sequence[str],
        *,
        max_categories: Mapping[str, int] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if not isinstance(max_categories, Mapping | None):
            raise TypeError(f"max_categories maps columns to numbers. It is {max_categories!r}.")
        self.max_categories = dict(max_categories or {})
        for name, limit in self.max_categories.items():
            if name not in self.columns or limit < 1:
                raise ValueError(
                    f"max_categories has {name!r}: {limit!r}. Give a positive number for any of "
                    f"{self.columns}."
                )

    def _limit(self, name: str) -> int | None:
        return self.max_categories.get(name)

    def _encode(self, name: str, values: Values) -> Values:
        vectors = np.zeros((len(values), len(self._categories(name))), self._dtype)
        rows = np.arange(len(values))
        if self._flattens_lists and is_list(values):
            rows = np.repeat(rows, _kernels.lengths(values))
            values = pc.list_flatten(values)
        codes = self._codes(name, values).fill_null(-1).to_numpy()
        np.add.at(vectors, (rows[codes >= 0], codes[codes >= 0]), 1)
        return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


class OneHotEncoder(_VectorEncoder):
    """Makes a vector with a 1 for the row's category. `max_categories` keeps the most frequent."""

    _dtype = np.uint8
    _flattens_lists = False


class MultiHotEncoder(_VectorEncoder):
    """Makes a vector that counts each category in the row's list."""

    _dtype = np.int64


class Categorizer(Columnwise):
    """Makes columns categorical, with the same `pandas.CategoricalDtype` in every block."""

    def __init__(
        self,
        columns: Sequence[str],
        dtypes: Mapping[str, Any] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.dtypes = dict(dtypes or {})

    def __getstate__(self) -> dict[str, Any]:
        """Store plain values, since pandas does not promise to read its old pickles."""
        state = dict(vars(self))
        for field in ("dtypes", "stats_"):
            state[field] = {k: (v.categories.tolist(), v.ordered) for k, v in state[field].items()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for field in ("dtypes", "stats_"):
            setattr(self, field, {k: _categorical(*v) for k, v in state[field].items()})

    def _fit(self, ds: Dataset) -> Preprocessor:
        self.stats_.update(self.dtypes)
        if unknown := [name for name in self.columns if name not in self.dtypes]:
            for name, counts in _columnwise.count_values(ds, unknown, flatten=False).items():
                self.stats_[name] = _categorical(sorted(counts.keys() - {None}), False)
        return self

    def _transform_column(self, name: str, values: Values) -> Values:
        dtype = self.stats_[name]
        categories = pa.array(dtype.categories.tolist())
        places = _kernels.whole(_places(values, categories))
        return pa.DictionaryArray.from_arrays(places, categories, ordered=bool(dtype.ordered))


def _categorical(categories: list[Any], ordered: bool) -> Any:
    import pandas

    return pandas.CategoricalDtype(categories, ordered)


def _places(values: Values, categories: pa.Array) -> Values:
    if pa.null() in (values.type, categories.type):
        return pa.nulls(len(values), pa.int32())
    return pc.index_in(values, categories)


def _missing(name: str) -> ValueError:
    return ValueError(
        f"Column {name!r} contains null values, which have no category. Fill them first with "
        "SimpleImputer, or drop their rows."
    )
