"""Runs aggregates: a step that reduces each block, and an exchange that merges the states.

A table of states has the keys, and columns named "A:S" for state S of aggregate A.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylite._base.validators import require
from raylite.data import _columns, _keys, _steps, _tables
from raylite.data._exchange import Exchange, by_key
from raylite.data._execution import Execution, Flow
from raylite.data._pieces import Stream, collect
from raylite.data._plan import Combine, Map, Node
from raylite.data._task import Job, Step, Tables, Task, cut
from raylite.data.aggregate import AggregateFn, Count, Reduction, Vectorized

_ROWS = "rows"
# With distinct keys, Arrow's hash table takes eight times its input, so it gets a share of a block.
_SHARE = 4


def aggregated(
    node: Node, keys: Sequence[str], aggs: Sequence[AggregateFn], count: int | None = None
) -> Node:
    """Plan one row for each key, in the order of the keys."""
    if not aggs:
        raise ValueError("aggregate needs at least one aggregate, such as Count().")
    for agg in aggs:
        require(
            "An aggregate", agg, (AggregateFn,), "one of raylite.data.aggregate's, like Sum(...)"
        )
    columns = [agg.get_target_column() for agg in aggs if not _counts_rows(agg)]
    is_known = all(type(agg).__module__ == AggregateFn.__module__ for agg in aggs)
    needs = _steps.only([*keys, *filter(None, columns)] if is_known and all(columns) else None)
    step = Step("Aggregate", partial(_reduce_blocks, keys, aggs), needs, is_light=True)
    name = f"Merge({', '.join(agg.name for agg in aggs)})"
    return Combine(name, (Map(node, step),), partial(_plan, keys, aggs, count), collects=True)


def _counts_rows(agg: AggregateFn) -> bool:
    return isinstance(agg, Count) and agg.get_target_column() is None


def _plan(
    keys: Sequence[str],
    aggs: Sequence[AggregateFn],
    count: int | None,
    execution: Execution,
    stream: Stream,
) -> Flow:
    load = partial(_merge_ranges, keys, aggs, execution.capacity.block_bytes // _SHARE)
    exchange = Exchange(execution, "Aggregate", [False] * len(keys), count) if keys else None

    def jobs() -> Iterator[Job | None]:
        if exchange is None:
            yield Job((yield from collect(stream)), load)
            return
        for partition in by_key(exchange, stream, _labels(keys)):
            yield partition and Job(partition.pieces[0], load)

    return Flow(jobs(), ("Merge",), is_coarse=True)


def _reduced(keys: pa.Table, reductions: dict[str, Reduction]) -> pa.Table:
    columns = {**dict(zip(keys.column_names, keys.columns, strict=True))}
    columns.update({name: each.values for name, each in reductions.items()})
    by = keys.column_names
    # Arrow makes lists only for groups. Without a key, its other kernels are several times faster.
    if not by and any(each.kernel == "list" for each in reductions.values()):
        by, columns["all"] = ["all"], pa.repeat(True, len(next(iter(columns.values()))))
    table = pa.table(columns)
    kernels = [(name, each.kernel, each.options) for name, each in reductions.items()]
    result = table.group_by(by, use_threads=False).aggregate(kernels)
    return result.rename_columns({f"{name}_{kernel}": name for name, kernel, _ in kernels})


def _groups(reduced: pa.Table) -> list[_keys.Indices]:
    ends = np.cumsum(pc.list_value_length(reduced[_ROWS]).to_numpy())
    return np.split(pc.list_flatten(reduced[_ROWS]).to_numpy(), ends)[:-1]


def _reduce_blocks(
    keys: Sequence[str], aggs: Sequence[AggregateFn], tables: Tables, task: Task
) -> Tables:
    for table in filter(len, (part for part, _ in cut(tables, task.block_bytes // _SHARE))):
        try:
            reduced = _reduce_block(keys, aggs, table)
            yield reduced.rename_columns({str(at): k for at, k in enumerate(_labels(keys))})
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            kinds = {
                agg.name: str(table[column].type)
                for agg in aggs
                if (column := agg.get_target_column()) in table.column_names
            }
            raise TypeError(
                f"One of these aggregates does not apply to its column's type: {kinds}. Name the "
                f"columns to aggregate, or cast them first. Arrow says: {error}"
            ) from None


def _reduce_block(keys: Sequence[str], aggs: Sequence[AggregateFn], table: pa.Table) -> pa.Table:
    reductions: dict[str, Reduction] = {}
    for at, agg in enumerate(aggs):
        if isinstance(agg, Vectorized):
            reductions.update({f"{at}:{n}": each for n, each in enumerate(agg._states(table))})
        elif keys:
            reductions[_ROWS] = Reduction(np.arange(len(table)), "list")
    key_table = _keys.key_table(table, keys)
    reduced = _reduced(key_table, reductions) if reductions else pa.table({"all": [True]})
    others = {at: agg for at, agg in enumerate(aggs) if not isinstance(agg, Vectorized)}
    if not others:
        return reduced
    groups: list[tuple[Any, pa.Table]] = [(None, table)]
    if keys:
        values = zip(*(reduced[name].to_pylist() for name in key_table.column_names), strict=True)
        rows = map(table.combine_chunks().take, _groups(reduced))
        groups = [(k if len(k) > 1 else k[0], each) for k, each in zip(values, rows, strict=True)]
        reduced = reduced.drop_columns(_ROWS)
    for at, agg in others.items():
        states = _columns.pickled([agg._state(key, rows) for key, rows in groups])
        reduced = reduced.append_column(f"{at}:0", states)
    return reduced


def _merge_ranges(
    keys: Sequence[str], aggs: Sequence[AggregateFn], range_bytes: int, tables: list[pa.Table]
) -> Tables:
    table, ascending = _tables.concat(tables), [False] * len(keys)
    count = min(_tables.bytes_of(table) // max(range_bytes, 1), 2 * _SHARE) if keys else 1
    if count < 2:
        return [_merge(keys, aggs, table)] if len(table) else []
    table = table.combine_chunks()
    key_table = _keys.key_table(table, _labels(keys))
    sample = key_table.take(np.random.default_rng(0).integers(len(table), size=100 * count))
    ranges = _keys.buckets(key_table, _keys.splitters(sample, count, ascending), ascending)
    return (_merge(keys, aggs, table.take(rows)) for rows in ranges if len(rows))


def _merge(keys: Sequence[str], aggs: Sequence[AggregateFn], table: pa.Table) -> pa.Table:
    reductions = {_ROWS: Reduction(np.arange(len(table)), "list")}
    if all(isinstance(agg, Vectorized) for agg in aggs):
        reductions.clear()
    for at, agg in enumerate(aggs):
        if isinstance(agg, Vectorized):
            merges = agg._merges(_states(table, at))
            reductions.update({f"{at}:{n}": each for n, each in enumerate(merges)})
    places = [str(at) for at in range(len(keys))]
    reduced = _reduced(_keys.key_table(table, _labels(keys)), reductions)
    columns = dict(zip(keys, reduced.select(places).columns, strict=True))
    for at, agg in enumerate(aggs):
        name, number = agg.name, 1
        while name in columns:
            name = f"{agg.name}_{(number := number + 1)}"
        if isinstance(agg, Vectorized):
            columns[name] = agg._finish(_states(reduced, at))
        else:
            states = _columns.to_list(table[f"{at}:0"])
            results = [agg._result([states[row] for row in rows]) for rows in _groups(reduced)]
            columns[name] = _columns.from_values(results) if keys else _columns.pickled(results)
    result = pa.table(columns)
    return result.take(_keys.order(reduced.select(places), [False] * len(keys))) if keys else result


def _states(table: pa.Table, at: int) -> list[pa.ChunkedArray]:
    indices = (table.schema.get_field_index(f"{at}:{n}") for n in itertools.count())
    return [table[index] for index in itertools.takewhile(lambda index: index >= 0, indices)]


def _labels(keys: Sequence[str]) -> list[str]:
    """Name the keys in a table of states, so that an error can show them."""
    return [f"{key} (a key)" for key in keys]
