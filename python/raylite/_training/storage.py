"""Local writes that survive a power cut, and name their folder when they fail.

Every trial's process imports this module, so its imports must stay light.
"""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from raylite._base.durable import sync

STAGING_FOLDER = ".unsynced_checkpoint"  # Holds a checkpoint until that has been synced.
TO_MOVE_TEMP = "TMPDIR chooses the folder for temporary files."

# The other errors of a write, such as a lack of permission, name their path by themselves.
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO
_CHECK_DISK = (
    "Check its file system with `df -h`, `df -i` and `dmesg`, or use a folder on another one."
)


class WriteError(OSError):
    """Has the errno of a failed write, and a message with the folder and the remedy."""

    then = ""


@contextmanager
def writing(folder: str | os.PathLike[str], then: str = "") -> Iterator[None]:
    """Explain a write in `folder` that the disk refuses. `then` is added to the remedy."""
    try:
        yield
    except WriteError as error:
        if not error.then and then:  # The outer caller knows more about how to go on.
            error.then, error.strerror = then, f"{error.strerror} {then}"
        raise
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        from raylite._base.limits import explain_refusal

        cause, folder = os.strerror(error.errno), os.path.abspath(folder)
        remedy = explain_refusal(OSError(error.errno, cause, folder)) or _CHECK_DISK
        text = f"Could not write in {folder}: {cause}. {remedy} {then}"
        explained = WriteError(error.errno, text.rstrip())
        explained.then = then
        raise explained from error


@contextmanager
def replacing(path: str, is_durable: bool = True, suffix: str = ".new") -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole."""
    unfinished = path + suffix
    try:
        with open(unfinished, "wb") as file:
            yield file
        if is_durable:
            sync([unfinished])
        os.replace(unfinished, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(unfinished)
        raise
    if is_durable:
        sync([os.path.dirname(os.path.abspath(path))])


def take_lock(fd: int) -> bool:
    """Lock a run's open folder for one program, and return False if another has it."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks.
    return True


def release_lock(fd: int) -> None:
    with suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing would not do: a forked child may share `fd`.


def tree(folder: str, skips: Callable[[str], bool] | None = None) -> Iterator[str]:
    """Yield a folder, and the files and folders in it at any depth. Links are not followed.

    `skips` is asked about the names at the top.
    """
    yield folder
    with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as listing:
        for entry in listing:
            if skips is not None and skips(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from tree(entry.path)
            elif entry.is_file(follow_symlinks=False):
                yield entry.path


def copy_tree(source: str, target: str, may_link: bool = False) -> None:
    """Unlike `shutil.copytree`, this stops at the first error, and keeps its errno."""
    import shutil

    os.makedirs(target, exist_ok=True)
    for name in os.listdir(source):
        old, new = os.path.join(source, name), os.path.join(target, name)
        if os.path.isdir(old):
            copy_tree(old, new, may_link)
            continue
        if may_link:
            with suppress(OSError):  # Some file systems have no hard links.
                os.link(old, new)
                continue
        shutil.copy2(old, new)


def stage_checkpoint(run_folder: str) -> str:
    """Return where to write a checkpoint for `publish_checkpoint`."""
    staged = os.path.join(run_folder, STAGING_FOLDER)
    _remove_leftover(staged)  # A write may have failed, or a driver may have been killed.
    return staged


def publish_checkpoint(staged: str, path: str) -> None:
    """Sync a checkpoint and then rename it, so that a folder at `path` is always whole."""
    sync(tree(staged))
    _remove_leftover(path)  # A driver may have ended before its journal named the checkpoint.
    os.rename(staged, path)
    run_folder = os.path.dirname(path)
    sync([run_folder, os.path.dirname(run_folder)])


def _remove_leftover(folder: str) -> None:
    if os.path.exists(folder):
        import shutil

        shutil.rmtree(folder)
