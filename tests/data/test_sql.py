"""Queries and inserts, on SQLite."""

import os
import signal
import sqlite3
import traceback
import zlib
from contextlib import closing

import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")


from raylite import data
from raylite.exceptions import WorkerCrashedError
from support.data_files import (
    files_session,  # noqa: F401
    values,
)

pytestmark = pytest.mark.usefixtures("files_session")

INSERT = "INSERT INTO t VALUES (?, ?)"


@pytest.fixture
def connect(tmp_path):
    def connect(**options):
        connection = sqlite3.connect(tmp_path / "db", timeout=100, **options)
        connection.create_function("CRC", 1, lambda text: text and zlib.crc32(text.encode()))
        connection.create_function("MOD", 2, lambda a, b: a and a % b)
        return connection

    with closing(connect()) as connection:
        connection.execute("CREATE TABLE t (n INTEGER, name TEXT)")
    return connect


def test_rows_with_null_keys_are_in_some_shard(connect):
    rows = [{"n": n, "name": f"'; {n}" if n > 100 else None} for n in range(3000)]
    data.from_items(rows).write_sql(INSERT, connect)
    query, shards = (
        "SELECT * FROM t WHERE n >= ?;",
        {"shard_keys": ["name"], "shard_hash_fn": "CRC"},
    )
    dataset = data.read_sql(query, connect, sql_params=[1], override_num_blocks=3, **shards)
    assert values(dataset, "n") != list(range(1, 3000))
    assert dataset.sort("n").take_all() == rows[1:]


def test_a_database_that_cannot_shard_is_read_in_one_task(connect):
    data.from_items([{"n": 1, "name": "a"}]).write_sql(INSERT, connect)
    with pytest.warns(UserWarning, match="shard_keys.*MD5"):
        dataset = data.read_sql("SELECT * FROM t", connect, shard_keys=["n"], override_num_blocks=2)
        assert dataset.take_all() == [{"n": 1, "name": "a"}]


def test_columns(connect):
    assert data.read_sql("SELECT * FROM t", connect).columns() == ["n", "name"]
    with pytest.raises(ValueError, match="AS"):
        data.read_sql("SELECT n, n FROM t", connect).take_all()
    with closing(connect()) as connection, pytest.raises(TypeError, match="function that opens"):
        data.read_sql("SELECT 1", connection)


def test_values_go_to_their_columns_whatever_their_order(connect):
    data.from_arrow(
        [pa.table({"n": [1], "name": ["a"]}), pa.table({"name": ["b"], "n": [2]})]
    ).write_sql(INSERT, connect)
    rows = data.read_sql("SELECT * FROM t ORDER BY n", connect).take_all()
    assert rows == [{"n": 1, "name": "a"}, {"n": 2, "name": "b"}]


def test_a_worker_killed_after_its_commit_inserts_nothing_twice(connect):
    class Dying(sqlite3.Connection):
        def commit(self):
            super().commit()
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(Exception) as caught:
        data.from_items([{"n": 1, "name": "a"}]).write_sql(INSERT, lambda: connect(factory=Dying))
    assert "some rows may be in the database" in "".join(traceback.format_exception(caught.value))
    assert data.read_sql("SELECT * FROM t", connect).count() == 1


def test_a_query_whose_worker_dies_is_repeated_only_on_request(connect, attempts):
    def dying_twice():
        if attempts.add() <= 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return connect()

    with pytest.raises(WorkerCrashedError, match="max_retries"):
        data.read_sql("SELECT 1 AS n", dying_twice).take_all()
    again = data.read_sql("SELECT 1 AS n", dying_twice, ray_remote_args={"max_retries": 1})
    assert again.take_all() == [{"n": 1}]
