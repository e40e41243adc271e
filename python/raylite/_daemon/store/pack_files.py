"""Writes and reads the blobs of packs, for `raylite._core.scheduler.packs`."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._base.calls import call
from raylite._core.scheduler.records import Record
from raylite._core.store.store import Blob, Store
from raylite._daemon.store.disk import Disk
from raylite._daemon.store.errors import StoreErrors
from raylite._daemon.threads import Done, Threads

Callback = Callable[[Any, bytes | None], None]  # Gets a result, or None and an error value.


class PackFiles:
    def __init__(self, store: Store, disk: Disk, threads: Threads, errors: StoreErrors) -> None:
        self._store = store
        self._disk = disk
        self._threads = threads
        self._errors = errors

    def write(self, contents: bytearray, done: Callback) -> None:
        def write(fd: int, start: int) -> None:
            if call(os.pwrite, fd, contents, start) != len(contents):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def allocated(blob: Blob | None, error: Exception | None) -> None:
            if blob is None:
                fail(error)
            else:
                self._run(blob, write, partial(written, blob))

        def written(blob: Blob, _: None, error: Exception | None) -> None:
            if error is None:
                self._store.seal(blob)
                done(blob, None)
            else:
                self._store.discard(blob)
                self._store.unpin(blob)
                fail(error)

        def fail(error: Exception | None) -> None:
            assert error is not None
            done(None, self._errors.full(len(contents), error, "small values"))

        self._store.allocate(len(contents), allocated)

    def read(
        self, blob: Blob, offset: int, size: int, record: Record | None, done: Callback
    ) -> None:
        def read(fd: int, start: int) -> bytes:
            if len(data := call(os.pread, fd, size, start + offset)) != size:
                raise OSError(errno.EIO, "its file has been cut short")
            return data

        def restored(error: Exception | None) -> None:
            if error is None:
                self._run(blob, read, finish)
            else:
                finish(None, error)

        def finish(data: bytes | None, error: Exception | None) -> None:
            self._store.unpin(blob)
            done(data, None if error is None else self._errors.unreadable(record, error))

        self._store.pin(blob)
        self._store.restore(blob, restored)

    def _run(self, blob: Blob, job: Callable[[int, int], Any], done: Done) -> None:
        """Run `job` with a pinned blob's descriptor and offset: at once, unless that is on disk."""

        def run() -> Any:
            with self._disk.opened(blob) as place:
                return job(*place)

        if blob.block is None:
            self._threads.run(run, done)
            return
        try:
            result = run()
        except OSError as error:
            done(None, error)
        else:
            done(result, None)
