"""Keeps a running node's files from the programs that clean the temp folder.

- systemd-tmpfiles skips a folder that it cannot lock exclusively, so the node holds shared locks.
- tmpreaper, tmpwatch and `find -delete` go by timestamps, so the node renews the timestamps. The
  age of the session's lock file says when they are due, which is right even after the machine has
  slept.
- If files are removed all the same, the node puts back the files by which clients find and stop it.
  The contents of its logs and spill files are lost.
"""

from __future__ import annotations

import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from raylite._base.sessions import Session
from raylite._core.node.loop import Loop
from raylite._daemon.lifetime import Lifetime
from raylite._daemon.observe.reports import Reports
from raylite._daemon.pacing import until_beat
from raylite._daemon.threads import Threads
from raylite._protocol.settings import DaemonSettings

_CHECK_S = 5.0
_RENEW_S = 6 * 3600


class SessionFiles:
    def __init__(
        self,
        loop: Loop,
        threads: Threads,
        session: Session,
        settings: DaemonSettings,
        reports: Reports,
        lifetime: Lifetime,
        lock_fd: int,
        reopen: Callable[[list[str]], None],
    ) -> None:
        """Take over the session's lock, `lock_fd`. `reopen` gets the paths found missing."""
        self._loop = loop
        self._threads = threads
        self._session = session
        self._reports = reports
        self._lifetime = lifetime
        self._reopen_others = reopen
        self.lock_fd = lock_fd
        self._root = os.path.dirname(session.path)
        self._spill = os.path.realpath(session.spill)
        self._is_spill_elsewhere = os.path.islink(session.spill)
        cluster = settings["cluster"]
        self._state_folder = cluster["state_folder"] if cluster else None
        self._token_file = cluster["token_file"] if cluster else None
        self._folders = {  # Parents come first.
            folder: (os.lstat(folder), os.stat(folder))
            for folder in (*_down_to(session.logs), *_down_to(self._spill))
        }
        # A folder's lock protects all that is below the folder, unless the cleaner was told to
        # clean that very folder.
        guarded = [self._root, session.path, self._state_folder]
        guarded += [self._spill] * self._is_spill_elsewhere
        self._folder_locks: dict[str, int | None] = dict.fromkeys(filter(None, guarded))
        self._needed = [session.lock_path, session.socket_path, session.logs, session.spill]
        self._contents: dict[str, bytes] = {}
        if settings["is_standalone"]:
            with open(session.standalone_mark, "rb") as mark:
                self._contents[session.standalone_mark] = mark.read()
            self._needed.append(session.standalone_mark)
        if cluster and self._token_file and os.path.dirname(self._token_file) == self._root:
            self._contents[self._token_file] = cluster["token"] + b"\n"
        self._has_failed = False
        self._lock_folders()
        self._wait()

    def _wait(self) -> None:
        self._loop.later(
            until_beat(_CHECK_S), lambda: self._threads.run(self._check, self._checked)
        )

    def _check(self) -> list[str]:
        """Restore or renew the files, on a helper thread. Return the paths that were missing."""
        missing = [path for path in self._needed if _is_missing(path)]
        if self._lifetime.is_stopping:
            return []
        if missing:
            self._restore_files()
        elif time.time() - os.stat(self._session.lock_path).st_mtime > _RENEW_S:
            self._renew()
        self._lock_folders()
        return missing

    def _checked(self, missing: list[str] | None, error: Exception | None) -> None:
        if self._lifetime.is_stopping:
            return
        if missing:
            try:
                self._reopen(missing)
            except OSError as failure:
                error = failure
        if error is not None and not self._has_failed:
            self._reports.failure("put back the files that were removed", error)
        self._has_failed = error is not None
        self._wait()

    def _lock_folders(self) -> None:
        for folder, fd in self._folder_locks.items():
            # A cleaner may have locked the folder, or the file system has no locks.
            with suppress(OSError):
                if fd is not None and not os.fstat(fd).st_nlink:
                    os.close(fd)
                    fd = self._folder_locks[folder] = None
                if fd is None:
                    fd = self._folder_locks[folder] = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _renew(self) -> None:
        import glob

        now = time.time()
        files = [f"{self._root}/session_latest", f"{self._root}/dashboard_token"]
        files += filter(None, [self._token_file])
        if journal := self._state_folder:
            files += glob.glob(f"{glob.escape(journal)}/journal.*")
        trees = [self._session.path, *[self._spill] * self._is_spill_elsewhere]
        trees += glob.glob(f"{glob.escape(self._root)}/job-files-*")
        for lock in glob.glob(f"{glob.escape(self._root)}/runtime-envs-*/*.lock"):
            if _is_locked(lock):  # That entry of the cache is in use.
                trees += [lock, lock.removesuffix(".lock")]
        for path in (*files, *(path for tree in trees for path in _walk(tree))):
            with suppress(OSError):
                os.utime(path, (now, now), follow_symlinks=False)

    def _restore_files(self) -> None:
        from raylite._base.state import create_file

        for folder, originals in self._folders.items():
            _restore_folder(folder, *originals)
        with suppress(FileExistsError):
            os.symlink(self._session.name, f"{self._root}/session_latest")
        if self._is_spill_elsewhere:
            with suppress(FileExistsError):
                os.symlink(self._spill, self._session.spill)
        for path, data in self._contents.items():
            create_file(path, data)

    def _reopen(self, missing: list[str]) -> None:
        """Restore the lock last, since other processes take it to mean that the node answers."""
        session = self._session
        self._reopen_others(missing)
        if session.lock_path in missing:
            os.close(os.open(session.lock_path, os.O_WRONLY | os.O_CREAT, 0o600))
            old_fd, self.lock_fd = self.lock_fd, session.lock()
            os.close(old_fd)
        self._reports.problem(
            None,
            f"Files were removed from {session.path} while its node ran. The node has put back "
            "what it needs, but not its earlier logs and spilled objects. Keep that folder from "
            "whatever removed them, or name another in RAYLITE_TMPDIR.",
        )


def _is_missing(path: str) -> bool:
    """Return whether the path is gone. Any other failure of stat() does not count."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _down_to(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [] if parent == path else [*_down_to(parent), path]


def _restore_folder(folder: str, entry: os.stat_result, original: os.stat_result) -> None:
    """Make a folder again, and check its owner, since in /tmp another user may take the name.

    The mode is set again, since another thread may have made the folder with a wider one.
    """
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    info = os.stat(folder)
    if {info.st_uid, os.lstat(folder).st_uid} - {entry.st_uid, original.st_uid, os.geteuid()}:
        raise PermissionError(f"{folder} now belongs to another user. Restart the node.")
    if info.st_uid == os.geteuid() and stat.S_IMODE(original.st_mode) == 0o700:
        os.chmod(folder, 0o700)


def _is_locked(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _walk(top: str) -> Iterator[str]:
    yield top
    for folder, folders, files in os.walk(top):
        yield from (f"{folder}/{name}" for name in folders + files)
