"""A machine's cache of packages and virtual environments, shared by one user's nodes.

An entry is a folder with a lock file beside it. A process that uses the entry holds a shared flock,
and one that builds or removes it an exclusive flock, so a death leaves no stale lock. An entry is
built in place, since a virtual environment cannot be moved, and counts only once it has a manifest.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from raylite._base.memory import mebibytes_in
from raylite._base.sessions import private_folder

JOB_PREFIX = "job-"  # Starts the key of each entry that no later job can use.
LIMIT_VARIABLE = "RAYLITE_ENV_CACHE_MIB"
_LIMIT_MIB = 10 << 10
_KEPT_OF_ENDED_JOBS = 10
_MANIFEST = "manifest.json"
_POLL_S = 0.05


def package_keys(job_id: str, digest: str) -> tuple[str, str, str]:
    """Return the keys of a package's zip, of its copy for py_modules, and of a job's copy."""
    return f"package-{digest}", f"modules-{digest}", f"{JOB_PREFIX}{job_id}-{digest}"


class Cache:
    def __init__(self, root: str, on_wait: Callable[[], None]) -> None:
        self.folder = private_folder(f"{root}/runtime-envs-v1-{os.geteuid()}")
        self.locks: dict[str, int] = {}  # The entries in use here, by name.
        self._on_wait = on_wait

    def obtain(self, key: str, build: Callable[[str], None], may_change: bool = False) -> str:
        """Return the path of an entry's content, which `build` creates if need be.

        The entry stays for as long as any process has its descriptor in `locks`.
        """
        for attempt in count():
            name = f"{key}-{attempt}" if attempt else key
            if name in self.locks or self._take(name, build, may_change):
                break
        return f"{self.folder}/{name}/content"

    def trim(self) -> None:
        """Remove what is unfinished, and the least recently used until the rest fits."""
        share_mib = shutil.disk_usage(self.folder).total >> 22
        room = mebibytes_in(LIMIT_VARIABLE, min(_LIMIT_MIB, share_mib))
        unused = []
        for name in [each[:-5] for each in os.listdir(self.folder) if each.endswith(".lock")]:
            with suppress(FileNotFoundError):
                used_at = os.stat(f"{self.folder}/{name}.lock").st_mtime
                manifest = self._manifest(name)
                size = sum((manifest or {}).values())
                if (fd := self._lock(name, fcntl.LOCK_EX)) is None:
                    room -= size
                else:
                    os.close(fd)
                    unused.append((used_at, name, None if manifest is None else size))
        of_jobs = 0
        for _, name, known_size in sorted(unused, reverse=True):
            of_jobs += name.startswith(JOB_PREFIX)
            is_old = name.startswith(JOB_PREFIX) and of_jobs > _KEPT_OF_ENDED_JOBS
            if known_size is not None and known_size <= room and not is_old:
                room -= known_size
            else:
                self._evict(name)

    def erase(self, key: str) -> bool:
        """Remove an entry, with the copies made when it was damaged. Return False if in use."""
        pattern = re.compile(rf"({re.escape(key)}(-\d+)?)\.lock")
        names = [match[1] for each in os.listdir(self.folder) if (match := pattern.fullmatch(each))]
        return sum(map(self._evict, names)) == len(names)

    def _evict(self, name: str) -> bool:
        if (fd := self._lock(name, fcntl.LOCK_EX)) is None:
            return False
        try:
            self._remove(name)
            os.unlink(f"{self.folder}/{name}.lock")
        finally:
            os.close(fd)
        return True

    def _take(self, name: str, build: Callable[[str], None], may_change: bool) -> bool:
        """Return False if the entry is damaged, and cannot be built anew because it is in use."""
        while True:
            manifest = None
            if (fd := self._lock(name, fcntl.LOCK_SH)) is not None:
                manifest = self._manifest(name)
                if manifest is not None and (may_change or self._is_whole(name, manifest)):
                    os.utime(fd)
                    self.locks[name] = fd
                    return True
                os.close(fd)
                # Not a blocking lock: a quicker builder goes on to hold a shared one for long.
                fd = self._lock(name, fcntl.LOCK_EX)
            if fd is not None:
                try:
                    if self._manifest(name) == manifest:
                        self._build(name, build)
                finally:
                    os.close(fd)
            elif manifest is not None:
                return False
            else:
                self._on_wait()
                time.sleep(_POLL_S)

    def _build(self, name: str, build: Callable[[str], None]) -> None:
        entry = f"{self.folder}/{name}"
        self._remove(name)
        os.mkdir(entry)
        try:
            build(f"{entry}/content")
            paths = [f"{folder}/{each}" for folder, _, names in os.walk(entry) for each in names]
            sizes = {path[len(entry) :]: os.lstat(path).st_size for path in paths}
            with open(f"{entry}/{_MANIFEST}", "w") as file:  # A torn manifest does not parse.
                json.dump(sizes, file)
        except BaseException:
            self._remove(name)
            raise

    def _lock(self, name: str, kind: int) -> int | None:
        path = f"{self.folder}/{name}.lock"
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), os.stat(path)):  # The file may have been replaced.
                return fd
        os.close(fd)
        return None

    def _manifest(self, name: str) -> dict[str, int] | None:
        try:
            with open(f"{self.folder}/{name}/{_MANIFEST}") as file:
                return dict(json.load(file))
        except (FileNotFoundError, ValueError):
            return None

    def _is_whole(self, name: str, manifest: dict[str, int]) -> bool:
        """Compare sizes, since a /tmp cleaner, a power cut or a task may damage an entry."""
        try:
            return all(
                os.lstat(f"{self.folder}/{name}{path}").st_size == size
                for path, size in manifest.items()
                if "/__pycache__/" not in path
            )
        except OSError:
            return False

    def _remove(self, name: str) -> None:
        entry = f"{self.folder}/{name}"
        with suppress(FileNotFoundError):
            os.unlink(f"{entry}/{_MANIFEST}")
        shutil.rmtree(entry, ignore_errors=True)
        for folder, names, _ in os.walk(entry):  # A task may have made folders read-only.
            for path in (f"{folder}/{each}" for each in names):
                if not os.path.islink(path):
                    with suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(entry, ignore_errors=True)
