"""Seeded random pipelines agree with DuckDB, on data with nulls, empty blocks and skewed keys.

Blocks are tiny and an exchange has few buckets, so that a small table takes every path. In SQL, `n`
is a row's place in the order. `RAYLITE_DATA_SEEDS=0:5000` runs more seeds.
"""

import math
import os
import random

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")
duckdb = pytest.importorskip("duckdb")

from raylite import data
from raylite.data import _exchange
from raylite.data.aggregate import Count, CountDistinct, Max, Mean, Min, Quantile, Std, Sum
from raylite.data.expressions import col
from support.data_files import files_session  # noqa: F401

pytestmark = pytest.mark.usefixtures("files_session")

SEEDS = range(*map(int, os.environ.get("RAYLITE_DATA_SEEDS", "0:60").split(":")))
KEYS = ["k", "s", "f"]


def random_table(rng, rows):
    numbers = np.random.default_rng(rng.getrandbits(32))

    def keys():
        spread = rng.choice([1, 3, 50, 10_000])
        is_skewed = rng.random() < 0.5
        return (
            numbers.zipf(1.3, rows) % spread if is_skewed else numbers.integers(spread, size=rows)
        )

    def column(values):
        return pa.array(values, mask=numbers.random(rows) < rng.choice([0, 0, 0.05, 0.7]))

    return pa.table(
        {
            "k": column(keys() - 1),
            "s": column(keys().astype(str)),
            "f": column((keys() - 1) / 4 * numbers.choice([1, -1], rows)),
            "v": column(numbers.integers(-1000, 1000, rows)),
        }
    )


class Both:
    """A dataset, and the table that DuckDB says it should be."""

    def __init__(self, rng, rows):
        self.rng, self.story = rng, []
        self.sql = duckdb.connect(config={"threads": 1})
        self.table = random_table(rng, rows)
        ends = sorted(rng.choices([0, rows, *range(rows)], k=rng.randrange(12)))
        parts = [self.table[a:b] for a, b in zip([0, *ends], [*ends, rows], strict=True)]
        self.dataset = data.from_arrow(parts)

    def expect(self, dataset, query, **others):
        self.story.append(query)
        for name, table in {"t": self.table, **others}.items():
            self.sql.register(name, table.append_column("n", [np.arange(len(table))]))
        self.dataset, self.table = dataset, pa.table(self.sql.sql(query).arrow())

    def keys(self):
        return self.rng.sample(KEYS, self.rng.choice([1, 1, 2, 3]))

    def filter(self):
        bound = self.rng.choice([-900, 0, 900, 2000])
        if self.rng.random() < 0.5:
            kept = self.dataset.filter(expr=col("v") > bound)
        else:
            kept = self.dataset.filter(lambda row: row["v"] is not None and row["v"] > bound)
        self.expect(kept, f"select k, s, f, v from t where v > {bound} order by n")

    def add_one(self):
        size = self.rng.choice([None, 7, 500])
        changed = self.rng.choice(
            [
                self.dataset.with_column("v", col("v") + 1),
                self.dataset.map(
                    lambda row: {**row, "v": None if row["v"] is None else row["v"] + 1}
                ),
                self.dataset.map_batches(
                    lambda frame: frame.assign(v=frame["v"].astype("Int64") + 1),
                    batch_format="pandas",
                    batch_size=size,
                ),
            ]
        )
        self.expect(changed, "select k, s, f, v + 1 v from t order by n")

    def through_numpy(self):
        class Same:
            def __call__(self, batch):
                return batch

        fn = self.rng.choice([Same, Same(), Same()])
        self.dataset = self.dataset.map_batches(fn, batch_size=self.rng.choice([None, 33]))

    def double(self):
        doubled = self.dataset.flat_map(lambda row: [row, row])
        self.expect(doubled, "select k, s, f, v from t, range(2) order by n")

    def limit(self):
        rows = self.rng.choice([1, 100, 1000, 10**6])
        self.expect(self.dataset.limit(rows), f"select k, s, f, v from t order by n limit {rows}")

    def sort(self):
        keys = self.keys()
        ways = [self.rng.random() < 0.5 for _ in keys]
        order = ", ".join(f"{k} {'desc' * w} nulls last" for k, w in zip(keys, ways, strict=True))
        self.expect(self.dataset.sort(keys, ways), f"select k, s, f, v from t order by {order}, n")

    def repartition(self):
        sizes = [{"num_blocks": 1}, {"num_blocks": 13}, {"target_num_rows_per_block": 97}]
        self.dataset = self.dataset.repartition(**self.rng.choice(sizes))

    def materialize(self):
        first, *rest = self.dataset.split(self.rng.randint(1, 4))
        self.dataset = first.union(*rest)

    def zip(self):
        if len(self.table):
            right = self.dataset.repartition(3).select_columns(["f", "v"])
            self.dataset = self.dataset.drop_columns(["f", "v"]).zip(right)

    def union(self):
        other = Both(self.rng, self.rng.choice([0, 300]))
        both = "select *, 0 side from t union all select *, 1 from u"
        query = f"select k, s, f, v from ({both}) order by side, n"
        self.expect(self.dataset.union(other.dataset), query, u=other.table)

    def first_of_groups(self):
        keys = self.keys()
        firsts = self.dataset.groupby(keys).map_groups(
            lambda rows: rows[:2], batch_format="pyarrow"
        )
        by = ", ".join(keys)
        place = f"row_number() over (partition by {by} order by n)"
        self.expect(firsts, f"select k, s, f, v from t qualify {place} <= 2 order by {by}, n")

    def aggregate(self):
        keys = self.keys()
        aggs = {
            "count(*)": Count(),
            "count(v)": Count("v", ignore_nulls=True),
            "sum(v)::bigint": Sum("v"),
            "min(s)": Min("s"),
            "max(f)": Max("f"),
            "avg(v)": Mean("v"),
            "stddev_pop(f)": Std("f", ddof=0),
            "quantile_cont(v, 0.25)": Quantile("v", 0.25),
            "count(distinct s)": CountDistinct("s"),
            "if(count(v) = count(*), sum(v)::bigint, null)": Sum("v", ignore_nulls=False),
        }
        chosen = self.rng.sample(list(aggs), self.rng.randint(1, 4))
        result = self.dataset.groupby(keys).aggregate(*(aggs[name] for name in chosen))
        by = ", ".join(keys)
        self.expect(result, f"select {by}, {', '.join(chosen)} from t group by {by} order by {by}")

    def join(self):
        if not len(self.table):
            return
        keys, other = self.keys(), Both(self.rng, self.rng.choice([0, 1, 40]))
        kind = self.rng.choice(data._join.KINDS)
        joined = self.dataset.join(other.dataset, kind, 4, on=keys, right_suffix="_r")
        side, _, variant = kind.partition("_")
        rest = [name for name in [*KEYS, "v"] if name not in keys]
        if variant in ("semi", "anti"):
            first, second = "tu" if side == "left" else "ut"
            query = (
                f"select k, s, f, v from {first} {variant} join {second} using ({','.join(keys)})"
            )
        else:
            columns = [*keys, *(f"t.{n} {n}" for n in rest), *(f"u.{n} {n}_r" for n in rest)]
            query = f"select {','.join(columns)} from t {side} join u using ({','.join(keys)})"
        names = self.sql.sql(
            "with t as (select 1 k, 1 s, 1 f, 1 v), u as (from t) " + query
        ).columns
        ordered = joined.select_columns(names).sort(names)
        self.expect(ordered, f"{query} order by all", u=other.table)


def is_same(ours, theirs):
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, abs_tol=1e-9)
    return ours == theirs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_agrees_with_duckdb(seed, monkeypatch):
    rng = random.Random(seed)
    context = data.DataContext.get_current()
    monkeypatch.setattr(context, "target_max_block_size", rng.choice([4000, 20_000, 1 << 20]))
    monkeypatch.setattr(_exchange, "_FAN_OUT", rng.choice([4, 64]))
    both = Both(rng, rng.choice([0, 1, 200, 2000, 2000]))
    middle = [
        *(both.filter, both.add_one, both.through_numpy, both.double, both.limit, both.sort),
        *(both.repartition, both.materialize, both.zip, both.union, both.first_of_groups),
    ]
    last = rng.choice([both.aggregate, both.join, both.sort, both.limit])
    for step in [*rng.choices(middle, k=rng.randrange(5)), last]:
        both.story.append(step.__name__)
        step()
    both.sql.close()

    ours = [list(row.values()) for row in both.dataset.take_all()]
    theirs = list(zip(*(column.to_pylist() for column in both.table.columns), strict=True))
    assert len(ours) == len(theirs) == both.dataset.count(), both.story
    for mine, expected in zip(ours, theirs, strict=True):
        assert len(mine) == len(expected) and all(map(is_same, mine, expected)), both.story
