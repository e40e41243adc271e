"""The bases of every format that is written to files. `_staging` makes their writes whole."""

from __future__ import annotations

import posixpath
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

import pyarrow as pa

from raylite._base import validators
from raylite.data import _columns, _tables
from raylite.data._compute import check_count
from raylite.data._task import joined
from raylite.data.block import BlockAccessor
from raylite.data.context import DataContext
from raylite.data.datasource import _paths
from raylite.data.datasource._staging import Staging
from raylite.data.datasource.datasink import Datasink, TaskContext, WriteResult
from raylite.data.datasource.filename_provider import FilenameProvider

PACKED_EXTENSIONS = {"gzip": "gz", "bz2": "bz2", "zstd": "zst", "lz4": "lz4"}  # That Arrow detects.
_EXTENSION = re.compile(r"(?=(\.[A-Za-z0-9]+)?(\.(gz|bz2|zst|lz4))?$)")


class SaveMode(str, Enum):
    """What a write does if its folder has files. `CREATE` is `ERROR`. `UPSERT` is for tables."""

    CREATE = "create"
    APPEND = "append"
    OVERWRITE = "overwrite"
    IGNORE = "ignore"
    ERROR = "error"
    UPSERT = "upsert"


class _Written(list[tuple[str, str]]):
    """The staged path and the final path of each file that a task has written."""


class _FileDatasink(Datasink[Any]):
    _needs_schema = False

    def __init__(
        self,
        path: Any,
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        open_stream_args: dict[str, Any] | None = None,
        filename_provider: FilenameProvider | None = None,
        dataset_uuid: str | None = None,
        file_format: str | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
    ) -> None:
        if mode not in list(SaveMode) or mode == SaveMode.UPSERT:
            raise ValueError(f"mode must be 'append', 'overwrite', 'error' or 'ignore': {mode!r}.")
        given = _paths.as_list([path])
        (self._target,) = _paths.locate(given, filesystem)
        self._is_on_driver = _paths.is_on_driver(given)
        self.path, self.filesystem = self._target.path, self._target.arrow_filesystem()
        self.try_create_dir, self.open_stream_args = try_create_dir, open_stream_args or {}
        self.dataset_uuid, self.file_format, self.mode = dataset_uuid, file_format, SaveMode(mode)
        packed = PACKED_EXTENSIONS.get(self.open_stream_args.get("compression", ""))
        extension = ".".join(filter(None, (file_format, packed)))
        self.filename_provider = filename_provider or FilenameProvider(dataset_uuid, extension)
        for old in ("get_filename_for_block", "get_filename_for_row"):
            if hasattr(self.filename_provider, old):
                validators.warn_ignored(old, "get_filename_for_task names the files")
        self._staging: Staging | None = None
        self._is_skipped, self._written = False, _Written()

    @property
    def supports_distributed_writes(self) -> bool:
        return not self._is_on_driver

    def open_output_stream(self, path: str) -> Any:
        """Open a file that appears at `path`, inside `self.path`, once the write has succeeded."""
        assert self._staging is not None, "on_write_start has not called super().on_write_start."
        staged = self._staging.fresh_path(path)
        try:
            stream = self.filesystem.open_output_stream(staged, **self.open_stream_args)
        except FileNotFoundError:
            raise FileNotFoundError(
                "This node does not see the folder that the driver made. Use a folder that all "
                "nodes share, or start the path with local:// to write on the driver's node."
            ) from None
        self._written.append((staged, posixpath.normpath(path)))
        return stream

    def on_write_start(self, schema: Any = None) -> None:
        staging, self._staging = Staging(self._target), None
        with _paths.naming("write to", self._target):
            is_wary = self.mode not in (SaveMode.APPEND, SaveMode.OVERWRITE)
            self._is_skipped = is_wary and staging.is_target_used()
            if not self._is_skipped:
                staging.begin(self.try_create_dir)
                self._staging = staging
            elif self.mode != SaveMode.IGNORE:
                raise ValueError("It already exists. Pass mode='overwrite', 'append' or 'ignore'.")

    def write(self, blocks: Iterable[Any], ctx: TaskContext) -> Any:
        """Return the files that were staged. A subclass must pass that on."""
        self._written = _Written()
        if not self._is_skipped:
            ctx.kwargs["write_uuid"] = self._staging and self._staging.write_id
            for index, table in enumerate(self._file_contents(map(_tables.from_batch, blocks))):
                self.write_block(BlockAccessor.for_block(table), index, ctx)
        return self._written

    def write_block(self, block: Any, block_index: int, ctx: TaskContext) -> None:
        raise NotImplementedError

    def on_write_complete(self, write_result: WriteResult[Any]) -> None:
        if self._staging is None:
            return
        lists = [each for each in write_result.write_returns if isinstance(each, _Written)]
        files = [file for written in lists for file in written]
        is_replacing = self.mode == SaveMode.OVERWRITE
        if write_result.num_rows and not files and (is_replacing or self._staging.has_files()):
            raise TypeError(
                f"{type(self).__name__} has not said which files it wrote. Open them with "
                "self.open_output_stream, and have write return super().write(blocks, ctx)."
            )
        with _paths.naming("write to", self._target):
            self._staging.commit(files, is_replacing)

    def on_write_failed(self, error: Exception) -> None:
        if self._staging is not None:
            with suppress(OSError):  # The first error is the one to report. Readers skip the rest.
                self._staging.end()

    def _file_contents(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        return (table for table in tables if len(table))

    @contextmanager
    def _new_file(self, ctx: TaskContext, *numbers: int, folder: str = "") -> Iterator[Any]:
        name = self._filename(ctx.kwargs["write_uuid"], ctx.task_idx)
        name = _EXTENSION.sub("".join(f"_{number:06}" for number in numbers), name, count=1)
        file = self._target.at(posixpath.join(self.path, folder, name))
        with _paths.naming("write", file), self.open_output_stream(file.path) as stream:
            yield stream

    def _filename(self, write_id: str, task_index: int) -> str:
        return self.filename_provider.get_filename_for_task(write_id, task_index)


class RowBasedFileDatasink(_FileDatasink):
    """Subclass it and implement `write_row_to_file` to write a file for each row."""

    def write_row_to_file(self, row: dict[str, Any], file: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement write_row_to_file.")

    def write_block(self, block: Any, block_index: int, ctx: TaskContext) -> None:
        for index, row in enumerate(_tables.to_rows(block.to_arrow())):
            with self._new_file(ctx, block_index, index) as file:
                self.write_row_to_file(row, file)


class BlockBasedFileDatasink(_FileDatasink):
    """Subclass it and implement `write_block_to_file` to write many rows to a file."""

    def __init__(self, path: Any, *, min_rows_per_file: int | None = None, **options: Any) -> None:
        super().__init__(path, **options)
        validators.optional(check_count)("min_rows_per_file", min_rows_per_file)
        self._min_rows_per_file = min_rows_per_file

    @property
    def min_rows_per_write(self) -> int | None:
        return self._min_rows_per_file

    def write_block_to_file(self, block: Any, file: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement write_block_to_file.")

    def write_block(self, block: Any, block_index: int, ctx: TaskContext) -> None:
        with self._new_file(ctx, *[block_index] * (block_index > 0)) as file:
            self.write_block_to_file(block, file)

    def _file_contents(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Join a task's tables, up to about a block's size, so that its memory is bounded."""
        limit = not self._min_rows_per_file and DataContext.get_current().target_max_block_size
        return joined(super()._file_contents(tables), limit or sys.maxsize)


def refuse_objects(table: pa.Table) -> pa.Table:
    for field in table.schema:
        if isinstance(field.type, _columns.ObjectType):
            raise ValueError(
                f"The column {field.name!r} holds Python objects or values of several types, "
                "which cannot be written. Give it one type with map(), or drop it."
            )
    return table
