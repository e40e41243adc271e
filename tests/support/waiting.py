"""Waiting for conditions. Coordination goes through files, not through what is being tested."""

import asyncio
import time

import psutil

PATIENCE_S = 60  # Only a failing test waits this long.
GLANCE_S = 0.3  # How long a test watches for something that must not happen.
POLL_S = 0.01


def wait_until(condition, patience_s=PATIENCE_S):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"{condition} did not hold within {patience_s} s")
        time.sleep(POLL_S)
    return value


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Tally:
    """A counter in a file: any process can increment it, and it survives their deaths."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self):
        with self.path.open("ab", buffering=0) as file:
            file.write(b".")
            return file.tell()

    @property
    def count(self):
        return self.path.stat().st_size


class Gate:
    """Blocks tasks until the test opens the gate, and counts the tasks that have arrived."""

    def __init__(self, folder):
        self.arrivals = Tally(folder / "arrivals")
        self.opened = folder / "opened"

    def hold(self, result=None):
        self.arrivals.add()
        wait_until(self.opened.exists)
        return result

    async def hold_async(self, result=None):
        self.arrivals.add()
        while not self.opened.exists():
            await asyncio.sleep(POLL_S)
        return result

    def wait_for_arrivals(self, count=1):
        wait_until(lambda: self.arrivals.count >= count)

    def open(self):
        self.opened.touch()
