"""The head's tables, recorded so that they outlive the head.

Writes reach the writer thread only between the loop's events, and each batch is stored whole or not
at all, so a restarted head never finds an event half done. The order of a table's keys is not kept.
A batch that fails is tried again, with the writes that have come since, until it is stored. The
writer holds an encoded copy of what is stored, to refill a back end that has lost data.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.schema import Schema

Records = dict[tuple[str, bytes], bytes]  # By table and key.
Changes = dict[tuple[str, bytes], bytes | None]  # None deletes.

_PROBE_S = 1.0
_FIRST_RETRY_S = 0.05
_LAST_RETRY_S = 2.0
_STALL_S = 3.0
_CLOSE_S = 5.0
# A purge that nobody waits for begins only after this many times the last purge's duration.
_PURGE_PAUSE = 20


class StoreError(OSError):
    """A back end's failure, with a sentence that says what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


class TakenOverError(OSError):
    """Another head has the journal now, and this one must never write to it again."""


class Backend(Protocol):
    place: str  # Where the journal is. Messages show this, so it has no password.
    remedy: str  # The advice for a failure that brings no remedy of its own.

    def load(self) -> Records:
        """Take the journal for this head, and read it."""

    def write(self, records: Records, changes: Changes) -> None:
        """Store a batch, which may be empty, on top of `records`. Restore lost records too.

        After a failure, the next batch has every key of the one that failed.
        """

    def has_garbage(self, records: Records) -> bool:
        """Whether old records take so much room that they are worth a purge."""

    def purge(self, records: Records) -> None:
        """Drop every record that has been replaced or deleted."""

    def close(self) -> None: ...


class Journal:
    """The journal of a local session, which records nothing, and the base of `DurableJournal`.

    All methods are for the loop's thread. A table's name has no colon.
    """

    def __init__(self) -> None:
        self.tables: dict[str, dict[bytes, Any]] = {}  # As loaded. Empty tables are absent.
        self.outage: str | None = None  # The report of the outage that is going on, if any.
        self.commit_count = 0  # Grows whenever the stored tables change.

    def rows(self, table: str, row_type: Any) -> dict[bytes, Any]:
        """Return a table as it was loaded, once each of its rows has been checked."""
        rows = self.tables.get(table, {})
        schema = Schema(row_type if rows else None)
        for key, row in rows.items():
            if (fault := schema.fault(row)) is not None:
                raise OSError(
                    f"The journal is damaged: in the entry {key!r} of the table {table!r}, "
                    f"row{fault}. Restore a backup, or delete that entry."
                )
        return rows

    def set(self, table: str, key: bytes, value: Any) -> None:
        pass

    def delete(self, table: str, key: bytes) -> None:
        pass

    def purge(self) -> None:
        """Ask that the bytes of all rows deleted so far be erased soon. No write waits for that."""

    def after_purge(self, callback: Callable[[str | None], None]) -> None:
        """Hurry the purges asked for so far. `callback` gets None, or why they have failed."""
        callback(None)

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Run `callback` once all earlier writes are durable, however long that takes."""
        callback()

    def stored(self, table: str) -> dict[bytes, Any]:
        """Return a table without the writes that could still be lost."""
        return {}

    def tick(self, elapsed_s: float) -> None:
        pass

    def close(self) -> None:
        pass


def apply(changes: Changes, records: Records) -> Records:
    for entry, data in changes.items():
        if data is None:
            records.pop(entry, None)
        else:
            records[entry] = data
    return records


def decode_entry(backend: Backend, entry: tuple[str, bytes], data: bytes) -> Any:
    try:
        return decode_plain(data)
    except Exception as error:
        raise OSError(
            f"The journal in {backend.place} is damaged: the entry {entry[1]!r} of the table "
            f"{entry[0]!r} cannot be read. Restore a backup, or delete that entry."
        ) from error


class DurableJournal(Journal):
    def __init__(
        self,
        backend: Backend,
        call_on_loop: Callable[[Callable[[], None]], None],
        report: Callable[[str], None],
        stop: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._backend = backend
        self._call_on_loop = call_on_loop
        self._report = report
        self._stop = stop
        self._lock = threading.Condition()
        # A write passes through `_staged`, `_changes`, `_batch` and `_records`. Only the writer
        # thread changes the last two, under the lock.
        self._staged: Changes = {}  # The writer thread must not see these writes yet.
        self._changes: Changes = {}
        self._batch: Changes = {}  # The batch that is being stored, or that has failed.
        self._records = backend.load()
        # Like `commit_count`, these counts go up by one for each hand-over of staged changes.
        self._write_count = 0
        self._purged_count = self._purge_soon_count = -1
        self._purge_at = 0.0
        self._purge_waiters: list[Callable[[str | None], None]] = []
        self._waiters: deque[tuple[int, Callable[[], object]]] = deque()
        self._waited_s, self._waited_count = 0.0, 0
        self._remedy: str | None = None  # The remedy that the present outage has reported.
        self._is_down = self._is_closing = self._is_closed = False
        for (table, key), data in self._records.items():
            self.tables.setdefault(table, {})[key] = decode_entry(backend, (table, key), data)
        self._writer = threading.Thread(target=self._work, name="journal", daemon=True)
        try:
            self._writer.start()
        except RuntimeError:
            raise OSError("Cannot start the journal's thread. Raise `ulimit -u`.") from None

    def set(self, table: str, key: bytes, value: Any) -> None:
        self._change((table, key), encode_plain(value))

    def delete(self, table: str, key: bytes) -> None:
        self._change((table, key), None)

    def purge(self) -> None:
        self._purge_soon_count = self._needed_count()

    def after_purge(self, callback: Callable[[str | None], None]) -> None:
        def tell_writer() -> None:
            with self._lock:
                self._purge_waiters.append(callback)
                self._lock.notify()

        self.after_commit(tell_writer)

    def after_commit(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._waiters or self._needed_count() > self.commit_count:
                self._waiters.append((self._needed_count(), callback))
                return
        callback()

    def stored(self, table: str) -> dict[bytes, Any]:
        with self._lock:
            rows = {key: data for (name, key), data in self._records.items() if name == table}
        return {key: decode_plain(data) for key, data in rows.items()}

    def tick(self, elapsed_s: float) -> None:
        """Notice a store that neither fails nor answers."""
        if self._waited_count != self.commit_count or self.commit_count == self._write_count:
            self._waited_s, self._waited_count = 0.0, self.commit_count
            return
        self._waited_s += elapsed_s
        with self._lock:
            if self._waited_s < _STALL_S or self.outage or self._waited_count != self.commit_count:
                return
        self._begin_outage(f"a write has not finished in {_STALL_S:g} s", self._backend.remedy)

    def close(self) -> None:
        self._hand_over()
        with self._lock:
            if self._is_closing:
                return
            self._is_closing = True
            self._lock.notify()
        self._writer.join(_CLOSE_S)
        with self._lock:
            self._is_closed = True

    def _needed_count(self) -> int:
        return self._write_count + bool(self._staged)

    def _change(self, entry: tuple[str, bytes], data: bytes | None) -> None:
        if not self._staged:
            self._defer(self._hand_over)
        self._staged[entry] = data

    def _hand_over(self) -> None:
        staged, self._staged = self._staged, {}
        with self._lock:
            for entry, data in staged.items():
                if data is not None or entry in self._records or entry in self._batch:
                    self._changes[entry] = data
                else:
                    self._changes.pop(entry, None)
            self._write_count += bool(staged)
            if not self._is_down:
                self._lock.notify()

    def _call_back(self) -> None:
        while self._waiters and self._waiters[0][0] <= self.commit_count:
            try:
                self._waiters.popleft()[1]()
            except BaseException:
                self._defer(self._call_back)
                raise

    def _begin_outage(self, cause: str, remedy: str) -> None:
        self.outage = (
            f"Cannot write the journal in {self._backend.place}: {cause}. {remedy} Running work "
            "goes on. Whatever changes the head's tables waits until it is stored."
        )
        if remedy != self._remedy:
            self._remedy = remedy
            self._report(self.outage)

    def _committed(self) -> None:
        if self.outage is not None:
            self.outage = self._remedy = None
            self._report(f"The journal in {self._backend.place} works again, and is up to date.")
        self._call_back()

    def _defer(self, callback: Callable[[], None]) -> None:
        if not self._is_closed:  # The loop may be gone.
            self._call_on_loop(callback)

    # The writer's thread.

    def _work(self) -> None:
        retry_s = _FIRST_RETRY_S
        is_last = False
        while not is_last:
            with self._lock:
                self._lock.wait_for(self._has_work, retry_s if self._is_down else _PROBE_S)
                is_last, count = self._is_closing, self._write_count
                self._batch.update(self._changes)
                self._changes = {}
            try:
                self._store(count)
                self._tidy(count, is_last)
            except TakenOverError as error:
                self._defer(partial(self._stop, str(error)))
                break
            except Exception as error:
                self._is_down = True
                self._defer(partial(self._begin_outage, *self._cause_and_remedy(error)))
            retry_s = min(2 * retry_s, _LAST_RETRY_S) if self._is_down else _FIRST_RETRY_S
        self._backend.close()

    def _has_work(self) -> bool:
        is_awaited = self.commit_count < self._write_count or bool(self._purge_waiters)
        return self._is_closing or (is_awaited and not self._is_down)

    def _cause_and_remedy(self, error: Exception) -> tuple[str, str]:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return cause, getattr(error, "remedy", self._backend.remedy)

    def _store(self, count: int) -> None:
        self._backend.write(self._records, self._batch)
        with self._lock:
            apply(self._batch, self._records)
            self._batch = {}
            is_news = self._is_down or self.commit_count != count
            self._is_down, self.commit_count = False, count
        if is_news:
            self._defer(self._committed)

    def _tidy(self, count: int, is_last: bool) -> None:
        with self._lock:
            waiters = list(self._purge_waiters)
        is_wanted = self._purged_count < min(self._purge_soon_count, count)
        is_due = is_wanted and (waiters or is_last or time.monotonic() >= self._purge_at)
        problem = None
        if is_due or self._backend.has_garbage(self._records):
            # A failed purge is no outage, since appending needs no room for a copy. If the trouble
            # is worse, the next write finds it.
            try:
                self._purge(count)
            except OSError as error:
                cause, remedy = self._cause_and_remedy(error)
                problem = f"Cannot rewrite the journal in {self._backend.place}: {cause}. {remedy}"
        with self._lock:
            del self._purge_waiters[: len(waiters)]
        for waiter in waiters:
            self._defer(partial(waiter, problem if is_wanted else None))

    def _purge(self, count: int) -> None:
        started_at = time.monotonic()
        try:
            self._backend.purge(self._records)
            self._purged_count = count
        finally:
            self._purge_at = started_at + _PURGE_PAUSE * (time.monotonic() - started_at)
