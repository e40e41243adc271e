"""A cgroup for the workers, where memory.oom.group would have the kernel kill a whole node.

The kernel looks for that flag only from its victim's cgroup up to the cgroup whose limit was
reached. So the workers get a cgroup below the node's, with a limit that is reached first, and the
kernel then kills one worker. A cgroup with processes of its own cannot give its children limits, so
all the other processes move to a second child. The limits of the node's cgroup still bind both.

The nodes in one cgroup share the two children. Each holds a shared lock on the cgroup's folder, and
the last to end puts everything back.
"""

from __future__ import annotations

import fcntl
import os
import signal
import time
from contextlib import suppress
from typing import NoReturn

from raylite._base.cgroups import (
    OTHERS_CGROUP,
    WORKERS_CGROUP,
    ancestry,
    read_fields,
    read_int,
    read_text,
)
from raylite._base.memory import MemoryGauge, v2_used_bytes

_CHILDREN = WORKERS_CGROUP, OTHERS_CGROUP
_PATIENCE_S = 2.0  # For processes that fork or exit while they are moved, and for the lock.
# The workers' limit leaves the others this much to grow by until it is next fitted. The share is
# less than the monitor's default margin, since the monitor chooses victims better than the kernel.
_RESERVE_SHARE, _LEAST_RESERVE_BYTES = 0.04, 16 << 20
_STEP_BYTES = 1 << 20


class Keeper:
    """Divides the daemon's cgroup, where that is needed and allowed, until the daemon ends.

    A child process undoes the division, so that this happens even if the daemon is killed. If both
    are killed, the next node in that cgroup takes the division over.
    """

    def __init__(self) -> None:
        """The daemon must have no thread yet, and no fork server."""
        self._pid = 0
        gauge = MemoryGauge()
        if gauge.oom_group is None or not _may_divide(folder := gauge.groups[0].folder):
            return
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                reader, self._writer = os.pipe()
                self._pid = os.fork()
                if not self._pid:
                    _keep(folder, lock, reader)
                os.close(reader)
                if _share_lock(lock) and _divide(folder):
                    fit_limit(f"{folder}/{WORKERS_CGROUP}", gauge)
                else:
                    self.close()
            finally:
                os.close(lock)  # The child's copy holds the lock.

    def close(self) -> None:
        if self._pid:
            os.close(self._writer)
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            self._pid = 0


def workers_folder(gauge: MemoryGauge) -> str | None:
    """The workers' cgroup, if the cgroup of this gauge is divided."""
    if gauge.oom_group is None:
        return None
    folder = f"{gauge.groups[0].folder}/{WORKERS_CGROUP}"
    return folder if os.path.exists(f"{folder}/memory.max") else None


def join_workers() -> None:
    """Move this process to the workers' cgroup, if there is one.

    A move can take tens of milliseconds, so a fork server moves, and its workers are born there.
    """
    if f"/{OTHERS_CGROUP}\n" in read_text("/proc/self/cgroup"):
        with suppress(OSError, IndexError):
            _write(f"{ancestry('memory')[0].folder}/{WORKERS_CGROUP}/cgroup.procs", "0")


def fit_limit(folder: str, gauge: MemoryGauge) -> None:
    """Let the workers' cgroup have the memory that the others leave, less a reserve."""

    def measure() -> int:
        return v2_used_bytes(folder, read_fields(f"{folder}/memory.stat"))

    before = measure()
    *groups, machine = gauge.usages()
    after = measure()
    spare = min(
        usage.headroom() - max(usage.limit_bytes * _RESERVE_SHARE, _LEAST_RESERVE_BYTES)
        for usage in [*groups, machine.with_swap()]
        if usage.is_fatal
    )
    if abs(after - before) > _LEAST_RESERVE_BYTES:
        return  # This thread was held up between the readings, so they do not add up.
    limit, current = int(before + spare), read_int(f"{folder}/memory.max")
    # A limit below what the workers use would have the kernel kill them here and now.
    least = after + _LEAST_RESERVE_BYTES
    limit = max(limit, least if current is None else min(least, current))
    if current is None or abs(limit - current) >= _STEP_BYTES:
        _write(f"{folder}/memory.max", str(limit))


def _may_divide(folder: str) -> bool:
    if "memory" not in read_text(f"{folder}/cgroup.controllers").split():
        return False
    if not os.access(f"{folder}/cgroup.subtree_control", os.W_OK) or _has_other_children(folder):
        return False
    try:
        # What is below a unit's cgroup is systemd's, unless the unit has Delegate=yes.
        is_unit = folder.endswith((".service", ".scope"))
        return not is_unit or bool({"user.delegate", "trusted.delegate"} & {*os.listxattr(folder)})
    except OSError:
        return False


def _has_other_children(folder: str) -> bool:
    """Another program's cgroups may rely on the controllers that are turned on for children."""
    _, children, _ = next(os.walk(folder), ("", [], []))
    return any(name not in _CHILDREN for name in children)


def _share_lock(lock: int) -> bool:
    """Wait for a node that is undoing its division."""
    deadline = time.monotonic() + 2 * _PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        time.sleep(0.005)
    return False


def _divide(folder: str) -> bool:
    with suppress(OSError):
        for name in _CHILDREN:
            os.makedirs(f"{folder}/{name}", exist_ok=True)
        deadline = time.monotonic() + _PATIENCE_S
        while _move_all(folder, f"{folder}/{OTHERS_CGROUP}", deadline):
            with suppress(OSError):  # A process may have entered since.
                _write(f"{folder}/cgroup.subtree_control", "+memory")
                return True
    return False


def _keep(folder: str, lock: int, reader: int) -> NoReturn:
    try:
        os.setsid()  # Out of reach of what kills the daemon's process group.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for fd in {*map(int, os.listdir("/proc/self/fd"))} - {lock, reader}:
            os.closerange(fd, fd + 1)
        with suppress(ImportError):
            from setproctitle import setproctitle

            setproctitle("raylite::cgroup-keeper")
        os.read(reader, 1)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises if another node remains.
        _reunite(folder)
    finally:
        os._exit(0)


def _reunite(folder: str) -> None:
    if _has_other_children(folder):
        with suppress(OSError):  # The division must stay, but nobody will fit this limit again.
            _write(f"{folder}/{WORKERS_CGROUP}/memory.max", "max")
        return
    _write(f"{folder}/cgroup.subtree_control", "-memory")
    deadline = time.monotonic() + _PATIENCE_S
    for child in (f"{folder}/{name}" for name in _CHILDREN):
        while os.path.isdir(child) and _move_all(child, folder, deadline):
            with suppress(OSError):  # A process that is exiting cannot move, and is still there.
                os.rmdir(child)


def _move_all(source: str, target: str, deadline: float) -> bool:
    """Move a cgroup's processes, and return False if one cannot move or the time is up."""
    for pid in read_text(f"{source}/cgroup.procs").split():
        if pid == "0":  # It is in a PID namespace that cannot be seen from here.
            return False
        with suppress(ProcessLookupError):
            _write(f"{target}/cgroup.procs", pid)
    time.sleep(0.001)
    return time.monotonic() < deadline


def _write(path: str, text: str) -> None:
    with open(path, "r+b", buffering=0) as file:
        file.write(text.encode())
