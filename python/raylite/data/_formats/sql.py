"""Databases, through any driver that follows the DB-API."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from raylite._base import validators
from raylite.data import _tables
from raylite.data.block import BlockMetadata
from raylite.data.datasource.datasink import Datasink, TaskContext
from raylite.data.datasource.datasource import Datasource, ReadTask
from raylite.data.datasource.file_datasink import refuse_objects

_FIRST_FETCH_ROWS = 64
_FETCH_BYTES = 1 << 20
_INSERT_ROWS = 1024


class SQLDatasource(Datasource):
    _is_repeatable = False

    def __init__(
        self, sql: str, connect: Callable[[], Any], params: Any, keys: list[str] | None, hash: str
    ) -> None:
        _check(sql, connect)
        validators.require("shard_keys", keys, (list, tuple, type(None)), "a list of columns")
        self._sql, self._connect, self._params = sql, connect, params
        key = keys and (f"CONCAT({', '.join(keys)})" if keys[1:] else keys[0])
        self._hash = key and f"{hash}({key})"

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        queries = [self._sql]
        if self._hash and parallelism > 1:
            # A range also takes a remainder that is no integer, and COALESCE takes a null key.
            shard = f"COALESCE(MOD(ABS({self._hash}), {parallelism}), 0)"
            rows = f"SELECT * FROM ({self._sql.rstrip().rstrip(';')}\n) AS T WHERE"
            shards = [f"{rows} {shard} >= {i} AND {shard} < {i + 1}" for i in range(parallelism)]
            with _cursor(self._connect) as (_, cursor):
                try:
                    self._execute(cursor, f"{shards[0]} AND 1 = 0")
                    queries = shards
                except Exception as error:
                    validators.warn_ignored("shard_keys", f"the database refuses {shard}: {error}")
        return [ReadTask(partial(self._read, query), BlockMetadata()) for query in queries]

    def _execute(self, cursor: Any, query: str) -> None:
        cursor.execute(query, *[self._params] * (self._params is not None))

    def _read(self, query: str) -> Iterator[pa.Table]:
        with _cursor(self._connect) as (connection, cursor):
            self._execute(cursor, query)
            rows = cursor.fetchmany(_FIRST_FETCH_ROWS)  # Some cursors have no description before.
            if cursor.description is None:
                raise ValueError(f"read_sql needs a query that gives rows, not {query!r}.")
            names = [column[0] for column in cursor.description]
            if len(set(names)) < len(names):
                raise ValueError(f"The query's columns are {names}. Tell them apart with AS.")
            if not rows:
                yield _tables.from_batch({name: [] for name in names})
            while rows:
                rows = [row.values() if isinstance(row, dict) else row for row in rows]
                table = _tables.from_batch(dict(zip(names, zip(*rows, strict=True), strict=True)))
                yield table
                rows = cursor.fetchmany(len(rows) * _FETCH_BYTES // (table.nbytes + len(rows)) + 1)
            connection.commit()


class SQLDatasink(Datasink[None]):
    """It takes the first block's schema, since a statement's values go by position."""

    def __init__(self, sql: str, connect: Callable[[], Any]) -> None:
        _check(sql, connect)
        self._sql, self._connect = sql, connect
        self._names: list[str] = []

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        self._names = [] if schema is None else schema.names

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> None:
        with _cursor(self._connect) as (connection, cursor):
            for table in filter(len, map(refuse_objects, blocks)):
                names = self._names or table.column_names
                if set(names) != set(table.column_names):
                    raise ValueError(
                        f"Some rows have the columns {names}, and others {table.column_names}. "
                        "Give them all those of the statement."
                    )
                for start in range(0, len(table), _INSERT_ROWS):
                    rows = _tables.to_rows(table.slice(start, _INSERT_ROWS).select(names))
                    cursor.executemany(self._sql, [tuple(row.values()) for row in rows])
                connection.commit()

    def on_write_failed(self, error: Exception) -> None:
        vars(error).setdefault("__notes__", []).append(
            "write_sql commits block by block, so some rows may be in the database. If a row can "
            "be written twice without harm, ray_remote_args={'max_retries': 3} reruns lost tasks."
        )


def _check(sql: str, connect: Any) -> None:
    validators.nonempty_text("sql", sql)
    if not callable(connect) or hasattr(connect, "cursor"):
        raise TypeError(
            "connection_factory must be a function that opens a connection, such as "
            f"lambda: sqlite3.connect(path), not a {type(connect).__name__}."
        )


@contextmanager
def _cursor(connect: Callable[[], Any]) -> Iterator[tuple[Any, Any]]:
    """Closing a connection rolls back what has not been committed."""
    connection = connect()
    if not hasattr(connection, "cursor"):
        raise ValueError(
            f"connection_factory must return a DB-API connection, not a {type(connection).__name__}"
            ". With SQLAlchemy, return engine.raw_connection()."
        )
    with closing(connection):
        yield connection, connection.cursor()
