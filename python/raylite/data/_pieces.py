"""The driver's view of blocks, and the streams in which operators pass them on.

The driver never reads a block. It has a `Piece` for each, and slices that without a task.

A stream is a generator of pieces, in the order of their rows. It never blocks: it yields None when
it is waiting for a task, and whoever pulled it passes that None up to the one loop that does wait.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

import raylite
from raylite.data import _tables

_T = TypeVar("_T")
_POSITION = b"raylite.position"


class View(NamedTuple):
    """Rows of a stored table, and what a reader checks in case the table has been rebuilt."""

    start: int
    rows: int
    stored_rows: int
    position: int  # How many rows its task had made before it.


class Piece(NamedTuple):
    ref: raylite.ObjectRef[Any]
    rows: int
    size: int
    schema: pa.Schema
    view: View | None = None  # None is all that a task made, however many rows a rerun gives.
    number: int = 0  # Among the blocks of its task.

    def slice(self, start: int, rows: int) -> Piece:
        view = self.view or View(0, self.rows, self.rows, 0)
        return self._replace(
            rows=rows,
            size=self.size * rows // max(self.rows, 1),
            view=view._replace(start=view.start + start, rows=rows),
        )

    @property
    def is_whole(self) -> bool:
        return self.view is None or self.view.rows == self.view.stored_rows

    def fetch(self) -> pa.Table:
        return opened(raylite.get(self.ref), self.view)


Stream: TypeAlias = Iterator[Piece | None]


class RerunDiffers(RuntimeError):
    def __str__(self) -> str:
        return (
            "A task of this dataset ran again, since its worker or node was lost, and gave other "
            "rows than the first time, so that some would be missing or doubled. Have the "
            "functions that filter or multiply rows give the same rows each time, as by a seed."
        )


def put(table: pa.Table) -> Piece:
    table = positioned(table, 0)
    return Piece(raylite.put(table), len(table), _tables.bytes_of(table), table.schema)


def position_of(table: pa.Table) -> int:
    return int((table.schema.metadata or {}).get(_POSITION, 0))


def positioned(table: pa.Table, position: int) -> pa.Table:
    """Note in a table's metadata where it begins in its task's output. 0 leaves no note."""
    if position == position_of(table):
        return table
    metadata = {k: v for k, v in (table.schema.metadata or {}).items() if k != _POSITION}
    noted = {**metadata, _POSITION: str(position)} if position else metadata
    return table.replace_schema_metadata(noted or None)


def opened(stored: pa.Table, view: View | None) -> pa.Table:
    if view is None:
        return stored
    if (len(stored), position_of(stored)) != (view.stored_rows, view.position):
        raise RerunDiffers
    table = positioned(stored, 0)
    return table if view.rows == len(table) else table.slice(view.start, view.rows)


def rows_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.rows for piece in pieces)


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def collect(stream: Iterable[_T | None]) -> Generator[None, None, list[_T]]:
    """Use it with `yield from`, which gives all that the stream has."""
    items = []
    for item in stream:
        if item is None:
            yield None
        else:
            items.append(item)
    return items


def take_rows(pieces: deque[Piece], rows: int) -> list[Piece]:
    """Remove this many rows from the front, or all that there are."""
    taken = []
    while pieces and rows:
        piece = pieces.popleft()
        if piece.rows > rows:
            pieces.appendleft(piece.slice(rows, piece.rows - rows))
        taken.append(piece.slice(0, min(rows, piece.rows)))
        rows -= taken[-1].rows
    return taken


def next_rows(stream: Stream, spare: deque[Piece], rows: int) -> Generator[None, None, list[Piece]]:
    """Take rows from `spare` and then from the stream. The rest of the last piece is left spare."""
    lacking = rows - rows_of(spare)
    for piece in stream if lacking > 0 else ():
        if piece is None:
            yield None
            continue
        spare.append(piece)
        if (lacking := lacking - piece.rows) <= 0:
            break
    return take_rows(spare, rows)


def even_counts(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def divided(pieces: list[Piece], counts: Iterable[int]) -> list[list[Piece]]:
    """Cut the rows into runs of these lengths. An empty run keeps the columns."""
    rest = deque(pieces)
    return [take_rows(rest, count) or [p.slice(0, 0) for p in pieces[:1]] for count in counts]


def sliced(piece: Piece, rows: int) -> list[Piece]:
    if piece.rows <= rows:
        return [piece]
    return [piece.slice(at, min(rows, piece.rows - at)) for at in range(0, piece.rows, rows)]


def bundled(pieces: Iterable[Piece], size: int) -> list[list[Piece]]:
    """Group pieces into about `size` bytes each, slicing those that are far larger."""
    bundles: list[list[Piece]] = []
    room = 0
    for whole in pieces:
        is_large = whole.size > 2 * size
        for piece in (
            sliced(whole, max(1, whole.rows * size // whole.size)) if is_large else [whole]
        ):
            if not bundles or piece.size > room:
                bundles.append([])
                room = size
            bundles[-1].append(piece)
            room -= piece.size
    return bundles


def limited(stream: Stream, rows: int) -> Stream:
    for piece in stream:
        if piece is not None and piece.rows >= rows:
            del stream  # That closes it, which cancels its tasks.
            yield piece.slice(0, rows)
            return
        rows -= piece.rows if piece else 0
        yield piece and piece.slice(0, piece.rows)


def spread(stream: Stream, count: int, multiple: int, lookahead_bytes: int) -> Stream:
    """Slice a short stream into about `count` pieces, so that each worker gets some of it."""
    seen: deque[Piece] = deque()
    for piece in stream:
        if piece is None:
            yield None
            continue
        seen.append(piece)
        if len(seen) >= count or size_of(seen) >= lookahead_bytes:
            break
    rows = max(1, -(-rows_of(seen) // (count * multiple))) * multiple
    is_short = len(seen) < count
    while seen:
        yield from sliced(seen.popleft(), rows) if is_short else [seen.popleft()]
    yield from stream
