"""Aggregates. Each block is reduced to one state for each key, and the states are then merged.

The plain ones are Arrow's kernels, which take all the groups at once. A subclass of `AggregateFnV2`
is called for each group in turn. With `ignore_nulls`, a NaN counts as a null.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylite._base.validators import nonempty_text, require
from raylite.data import _columns, _keys, _tables
from raylite.data.block import Block

__all__ = [
    "AbsMax",
    "AggregateFn",
    "AggregateFnV2",
    "AsList",
    "Count",
    "CountDistinct",
    "Max",
    "Mean",
    "Min",
    "Quantile",
    "Std",
    "Sum",
    "Unique",
    "ValueCounter",
]

_State = TypeVar("_State")
_Result = TypeVar("_Result")
# Arrow's sums wrap round, so one that might is taken with this many digits.
_WIDE_INTEGER = pa.decimal256(76, 0)
_SAFE_DIGITS = 26  # A block's sum of such decimals fits in 38 digits.


class AggregateFn:
    """An aggregate from functions: `init(key)`, an `accumulate_...`, `merge` and `finalize`."""

    _target_col_name: str | None = None

    def __init__(
        self,
        init: Callable[[Any], Any],
        merge: Callable[[Any, Any], Any],
        name: str,
        accumulate_row: Callable[[Any, dict[str, Any]], Any] | None = None,
        accumulate_block: Callable[[Any, Block], Any] | None = None,
        finalize: Callable[[Any], Any] | None = None,
    ) -> None:
        nonempty_text("name", name)
        if (accumulate_row is None) == (accumulate_block is None):
            raise ValueError("Give either accumulate_row or accumulate_block.")
        self.name = name
        self._functions: tuple[Any, ...] = init, merge, accumulate_row, accumulate_block, finalize

    def get_target_column(self) -> str | None:
        return self._target_col_name

    def _state(self, key: Any, rows: pa.Table) -> Any:
        init, _, accumulate_row, accumulate_block, _ = self._functions
        state = init(key)
        for row in _tables.to_rows(rows) if accumulate_row else ():
            state = accumulate_row(state, row)
        return accumulate_block(state, rows) if accumulate_block else state

    def _result(self, states: list[Any]) -> Any:
        _, merge, _, _, finalize = self._functions
        state = states[0]
        for other in states[1:]:
            state = merge(state, other)
        return finalize(state) if finalize else state


class AggregateFnV2(AggregateFn, Generic[_State, _Result]):
    """The base of a user's aggregate, which defines `aggregate_block` and `combine`."""

    def __init__(
        self, name: str, zero_factory: Callable[[], _State], *, on: str | None, ignore_nulls: bool
    ) -> None:
        nonempty_text("name", name)
        self.name = name
        self._zero_factory = zero_factory
        self._target_col_name = on
        self._ignore_nulls = ignore_nulls

    def aggregate_block(self, block: Block) -> _State | None:
        raise NotImplementedError(f"{type(self).__name__} must define aggregate_block(block).")

    def combine(self, current_accumulator: _State, new: _State) -> _State:
        raise NotImplementedError(f"{type(self).__name__} must define combine(current, new).")

    def finalize(self, accumulator: _State) -> Any:
        return accumulator

    def _state(self, key: Any, rows: pa.Table) -> Any:
        return self.aggregate_block(rows)

    def _result(self, states: list[Any]) -> Any:
        present = [s for s in states if s is not None and not (isinstance(s, float) and s != s)]
        if not present or (len(present) < len(states) and not self._ignore_nulls):
            return None
        state = present[0] if self._ignore_nulls else self.combine(self._zero_factory(), present[0])
        for other in present[1:]:
            state = self.combine(state, other)
        return self.finalize(state)


class _Builtin(AggregateFnV2[Any, Any]):
    _label: str

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        if on is not None or self._label != "count":
            require(f"The column of {type(self).__name__}", on, (str,), "a column's name")
        name = alias_name or f"{self._label}({on or ''})"
        super().__init__(name, list, on=on, ignore_nulls=ignore_nulls)

    def _values(self, table: pa.Table) -> pa.ChunkedArray:
        values = _keys.decoded(_tables.column(table, self._target_col_name or ""))
        if self._ignore_nulls and pa.types.is_floating(values.type):
            is_nan = pc.is_nan(values)
            return pc.if_else(is_nan, None, values) if pc.any(is_nan).as_py() else values
        return values


class Reduction(NamedTuple):
    """A column, and the aggregate function of Arrow's to apply to it in each group."""

    values: Any
    kernel: str
    options: Any = None


class Vectorized(_Builtin):
    def _states(self, table: pa.Table) -> list[Reduction]:
        return self._merges([self._values(table)])

    def _merges(self, states: Sequence[Any]) -> list[Reduction]:
        return [self._reduction(states[0], self._label)]

    def _finish(self, states: Sequence[Any]) -> Any:
        return states[0]

    def _reduction(self, values: Any, kernel: str) -> Reduction:
        return Reduction(values, kernel, pc.ScalarAggregateOptions(skip_nulls=self._ignore_nulls))

    def _floats(self, table: pa.Table) -> pa.ChunkedArray:
        values = self._values(table)
        if not _keys.is_number(values.type):
            raise pa.ArrowTypeError(f"it is {values.type}, not a number")
        return values.cast(pa.float64(), safe=False)


class Count(Vectorized):
    _label = "count"

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = False, alias_name: str | None = None
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)

    def _states(self, table: pa.Table) -> list[Reduction]:
        values = pa.nulls(len(table)) if self._target_col_name is None else self._values(table)
        skips = self._ignore_nulls and self._target_col_name is not None
        return [Reduction(values, "count", pc.CountOptions("only_valid" if skips else "all"))]

    def _merges(self, states: Sequence[Any]) -> list[Reduction]:
        return [Reduction(states[0], "sum")]


class Sum(Vectorized):
    _label = "sum"

    def _merges(self, states: Sequence[Any]) -> list[Reduction]:
        [values] = states
        if pa.types.is_integer(values.type):
            largest = max(abs(end or 0) for end in pc.min_max(values).as_py().values())
            values = values.cast(_WIDE_INTEGER if largest * len(values) >> 63 else pa.int64())
        elif pa.types.is_decimal(values.type) and values.type.precision > _SAFE_DIGITS:
            values = values.cast(pa.decimal256(_WIDE_INTEGER.precision, values.type.scale))
        return [self._reduction(values, "sum")]

    def _finish(self, states: Sequence[Any]) -> Any:
        [sums] = states
        if pa.types.is_decimal256(sums.type):
            for kind in [pa.int64()] * (not sums.type.scale) + [pa.decimal128(38, sums.type.scale)]:
                with suppress(pa.ArrowInvalid):
                    return sums.cast(kind)
        return sums


class _Extreme(Vectorized):
    def _states(self, table: pa.Table) -> list[Reduction]:
        states = super()._states(table)
        _keys.check_order(table.schema, [self._target_col_name or ""])
        return states


class Min(_Extreme):
    _label = "min"


class Max(_Extreme):
    _label = "max"


class AbsMax(Vectorized):
    _label = "abs_max"

    def _states(self, table: pa.Table) -> list[Reduction]:
        values = self._values(table)
        is_signed = pa.types.is_signed_integer(values.type)
        return self._merges([pc.abs_checked(values.cast(pa.int64()) if is_signed else values)])

    def _merges(self, states: Sequence[Any]) -> list[Reduction]:
        return [self._reduction(states[0], "max")]


class Mean(Vectorized):
    _label = "mean"

    def _states(self, table: pa.Table) -> list[Reduction]:
        values = self._floats(table)
        return [self._reduction(values, "sum"), Reduction(values, "count")]

    def _merges(self, states: Sequence[Any]) -> list[Reduction]:
        return [self._reduction(states[0], "sum"), Reduction(states[1], "sum")]

    def _finish(self, states: Sequence[Any]) -> Any:
        return pc.divide(*states)


class Std(Vectorized):
    """Blocks give their count, mean and variance, which merge without losing digits."""

    _label = "std"

    def __init__(
        self,
        on: str | None = None,
        ddof: int = 1,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)
        self._ddof = ddof

    def _states(self, table: pa.Table) -> list[Reduction]:
        values = self._floats(table)
        nulls = Reduction(values, "count", pc.CountOptions("only_null"))
        return [*(Reduction(values, kernel) for kernel in ("count", "mean", "variance")), nulls]

    def _merges(self, states: Sequence[Any]) -> list[Reduction]:
        lists = [Reduction(state.fill_null(0), "list") for state in states[:3]]
        return [*lists, Reduction(states[3], "sum")]

    def _finish(self, states: Sequence[Any]) -> Any:
        group = pc.list_parent_indices(states[0]).to_numpy()
        counts, means, variances = (pc.list_flatten(state).to_numpy() for state in states[:3])
        count = np.bincount(group, counts)
        with np.errstate(all="ignore"):
            mean = np.bincount(group, counts * means) / count
            squares = np.bincount(group, counts * (variances + (means - mean[group]) ** 2))
            std = np.where(count > self._ddof, np.sqrt(squares / (count - self._ddof)), np.nan)
        has_null = (states[3].to_numpy() > 0) & (not self._ignore_nulls)
        return pa.array(std, mask=(count == 0) | has_null)


class _Gathering(_Builtin):
    """Its state is a table of values, and the result comes from all of a group's tables."""

    def aggregate_block(self, block: Block) -> pa.Table:
        values = self._values(block)
        values = values.drop_null() if self._ignore_nulls else values
        # A slice of an array would be pickled with all of it.
        return pa.table({"values": pa.concat_arrays([values.combine_chunks()])})

    def _result(self, states: list[Any]) -> Any:
        return self.finalize(_tables.concat(states))


class AsList(_Gathering):
    _label = "list"

    def __init__(self, on: str, alias_name: str | None = None, ignore_nulls: bool = False) -> None:
        super().__init__(on, ignore_nulls, alias_name)

    def finalize(self, accumulator: pa.Table) -> Any:
        return _columns.to_list(accumulator["values"])


class Quantile(_Gathering):
    """It is exact, and so holds all of a group's values in one task."""

    _label = "quantile"

    def __init__(
        self,
        on: str | None = None,
        q: float = 0.5,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)
        if not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, not {q}.")
        self._q = q

    def finalize(self, accumulator: pa.Table) -> Any:
        values = accumulator["values"]
        if values.null_count or not len(values):
            return None
        return pc.quantile(values, self._q)[0].as_py()


class ValueCounter(_Builtin):
    """Gives `{"values": [...], "counts": [...]}`, nulls included."""

    _label = "value_counter"

    def __init__(self, on: str, alias_name: str | None = None) -> None:
        super().__init__(on, False, alias_name)

    def aggregate_block(self, block: Block) -> Counter[Any]:
        values = self._values(block)
        values = values.drop_null() if self._ignore_nulls else values
        if pa.types.is_nested(values.type) or _columns.is_special(values.type):
            return Counter(map(_hashable, _columns.to_list(values)))
        counted = pc.value_counts(values).flatten()
        return Counter(dict(zip(*(each.to_pylist() for each in counted), strict=True)))

    def _result(self, states: list[Any]) -> Any:
        counts: Counter[Any] = Counter()
        for state in states:
            for value, count in state.items():
                counts[np.nan if value != value else value] += count
        return self.finalize(counts)

    def finalize(self, accumulator: Counter[Any]) -> Any:
        return {"values": list(accumulator), "counts": list(accumulator.values())}


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        raise pa.ArrowTypeError("it holds dicts, which cannot be told apart by a hash")
    is_sequence = isinstance(value, (list, np.ndarray))
    return tuple(map(_hashable, np.asarray(value, object).tolist())) if is_sequence else value


class Unique(ValueCounter):
    """With `encode_lists`, it takes the items of a column of lists, and not the lists."""

    _label = "unique"

    class ListEncodingMode(str, Enum):
        FLATTEN = "FLATTEN"

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = False,
        alias_name: str | None = None,
        encode_lists: bool | ListEncodingMode | None = None,
    ) -> None:
        _Builtin.__init__(self, on, ignore_nulls, alias_name)
        self._flattens = bool(encode_lists)

    def _values(self, table: pa.Table) -> pa.ChunkedArray:
        values = super()._values(table)
        is_list = pa.types.is_list(values.type) or pa.types.is_large_list(values.type)
        return pc.list_flatten(values) if self._flattens and is_list else values

    def finalize(self, accumulator: Counter[Any]) -> Any:
        return list(accumulator)


class CountDistinct(Unique):
    _label = "count_distinct"

    def __init__(self, on: str, ignore_nulls: bool = True, alias_name: str | None = None) -> None:
        super().__init__(on, ignore_nulls, alias_name)

    def finalize(self, accumulator: Counter[Any]) -> Any:
        return len(accumulator)
