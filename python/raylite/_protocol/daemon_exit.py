"""Says why a daemon has ended, to the processes that outlive it.

A daemon that the kernel kills can say nothing, and most of its clients are neither its parent nor
in its cgroup. So the session's folder has a record of the daemon's cgroups, and of how many OOM
kills in them the daemon has survived. A daemon that ends by itself removes the record. If the
record remains and the count has grown, the kernel killed the daemon.

Where the kernel kills a whole container, the cgroup and its count may be gone before anyone looks.
So the record also holds the memory monitor's warning, while such a kill is near.
"""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from raylite._base.cgroups import Cgroup
from raylite._base.exits import describe_exit
from raylite._base.memory import MemoryGauge, format_bytes, nearest_to_kill
from raylite._base.sessions import Session
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain

GROUP_KILL = "memory.oom.group has the kernel kill all processes together"
_REMEDY = (
    "give the node more, lower its object_store_memory, or keep fewer tasks and small objects at "
    "once"
)


def record_oom_kills(session: Session, gauge: MemoryGauge, count: int, warning: str = "") -> None:
    """Write the record. If that fails, as on a full disk, no death is blamed on memory."""
    draft = f"{session.oom_record}.new"  # The kill may come while the record is being written.
    try:
        groups = list(map(tuple, gauge.groups))
        record = groups, _identity(gauge), count, gauge.oom_group is not None, warning
        with open(draft, "wb") as file:
            file.write(encode_plain(record))
        os.replace(draft, session.oom_record)
    except OSError:
        forget_oom_kills(session)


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
    if code in (None, -signal.SIGKILL) and (kill := _describe_oom_kill(session)):
        return kill
    how = "has ended" if code is None else describe_exit(code)
    with suppress(OSError):
        disk = os.statvfs(session.path)
        if code != 0 and disk.f_blocks and not disk.f_bavail:
            how += " (no space is left on the disk of its log: free some, or set RAYLITE_TMPDIR)"
    return how


def describe_last_group_kill(root: str) -> str | None:
    """For a node that is about to start: say if the last one here was killed with its programs."""
    session = Session(f"{root}/session_latest")
    with suppress(OSError):
        if not session.is_live() and (kill := _describe_oom_kill(session, only_with_all=True)):
            return f"The last raylite daemon here {kill}. Its log is {session.daemon_log}."
    return None


def _describe_oom_kill(session: Session, only_with_all: bool = False) -> str | None:
    try:
        with open(session.oom_record, "rb") as file:
            groups, identity, count, has_oom_group, warning = decode_plain(file.read())
        gauge = MemoryGauge(groups=[Cgroup(*each) for each in groups])
        is_same_counter = _identity(gauge) == identity
    except Exception:  # The record is missing, or another version's.
        return None
    if only_with_all and not has_oom_group:
        return None
    if not is_same_counter:
        probably = f"was killed, probably by the kernel's OOM killer ({warning}: {_REMEDY})"
        return probably if warning else None
    if gauge.oom_kills() <= count:
        return None
    usage = nearest_to_kill(gauge.usages())
    together = f", and {GROUP_KILL}" * gauge.kills_all_at(usage)
    return (
        f"was killed by the kernel's OOM killer when memory ran out ({usage.source} has "
        f"{format_bytes(usage.limit_bytes)}{together}: {_REMEDY})"
    )


def _identity(gauge: MemoryGauge) -> tuple[int, int]:
    """Identify the file that counts OOM kills.

    In another container, or once a cgroup is removed, the same path names another counter.
    """
    info = os.stat(gauge.oom_counter()[0])
    return info.st_dev, info.st_ino
