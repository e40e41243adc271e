"""The store's disk jobs. A spill file holds an object's bytes; its CRC-32 stays in the daemon."""

from __future__ import annotations

import errno
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from raylite._base.calls import call
from raylite._base.sessions import refuse_taken_path
from raylite._base.syscalls import punch_hole
from raylite._core.node.loop import Loop
from raylite._core.store.store import Blob
from raylite._daemon.threads import Done, Threads

Report = Callable[[str, Exception], None]

_CHUNK_BYTES = 4 << 20


class Disk:
    def __init__(
        self, loop: Loop, threads: Threads, arena_fd: int, folder: str, report: Report
    ) -> None:
        """`report` is told of the failures that the store works around, and no client hears of."""
        self._report = report
        self.later: Callable[[float, Callable[[], None]], object] = loop.later
        self._threads = threads
        self._arena_fd = arena_fd
        # Errors name the real folder, not the session's link to it.
        self._folder = os.path.realpath(folder)

    def spill(self, file: int, offset: int, size: int, done: Done) -> None:
        def write() -> int:
            with self._create(file) as fd:
                return _copy(self._arena_fd, offset, fd, 0, size)

        self._threads.run(write, partial(self._noted, "spill an object", done))

    def restore(
        self, file: int, offset: int | None, size: int, checksum: int | None, done: Done
    ) -> None:
        """Check a file, copying it to `offset` in the arena unless that is None."""

        def read() -> None:
            if checksum not in (self._read(file, offset, size), None):
                raise OSError(errno.EIO, "its checksum does not match", self._path(file))

        self._threads.run(read, done)

    def create(self, file: int, size: int, done: Done) -> None:
        """Make a file with all its blocks, since a full disk would crash a writer that maps it."""

        def allocate() -> None:
            with self._create(file) as fd:
                facts = call(os.fstatvfs, fd)
                # Check first, since an allocation that fails part-way fills the disk for other
                # programs meanwhile.
                if facts.f_blocks and facts.f_bfree * facts.f_frsize < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                call(os.posix_fallocate, fd, 0, size)

        self._threads.run(allocate, done)

    def checksum(self, file: int, size: int, done: Done) -> None:
        noted = partial(self._noted, "take an object's checksum", done)
        self._threads.run(partial(self._read, file, None, size), noted)

    def remove(self, file: int) -> None:
        def unlink() -> None:
            with suppress(FileNotFoundError):
                call(os.unlink, self._path(file))

        self._threads.run(unlink, partial(self._noted, "remove a spilled object", None))

    def punch(self, offset: int, size: int, done: Done) -> None:
        noted = partial(self._noted, "give the store's free memory back", done)
        self._threads.run(partial(punch_hole, self._arena_fd, offset, size), noted)

    @contextmanager
    def opened(self, blob: Blob) -> Iterator[tuple[int, int]]:
        """Give the descriptor and offset of a pinned blob's bytes, to a helper thread."""
        if blob.block is not None:
            yield self._arena_fd, blob.block.offset
        else:
            with call(open, self._path(blob.file), "r+b", 0) as file:
                yield file.fileno(), 0

    def _noted(self, action: str, done: Done | None, result: Any, error: Exception | None) -> None:
        if error is not None:
            self._report(action, error)
        if done is not None:
            done(result, error)

    def _path(self, file: int) -> str:
        return f"{self._folder}/{file}"

    def _read(self, file: int, offset: int | None, size: int) -> int:
        with call(open, self._path(file), "rb", 0) as source:
            target = None if offset is None else self._arena_fd
            try:
                return _copy(source.fileno(), 0, target, offset or 0, size)
            except OSError as error:
                error.filename = source.name
                raise

    @contextmanager
    def _create(self, file: int) -> Iterator[int]:
        path = self._path(file)
        # Cleaners of temporary folders remove folders that have long been empty.
        if not os.path.isdir(self._folder):
            refuse_taken_path(self._folder)
            call(os.makedirs, self._folder, 0o700, exist_ok=True)
        fd = call(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            try:
                yield fd
            finally:
                os.close(fd)
        except OSError as error:
            error.filename = path
            with suppress(OSError):
                os.unlink(path)
            raise


def _copy(source: int, source_at: int, target: int | None, target_at: int, size: int) -> int:
    """Return the checksum of `size` bytes, and write them to `target` if there is one."""
    # The buffer is mapped, not allocated: once malloc has freed a block this large, it keeps up to
    # twice as much for each thread.
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    buffer = memoryview(call(mmap.mmap, -1, min(size, _CHUNK_BYTES), flags))
    checksum = copied = 0
    while copied < size:
        count = call(os.preadv, source, [buffer[: size - copied]], source_at + copied)
        if not count:
            raise OSError(errno.EIO, f"it ends after {copied} of {size} bytes")
        if target is not None:
            count = call(os.pwrite, target, buffer[:count], target_at + copied)
        checksum = zlib.crc32(buffer[:count], checksum)
        copied += count
    return checksum
