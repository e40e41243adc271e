"""Joins two streams: an exchange of both by their keys, and then a hash join of each partition.

Arrow joins only the keys, to row numbers. So the other columns may have any type, and a partition
whose keys match many times over gives its rows in blocks. As in SQL, a null key matches nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylite.data import _keys, _tables
from raylite.data._exchange import Exchange, Partition, Side
from raylite.data._execution import Execution, Flow
from raylite.data._pieces import Piece, Stream, bundled, collect
from raylite.data._plan import schema_of
from raylite.data._task import Job, Tables

KINDS = (
    *("inner", "left_outer", "right_outer", "full_outer"),
    *("left_semi", "right_semi", "left_anti", "right_anti"),
)


@dataclass(frozen=True)
class Join:
    kind: str
    left_keys: Sequence[str]
    right_keys: Sequence[str]
    left_suffix: str
    right_suffix: str
    partition_count: int | None

    def plan(self, execution: Execution, left: Stream, right: Stream) -> Flow:
        exchange = Exchange(execution, "Join", [False] * len(self.left_keys), self.partition_count)
        return Flow(self._jobs(exchange, left, right), ("Join",), is_coarse=True)

    def _jobs(self, exchange: Exchange, left: Stream, right: Stream) -> Iterator[Job | None]:
        inputs = [(yield from collect(left)), (yield from collect(right))]
        sides = exchange.sides = self._sides(*map(schema_of, inputs))
        self._names(*sides)
        for partition in exchange.partitions(inputs):
            if partition is None:
                yield None
                continue
            for ours, theirs in self._pairs(partition, exchange.block_bytes):
                load = partial(self._joined, sides, len(ours), exchange.block_bytes)
                yield Job([*ours, *theirs], load)

    def _sides(self, left: pa.Schema, right: pa.Schema) -> list[Side]:
        """Give each pair of keys one type. A side with no rows may not know its columns."""
        schemas, keys = [left, right], [self.left_keys, self.right_keys]
        for at in (0, 1):
            if not len(schemas[at]):
                schemas[at] = pa.schema(dict.fromkeys(keys[at], pa.null()))
            _keys.check(schemas[at], keys[at])
        for names in zip(*keys, strict=True):
            kinds = [schema.field(name).type for schema, name in zip(schemas, names, strict=True)]
            kind = _tables.common_type(*kinds)
            if kind is None:
                raise TypeError(
                    f"The key {names[0]!r} is {kinds[0]} and the key {names[1]!r} is {kinds[1]}, "
                    "so they cannot be equal. Cast one of them before the join."
                )
            for at, name in enumerate(names):
                field = pa.field(name, pa.int8() if pa.types.is_null(kind) else kind)
                schemas[at] = schemas[at].set(schemas[at].get_field_index(name), field)
        return [Side(schema.remove_metadata(), k) for schema, k in zip(schemas, keys, strict=True)]

    def _pairs(self, partition: Partition, size: int) -> list[tuple[list[Piece], list[Piece]]]:
        """Cut a partition that has one key into pairs of blocks, which join to the same rows."""
        left, right = partition.pieces
        if partition.key is None:
            return [(left, right)]
        lefts, rights = bundled(left, size), bundled(right, size)
        if not (left and right and len(partition.key.drop_null())):
            return [*product(lefts, [[]]), *product([[]], rights)]
        if self.kind in ("left_semi", "left_anti"):
            rights = [[right[0].slice(0, 1)]]
        elif self.kind in ("right_semi", "right_anti"):
            lefts = [[left[0].slice(0, 1)]]
        return list(product(lefts, rights))

    def _names(self, left: Side, right: Side) -> list[dict[str, str]]:
        """Return each side's columns in the result, with their names there."""
        if self.kind.endswith(("semi", "anti")):
            return []
        has_right_keys = self.kind == "right_outer"
        ours = [n for n in left.schema.names if not (has_right_keys and n in left.keys)]
        theirs = [n for n in right.schema.names if has_right_keys or n not in right.keys]
        shared = [name for name in ours if name in theirs]
        names = [
            {name: name + suffix * (name in shared) for name in each}
            for each, suffix in ((ours, self.left_suffix), (theirs, self.right_suffix))
        ]
        if len({*names[0].values(), *names[1].values()}) < len(ours) + len(theirs):
            raise ValueError(
                f"Both sides of the join have the columns {shared}. Give a left_suffix or a "
                "right_suffix that makes their names distinct."
            )
        return names

    def _joined(
        self, sides: list[Side], left_count: int, block_bytes: int, tables: list[pa.Table]
    ) -> Tables:
        left = sides[0].table(tables[:left_count]).combine_chunks()
        right = sides[1].table(tables[left_count:]).combine_chunks()
        keys = [sides[0].key_table(left), sides[1].key_table(right)]
        if self.kind.endswith(("semi", "anti")):
            is_left = self.kind.startswith("left")
            counts = _matches(*(keys if is_left else keys[::-1]))[0]
            yield (left if is_left else right).filter((counts > 0) == self.kind.endswith("semi"))
            return
        counts, starts, rows = _matches(*keys)
        ends = np.cumsum(np.maximum(counts, self.kind in ("left_outer", "full_outer")))
        total = int(ends[-1]) if len(ends) else 0
        row_bytes = (
            sum(_tables.bytes_of(table) // max(len(table), 1) for table in (left, right)) + 64
        )
        step, is_matched = max(1, block_bytes // (4 * row_bytes)), np.zeros(len(right), bool)
        for start in range(0, total or 1, step):
            numbers = np.arange(start, min(start + step, total))
            ours = np.searchsorted(ends, numbers, "right")
            has_match = counts[ours] > 0
            places = (starts[ours] + counts[ours] + numbers - ends[ours])[has_match]
            theirs = np.zeros(len(ours), np.int64)
            theirs[has_match] = rows[places]
            is_matched[rows[places]] = True
            yield self._row(sides, left.take(ours), right.take(pa.array(theirs, mask=~has_match)))
        if self.kind in ("right_outer", "full_outer"):
            rest = right.filter(~is_matched)
            lacking = left.take(pa.nulls(len(rest), pa.int64()))
            for name, other in zip(self.left_keys, self.right_keys, strict=True):
                lacking = _tables.with_column(lacking, name, rest[other])
            yield self._row(sides, lacking, rest)

    def _row(self, sides: list[Side], left: pa.Table, right: pa.Table) -> pa.Table:
        pairs = zip((left, right), self._names(*sides), strict=True)
        return pa.table({new: table[old] for table, names in pairs for old, new in names.items()})


def _matches(ours: pa.Table, theirs: pa.Table) -> tuple[_keys.Indices, ...]:
    """Our row i matches their rows `rows[starts[i]:][:counts[i]]`. Returns counts, starts, rows."""
    groups = _keys.grouped(theirs, "list")
    lengths = pc.list_value_length(groups["rows"]).to_numpy().astype(np.intp)
    distinct = groups.select(ours.column_names).append_column("at", [np.arange(len(groups))])
    numbered = ours.append_column("row", [np.arange(len(ours))])
    found = numbered.join(distinct, ours.column_names, join_type="inner", use_threads=False)
    matched, group = found["row"].to_numpy(), found["at"].to_numpy()
    counts, starts = np.zeros((2, len(ours)), np.intp)
    counts[matched], starts[matched] = lengths[group], (np.cumsum(lengths) - lengths)[group]
    return counts, starts, pc.list_flatten(groups["rows"]).to_numpy().astype(np.intp)
