"""Values come out of a dataset as they went in, whichever way they travel."""

import asyncio
import datetime
import decimal

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")

import pandas as pd

import raylite as ray
from raylite import data
from raylite.data.aggregate import AbsMax, Std, Sum
from raylite.data.expressions import col
from raylite.exceptions import RayError
from support.data_files import files_session, values  # noqa: F401

pytestmark = pytest.mark.usefixtures("files_session")

UTC = datetime.timezone.utc
MOMENT = 1_700_000_000_123_456_789
COLUMNS = {
    "large integers": pa.array([2**62 + 1, None, -1]),
    "small integers": pa.array([1, None, 3], pa.int8()),
    "unsigned": pa.array([2**64 - 1, 0, 1], pa.uint64()),
    "floats": pa.array([0.1, None, float("inf")]),
    "flags": pa.array([True, None, False]),
    "text": pa.array(["a\0b", None, ""]),
    "views": pa.array(["a", None, "b" * 20], pa.string_view()),
    "bytes": pa.array([b"\0\xff\0", None, b""]),
    "decimals": pa.array([decimal.Decimal("1.10"), None, decimal.Decimal("-3.00")]),
    "nanoseconds": pa.array([MOMENT, None, 0], pa.timestamp("ns", "Europe/Paris")),
    "dates": pa.array([datetime.date(2020, 2, 29), None, datetime.date(1, 1, 1)]),
    "durations": pa.array([1, None, 1001], pa.duration("ns")),
    "lists": pa.array([[1, 2], None, [3, 4]]),
    "lists with nulls": pa.array([[2**62 + 1, None], [], [3]]),
    "structs": pa.array([{"a": 2**62 + 1}, None, {"a": None}]),
    "maps": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int64())),
    "maps of text": pa.array([[("a", "b")], None, []], pa.map_(pa.string(), pa.string())),
    "uuids": pa.array([b"a" * 16, None, b"b" * 16], pa.uuid()),
    "small gaps": pa.array([[1, None], [2], None]),
    "inner times": pa.array([{"t": MOMENT}, None, {"t": 0}], pa.struct({"t": pa.timestamp("ns")})),
    "inner zones": pa.array([[0], None, []], pa.list_(pa.timestamp("us", "Asia/Tokyo"))),
    "inner dates": pa.array([[datetime.date(2020, 1, 1)], None, []]),
    "categories": pa.array(["x", None, "x"]).dictionary_encode(),
    "nulls": pa.nulls(3),
}
ROUTES = {
    "rows": lambda rows: rows.map(lambda row: row),
    "numpy": lambda rows: rows.map_batches(lambda batch: batch),
    "pandas": lambda rows: rows.map_batches(lambda batch: batch, batch_format="pandas"),
    "filter": lambda rows: rows.filter(lambda row: True),
    "shuffle": lambda rows: rows.random_shuffle().sort("n"),
    "groups": lambda rows: rows.groupby("n").map_groups(lambda group: group, batch_format="numpy"),
    "join": lambda rows: rows.join(data.range(3), "left_outer", on=["n"], right_on=["id"]),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", COLUMNS)
def test_an_arrow_column_keeps_its_values(name, route):
    rows = data.from_arrow(pa.table({"n": range(3), "x": COLUMNS[name]}))
    assert values(ROUTES[route](rows), "x") == COLUMNS[name].to_pylist()


class Point:
    def __init__(self, x):
        self.x = x

    def __repr__(self):
        return f"Point({self.x})"


ITEMS = {
    "tensors": [np.full((2, 3), n, "f4") for n in range(3)],
    "ragged": [np.ones((1, 2), "u1"), np.ones((3, 1), "u1"), np.ones((0, 5), "u1")],
    "tensors and None": [np.array([True, False]), None, np.array([False, True])],
    "objects": [Point(1), None, Point(3)],
    "mixed": [1, "one", b"one"],
    "a time and a number": [datetime.datetime(2020, 1, 1), 5, None],
    "a date and a time": [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12), None],
    "zones and none": [
        datetime.datetime(2020, 1, 1),
        datetime.datetime(1970, 1, 1, tzinfo=UTC),
        None,
    ],
    "a time of day with a zone": [datetime.time(1, tzinfo=UTC), None, None],
    "text and bytes": ["a", b"a", None],
    "a decimal and a float": [decimal.Decimal("0.1"), 0.1, None],
    "an inner flag and a float": [{"a": [True]}, {"a": [1.5]}, None],
    "huge": [10**30, 1, -1],
    "complex": [1j, 2j, None],
    "sets": [{1}, {2, 3}, set()],
    "dicts of arrays": [{"a": np.ones((2, 2))}] * 3,
    "dicts by number": [{1: "a"}, {2: "b"}, {}],
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ITEMS)
def test_a_python_value_stays_what_it_was(name, route):
    rows = data.from_items([{"n": n, "x": x} for n, x in enumerate(ITEMS[name])])
    for came, went in zip(values(ROUTES[route](rows), "x"), ITEMS[name], strict=True):
        assert (type(came), str(came)) == (type(went), str(went))
        assert getattr(came, "dtype", None) == getattr(went, "dtype", None)


def test_a_dataframe_comes_back_with_its_dtypes():
    frame = pd.DataFrame(
        {
            "n": [2, 1],
            "nullable": pd.array([1, None], "Int32"),
            "text": ["a", None],
            "kind": pd.Categorical(["lo", "hi"], ["lo", "hi"], ordered=True),
            "when": pd.to_datetime([MOMENT, 0], utc=True),
            "period": pd.period_range("2020-01", periods=2, freq="M"),
        }
    )
    pd.testing.assert_frame_equal(data.from_pandas(frame).to_pandas(), frame)
    by_n = data.from_pandas(frame).sort("n").to_pandas()
    pd.testing.assert_frame_equal(by_n, frame.sort_values("n", ignore_index=True))
    with pytest.raises(TypeError, match="'kind' has ordered categories"):
        data.from_pandas(frame).sort("kind").take_all()


def test_a_dataframes_lists_nans_and_bins_are_what_they_were():
    frame = pd.DataFrame({"list": [[1], [2]], "float": [0.5, np.nan], 7: pd.array([1, 3], "Int64")})
    frame["bin"] = pd.cut(frame[7], [0, 2, 4])
    rows = data.from_pandas(frame)
    pd.testing.assert_frame_equal(
        rows.to_pandas(), frame.rename(columns=str).astype({"bin": object})
    )
    assert rows.to_pandas()["list"][0] + [9] == [1, 9]
    assert rows.filter(lambda row: row["float"] > 0).count() == 1
    assert rows.with_column("7", col("7") / 2).to_pandas()["7"].tolist() == [0.5, 1.5]


def test_a_row_function_never_drops_a_times_nanoseconds():
    fine, coarse = (pa.table({"t": pa.array([n], pa.time64("ns"))}) for n in (1001, 1000))
    assert values(data.from_arrow(coarse).map(dict), "t") == [datetime.time(microsecond=1)]
    with pytest.raises(ValueError, match="nanoseconds of the column 't'"):
        data.from_arrow(fine).map(dict).take_all()


def test_a_first_value_of_none_says_nothing_of_a_columns_type():
    rows = data.from_items(["", "1", "2"], override_num_blocks=1)
    assert rows.map(lambda row: {"item": int(row["item"]) if row["item"] else None}).sum() == 3


def test_rows_without_columns_still_count():
    empty = data.range(4).drop_columns("id")
    for rows in (
        empty,
        empty.random_shuffle(),
        empty.repartition(3),
        data.range(4).map(lambda _: {}),
    ):
        assert (rows.count(), rows.take_all(), rows.columns()) == (4, [{}] * 4, [])
    some = data.range(2, override_num_blocks=1).map(lambda row: row if row["id"] else {})
    assert some.take_all() == [{"id": None}, {"id": 1}]


def test_a_large_dictionary_is_not_counted_for_each_bucket():
    names = pa.array([f"name {n:030}" for n in range(20_000)]).dictionary_encode()
    rows = data.from_arrow(pa.table({"name": names, "n": np.arange(20_000)[::-1]}))
    rows.context.target_max_block_size = 200_000
    ordered = rows.sort("n").materialize()
    assert values(ordered, "name") == names.to_pylist()[::-1] and ordered.num_blocks() < 20


def test_a_stratified_split_has_the_rows_asked_for():
    rows = data.range(100).map(lambda row: {"label": row["id"] % 25})
    train, test = rows.train_test_split(20, stratify="label")
    assert (train.count(), test.count(), len(test.unique("label"))) == (80, 20, 20)


def test_a_union_can_grow_in_a_loop():
    rows = one = data.from_items([1])
    for _ in range(1000):
        rows = rows.union(one)
    assert len(rows.take_all()) == 1001


def test_blocks_whose_columns_differ_are_unified():
    rows = data.from_arrow([pa.table({"a": [1]}), pa.table({"b": ["x"], "a": [0.5]})])
    assert rows.sort("a").take_all() == [{"a": 0.5, "b": "x"}, {"a": 1.0, "b": None}]
    assert rows.columns() == ["a", "b"]
    assert rows.to_pandas()["b"].isna().tolist() == [True, False]
    shapes = data.from_numpy([np.ones((1, 2), "f4"), np.ones((1, 3), "f8")]).take_batch()["data"]
    assert [each.shape for each in shapes] == [(2,), (3,)]


def test_a_function_may_fill_one_array_again_and_again():
    shared = np.zeros(2)

    def refill(batch):
        shared[:] = batch["id"]
        return {"x": shared}

    rows = data.range(6, override_num_blocks=1)
    assert values(rows.map_batches(refill, batch_size=2), "x") == list(range(6))
    assert [x[0] for x in values(rows.map(refill), "x")] == list(range(6))


def test_a_function_may_change_a_converted_column_in_place():
    def change(batch):
        batch["text"][0], batch["gaps"][1] = "new", 7
        return batch

    rows = data.from_items([{"text": "a", "gaps": 1}, {"text": "b", "gaps": None}])
    changed = rows.map_batches(change, batch_size=2).take_all()
    assert changed == [{"text": "new", "gaps": 1}, {"text": "b", "gaps": 7}]


def test_sums_do_not_wrap_round_and_deviations_keep_their_digits():
    large = data.from_items([{"k": n % 2, "x": 2**62} for n in range(9)], override_num_blocks=5)
    assert large.sum("x") == 9 * 2**62
    assert values(large.groupby("k").sum("x"), "sum(x)") == [5 * 2**62, 4 * 2**62]
    wide = pa.table({"x": pa.array([decimal.Decimal(9 * 10**37)] * 3, pa.decimal128(38))})
    assert data.from_arrow(wide).sum("x") == 27 * 10**37
    assert data.from_numpy([np.array([-5]), np.array([1], "u1")]).sum("data") == -4
    close = data.from_items([1e9 + n for n in range(4)], override_num_blocks=3)
    assert close.std("item") == pytest.approx(np.std(range(4), ddof=1), rel=1e-9)
    assert data.from_numpy(np.array([-128, 5], "i1")).aggregate(AbsMax("data")) == {
        "abs_max(data)": 128
    }


def test_a_nan_is_a_null_to_aggregates_and_a_key_of_its_own():
    rows = data.from_arrow(pa.table({"x": [1.0, float("nan"), None, -0.0, 0.0, -float("nan")]}))
    assert rows.aggregate(Sum("x"), Std("x", ddof=0))["sum(x)"] == 1
    assert values(rows.groupby("x").count(), "count()") == [2, 1, 2, 1]


def test_async_calls_overlap_and_keep_their_order():
    class Pairs:
        def __init__(self):
            self.second_has_begun = asyncio.Event()

        async def __call__(self, row):
            if row["id"] == 1:
                self.second_has_begun.set()
            await self.second_has_begun.wait()
            yield row
            yield row

    rows = data.range(3, override_num_blocks=1).flat_map(Pairs)
    assert values(rows, "id") == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda d: d.sort("idd").take(), ValueError, r"no column 'idd'. The columns are \['id'\]"),
        (lambda d: d.sum("idd"), ValueError, "no column 'idd'"),
        (lambda d: d.select_columns("idd").count(), KeyError, "no column 'idd'"),
        (lambda d: d.map(lambda r: {"x": "a"}).mean("x"), TypeError, r"mean\(x\)': 'string"),
        (lambda d: d.map(lambda r: {"x": [1]}).sort("x").take(), TypeError, "cannot be a key"),
        (lambda d: d.map(lambda r: None).take(), ValueError, "each row as a dict, not None"),
        (lambda d: d.flat_map(lambda r: r).take(), ValueError, "must return a list of rows"),
        (lambda d: d.map_batches(lambda b: b["id"]).take(), ValueError, "Wrap an array"),
        (lambda d: d.map_batches(lambda b: {"x": 1}).take(), ValueError, "list or an array"),
        (lambda d: d.map_batches(lambda b: {"x": [], **b}).take(), ValueError, "equally long"),
        (lambda d: d.map_batches(dict, batch_size=0), ValueError, "batch_size must be 1 or more"),
        (lambda d: d.map_batches(dict, batch_format="arrow"), ValueError, "'pyarrow', not 'arrow'"),
        (lambda d: d.map_batches(len, batchsize=1), ValueError, "Did you mean 'batch_size'"),
        (lambda d: d.map_batches(lambda b: b["id"].fill(0)).take(), RayError, "zero_copy_batch"),
        (lambda d: d.map(len, num_cpu=1), ValueError, "Did you mean 'num_cpus'"),
        (lambda d: d.map(len, concurrency=(1, 2)), ValueError, "for a class"),
        (lambda d: d.join(d, "outer"), ValueError, "'left_outer'.*not 'outer'"),
        (lambda d: d.join(d.map(lambda r: {"id": "0"})).take(), TypeError, "cannot be equal"),
        (lambda d: d.zip(d.limit(1)).take_all(), ValueError, r"These have \[3, 1\]"),
        (lambda d: d.rename_columns(["a", "b"]).take(), ValueError, "a distinct name each"),
        (lambda d: d.write_bigquery("p", "d"), AttributeError, "no connectors.*Datasink"),
        (lambda d: data.read_mongo, AttributeError, "no connectors.*Datasource"),
    ],
)
def test_a_mistake_is_named(act, error, message):
    with pytest.raises(error, match=message):
        act(data.range(3))


def test_a_failing_function_is_named_with_its_own_line():
    def parse(row):
        return {"n": int("twelve")}

    with pytest.raises(ray.exceptions.UserCodeException) as caught:
        data.range(3).filter(bool).map(parse).take_all()
    assert 'return {"n": int("twelve")}' in str(caught.value)
    assert "Map(parse) raised ValueError: invalid literal" in str(caught.value)
