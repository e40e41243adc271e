"""Reading and writing files and databases with ray.data."""

import gzip
import importlib
import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from api.engine import ENGINE

pa = pytest.importorskip("pyarrow")
pytest.importorskip("pandas")
data = importlib.import_module(f"{ENGINE}.data")
datasource = importlib.import_module(f"{ENGINE}.data.datasource")
pytestmark = pytest.mark.usefixtures("cluster")

ROWS = [{"n": n, "half": n + 0.5, "name": f"é, {n}"} for n in range(6)]


def ordered(dataset, key="n"):
    return sorted(dataset.take_all(), key=lambda row: row[key])


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_round_trip(tmp_path, kind):
    getattr(data.from_items(ROWS, override_num_blocks=2), f"write_{kind}")(str(tmp_path))
    names = os.listdir(tmp_path)
    assert [name.rpartition(".")[2] for name in names] == [kind] * 2
    rows = ordered(getattr(data, f"read_{kind}")(str(tmp_path), include_paths=True))
    assert {row.pop("path") for row in rows} == {str(tmp_path / name) for name in names}
    assert rows == ROWS


def test_partition_values_are_strings_unless_typed(tmp_path):
    data.from_items(ROWS).write_parquet(str(tmp_path), partition_cols=["n", "name"])
    assert sorted(os.listdir(tmp_path)) == [f"n={n}" for n in range(6)]
    assert data.read_parquet(f"{tmp_path}/n=1").take_all() == [{**ROWS[1], "n": "1"}]
    typed = datasource.Partitioning("hive", field_types={"n": int})
    low = datasource.PathPartitionFilter.of(lambda keys: keys["n"] < "2")
    dataset = data.read_parquet(str(tmp_path), partitioning=typed, partition_filter=low)
    assert ordered(dataset) == ROWS[:2]


def test_modes(tmp_path):
    path = str(tmp_path / "out")
    data.range(0).write_parquet(path)
    assert not os.path.exists(path)
    for mode, count in [("error", 2), ("append", 4), ("ignore", 4), ("overwrite", 2)]:
        data.range(2).write_parquet(path, mode=data.SaveMode(mode))
        assert data.read_parquet(path).count() == count
    with pytest.raises(ValueError, match="already exists"):
        data.range(2).write_parquet(path, mode=data.SaveMode.ERROR)


def test_min_rows_per_file(tmp_path):
    data.range(100, override_num_blocks=10).write_csv(str(tmp_path), min_rows_per_file=50)
    assert [len(path.read_text().split()) for path in tmp_path.iterdir()] == [51, 51]


def test_text_and_bytes(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n\nb\n"))
    (tmp_path / "_SUCCESS").write_text("skipped")
    assert ordered(data.read_text(str(tmp_path)), "text") == [{"text": "a"}, {"text": "b"}]
    assert data.read_binary_files(str(tmp_path)).take_all() == [{"bytes": b"a\n\nb\n"}]
    with pytest.raises(FileNotFoundError):
        data.read_text(str(tmp_path / "absent"))


def test_arrays_and_images(tmp_path):
    pytest.importorskip("PIL")
    pixels = np.arange(18, dtype="uint8").reshape(1, 2, 3, 3)
    data.from_numpy(pixels).write_numpy(str(tmp_path), column="data")
    data.read_numpy(str(tmp_path)).write_images(str(tmp_path), column="data")
    np.testing.assert_equal(data.read_images(str(tmp_path)).take_batch()["image"], pixels)
    assert data.read_images(str(tmp_path), size=(4, 5), mode="L").take()[0]["image"].shape == (4, 5)


def test_sql(tmp_path):
    def connect():
        return sqlite3.connect(tmp_path / "db", timeout=100)

    with closing(connect()) as connection:
        connection.execute("CREATE TABLE t (n, half, name)")
    data.from_items(ROWS).write_sql("INSERT INTO t VALUES (?, ?, ?)", connect)
    assert (
        ordered(data.read_sql("SELECT * FROM t WHERE n > ?", connect, sql_params=[0])) == ROWS[1:]
    )


def test_a_format_of_ones_own(tmp_path):
    class Rows(datasource.RowBasedFileDatasink):
        def write_row_to_file(self, row, file):
            file.write(b"%d" % row["id"])

    class Blocks(datasource.BlockBasedFileDatasink):
        def write_block_to_file(self, block, file):
            file.write(b" ".join(b"%d" % number for number in block.to_numpy("id")))

    class Names(datasource.FilenameProvider):
        def get_filename_for_task(self, write_uuid, task_index):
            return f"part{task_index}.num"

    class Source(datasource.FileBasedDatasource):
        def _read_stream(self, f, path):
            yield pa.table({"n": list(map(int, f.readall().split()))})

    rows = data.range(2, override_num_blocks=1)
    rows.write_datasink(Rows(str(tmp_path), filename_provider=Names()))
    rows.write_datasink(Blocks(str(tmp_path), filename_provider=Names()))
    names = ["part0.num", "part0_000000_000000.num", "part0_000000_000001.num"]
    assert sorted(os.listdir(tmp_path)) == names
    found = ordered(data.read_datasource(Source(str(tmp_path), file_extensions=["num"])))
    assert [row["n"] for row in found] == [0, 0, 1, 1]
