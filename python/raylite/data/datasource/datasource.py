"""What a library implements to give `read_datasource` a format of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from raylite.data.block import Block, BlockMetadata
from raylite.data.context import DataContext

if TYPE_CHECKING:
    from raylite.data.expressions import Expr

__all__ = ["Datasource", "ReadTask"]


class ReadTask:
    """One task's part of a source. A rerun of `read_fn` must give the same rows, in order."""

    def __init__(
        self,
        read_fn: Callable[[], Iterable[Block]],
        metadata: BlockMetadata,
        schema: Any = None,
        per_task_row_limit: int | None = None,
    ) -> None:
        self.read_fn = read_fn
        self.metadata = metadata
        self.schema = metadata.schema if schema is None else schema
        self.per_task_row_limit = per_task_row_limit  # The executor applies limits itself.

    def __call__(self) -> Iterable[Block]:
        return self.read_fn()


class Datasource:
    # If False, a second read may give the rows in another order, so a lost task is not run again.
    _is_repeatable = True

    def get_name(self) -> str:
        return type(self).__name__.removesuffix("Datasource")

    def estimate_inmemory_data_size(self) -> int | None:
        """Return the bytes that all the rows take in Arrow, or None if that is unknown."""
        return None

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        """Divide the source into about `parallelism` tasks. An override may take just that."""
        raise NotImplementedError(f"{type(self).__name__} must define get_read_tasks(parallelism).")

    @property
    def supports_distributed_reads(self) -> bool:
        """If False, the tasks run on the node of the program."""
        return True

    def _narrowed(self, columns: list[str] | None, predicate: Expr | None) -> Datasource:
        """Return a source that may leave out other columns, and rows that fail the predicate."""
        return self
