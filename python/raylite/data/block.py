"""Blocks as a `Datasource` or a `Datasink` sees them. Inside a dataset, each is an Arrow table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from raylite.data import _tables

__all__ = ["Block", "BlockAccessor", "BlockMetadata", "DataBatch"]

Block: TypeAlias = Any  # A pyarrow Table or a pandas DataFrame.
DataBatch: TypeAlias = Any  # A block, or a dict of NumPy arrays.


@dataclass(frozen=True)
class BlockMetadata:
    """What is known of a block before it is read. None stands for unknown."""

    num_rows: int | None = None
    size_bytes: int | None = None
    exec_stats: Any = None
    input_files: Sequence[str] | None = None
    schema: Any = None


class BlockAccessor:
    """Reads a block of either kind. The blocks that its methods return are Arrow tables."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._table = _tables.from_batch(block)

    @staticmethod
    def for_block(block: Block) -> BlockAccessor:
        return BlockAccessor(block)

    @staticmethod
    def batch_to_block(batch: DataBatch, block_type: object = None) -> pa.Table:
        return _tables.from_batch(batch)

    batch_to_arrow_block = batch_to_block

    def num_rows(self) -> int:
        return len(self._table)

    def size_bytes(self) -> int:
        return int(self._table.nbytes)

    def schema(self) -> pa.Schema:
        return self._table.schema

    def column_names(self) -> list[str]:
        return list(self._table.column_names)

    def get_metadata(
        self, input_files: Sequence[str] | None = None, exec_stats: Any = None
    ) -> BlockMetadata:
        return BlockMetadata(len(self._table), self.size_bytes(), exec_stats, input_files)

    def iter_rows(self, public_row_format: bool = True) -> Iterator[dict[str, Any]]:
        return iter(_tables.to_rows(self._table))

    def slice(self, start: int, end: int, copy: bool = False) -> pa.Table:
        return self._table[start:end]

    def take(self, indices: Any) -> pa.Table:
        return self._table.take(indices)

    def select(self, columns: list[str]) -> pa.Table:
        _tables.require_columns(self._table.schema, columns)
        return self._table.select(columns)

    def to_block(self) -> Block:
        return self._block

    def to_arrow(self) -> pa.Table:
        return self._table

    def to_pandas(self) -> Any:
        is_frame = hasattr(self._block, "iloc")
        return self._block if is_frame else _tables.to_pandas(self._table)

    def to_numpy(self, columns: str | list[str] | None = None) -> Any:
        if isinstance(columns, str):
            return _tables.to_numpy(_tables.column(self._table, columns))
        return _tables.to_batch(self._table if columns is None else self.select(columns), "numpy")

    def to_batch_format(self, batch_format: str | None) -> DataBatch:
        if batch_format in (None, "default"):
            return self.to_pandas() if batch_format else self._block
        return _tables.to_batch(self._table, _tables.checked_format(batch_format))

    def count(self, on: str, ignore_nulls: bool = False) -> int:
        values = _tables.column(self._table, on)
        return len(values) - int(values.null_count if ignore_nulls else 0)

    def sum(self, on: str, ignore_nulls: bool) -> Any:
        return self._reduce(pc.sum, on, ignore_nulls)

    def min(self, on: str, ignore_nulls: bool) -> Any:
        return self._reduce(pc.min, on, ignore_nulls)

    def max(self, on: str, ignore_nulls: bool) -> Any:
        return self._reduce(pc.max, on, ignore_nulls)

    def mean(self, on: str, ignore_nulls: bool) -> Any:
        return self._reduce(pc.mean, on, ignore_nulls)

    def _reduce(self, kernel: Any, on: str, ignore_nulls: bool) -> Any:
        return kernel(_tables.column(self._table, on), skip_nulls=ignore_nulls).as_py()
