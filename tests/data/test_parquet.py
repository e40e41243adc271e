"""Parquet: schemas, partitions, tensors, and how little of a file is read."""

import pickle

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")

import pyarrow.parquet as pq

from raylite import data
from raylite.data._formats.parquet import ParquetDatasource
from raylite.data.datasource import Partitioning, PathPartitionFilter
from raylite.data.expressions import col
from support.data_files import (
    files_session,  # noqa: F401
    put,
    tree,
    values,
)

pytestmark = pytest.mark.usefixtures("files_session")


def save(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def source(path):
    hive = Partitioning("hive")
    return ParquetDatasource(path, columns=None, tensors={}, arrow_args={}, partitioning=hive)


def tables(source, **options):
    return [table for task in source.get_read_tasks(1, **options) for table in task()]


def test_files_are_unified_or_refused(tmp_path):
    save(tmp_path / "1.parquet", {"a": pa.array([1], "int32"), "n": [None]})
    save(tmp_path / "2.parquet", {"b": ["x"], "n": [True], "a": [0.5]})
    dataset = data.read_parquet(tmp_path)
    assert dataset.take_all() == [{"a": 1, "n": None, "b": None}, {"a": 0.5, "n": True, "b": "x"}]
    assert values(dataset.select_columns(["b"]), "b") == [None, "x"]
    save(tmp_path / "3.parquet", {"a": ["text"]})
    with pytest.raises(ValueError, match=r"3\.parquet.*'a'.*schema="):
        data.read_parquet(tmp_path)
    as_text = data.read_parquet(tmp_path, schema=pa.schema({"a": pa.string()}))
    assert as_text.take_all() == [{"a": "1"}, {"a": "0.5"}, {"a": "text"}]


def test_a_bad_file_is_named(tmp_path):
    save(tmp_path / "1.parquet", {"a": [1]})
    put(tmp_path / "2.parquet", "a,b\n" * 9)
    with pytest.raises(ValueError, match=r"2\.parquet"):
        data.read_parquet(tmp_path)


def test_a_file_without_rows_has_its_columns(tmp_path):
    dataset = data.read_parquet(save(tmp_path / "a.parquet", {"a": pa.array([], "int8")}))
    assert (dataset.take_all(), dataset.columns()) == ([], ["a"])


@pytest.mark.parametrize("key", ["k", "_k", "a b=c"])
def test_partition_values_survive(tmp_path, key):
    texts = ["007", "7", None, "", "a/b=c %41", "..", "é\n", "null"]
    data.from_arrow(pa.table({"n": range(8), key: texts})).write_parquet(
        tmp_path, partition_cols=[key]
    )
    assert values(data.read_parquet(tmp_path).sort("n"), key) == texts
    assert data.read_parquet(tmp_path, columns=[key]).count() == 8
    assert len(data.read_parquet(tmp_path, columns=[key]).take_all()) == 8


def test_partition_types_and_filters(tmp_path):
    rows = [{"n": n, "odd": bool(n % 2), "third": n // 3} for n in range(6)]
    data.from_items(rows).write_parquet(tmp_path, partition_cols=["odd", "third"])
    typed = Partitioning("hive", field_types={"odd": bool, "third": int})
    assert data.read_parquet(tmp_path, partitioning=typed).sort("n").take_all() == rows
    put(tmp_path / "odd=true/third=9/never-opened.parquet", "")
    even = PathPartitionFilter.of(lambda keys: keys["odd"] == "false")
    assert sorted(values(data.read_parquet(tmp_path, partition_filter=even), "n")) == [0, 2, 4]


def test_a_key_that_is_in_the_file_too(tmp_path):
    save(tmp_path / "k=1/a.parquet", {"k": [1], "v": [0]})
    save(tmp_path / "k=2/a.parquet", {"v": [0]})
    assert values(data.read_parquet(tmp_path), "k") == [1, 2]
    save(tmp_path / "k=3/a.parquet", {"k": [4]})
    with pytest.raises(ValueError, match=r"k=3.*\[4\].*partitioning=None"):
        data.read_parquet(tmp_path).take_all()


def test_only_the_needed_columns_and_row_groups_are_read(tmp_path):
    for key in "ab":
        save(tmp_path / f"k={key}/a.parquet", {"n": range(100), "x": [0] * 100}, row_group_size=10)
    predicate = (col("k") == "b") & (col("n") >= 95)
    read = pa.concat_tables(tables(source(tmp_path)._narrowed(["n", "k"], predicate)))
    assert read.to_pydict() == {"n": list(range(90, 100)), "k": ["b"] * 10}
    assert sum(map(len, tables(source(tmp_path)._narrowed([], None)))) == 200
    assert data.read_parquet(tmp_path).filter(expr=predicate).count() == 5


def test_statistics_hide_no_nan_and_no_absent_column(tmp_path):
    save(tmp_path / "1.parquet", {"x": [5.0, np.nan], "n": [1, 1]})
    save(tmp_path / "2.parquet", {"x": [5.0]})
    assert data.read_parquet(tmp_path).filter(expr=col("x") != 5).count() == 1
    assert data.read_parquet(tmp_path).filter(expr=col("n").is_null()).count() == 1


def test_a_row_group_of_repeated_values_streams(tmp_path):
    path = save(tmp_path / "a.parquet", {"text": ["x" * 10_000] * 2000})
    context = data.DataContext(target_max_block_size=1 << 20)
    sizes = [table.nbytes for table in tables(source(path), data_context=context)]
    assert max(sizes) < 1 << 20 < 20_000_000 < sum(sizes)


def test_row_groups_are_shared_out_and_a_task_carries_only_its_own(tmp_path):
    path = save(tmp_path / "a.parquet", {"n": range(800)}, row_group_size=100)
    few, many = source(path).get_read_tasks(4), source([path] * 200).get_read_tasks(800)
    assert [task.metadata.num_rows for task in few] == [200] * 4
    assert len(pickle.dumps(many[0])) < len(pickle.dumps(few[0])) + 100


def test_tensors_survive(tmp_path):
    rows = [{"even": np.full((2, 3), n, "f4"), "ragged": np.ones((n, 2), "u1")} for n in (1, 2)]
    data.from_items(rows, override_num_blocks=1).write_parquet(tmp_path)
    np.testing.assert_equal(data.read_parquet(tmp_path).take_all(), rows)


@pytest.mark.parametrize("shape", [b"[2, 1]", pickle.dumps((2, 1))])
def test_rays_tensors_are_tensors(tmp_path, shape):
    def field(name, kind, extension, stored):
        metadata = {"ARROW:extension:name": extension, "ARROW:extension:metadata": stored}
        return pa.field(name, kind, metadata=metadata)

    flat = pa.large_list(pa.int16())
    ragged = pa.struct({"data": flat, "shape": pa.list_(pa.int64())})
    fields = [
        field("even", flat, "ray.data.arrow_tensor_v2", shape),
        field("ragged", ragged, "ray.data.arrow_variable_shaped_tensor", "2"),
        field("object", pa.large_binary(), "raylite.object", ""),
    ]
    columns = [[[1, 2]], [{"data": [3, 4], "shape": [1, 2]}], [pickle.dumps(5)]]
    pq.write_table(pa.table(columns, schema=pa.schema(fields)), tmp_path / "a.parquet")
    (row,) = data.read_parquet(tmp_path).take_all()
    assert (row["even"].tolist(), row["ragged"].tolist()) == ([[1], [2]], [[3, 4]])
    assert row["object"] == pickle.dumps(5)


def test_tensors_in_bytes(tmp_path):
    path = save(tmp_path / "a.parquet", {"t": [np.arange(4, dtype="i2").tobytes()]})
    dataset = data.read_parquet(path, tensor_column_schema={"t": (np.int16, (2, 2))})
    assert values(dataset, "t")[0].tolist() == [[0, 1], [2, 3]]


def test_write_options(tmp_path):
    schema = pa.schema({"id": pa.int16()})
    data.range(25, override_num_blocks=1).write_parquet(
        tmp_path, max_rows_per_file=10, row_group_size=5, compression="zstd", schema=schema
    )
    files = [pq.read_metadata(tmp_path / name) for name in tree(tmp_path)]
    assert [(file.num_rows, file.num_row_groups) for file in files] == [(10, 2), (10, 2), (5, 1)]
    column = files[0].row_group(0).column(0)
    assert (column.compression, column.physical_type) == ("ZSTD", "INT32")
    assert values(data.read_parquet(tmp_path), "id") == list(range(25))


def test_unknown_options_are_refused(tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'compression'"):
        data.range(1).write_parquet(tmp_path, compresion="zstd")
    with pytest.raises(TypeError, match="Did you mean 'columns'"):
        data.read_parquet(tmp_path, colums=["id"])
