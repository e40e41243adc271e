"""How processes end: noticing it, and saying it in words."""

from __future__ import annotations

import os
import signal

from raylite._base.cgroups import process_ids, read_text
from raylite._base.syscalls import pidfd_open

BY_SIGNAL = "stopped by a signal"
_STATES = {b"R": "running", b"D": "waiting for I/O", b"T": "stopped", b"Z": "ended", b"X": "ended"}


def describe_exit(code: int | None) -> str:
    """Return words such as "exited with code 1". A negative code is a signal."""
    if code is None:
        return "ended, with an exit status that could not be learned"
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name} ({signal.strsignal(-code)})"


def open_pidfd(pid: int) -> int | None:
    """Return a descriptor that is readable once the process has exited, if one can be had."""
    try:
        return pidfd_open(pid)
    except OSError:
        return None


def has_exited(pid: int) -> bool:
    """Return whether the process is gone, or is only waiting to be reaped."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False


def kill_group(leader: int) -> None:
    """Kill one of our own processes, and whatever it has started in its process group."""
    for kill in (os.kill, os.killpg):
        try:
            kill(leader, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            continue


def descendants(ancestor: int) -> dict[int, int]:
    """Return the pid and the process group of each process below this one."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in process_ids():
        if fields := read_text(f"/proc/{pid}/stat").rpartition(")")[2].split():
            children.setdefault(int(fields[1]), []).append((pid, int(fields[2])))
    found = children.pop(ancestor, [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return dict(found)


def process_state(pid: int, thread_id: int | None = None) -> str:
    """Return "running", "sleeping", "waiting for I/O", "stopped" or "ended"."""
    return _STATES.get(_state_letter(pid, thread_id).upper(), "sleeping")


def describe_stop(pid: int) -> str | None:
    """If the process is stopped, return words that follow "is"."""
    return {b"T": BY_SIGNAL, b"t": "held in a debugger"}.get(_state_letter(pid, None))


def _state_letter(pid: int, thread_id: int | None) -> bytes:
    try:
        with open(f"/proc/{pid}/task/{thread_id or pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1]
    except OSError:
        return b"X"
