"""What `Dataset.groupby` returns. Results are sorted by the keys, and a null is a key like any."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from raylite.data import _aggregation, _exchange, _functions, _layout, _tables
from raylite.data._consuming import Consuming, On, column_names
from raylite.data._execution import Execution, Flow
from raylite.data._pieces import Stream
from raylite.data._plan import BLOCKS_PER_SLOT, Combine, Map, Node
from raylite.data.aggregate import AggregateFn, Count, Max, Mean, Min, Std, Sum

__all__ = ["GroupedData"]

_Dataset = TypeVar("_Dataset")


class GroupedData(Generic[_Dataset]):
    def __init__(
        self,
        dataset: Consuming,
        keys: list[str],
        count: int | None,
        derive: Callable[[Node], _Dataset],
    ) -> None:
        self._dataset, self._keys, self._derive = dataset, keys, derive
        self._partition_count = count

    def __repr__(self) -> str:
        return f"GroupedData(dataset={self._dataset!r}, key={self._keys!r})"

    def aggregate(self, *aggs: AggregateFn) -> _Dataset:
        node, count = self._dataset._node, self._partition_count
        return self._derive(_aggregation.aggregated(node, self._keys, aggs, count))

    def count(self) -> _Dataset:
        return self.aggregate(Count())

    def sum(self, on: On = None, ignore_nulls: bool = True) -> _Dataset:
        """Sum these columns in each group. None is all but the keys."""
        return self._on(partial(Sum, ignore_nulls=ignore_nulls), on)

    def min(self, on: On = None, ignore_nulls: bool = True) -> _Dataset:
        return self._on(partial(Min, ignore_nulls=ignore_nulls), on)

    def max(self, on: On = None, ignore_nulls: bool = True) -> _Dataset:
        return self._on(partial(Max, ignore_nulls=ignore_nulls), on)

    def mean(self, on: On = None, ignore_nulls: bool = True) -> _Dataset:
        return self._on(partial(Mean, ignore_nulls=ignore_nulls), on)

    def std(self, on: On = None, ddof: int = 1, ignore_nulls: bool = True) -> _Dataset:
        return self._on(partial(Std, ddof=ddof, ignore_nulls=ignore_nulls), on)

    def _on(self, kind: partial[Any], on: On) -> _Dataset:
        if on is None:
            on = [name for name in self._dataset.columns() or () if name not in self._keys]
        return self.aggregate(*map(kind, column_names("on", on)))

    def map_groups(
        self,
        fn: Any,
        *,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        **options: Any,
    ) -> _Dataset:
        """Call `fn` on each group as one batch, by default a DataFrame, which must fit in memory.

        The other options are those of `Dataset.map`.
        """
        function, placement = _functions.parse("MapGroups", fn, options)
        batch_format = "pandas" if batch_format == "default" else batch_format  # As in Ray.
        batch_format, keys = _tables.checked_format(batch_format), self._keys

        def gather(execution: Execution, stream: Stream) -> Flow:
            if not keys:
                return _layout.into_count(1, execution, stream)
            count = self._partition_count or execution.capacity.slots(placement) * BLOCKS_PER_SLOT
            ascending = [False] * len(keys)
            return _exchange.sort(
                "Group", keys, ascending, execution, stream, keeps_groups=True, count=count
            )

        groups = Combine(f"Group({keys})", (self._dataset._node,), gather, collects=True)
        step = _functions.group_step(function, batch_format, zero_copy_batch, keys)
        return self._derive(Map(groups, step, placement))
