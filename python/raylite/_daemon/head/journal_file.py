"""The journal as an append-only file of Redis commands.

The first command sets the version. Each batch ends with a seal: a command that sets the field "crc"
of the journal's own hash to the batch's CRC-32. Only sealed batches count. What follows the last
good batch is a torn write if it contains no seal, and otherwise damage.

The head locks the file, and also journal.lock, which a rewrite does not replace. Either file may be
removed while the head runs, so the head checks at each write that the journal's path still leads to
its own file.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from raylite._base import durable
from raylite._base.memory import format_bytes
from raylite._base.sessions import refuse_taken_path
from raylite._daemon.head.journal import Changes, Records, StoreError, TakenOverError, apply
from raylite._daemon.head.resp import Keys, check_version, pack, unpack

_COMPACT_BYTES = 1 << 20
_SEAL = re.compile(rb":_journal\r\n\$3\r\ncrc\r\n\$8\r\n.{8}\r\n", re.DOTALL)


class FileBackend:
    remedy = "Check that disk, and that the head can write to that folder."

    def __init__(self, folder: str, name: str, report: Callable[[str], None]) -> None:
        self._folder = os.path.abspath(folder)
        self.place = f"{self._folder}/journal.aof"
        self._draft = f"{self.place}.new"
        self._keys = Keys(name)
        self._report = report
        self._fd = self._lock_fd = -1
        self._size_bytes = 0
        self._review_bytes = _COMPACT_BYTES
        self._is_torn = False  # Bytes of a failed write may follow the good part.
        self._is_folder_synced = True
        self._has_old_records = False

    def load(self) -> Records:
        with self._opening():
            self._lock_folder()
            self._fd = os.open(self.place, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with open(self._fd, "rb", closefd=False) as file:
                data = file.read()
        records, self._size_bytes = self._replay(data)
        self._has_old_records = True
        with self._opening():
            self._remove_draft()
            os.fchmod(self._fd, 0o600)
            if not self._size_bytes:
                self._rewrite(records)
            elif self._size_bytes < len(data):
                os.ftruncate(self._fd, self._size_bytes)
                self._report(
                    f"Dropped an unfinished write of {len(data) - self._size_bytes} bytes from "
                    f"the end of {self.place}."
                )
            os.fdatasync(self._fd)  # A killed head may have left its last batch in the cache.
        return records

    def write(self, records: Records, changes: Changes) -> None:
        with _naming_a_full_disk("Make room on that disk."):
            if not self._is_in_place():
                self._refuse_taken_folder()
                self._rewrite(records)
                self._report(f"The journal {self.place} was removed, and has been written again.")
            if self._is_torn:
                os.ftruncate(self._fd, self._size_bytes)
            if changes:
                data = self._seal(b"".join(self._keys.command(*item) for item in changes.items()))
                self._is_torn = self._has_old_records = True
                with open(self._fd, "ab", closefd=False) as file:
                    file.write(data)
                os.fdatasync(self._fd)
                self._size_bytes += len(data)
            self._is_torn = False
            self._sync_folder()
            if not self._is_in_place():
                raise OSError("the file was removed")

    def has_garbage(self, records: Records) -> bool:
        """Measuring takes a pass over the tables, so it is done once the file has grown by half."""
        if self._size_bytes < self._review_bytes:
            return False
        self._review_bytes = self._size_bytes * 3 // 2
        return self._size_bytes > 2 * self._live_bytes(records)

    def purge(self, records: Records) -> None:
        if not self._has_old_records:
            return
        if not self._is_in_place():
            self._refuse_taken_folder()
        size_bytes, disk = self._live_bytes(records), shutil.disk_usage(self._folder)
        with _naming_a_full_disk(
            f"Make room on that disk for a copy of {format_bytes(size_bytes)}."
        ):
            # A copy that cannot fit would fill the disk, and fail other programs' writes. Some file
            # systems report a total size of 0.
            if disk.total and disk.free < size_bytes:
                raise OSError(errno.ENOSPC, "")
            self._rewrite(records)

    def close(self) -> None:
        for fd in (self._fd, self._lock_fd):
            with suppress(OSError):
                os.close(fd)
        self._fd = self._lock_fd = -1

    def _live_bytes(self, records: Records) -> int:
        overhead = len(self._seal(self._keys.command(("", b""), b"")))
        return sum(overhead + len(t) + len(key) + len(data) for (t, key), data in records.items())

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise OSError(
                f"Another head is using the journal {self.place}. End it with `raylite stop`, or "
                "give this one another folder with --state-dir."
            ) from None
        except OSError as error:
            raise OSError(
                f"Cannot open the journal {self.place}: {error.strerror}. Its folder must be "
                "writable and have room; --state-dir chooses another."
            ) from None

    def _lock_folder(self) -> None:
        path = f"{self._folder}/journal.lock"
        with suppress(FileNotFoundError):
            if self._lock_fd >= 0 and os.path.samestat(os.stat(path), os.fstat(self._lock_fd)):
                return
        os.makedirs(self._folder, 0o700, exist_ok=True)
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock_fd, fd = fd, self._lock_fd
        finally:
            with suppress(OSError):
                os.close(fd)

    def _is_in_place(self) -> bool:
        """Return False if the file is gone, and raise if another file has taken its path."""
        try:
            if os.path.samestat(os.stat(self.place), os.fstat(self._fd)):
                return True
        except FileNotFoundError:
            return False
        raise TakenOverError(
            f"its journal {self.place} was replaced, by another head or by hand. Give each head a "
            "folder of its own with --state-dir"
        )

    def _refuse_taken_folder(self) -> None:
        try:
            refuse_taken_path(self.place)
        except PermissionError as error:
            remedy = "Have that folder removed, and the head will write its journal again."
            raise StoreError(str(error.strerror), remedy) from None

    def _rewrite(self, records: Records) -> None:
        self._lock_folder()
        self._remove_draft()
        fd = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            with open(fd, "ab", closefd=False) as file:
                file.write(self._seal(self._keys.set_version))
                # Each record has its own seal, so that a file cut short loses only its end.
                file.writelines(self._seal(self._keys.command(*item)) for item in records.items())
                size_bytes = file.tell()
            os.fdatasync(fd)
            self._is_in_place()
            os.replace(self._draft, self.place)
            self._fd, fd = fd, self._fd
            self._size_bytes = size_bytes
            self._review_bytes = max(_COMPACT_BYTES, size_bytes * 3 // 2)
            self._is_torn = self._has_old_records = self._is_folder_synced = False
        finally:
            os.close(fd)
            self._remove_draft()
        self._sync_folder()

    def _sync_folder(self) -> None:
        if not self._is_folder_synced:
            durable.sync(durable.parents(self.place))
            self._is_folder_synced = True

    def _remove_draft(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._draft)

    def _seal(self, batch: bytes) -> bytes:
        return batch + pack(b"HSET", self._keys.meta, b"crc", b"%08x" % zlib.crc32(batch))

    def _replay(self, data: bytes) -> tuple[Records, int]:
        """Return the tables, and the size of the good part of `data`."""
        records: Records = {}
        if self._seal(self._keys.set_version).startswith(data):
            return records, 0
        self._check_header(next(unpack(data), ([], 0))[0])
        changes: Changes = {}
        good = at = 0
        for command, end in unpack(data):
            start, at = at, end
            match command:
                case [b"HSET", self._keys.meta, b"crc", _]:
                    if self._seal(data[good:start]) != data[good:at]:
                        break
                    apply(changes, records)
                    changes, good = {}, at
                case [b"HSET", key, field, value] if table := self._keys.table(key):
                    changes[table, field] = value
                case [b"HDEL", key, field] if table := self._keys.table(key):
                    changes[table, field] = None
        if not good or _SEAL.search(data, good):
            raise self._damage(good)
        return records, good

    def _check_header(self, command: list[bytes]) -> None:
        match command:
            case [b"HSET", key, b"version", version] if key.endswith(b":_journal"):
                check_version(version, self.place)
                if key != self._keys.meta:
                    name = key.removeprefix(b"raylite:").removesuffix(b":_journal")
                    raise OSError(
                        f"The journal {self.place} belongs to the cluster "
                        f"{name.decode(errors='replace')!r}. Move it away to start an "
                        "empty cluster."
                    )
            case _:
                raise self._damage(0)

    def _damage(self, good: int) -> OSError:
        return OSError(
            f"The journal {self.place} is damaged after byte {good}, and was left as it is. "
            "Restore a backup, move it away to start an empty cluster, or give up the later "
            f"changes with: truncate -s {good} {self.place}"
        )


@contextmanager
def _naming_a_full_disk(remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StoreError(os.strerror(error.errno), remedy) from None
        raise
