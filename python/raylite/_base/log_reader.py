"""Reads a log and its rotated backups as one stream, while it is being written.

A name is only ever opened directly inside the log folder, and only if it is a regular file there.
A reader's place names its file by inode, which survives rotation, and by the bytes just before the
place, since a new file may get the inode of one that was removed.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

Place = tuple[int, int, bytes]  # An inode, an offset, and the bytes before that.

_CHUNK_BYTES = 1 << 18
_MARK_BYTES = 64
_BACKUPS = 9
_NOT_A_LOG = errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.ENAMETOOLONG


class _File(NamedTuple):
    fd: int
    inode: int
    size: int

    def place(self, offset: int) -> Place:
        count = min(offset, _MARK_BYTES)
        return self.inode, offset, os.pread(self.fd, count, offset - count)


def is_plain_name(name: str) -> bool:
    with suppress(UnicodeError):
        encoded = os.fsencode(name)
        return encoded not in (b"", b".", b"..") and b"/" not in encoded and b"\0" not in encoded
    return False


def list_files(folder: str) -> list[tuple[str, int, float]]:
    """Return the name, size and time of change of each log."""
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                info = entry.stat(follow_symlinks=False)
                if stat.S_ISREG(info.st_mode):
                    found.append((entry.name, info.st_size, info.st_mtime))
    return found


def locate(folder: str, name: str, line_count: int) -> tuple[Place, int] | None:
    """Return where the last so many lines begin (-1 for all), and how many bytes follow."""
    with _open_family(folder, name) as files:
        if not files:
            return None
        index, offset = _last_lines(files, line_count)
        return files[index].place(offset), sum(file.size for file in files[index:]) - offset


def read(folder: str, name: str, place: Place | None) -> tuple[bytes, Place | None, bool]:
    """Return the next bytes, the place after them, and whether some before them are gone."""
    with _open_family(folder, name) as files:
        index, offset, has_gap = 0, 0, False
        if place is not None and files:
            here = (n for n, file in enumerate(files) if file.place(place[1]) == place)
            if (found := next(here, None)) is None:
                has_gap = True
            else:
                index, offset = found, place[1]
        for file in files[index:]:
            data = os.pread(file.fd, _CHUNK_BYTES, offset)
            if data or file is files[-1]:
                return data, file.place(offset + len(data)), has_gap
            offset = 0
        return b"", place, False


def _last_lines(files: list[_File], count: int) -> tuple[int, int]:
    if count <= 0:
        return (0, 0) if count else (len(files) - 1, files[-1].size)
    skipped = 1  # The last byte belongs to the last line, even if it is a newline.
    for index, file in reversed(list(enumerate(files))):
        end = file.size
        if end:
            end, skipped = end - skipped, 0
        while end:
            start = max(end - _CHUNK_BYTES, 0)
            block = os.pread(file.fd, end - start, start)
            if (found := block.count(b"\n")) >= count:
                return index, start + len(block.rsplit(b"\n", count)[0]) + 1
            count, end = count - found, start
    return 0, 0


@contextmanager
def _open_family(folder: str, name: str) -> Iterator[list[_File]]:
    """Yield a log's files, oldest first.

    They are opened in the direction in which rotation moves them, so none is missed.
    """
    files: dict[int, _File] = {}
    names = [name, *(f"{name}.{number + 1}" for number in range(_BACKUPS))]
    with ExitStack() as cleanup:
        for each in names if is_plain_name(name) else ():
            try:
                fd = os.open(f"{folder}/{each}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except OSError as error:
                if error.errno in _NOT_A_LOG:
                    continue
                raise
            cleanup.callback(os.close, fd)
            info = os.fstat(fd)
            if stat.S_ISREG(info.st_mode):
                files.setdefault(info.st_ino, _File(fd, info.st_ino, info.st_size))
        yield list(reversed(files.values()))
