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
    "freezer": {1: "freezer.state", 2: "cgroup.freeze"},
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
        divided = self.folder / cgroups.OTHERS_CGROUP  # As runc does for `kubectl exec`.
        ((divided if divided.exists() else self.folder) / "cgroup.procs").write_text("0")

    def set_limit(self, value):
        self.write(self.limit_path.name, value)

    def write(self, name, value):
        with (self.folder / name).open("r+") as file:
            file.write(str(value))

    def set(self, name, value):
        """Like `write`, but skip the test if this kernel or version of cgroups lacks the file."""
        if not (self.folder / name).exists():
            pytest.skip(f"cgroups here have no {name}")
        self.write(name, value)

    def _remove(self):
        for folder, _, _ in os.walk(self.folder, topdown=False):
            for pid in cgroups.read_text(f"{folder}/cgroup.procs").split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            with suppress(OSError):
                os.rmdir(folder)
        return not self.folder.exists()


@contextmanager
def child_cgroup(controller, limit=None, parent=None, suffix=""):
    """Yield a new cgroup, and afterwards kill its processes and remove it.

    Skip the test if the machine allows no new cgroup. A limit on memory allows no swap.
    """
    try:
        own = cgroups.ancestry(controller)[0]
        folder = Path(own.folder) if parent is None else parent.folder
        folder /= f"raylite-test-{os.getpid()}-{next(_numbers)}{suffix}"
        folder.mkdir()
    except (IndexError, OSError) as error:
        pytest.skip(f"cannot make a {controller} cgroup: {error}")
    group = Cgroup(folder, _LIMIT_FILES[controller][own.version])
    try:
        try:
            subprocess.run(["true"], preexec_fn=group.enter)
            if limit is not None:
                group.set_limit(limit)
                if controller == "memory" and cgroups.read_fields("/proc/meminfo")["SwapTotal"]:
                    group.write("memory.swappiness" if own.version == 1 else "memory.swap.max", 0)
        except (OSError, subprocess.SubprocessError) as error:
            pytest.skip(f"cannot use a {controller} cgroup: {error}")
        yield group
    finally:
        wait_until(group._remove)
