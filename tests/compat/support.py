"""Tools that both the driver and the workers import.

Coordination goes through files, so that it does not depend on the engine it is testing.
"""

import asyncio
import os
import time

import psutil

from compat.engine import ray

PATIENCE_S = 60  # Only a failing test waits this long.
GLANCE_S = 0.3  # How long a test watches for something that must not happen.
POLL_S = 0.01

RESOURCES = {"CPU": 4, "GPU": 2, "widget": 2}
UNSATISFIABLE = {"absent": 1}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"{condition} did not hold within {PATIENCE_S} s")
        time.sleep(POLL_S)


def is_pending(ref):
    ready, _ = ray.wait([ref], timeout=GLANCE_S)
    return not ready


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def fail(error):
    raise error


def crash():
    os._exit(1)


class Tally:
    """A count that any process can raise, and that survives the process."""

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
    """Holds tasks until the test opens it, and counts those that arrived."""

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


@ray.remote
def echo(value):
    return value


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Counter:
    def __init__(self, start=0):
        self.count = start

    def add(self, amount=1):
        self.count += amount
        return self.count

    def call(self, function, *args):
        return function(*args)
