"""Finds what a test has left behind: in this process, its descendants and the daemon."""

import ctypes
import gc
import os
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from raylite._protocol import requests
from support.waiting import has_exited

PATIENCE_S = 10
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans():
    """Become a subreaper, so that a leaked process stays a descendant after its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


@contextmanager
def no_leaks(patience_s=PATIENCE_S):
    """Fail if the block leaves a process, a descriptor or a thread. Such processes are killed."""
    processes, others = _descendants(), _descriptors() | _threads()
    yield

    def find():
        living = {_describe(each) for each in _descendants() - processes if not _reap(each)}
        return sorted(living | (_descriptors() | _threads()) - others)

    try:
        expect_nothing(find, patience_s)
    except AssertionError:
        for process in _descendants() - processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        raise


NOT_LEAKS = ("workers", "sent_bytes", "channels", "known_nodes", "known_jobs", "routes")


def daemon_counts():
    from raylite._client import runtime

    return runtime.current.client.request(requests.CountRecords(), timeout_s=PATIENCE_S)


def check_daemon_is_empty(patience_s=PATIENCE_S):
    """Fail if the daemon still has anything but idle workers."""
    forget_definitions()
    expect_nothing(
        lambda: {name: n for name, n in daemon_counts().items() if n and name not in NOT_LEAKS},
        patience_s,
    )


def forget_definitions():
    """Put remote functions and classes that outlive a test back as they were before any call."""
    from raylite.actor import ActorClass
    from raylite.remote_function import RemoteFunction

    for each in gc.get_objects():
        if type(each) in (RemoteFunction, ActorClass):
            state = each.__getstate__()
            vars(each).clear()
            each.__setstate__(state)


def expect_nothing(find, patience_s):
    deadline = time.monotonic() + patience_s
    pause_s = 0.005
    while found := find():
        assert time.monotonic() < deadline, f"Leaked: {found}"
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.2)
        if pause_s > 0.02:  # Collect only now: that is slow, and cycles are seldom the cause.
            gc.collect()


def _descendants():
    return set(psutil.Process().children(recursive=True))


def _reap(process):
    with suppress(ChildProcessError):
        os.waitpid(process.pid, os.WNOHANG)
    return has_exited(process.pid)


def _describe(process):
    with suppress(psutil.Error):
        return f"process {process.pid}: {' '.join(process.cmdline()):.100}"
    return f"process {process.pid}"


def _descriptors():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            found.add(f"descriptor {fd}: {os.readlink(f'/proc/self/fd/{fd}')}")
    return found


def _threads():
    return {f"thread {thread.native_id}: {thread.name}" for thread in threading.enumerate()}
