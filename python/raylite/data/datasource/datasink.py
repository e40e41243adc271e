"""What a library implements to give `write_datasink` a format of its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from raylite.data.block import Block

__all__ = ["Datasink", "TaskContext", "WriteResult", "WriteReturnType"]

WriteReturnType = TypeVar("WriteReturnType")


@dataclass
class TaskContext:
    task_idx: int  # In the order of the rows, and the same in a retry.
    op_name: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class WriteResult(Generic[WriteReturnType]):
    num_rows: int
    size_bytes: int
    write_returns: list[WriteReturnType]


class Datasink(Generic[WriteReturnType]):
    """`write` runs in tasks, again if its worker dies. The other methods run in the program."""

    # If False, `on_write_start` gets None, so that the write can share the maps' tasks.
    _needs_schema: ClassVar[bool] = True

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        """Called before any `write`, with the schema of the first block."""

    def write(self, blocks: Iterable[Block], ctx: TaskContext) -> WriteReturnType:
        raise NotImplementedError(f"{type(self).__name__} must define write(blocks, ctx).")

    def on_write_complete(self, write_result: WriteResult[WriteReturnType]) -> None:
        """Called once with what each task's `write` returned, in order."""

    def on_write_failed(self, error: Exception) -> None:
        """Called if the write fails or is interrupted, once its tasks have been cancelled."""

    def get_name(self) -> str:
        return type(self).__name__.removeprefix("_").removesuffix("Datasink")

    @property
    def supports_distributed_writes(self) -> bool:
        """If False, the tasks run on the node of the program."""
        return True

    @property
    def min_rows_per_write(self) -> int | None:
        return None
