"""The tasks and actors of the soak. Unless a program says otherwise, they are retried for ever.

Each value follows from a few numbers, so the driver can tell what it must be.
"""

import asyncio
import os
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import raylite as ray

task = ray.remote(max_retries=-1)
actor = ray.remote(max_restarts=-1, max_task_retries=-1)


class Value(NamedTuple):
    array: np.ndarray
    node_id: str
    pid: int
    made_at: float  # All processes of a machine share the monotonic clock.


class Refusal(Exception):
    """What `refuse` raises."""


def stamped(array):
    return Value(array, ray.get_runtime_context().get_node_id(), os.getpid(), time.monotonic())


def fresh(key, length):
    return stamped(np.arange(key, key + length, dtype=np.int64))


def total(values):
    return stamped(sum(value.array for value in values))


@task
def make(key, length, nap_s=0):
    time.sleep(nap_s)
    return fresh(key, length)


@task
def add(*values):
    return total(values)


@task
def gather(refs):
    return total(ray.get(refs))


@task
def refuse(key):
    raise Refusal(key)


@task
def tree(key, length, depth):
    """Return the sum of 2 ** depth values, whose keys count up from `key`."""
    if depth == 0:
        return fresh(key, length)
    keys = key, key + 2 ** (depth - 1)
    return total(ray.get([tree.remote(each, length, depth - 1) for each in keys]))


@task
def scatter(key, length):
    """Return this node's id, and two refs that this node owns."""
    value = fresh(key, length)
    return value.node_id, [ray.put(value), make.remote(key + 1, length)]


@task
def count_up(key, length, count, nap_s=0):
    for index in range(count):
        time.sleep(nap_s)
        yield fresh(key + index, length)


@task
def read_stream(key, length, count):
    stream = count_up.options(_generator_backpressure_num_objects=2).remote(key, length, count)
    return total(map(ray.get, stream))


@task
def hang(mark, is_stubborn=False, depth=0):
    """Never end. The deepest task makes the file `mark`."""
    if depth:
        ray.get(hang.remote(mark, is_stubborn, depth - 1))
    while True:
        with suppress(KeyboardInterrupt if is_stubborn else ()):
            mark.touch()
            time.sleep(3600)


@task
def employ(key, length):
    helper = Counter.remote(fresh(key, length))
    return ray.get(helper.plus.remote(make.remote(key, length)))


@task
def consult(counter, value):
    return ray.get(counter.plus.remote(value))


@actor
class Counter:
    def __init__(self, base):
        self.base = base
        self.seen = []

    def note(self, number, nap_s):
        """Return all the numbers that this incarnation has been given, in order."""
        time.sleep(nap_s)
        self.seen.append(number)
        return stamped(np.array(self.seen))

    def plus(self, value):
        return total([self.base, value])


@actor
class Server:
    async def make(self, key, length, nap_s=0):
        await asyncio.sleep(nap_s)
        return fresh(key, length)

    async def count_up(self, key, length, count, nap_s=0):
        for index in range(count):
            await asyncio.sleep(nap_s)
            yield fresh(key + index, length)

    async def hang(self, mark):
        mark.touch()
        await asyncio.Event().wait()


@ray.remote(max_concurrency=4)
class Resident:
    """An actor that runs whole programs, as a driver does. It is never killed, so growth shows."""

    def pid(self):
        return os.getpid()

    def run(self, program, *arguments):
        return program(*arguments)
