"""Datasets: sources, transforms and ways to consume them. Ray may give rows in any order."""

import importlib

import numpy as np
import pytest

from api.engine import ENGINE, ray

pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
data = importlib.import_module(f"{ENGINE}.data")
aggregate = importlib.import_module(f"{ENGINE}.data.aggregate")
block = importlib.import_module(f"{ENGINE}.data.block")
pytestmark = pytest.mark.usefixtures("cluster")


def values(dataset, name="id"):
    return sorted(row[name] for row in dataset.take_all())


def by(dataset, key):
    return {row.pop(key): list(row.values()) for row in map(dict, dataset.take_all())}


def sales():
    return data.from_arrow(pa.table({"shop": ["a", "b", None, "a"], "n": [1, None, 3, 4]}))


def test_sources_in_memory():
    frame, array = pd.DataFrame({"a": [1, 2]}, index=[7, 8]), np.ones((2, 3))
    table = pa.table({"a": [1, 2]})
    for rows in (
        data.from_pandas([frame[:1], frame[1:]]),
        data.from_pandas_refs([ray.put(frame)]),
        data.from_arrow(table),
        data.from_arrow_refs(ray.put(table)),
        data.from_blocks([table]),
        data.from_items([{"a": 1}, {"a": 2}]),
    ):
        assert (rows.count(), rows.columns(), values(rows, "a")) == (2, ["a"], [1, 2])
    for rows in data.from_numpy(array), data.from_numpy_refs([ray.put(array)]):
        assert np.array_equal(rows.take_batch()["data"], array)
    assert data.from_items(["x"]).take_all() == [{"item": "x"}]
    assert data.range_tensor(3, shape=(2, 2)).take_batch()["data"].shape == (3, 2, 2)
    assert data.range(12, override_num_blocks=4).materialize().num_blocks() == 4
    assert data.range(3).schema().types == [pa.int64()]


def test_functions_on_rows():
    rows = data.range(6).map(
        lambda row, k, m: {"id": row["id"] * k + m}, fn_args=[2], fn_kwargs={"m": 1}
    )
    rows = rows.filter(lambda row: row["id"] > 5).flat_map(lambda row: [row] * (row["id"] // 9 + 1))
    assert values(rows) == [7, 9, 9, 11, 11]


@pytest.mark.parametrize(
    ("name", "kind"), [("numpy", dict), ("pandas", pd.DataFrame), ("pyarrow", pa.Table)]
)
def test_batches_have_the_format_and_size_that_is_asked_for(name, kind):
    def describe(batch):
        yield {"size": [len(batch["id"])], "is_right": [isinstance(batch, kind)]}

    rows = data.range(10, override_num_blocks=1).map_batches(
        describe, batch_size=4, batch_format=name
    )
    assert sorted(tuple(row.values()) for row in rows.take_all()) == [
        (2, True),
        (4, True),
        (4, True),
    ]
    batches = data.range(10).iter_batches(batch_size=4, batch_format=name, drop_last=True)
    assert [(isinstance(each, kind), len(each["id"])) for each in batches] == [(True, 4)] * 2


def test_a_class_runs_on_actors_with_their_resources():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, batch):
            batch["id"] *= self.factor * len(ray.get_gpu_ids())
            return batch

    rows = data.range(4).map_batches(
        Scale,
        fn_constructor_args=[3],
        compute=data.ActorPoolStrategy(size=1),
        num_gpus=1,
        batch_size=2,
        zero_copy_batch=False,
    )
    assert values(rows) == [0, 3, 6, 9]


def test_columns_are_added_renamed_selected_and_dropped():
    rows = data.range(1).add_column("b", lambda frame: frame["id"] + 2)
    rows = rows.add_column("c", lambda batch: batch["b"] * 2, batch_format="numpy")
    rows = rows.rename_columns({"id": "a"}).select_columns(["c", "a", "b"]).drop_columns(["a"])
    assert [list(row.items()) for row in rows.take_all()] == [[("c", 4), ("b", 2)]]


def test_union_zip_limit_and_repartition():
    one = data.from_items([{"a": 1}, {"a": 2}], override_num_blocks=1)
    assert values(one.union(one).limit(9), "a") == [1, 1, 2, 2]
    assert one.zip(one).take_all() == [{"a": 1, "a_1": 1}, {"a": 2, "a_1": 2}]
    tables = ray.get(data.range(10).repartition(4).to_arrow_refs())
    assert sorted(map(len, tables)) == [2, 2, 3, 3]
    tables = ray.get(sales().union(sales()).repartition(2, keys=["shop"]).to_arrow_refs())
    assert sum(len(table["shop"].unique()) for table in tables if len(table)) == 3


def test_sorts_put_nulls_last_and_shuffles_keep_the_rows():
    assert [row["n"] for row in sales().sort("n", descending=True).take_all()] == [4, 3, 1, None]
    rows = data.range(100, override_num_blocks=4)
    shuffled = [row["id"] for row in rows.random_shuffle(seed=1).take_all()]
    assert shuffled != sorted(shuffled) == values(rows.randomize_block_order(seed=1))
    assert 20 < rows.random_sample(0.5, seed=1).count() < 80


def test_aggregates_skip_nulls():
    rows = sales()
    assert (rows.sum("n"), rows.min("n"), rows.max("n")) == (8, 1, 4)
    assert (rows.mean("n"), rows.std("n")) == pytest.approx((8 / 3, 1.5275252))
    assert rows.sum("n", ignore_nulls=False) is None
    assert set(rows.unique("shop")) == {"a", "b", None}
    assert rows.aggregate(aggregate.Count(), aggregate.Quantile("n", alias_name="median")) == {
        "count()": 4,
        "median": 3,
    }
    both = rows.groupby("shop").aggregate(aggregate.Sum("n"), aggregate.Count())
    assert by(both, "shop") == {"a": [5, 2], "b": [None, 1], None: [3, 1]}


def test_aggregates_of_a_users_own():
    class Longest(aggregate.AggregateFnV2):
        def __init__(self):
            super().__init__("longest", lambda: 0, on="id", ignore_nulls=True)

        def aggregate_block(self, rows):
            return block.BlockAccessor.for_block(rows).max("id", ignore_nulls=True)

        def combine(self, current, new):
            return max(current, new)

    product = aggregate.AggregateFn(
        init=lambda key: 1,
        accumulate_row=lambda state, row: state * (row["id"] + 1),
        merge=lambda a, b: a * b,
        name="product",
    )
    rows = data.range(5, override_num_blocks=3).map(lambda row: {**row, "odd": row["id"] % 2})
    assert by(rows.groupby("odd").aggregate(Longest(), product), "odd") == {0: [4, 15], 1: [3, 8]}


def test_map_groups_sees_each_group_whole():
    rows = data.range(30, override_num_blocks=5).map(lambda row: {**row, "k": row["id"] % 3})
    sizes = rows.groupby("k").map_groups(lambda g: g[:1][["k"]].assign(size=len(g)))
    assert by(sizes, "k") == {0: [10], 1: [10], 2: [10]}


def test_a_join_keeps_one_key_and_gives_suffixes():
    other = data.from_arrow(pa.table({"shop": ["b", "z"], "n": [7, 8]}))
    joined = sales().join(other, "full_outer", 2, on=("shop",), right_suffix="_r").take_all()
    assert sorted(map(repr, map(dict, joined))) == sorted(
        repr({"shop": shop, "n": n, "n_r": right})
        for shop, n, right in [
            *(("a", 1, None), ("a", 4, None), ("b", None, 7), (None, 3, None), ("z", None, 8))
        ]
    )


def test_splits():
    rows = data.range(10).materialize()

    def counts(parts):
        return [part.count() for part in parts]

    assert counts(rows.split(3, equal=True)) == [3, 3, 3]
    assert counts(rows.split_at_indices([2, 2, 15])) == [2, 0, 8, 0]
    assert counts(rows.split_proportionately([0.25, 0.25])) == [2, 3, 5]
    assert counts(rows.train_test_split(0.25)) == [7, 3]
    assert counts(rows.train_test_split(4, shuffle=True, seed=0)) == [6, 4]
    labelled = data.range(40).map(lambda row: {"rare": row["id"] < 8})
    assert values(labelled.train_test_split(0.25, stratify="rare")[1], "rare").count(True) == 2


def test_a_streaming_split_feeds_tasks_for_several_epochs():
    @ray.remote(num_cpus=0)
    def read(part):
        return [[row["id"] for row in part.iter_rows()] for _ in range(2)]

    parts = data.range(20).streaming_split(2, equal=True)
    for first, second in zip(*ray.get([read.remote(part) for part in parts]), strict=True):
        assert len(first) == len(second) and sorted(first + second) == list(range(20))


def test_blocks_and_frames_come_out(capsys):
    rows = data.from_arrow(pa.table({"a": [1, None]}))
    assert rows.to_pandas()["a"].dtype == pd.ArrowDtype(pa.int64())
    assert len(ray.get(rows.to_pandas_refs())[0]) == 2
    assert ray.get(rows.to_numpy_refs(column="a"))[0][0] == 1
    assert ray.get(next(rows.iter_internal_ref_bundles()).block_refs[0]).num_rows == 2
    rows.show(1)
    assert "{'a': 1}" in capsys.readouterr().out
    with pytest.raises(ValueError, match="more than the given limit of 1"):
        rows.take_all(1)


def test_a_local_shuffle_keeps_the_rows_and_the_batch_size():
    batches = data.range(100).iter_batches(batch_size=30, local_shuffle_buffer_size=50)
    ids = [batch["id"].tolist() for batch in batches]
    assert list(map(len, ids)) == [30, 30, 30, 10]
    flat = [number for batch in ids for number in batch]
    assert flat != sorted(flat) == list(range(100))


def test_torch_batches():
    torch = pytest.importorskip("torch")
    rows = data.range_tensor(4, shape=(2,))
    [batch] = rows.iter_torch_batches(batch_size=4, dtypes=torch.float32, device="cpu")
    assert (batch["data"].shape, batch["data"].dtype) == ((4, 2), torch.float32)
    assert list(rows.iter_torch_batches(collate_fn=lambda b: torch.tensor(b["data"].sum()))) == [12]


def test_a_source_and_a_sink_of_a_users_own():
    class Squares(data.Datasource):
        def estimate_inmemory_data_size(self):
            return None

        def get_read_tasks(self, parallelism, per_task_row_limit=None, data_context=None):
            unknown = block.BlockMetadata(None, None, exec_stats=None, input_files=None)
            return [
                data.ReadTask(lambda n=n: [pd.DataFrame({"n": [n * n]})], unknown) for n in range(4)
            ]

    class Total(data.Datasink):
        def on_write_start(self, schema=None):
            self.column = schema.names[0]

        def write(self, blocks, ctx):
            tables = [block.BlockAccessor.for_block(each).to_arrow() for each in blocks]
            return sum(sum(table["n"].to_pylist()) for table in tables)

        def on_write_complete(self, result):
            self.result = result.num_rows, sum(result.write_returns)

    sink = Total()
    data.read_datasource(Squares()).write_datasink(sink)
    assert (sink.column, sink.result) == ("n", (4, 14))


def test_a_functions_error_reaches_the_program():
    with pytest.raises(ray.exceptions.UserCodeException, match="ZeroDivisionError"):
        data.range(1).map(lambda row: 1 / 0).take_all()
