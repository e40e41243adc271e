"""Waits until files are on the disk. A new file needs its entry in each folder above it too."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from raylite._base.syscalls import syncfs

# From this many paths on, one syncfs() replaces their fsync()s. It is many times faster for the
# files of a thousand short trials, but it also waits for what other programs have written.
_MANY_PATHS = 128


def sync(paths: Iterable[str]) -> None:
    """Sync these files and folders, which share a file system."""
    paths = iter(paths)
    first = list(islice(paths, _MANY_PATHS))
    if len(first) < _MANY_PATHS or not any(_sync(path, syncfs) for path in first):
        for path in {*first, *paths}:
            _sync(path, os.fsync)


def parents(path: str) -> Iterator[str]:
    """Yield the folders above `path` on its file system. Any of them may be new."""
    path = os.path.realpath(path)
    while not os.path.ismount(path):
        path = os.path.dirname(path)
        yield path


def _sync(path: str, call: Callable[[int], None]) -> bool:
    """Return False for a path that has been deleted meanwhile, or that this user cannot read."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        call(fd)
    except OSError as error:
        # Some shared and FUSE file systems cannot sync, or cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(fd)
    return True
