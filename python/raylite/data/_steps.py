"""The steps that run no function of the user's: columns, expressions, limits and random numbers."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raylite._base.validators import show
from raylite.data import _tables
from raylite.data._task import Columns, Step, Tables, Task
from raylite.data.expressions import Expr

SHUFFLE_KEY = "__raylite_shuffle_key__"


def plus(names: Iterable[str] | None) -> Callable[[Columns], Columns]:
    """Return the `needs` of an operator that reads these columns and passes the others on."""
    return partial(_plus, None if names is None else frozenset(names), frozenset())


def only(names: Iterable[str] | None) -> Callable[[Columns], Columns]:
    return partial(_only, None if names is None else frozenset(names))


def _plus(read: Columns, made: frozenset[str], wanted: Columns) -> Columns:
    return None if wanted is None or read is None else wanted - made | read


def _only(names: Columns, _: Columns) -> Columns:
    return names


def each(name: str, change: Callable[[pa.Table], pa.Table], **traits: Any) -> Step:
    return Step(name, partial(_each, change), **{"is_light": True, **traits})


def _each(change: Callable[[pa.Table], pa.Table], tables: Tables, _: Task) -> Tables:
    return (change(table) for table in tables if table.num_columns or len(table))


def select(names: list[str]) -> Step:
    change = partial(_select, names)
    return each(f"Select({names})", change, needs=only(names), keeps_rows=True, keeps_values=True)


def _select(names: list[str], table: pa.Table) -> pa.Table:
    _tables.require_columns(table.schema, names)
    return table.select(names)


def drop(names: list[str], label: str | None = None) -> Step:
    change = partial(_drop, names)
    return each(
        label or f"Drop({names})", change, needs=plus(names), keeps_rows=True, is_inner=bool(label)
    )


def _drop(names: list[str], table: pa.Table) -> pa.Table:
    _tables.require_columns(table.schema, names)
    rest = table.drop_columns(names)
    return rest if rest.num_columns else _tables.without_columns(len(table))


def rename(names: list[str] | dict[str, str]) -> Step:
    return each(f"Rename({names})", partial(_rename, names), keeps_rows=True)


def _rename(names: list[str] | dict[str, str], table: pa.Table) -> pa.Table:
    old = table.column_names
    if isinstance(names, dict):
        _tables.require_columns(table.schema, names)
        names = [names.get(name, name) for name in old]
    if not len(old) == len(names) == len(set(names)):
        raise ValueError(f"The columns {old} need a distinct name each, and would be {names}.")
    return table.rename_columns(names)


def with_columns(exprs: Mapping[str, Expr]) -> Step:
    read = [expr._columns() for expr in exprs.values()]
    all_read = None if None in read else frozenset().union(*filter(None, read))
    needs = partial(_plus, all_read, frozenset(exprs))
    change = partial(_with_columns, exprs)
    return each(f"WithColumns({list(exprs)})", change, needs=needs, keeps_rows=True)


def _with_columns(exprs: Mapping[str, Expr], table: pa.Table) -> pa.Table:
    for name, values in [(name, expr._evaluate(table)) for name, expr in exprs.items()]:
        table = _tables.with_column(table, name, values)
    return table


def where(expr: Expr) -> Step:
    change, needs = partial(_where, expr), plus(expr._columns())
    return each(f"Filter({show(expr)})", change, needs=needs, keeps_values=True, predicate=expr)


def _where(expr: Expr, table: pa.Table) -> pa.Table:
    mask = expr._evaluate(table)
    if mask.type not in (pa.bool_(), pa.null()):
        raise TypeError(f"A filter must be true or false for each row, and {expr} is {mask.type}.")
    return table.filter(mask.cast(pa.bool_()))


def limit(rows: int) -> Step:
    return Step("Limit", partial(_limit, rows))


def _limit(rows: int, tables: Tables, _: Task) -> Iterator[pa.Table]:
    for table in tables:
        yield table if len(table) <= rows else table.slice(0, rows)
        if (rows := rows - len(table)) <= 0:
            return


def count() -> Step:
    return Step("Count", _count, only([]), is_light=True)


def _count(tables: Tables, _: Task) -> Tables:
    return [pa.table({"rows": [sum(map(len, tables))]})]


def sample(fraction: float, seed: int | None) -> Step:
    run = partial(_with_draws, partial(_sample, fraction), seed, secrets.randbits(64))
    return Step(f"RandomSample({fraction})", run, plus([]), counts_rows=True)


def _sample(fraction: float, table: pa.Table, draws: Any) -> pa.Table:
    return table.filter((draws >> np.uint64(11)) < np.uint64(fraction * 2**53))


def shuffle_key(seed: int | None) -> Step:
    run = partial(_with_draws, _add_shuffle_key, seed, secrets.randbits(64))
    needs = partial(_plus, frozenset(), frozenset([SHUFFLE_KEY]))
    return Step("ShuffleKey", run, needs, counts_rows=True, is_inner=True)


def _add_shuffle_key(table: pa.Table, draws: Any) -> pa.Table:
    return table.append_column(SHUFFLE_KEY, pa.array(draws))


def _with_draws(
    change: Callable[[pa.Table, Any], pa.Table],
    seed: int | None,
    salt: int,
    tables: Tables,
    task: Task,
) -> Iterator[pa.Table]:
    """Row n gets the nth number of the seed's stream, however the rows are cut into blocks."""
    # A sample and a shuffle with one seed get different streams, or the sample would come first.
    stream = [task.seed, salt] if seed is None else [seed, change is _add_shuffle_key]
    bits = np.random.PCG64(stream)
    bits.advance(task.rows_before)
    for table in tables:
        if table.num_columns or len(table):
            yield change(table, bits.random_raw(len(table)))
