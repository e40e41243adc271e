"""Gets the head's address and the token from rank 0 to the other ranks, in a private file.

The file goes in a folder that the ranks share. Failing that, `sbcast` copies it to each machine.
"""

from __future__ import annotations

import glob
import json
import os
import subprocess
import time
from contextlib import suppress
from typing import Any

from raylite._base.tokens import TokenError, join_token
from raylite._ops.slurm.step import Step

_PREFIX = ".raylite-slurm-"
_STALE_S = 24 * 3600


class Rendezvous:
    def __init__(self, step: Step, shared_folder: str, own_folder: str) -> None:
        """`own_folder` is private, and has the same path on every machine."""
        self.shared_path = f"{shared_folder}/{_PREFIX}{step.name}"
        self.problems: dict[str, str] = {}  # By the way of sending or reading the file.
        self._step = step
        self._own_path = f"{own_folder}/{_PREFIX}{step.name}"
        self._source = f"{self._own_path}.source"
        self._broadcast: subprocess.Popen[str] | None = None

    def publish(self, contents: dict[str, Any]) -> bool:
        """Write the file, and return whether every rank should find it without sbcast."""
        _write(self._own_path if self._step.has_one_machine else self._source, contents)
        if self._step.has_one_machine:
            return True
        try:
            _write(self.shared_path, contents)
        except OSError as error:
            self.problems["shared"] = f"Cannot write {self.shared_path}: {error.strerror}."
        return not self.problems

    def broadcast(self) -> None:
        """Start a copy to every machine, unless one is under way."""
        if self._broadcast is not None:
            if self._broadcast.poll() is None:
                return
            if self._broadcast.returncode == 0:
                self.problems.pop("sbcast", None)
                return
            self.problems["sbcast"] = f"sbcast failed: {self._broadcast.communicate()[1].strip()}"
        command = ["sbcast", "--force", "--preserve", f"--jobid={self._step.id}"]
        try:
            self._broadcast = subprocess.Popen(
                [*command, self._source, self._own_path],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
        except OSError as error:
            self._broadcast = None
            self.problems["sbcast"] = f"Cannot run sbcast: {error.strerror}."

    def read(self) -> dict[str, Any] | None:
        for path in (self._own_path, self.shared_path):
            with suppress(OSError):  # Opening the folder makes NFS forget that a file was missing.
                os.close(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
            if os.path.exists(path):
                try:
                    return dict(json.loads(join_token("", path)))  # Checks the owner and mode.
                except (TokenError, ValueError) as error:  # sbcast may be in mid-write.
                    self.problems[path] = str(error)
        return None

    def withdraw(self) -> None:
        """Remove the copies that this rank is in charge of."""
        if self._broadcast is not None:
            self._broadcast.kill()
            self._broadcast.communicate()
            self._broadcast = None
        paths = [self._own_path] * self._step.is_first_here
        for path in paths + [self.shared_path, self._source] * (self._step.rank == 0):
            with suppress(OSError):
                os.unlink(path)


def _write(path: str, contents: dict[str, Any]) -> None:
    """Write atomically, and only once the file is known to be closed to other users."""
    for old in glob.glob(f"{glob.escape(os.path.dirname(path))}/{_PREFIX}*"):  # Of killed jobs.
        with suppress(OSError):
            info = os.lstat(old)
            if info.st_uid == os.geteuid() and time.time() - info.st_mtime > _STALE_S:
                os.unlink(old)
    draft = f"{path}.{os.urandom(8).hex()}"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "w") as file:
            if os.fstat(fd).st_mode & 0o077:
                raise PermissionError(0, "its file system cannot keep a file from other users")
            json.dump(contents, file)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
