"""Gets the stacks of a worker that cannot be asked, because native code holds its GIL.

A signal makes faulthandler write the stacks. The signal goes to the service thread, so that no
system call of the user's is interrupted. faulthandler reads other threads' frames without a lock,
and can trip over one that is changing. `raylite._core.client.dump_guard` keeps such a fault from
ending the worker, but no dump can follow it, so the signal is sent only when no Python code seems
to be running.

All of this blocks, and belongs on a helper thread.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from raylite._base.cgroups import list_folder, read_fields, read_text
from raylite._base.exits import process_state
from raylite._protocol.stacks import DUMP_FILE, DUMP_SIGNAL, describe_thread

Threads = list[dict[str, Any]]

_WATCH_S = 0.25
_GIL_WAKES = 5  # A thread that waits for the GIL wakes every 5 ms.
_RIVAL_S = 0.05  # Ten turns at the GIL for each thread that wants it.
_DUMP_S = 1.5
_POLL_S = 0.001
_THREAD = re.compile(r"(Current thread|Thread) (0x[0-9a-f]+) ")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_one_at_a_time = threading.Lock()


class NoStack(Exception):
    """A process's stacks cannot be had. The message says why."""


def capture(pid: int) -> Generator[str, None, tuple[Threads, bool]]:
    """Get the stacks of a process, as a generator that the caller advances until it is done.

    While it must wait, it yields the text to report if time runs out. Then it returns the stacks,
    and whether the GIL is held.
    """
    fd_path, service_id, main_ident = _find_dump_file(pid)
    while True:
        if process_state(pid) == "stopped":
            raise NoStack(
                f"It is stopped, by a signal or a debugger. `kill -CONT {pid}` resumes it."
            )
        before = _activity(pid)
        yield from _pause(_WATCH_S, "It did not answer. It may be short of CPU or memory.")
        after = _activity(pid)
        if service_id not in before or service_id not in after:
            raise NoStack("It has ended.")
        rivals = {
            thread
            for thread, (wakes, _) in after.items()
            if thread in before and wakes - before[thread][0] >= _GIL_WAKES
        }
        if service_id in rivals or not any(wakes for wakes, _ in after.values()):
            # Python code would pass the GIL on in this time. (Some sandboxes count no wakes.)
            crowded = f"{len(rivals)} of its threads wait for the GIL. Try a longer timeout."
            yield from _pause(len(rivals) * _RIVAL_S, crowded)
            break
        if before == after and not any(is_running for _, is_running in after.values()):
            break
    return _parse(_dump(pid, fd_path, service_id), main_ident), service_id in rivals


def _pause(seconds: float, excuse: str) -> Generator[str, None, None]:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield excuse


def _find_dump_file(pid: int) -> tuple[str, int, int]:
    for fd in list_folder(f"/proc/{pid}/fd"):
        path = f"/proc/{pid}/fd/{fd}"
        with suppress(OSError):
            if match := re.match(rf"/memfd:{DUMP_FILE}-(\d+)-(\d+)", os.readlink(path)):
                return path, int(match[1]), int(match[2])
    raise NoStack("It did not answer, and has closed or hidden the file for its stacks.")


def _activity(pid: int) -> dict[int, tuple[int, bool]]:
    """For each thread: how often it has gone to sleep, and whether it runs now."""
    return {
        int(thread): (
            read_fields(f"/proc/{pid}/task/{thread}/status").get("voluntary_ctxt_switches", 0),
            process_state(pid, int(thread)) == "running",
        )
        for thread in list_folder(f"/proc/{pid}/task")
    }


def _dump(pid: int, fd_path: str, service_id: int) -> str:
    with _one_at_a_time, open(fd_path, "r+b", buffering=0) as file:
        caught = re.search(r"SigCgt:\s*(\w+)", read_text(f"/proc/{pid}/task/{service_id}/status"))
        if caught is None or not int(caught[1], 16) >> (DUMP_SIGNAL - 1) & 1:
            raise NoStack("It did not answer, and has removed raylite's signal handler.")
        file.truncate(0)
        os.kill(service_id, DUMP_SIGNAL)  # Given a thread's id, Linux delivers to that thread.
        deadline = time.monotonic() + _DUMP_S
        data = b""
        while not data.endswith(b"\0") and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            data += file.readall()
        return data.decode(errors="replace")


def _parse(text: str, main_ident: int) -> Threads:
    stacks: dict[int, list[dict[str, Any]]] = {}
    frames: list[dict[str, Any]] = []
    for line in text.splitlines():
        if match := _THREAD.match(line):
            frames = []
            if match[1] == "Thread":  # "Current thread" is the service thread, which is left out.
                stacks[int(match[2], 16)] = frames
        elif match := _FRAME.match(line):
            number = int(match[2]) if match[2].isdigit() else None
            frames.append(
                {"file": _unescape(match[1]), "line": number, "function": _unescape(match[3])}
            )
    if not stacks:
        raise NoStack(
            "It answered neither a request nor a signal. It may be short of CPU or memory."
        )
    return [describe_thread(i, None, i == main_ident, frames) for i, frames in stacks.items()]


def _unescape(text: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00[01][0-9a-f]{5}))"
    return re.sub(escape, lambda match: chr(int(match[1] or match[2] or match[3], 16)), text)
