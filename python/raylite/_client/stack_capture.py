"""A process's side of `raylite stack`. `raylite._daemon.observe.queries.stacks` asks for it."""

from __future__ import annotations

import faulthandler
import fcntl
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from raylite._base.syscalls import memfd_create
from raylite._core.client.dump_guard import guard_dumps
from raylite._protocol.stacks import DUMP_FILE, DUMP_SIGNAL, describe_thread

_FRAMES = 100
_COROUTINES = 100


def allow_dumps(service_thread_id: int) -> None:
    """Let the daemon have the stacks written to a file in memory, which needs no GIL.

    The file's name tells the daemon which thread to signal, and which is the main thread.
    """
    fd = memfd_create(f"{DUMP_FILE}-{service_thread_id}-{threading.get_ident()}")
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    faulthandler.register(DUMP_SIGNAL, fd)
    guard_dumps(DUMP_SIGNAL, fd)


def describe_threads(loop: Any = None) -> list[dict[str, Any]]:
    """Describe all threads but the calling one, and the waiting coroutines of an event loop."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # Our own frame would form a cycle that keeps all frames.
    main = threading.main_thread().ident
    threads = [
        describe_thread(ident, names.get(ident), ident == main, _describe(_callers(frame)))
        for ident, frame in frames.items()
    ]
    if loop is not None:
        with suppress(RuntimeError):  # The set of tasks kept changing.
            for task in islice(sys.modules["asyncio"].all_tasks(loop), _COROUTINES):
                if not getattr(task.get_coro(), "cr_running", False):
                    stack = _describe(reversed(list(_awaiters(task.get_coro()))))
                    threads.append(describe_thread(None, task.get_name(), False, stack))
    return threads


def _describe(frames: Iterator[FrameType]) -> list[dict[str, Any]]:
    return [
        {"file": each.f_code.co_filename, "line": each.f_lineno, "function": each.f_code.co_name}
        for each in islice(frames, _FRAMES)
    ]


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _awaiters(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await
