"""The head's tables, recorded so that they outlive it.

Writes reach the writer thread only between the loop's events, and each batch is stored whole or
not at all, so a restarted head never finds an event half done. The order of a table's keys is
not kept. The writer holds an encoded copy of the tables: during an outage it updates only that,
and afterwards it replaces whatever the back end has.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain

Records = dict[tuple[str, bytes], bytes]  # By table and key.
Changes = dict[tuple[str, bytes], bytes | None]  # None deletes.

_PROBE_S = 1.0
_FIRST_RETRY_S = 0.05
_LAST_RETRY_S = 2.0
_CLOSE_S = 5.0


class Backend(Protocol):
    """After any failure, the next call is `rewrite` or `close`."""

    place: str  # For messages, and so without a password.

    def load(self) -> Records: ...

    def append(self, changes: Changes) -> None:
        """Store a batch, which may be empty. Raise if earlier ones have vanished."""

    def compact(self, records: Records) -> None:
        """Drop garbage, if that is worth it."""

    def rewrite(self, records: Records) -> None: ...

    def close(self) -> None: ...


class Journal:
    """Records nothing. All methods are for the loop's thread; a table's name has no colon."""

    def __init__(self) -> None:
        self.tables: dict[str, dict[bytes, Any]] = {}  # As loaded. Empty tables are absent.
        self.outage: str | None = None  # The report of one that is going on.

    def set(self, table: str, key: bytes, value: Any) -> None:
        pass

    def delete(self, table: str, key: bytes) -> None:
        pass

    def after_commit(self, callback: Callable[[], None]) -> None:
        """Run `callback` once all earlier writes are durable, or have met an outage."""
        callback()

    def close(self) -> None:
        pass


def open_journal(
    folder: str,
    redis_url: str | None,
    name: str,
    call_on_loop: Callable[[Callable[[], None]], None],
    report: Callable[[str], None],
) -> Journal:
    """Load the journal of the cluster `name` from Redis, or else from a file in `folder`."""
    backend: Backend
    if redis_url:
        from raylite._cluster.journal_redis import RedisBackend

        backend = RedisBackend(redis_url, name)
    else:
        from raylite._cluster.journal_file import FileBackend

        backend = FileBackend(folder, name, lambda text: call_on_loop(partial(report, text)))
    try:
        return _DurableJournal(backend, call_on_loop, report)
    except BaseException:
        backend.close()
        raise


class _DurableJournal(Journal):
    def __init__(
        self,
        backend: Backend,
        call_on_loop: Callable[[Callable[[], None]], None],
        report: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._backend = backend
        self._call_on_loop = call_on_loop
        self._report = report
        self._lock = threading.Condition()
        self._records = backend.load()  # Only the writer changes it, under the lock.
        self._changes: Changes = {}
        self._staged: Changes = {}  # Those that the writer may not see yet.
        self._write_count = self._durable_count = 0  # Of handfuls of staged changes.
        self._waiters: deque[tuple[int, Callable[[], None]]] = deque()
        self._is_down = self._is_closing = self._is_closed = False
        for (table, key), data in self._records.items():
            try:
                self.tables.setdefault(table, {})[key] = decode_plain(data)
            except Exception as error:
                raise OSError(
                    f"The journal in {backend.place} is damaged: the entry {key!r} of the table "
                    f"{table!r} cannot be read. Restore a backup, or delete that entry."
                ) from error
        self._writer = threading.Thread(target=self._work, name="journal", daemon=True)
        try:
            self._writer.start()
        except RuntimeError:
            raise OSError("Cannot start the journal's thread. Raise `ulimit -u`.") from None

    def set(self, table: str, key: bytes, value: Any) -> None:
        self._change((table, key), encode_plain(value))

    def delete(self, table: str, key: bytes) -> None:
        self._change((table, key), None)

    def after_commit(self, callback: Callable[[], None]) -> None:
        with self._lock:
            count = self._write_count + bool(self._staged)
            if self._waiters or not self._is_settled(count):
                self._waiters.append((count, callback))
                return
        callback()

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

    def _change(self, entry: tuple[str, bytes], data: bytes | None) -> None:
        if not self._staged:
            self._post(self._hand_over)
        self._staged[entry] = data

    def _hand_over(self) -> None:
        staged, self._staged = self._staged, {}
        with self._lock:
            for entry, data in staged.items():
                if data is not None or entry in self._records:
                    self._changes[entry] = data
                else:
                    self._changes.pop(entry, None)
            self._write_count += bool(staged)
            if not self._is_down:
                self._lock.notify()

    def _is_settled(self, count: int) -> bool:
        return count <= self._durable_count or self._is_down or self._is_closed

    def _call_back(self) -> None:
        while self._waiters and self._is_settled(self._waiters[0][0]):
            try:
                self._waiters.popleft()[1]()
            except BaseException:
                self._post(self._call_back)
                raise

    def _post(self, callback: Callable[[], None]) -> None:
        if not self._is_closed:  # The loop may be gone.
            self._call_on_loop(callback)

    def _work(self) -> None:
        retry_s = _FIRST_RETRY_S
        is_last = False
        while not is_last:
            with self._lock:
                self._lock.wait_for(self._has_work, retry_s if self._is_down else _PROBE_S)
                is_last, count = self._is_closing, self._write_count
                changes, self._changes = self._changes, {}
                for entry, data in changes.items():
                    if data is None:
                        del self._records[entry]
                    else:
                        self._records[entry] = data
            self._store(changes, count)
            retry_s = min(2 * retry_s, _LAST_RETRY_S) if self._is_down else _FIRST_RETRY_S
        self._backend.close()

    def _has_work(self) -> bool:
        return self._is_closing or (self._durable_count < self._write_count and not self._is_down)

    def _store(self, changes: Changes, count: int) -> None:
        place = self._backend.place
        try:
            if self._is_down:
                self._backend.rewrite(self._records)
                self._settle(count, f"The journal in {place} works again, and is up to date.")
            else:
                self._backend.append(changes)
                self._settle(count)
                self._backend.compact(self._records)
        except Exception as error:
            if not self._is_down:
                cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
                self._settle(
                    None,
                    f"Cannot write the journal in {place}: {cause}. The cluster carries on and "
                    "the head keeps trying; until it succeeds, a restart of the head would lose "
                    "recent changes.",
                )

    def _settle(self, count: int | None, news: str = "") -> None:
        """Note that `count` writes are durable, or with None that an outage has begun."""
        with self._lock:
            self._is_down = count is None
            self._durable_count = count or self._durable_count
            has_waiters = bool(self._waiters)
        if news:
            self._post(partial(self._tell, news, count is None))
        if has_waiters:
            self._post(self._call_back)

    def _tell(self, news: str, is_outage: bool) -> None:
        self.outage = news if is_outage else None
        self._report(news)
