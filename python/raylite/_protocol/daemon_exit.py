"""Says why a daemon has ended, to the processes that outlive it.

A daemon that the kernel kills can say nothing, and most of its clients are neither its parent nor
in its cgroup. So the session's folder has a record of the daemon's cgroups, and of how many OOM
kills in them the daemon has survived. A daemon that ends by itself removes the record. If the
record remains and the count has grown, the kernel killed the daemon.
"""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from raylite._base.cgroups import Cgroup
from raylite._base.exits import describe_exit
from raylite._base.memory import MemoryGauge, format_bytes
from raylite._base.sessions import Session
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain


def record_oom_kills(session: Session, gauge: MemoryGauge, count: int) -> None:
    """Write the record. If that fails, as on a full disk, no death is blamed on memory."""
    forget_oom_kills(session)
    with suppress(OSError), open(session.oom_record, "xb") as file:
        file.write(encode_plain((list(map(tuple, gauge.groups)), _identity(gauge), count)))


def forget_oom_kills(session: Session) -> None:
    with suppress(OSError):
        os.unlink(session.oom_record)


def child_exit_code(pid: int | None) -> int | None:
    """Wait for the exit of a child daemon that has closed its socket, but do not reap the child."""
    if pid is not None:
        with suppress(ChildProcessError):
            info = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            assert info is not None
            return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status
    return None


def describe_daemon_exit(session: Session, code: int | None) -> str:
    """Return words that follow "The daemon".

    `code` is None unless the caller is the daemon's parent.
    """
    if code in (None, -signal.SIGKILL) and (gauge := _gauge_if_killed(session)):
        usage = gauge.usage()
        return (
            f"was killed by the kernel's OOM killer when memory ran out ({usage.source} has "
            f"{format_bytes(usage.limit_bytes)}: give the node more, lower its "
            "object_store_memory, or keep fewer tasks and small objects at once)"
        )
    how = "has ended" if code is None else describe_exit(code)
    with suppress(OSError):
        disk = os.statvfs(session.path)
        if code != 0 and disk.f_blocks and not disk.f_bavail:
            how += " (no space is left on the disk of its log: free some, or set RAYLITE_TMPDIR)"
    return how


def _gauge_if_killed(session: Session) -> MemoryGauge | None:
    try:
        with open(session.oom_record, "rb") as file:
            groups, identity, count = decode_plain(file.read())
        gauge = MemoryGauge(groups=[Cgroup(*each) for each in groups])
        return gauge if _identity(gauge) == identity and gauge.oom_kills() > count else None
    except Exception:  # The record is missing, or half written.
        return None


def _identity(gauge: MemoryGauge) -> tuple[int, int]:
    """Identify the file that counts OOM kills.

    In another container, or once a cgroup is removed, the same path names another counter.
    """
    info = os.stat(gauge.oom_counter()[0])
    return info.st_dev, info.st_ino
