"""Real limits, in new children of this process's own cgroups."""

import itertools
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from raylite._base import cgroups
from support.waiting import wait_until

# By controller and cgroup version. A CPU limit is in microseconds out of 100,000.
_LIMIT_FILES = {
    "cpu": {1: "cpu.cfs_quota_us", 2: "cpu.max"},
    "memory": {1: "memory.limit_in_bytes", 2: "memory.max"},
    "pids": {1: "pids.max", 2: "pids.max"},
}
_numbers = itertools.count()


class Cgroup:
    def __init__(self, folder, limit_file):
        self.folder = folder
        self.limit_path = folder / limit_file

    def enter(self):
        """Move the calling process into this cgroup. Pass this method as a `preexec_fn`."""
        (self.folder / "cgroup.procs").write_text("0")

    def set_limit(self, value):
        with self.limit_path.open("r+") as file:
            file.write(str(value))

    def _remove(self):
        for pid in (self.folder / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        with suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()


@contextmanager
def child_cgroup(controller, limit=None, parent=None):
    """Yield a new cgroup, and afterwards kill its processes and remove it.

    Skip the test if the machine allows no new cgroup.
    """
    try:
        own = cgroups.ancestry(controller)[0]
        folder = Path(own.folder) if parent is None else parent.folder
        folder /= f"raylite-test-{os.getpid()}-{next(_numbers)}"
        folder.mkdir()
    except (IndexError, OSError) as error:
        pytest.skip(f"cannot make a {controller} cgroup: {error}")
    group = Cgroup(folder, _LIMIT_FILES[controller][own.version])
    try:
        try:
            subprocess.run(["true"], preexec_fn=group.enter)
            if limit is not None:
                group.set_limit(limit)
        except (OSError, subprocess.SubprocessError) as error:
            pytest.skip(f"cannot use a {controller} cgroup: {error}")
        yield group
    finally:
        wait_until(group._remove)
