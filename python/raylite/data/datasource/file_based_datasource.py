"""The base of every format that is read from files: listing, partitions, and a task's share.

Files are listed once, when the dataset is made. A task carries only its own files.
"""

from __future__ import annotations

import copy
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from raylite._base import validators
from raylite._training.location import Location, redacted
from raylite.data import _tables
from raylite.data.block import BlockMetadata
from raylite.data.context import DataContext
from raylite.data.datasource import _paths
from raylite.data.datasource.datasource import Datasource, ReadTask
from raylite.data.datasource.partitioning import Partitioning, PathPartitionParser

T = TypeVar("T")

_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_MAX_CHUNK_BYTES = 16 << 20


@dataclass
class FileShuffleConfig:
    """Reads files in a random order. With a seed, the orders repeat from program to program."""

    seed: int | None = None
    reseed_after_execution: bool = True
    small_chunks_shuffle: bool = False

    def __post_init__(self) -> None:
        validators.require("seed", self.seed, (int, type(None)), "an integer or None")
        whole = validators.ignored("whole files are shuffled", False)
        whole("small_chunks_shuffle", self.small_chunks_shuffle)


class File(NamedTuple):
    location: Location
    size: int
    values: dict[str, Any]  # Of the columns that come from its path.


class FileBasedDatasource(Datasource):
    """Subclass it and implement `_read_stream` to read a format of your own."""

    _FILE_EXTENSIONS: Any = None

    def __init__(
        self,
        paths: Any,
        *,
        filesystem: Any = None,
        schema: Any = None,
        open_stream_args: dict[str, Any] | None = None,
        meta_provider: Any = None,
        partition_filter: Callable[[list[str]], list[str]] | None = None,
        partitioning: Partitioning | None = None,
        ignore_missing_paths: bool = False,
        shuffle: str | FileShuffleConfig | None = None,
        include_paths: bool = False,
        file_extensions: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        validators.refused("Pass the files as a list of paths.")("meta_provider", meta_provider)
        validators.require("partitioning", partitioning, (Partitioning, type(None)), "Partitioning")
        if shuffle not in (None, "files") and not isinstance(shuffle, FileShuffleConfig):
            raise ValueError(f"shuffle must be 'files' or a FileShuffleConfig, not {shuffle!r}.")
        self._shuffle: Any = FileShuffleConfig() if shuffle == "files" else shuffle
        self._executions = [0]  # In a list, so that narrowed copies count along.
        self._schema, self._open_stream_args = schema, open_stream_args or {}
        self._include_paths, self._chunk_bytes = include_paths, _MAX_CHUNK_BYTES
        given = _paths.as_list(paths)
        self._is_on_driver = _paths.is_on_driver(given)
        roots = list(_paths.locate(given, filesystem))
        self._filesystem = roots[0].arrow_filesystem()
        parse = PathPartitionParser(partitioning) if partitioning else None
        self._files: list[File] = []
        for location, size in _chosen(
            roots, ignore_missing_paths, file_extensions, partition_filter
        ):
            with _paths.naming("read", location):
                values = parse(location.path) if parse else {}
            self._files.append(File(location, size, values))
        kinds = (partitioning and partitioning.field_types) or {}
        self._path_columns = {
            key: _ARROW_TYPES[kinds.get(key, str)] for file in self._files for key in file.values
        }

    def _read_stream(self, f: Any, path: str) -> Iterator[Any]:
        """Yield the rows of an open, unpacked file as Arrow tables or DataFrames."""
        raise NotImplementedError(f"{type(self).__name__} must implement _read_stream(f, path).")

    def _open_input_source(self, filesystem: Any, path: str, **open_args: Any) -> Any:
        return filesystem.open_input_stream(path, **open_args)

    def _rows_per_file(self) -> int | None:
        return None

    def _paths(self) -> list[str]:
        return [file.location.path for file in self._files]

    @property
    def supports_distributed_reads(self) -> bool:
        return not self._is_on_driver

    def estimate_inmemory_data_size(self) -> int | None:
        return sum(map(self._bytes_in_memory, self._files))

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        block_bytes = (data_context or DataContext.get_current()).target_max_block_size or 1 << 62
        reader = copy.copy(self)
        reader._files, reader._chunk_bytes = [], min(block_bytes // 4 + 1, _MAX_CHUNK_BYTES)
        files = list(self._files)
        if self._shuffle is not None:
            seed, turn = self._shuffle.seed, self._executions[0]
            self._executions[0] += self._shuffle.reseed_after_execution
            random.Random(None if seed is None else f"{seed} {turn}").shuffle(files)
        return self._tasks(reader, files, parallelism, block_bytes)

    def _tasks(
        self, reader: Any, files: list[File], count: int, block_bytes: int
    ) -> list[ReadTask]:
        rows, tasks = self._rows_per_file(), []
        for share, size in shares(files, map(self._bytes_in_memory, files), count, block_bytes):
            metadata = describe(share, rows and rows * len(share), size)
            tasks.append(ReadTask(partial(reader._read_files, share), metadata))
        return tasks

    def _bytes_in_memory(self, file: File) -> int:
        return file.size

    def _open(self, file: File) -> Any:
        filesystem, path = file.location.arrow_filesystem(), file.location.path
        return self._open_input_source(filesystem, path, **self._open_stream_args)

    def _read_files(self, files: list[File]) -> Iterator[pa.Table]:
        for file in files:
            with _paths.naming("read", file.location):
                for table in self._read_file(file):
                    yield self._with_path_columns(table, file)

    def _read_file(self, file: File) -> Iterator[pa.Table]:
        with self._open(file) as stream:
            yield from map(_tables.from_batch, self._read_stream(stream, file.location.path))

    def _with_path_columns(self, table: pa.Table, file: File) -> pa.Table:
        for key, kind in self._path_columns.items():
            value = pa.scalar(file.values.get(key), kind)
            if key not in table.column_names:
                table = table.append_column(key, pa.repeat(value, len(table)))
            elif key in file.values:
                table = _with_partition(table, key, value)
        if self._include_paths:
            if "path" in table.column_names:
                raise ValueError("include_paths=True would replace its own column 'path'.")
            path = redacted(file.location.path)
            table = table.append_column("path", pa.repeat(path, len(table)))
        return table

    def _sample(self, look: Callable[[File], T]) -> list[T]:
        """Look at files from all over the list: at more of them if they are small."""

        def named(file: File) -> T:
            with _paths.naming("read", file.location):
                return look(file)

        files = self._files
        count = min(len(files), 64 if max(file.size for file in files) < 256 << 10 else 8)
        chosen = [files[i * (len(files) - 1) // max(count - 1, 1)] for i in range(count)]
        return _paths.each(named, chosen, files[0].location)


def shares(
    items: list[T], sizes: Iterable[int], count: int, block_bytes: int
) -> list[tuple[list[T], int]]:
    """Cut items into about `count` runs of like size, or more to stay near `block_bytes`."""
    weights = [size + 1 for size in sizes]
    total = sum(weights)
    count = max(count, math.ceil(total / block_bytes))
    runs: dict[int, list[int]] = {}
    before = 0
    for index, weight in enumerate(weights):
        run = index if count >= len(items) else (before + weight // 2) * count // total
        runs.setdefault(run, []).append(index)
        before += weight
    return [([items[i] for i in run], sum(weights[i] - 1 for i in run)) for run in runs.values()]


def describe(files: list[File], num_rows: int | None, size_bytes: int) -> BlockMetadata:
    names = list(dict.fromkeys(redacted(file.location.path) for file in files))
    return BlockMetadata(
        num_rows=num_rows, size_bytes=size_bytes, input_files=names, exec_stats=None
    )


def _chosen(
    roots: list[Location],
    may_be_missing: bool,
    extensions: Sequence[str] | None,
    partition_filter: Callable[[list[str]], list[str]] | None,
) -> list[tuple[Location, int]]:
    lists = _paths.each(lambda root: _paths.files_under(root, may_be_missing), roots, roots[0])
    files = [file for found in lists for file in found]
    absent = f"No files found under {_paths.shown(roots[0])}{' and the rest' * (len(roots) > 1)}"
    if not files:
        raise ValueError(f"{absent}. Names that start with '.' or '_' are skipped.")
    if extensions is not None and [files[0][0]] != roots:  # A lone file needs no extension.
        extensions = [extensions] if isinstance(extensions, str) else extensions
        ends = tuple(f".{extension.lower().lstrip('.')}" for extension in extensions)
        others = {at for at, _ in files if not redacted(at.path).lower().endswith(ends)}
        rule = f"one of the extensions {list(extensions)}. Pass file_extensions=None to read all."
        if not (files := [file for file in files if file[0] not in others]):
            raise ValueError(f"{absent} with {rule}")
        if named := [root for root in roots if root in others]:
            warnings.warn(f"{_paths.shown(named[0])} is skipped: it lacks {rule}", stacklevel=5)
    if partition_filter is not None:
        kept = set(partition_filter([at.path for at, _ in files]))
        if not (files := [file for file in files if file[0].path in kept]):
            raise ValueError(f"{absent} that partition_filter accepts. Check its function.")
    return files


def _with_partition(table: pa.Table, key: str, value: pa.Scalar) -> pa.Table:
    """Fill a column that is both in a file and in its path, where the two must agree."""
    found = table[key].drop_null().unique()
    kind = value.type if pa.types.is_null(found.type) else found.type
    try:
        column = pa.repeat(value, len(table)).cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        column = None
    if column is None or (len(found) and found.to_pylist() != column[:1].to_pylist()):
        raise ValueError(
            f"Its folder says {key}={value}, but its column {key!r} has {found[:3].to_pylist()}. "
            "Pass partitioning=None to leave out the folders' values."
        )
    return table.set_column(table.column_names.index(key), key, column)
