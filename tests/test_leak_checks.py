"""The checks that every other test relies on can fail."""

import os
import subprocess
import sys
import threading

import pytest

import raylite as ray
from support import has_exited, leaks, wait_until


@ray.remote
class Idle:
    def ping(self):
        pass


def test_an_orphaned_process_is_found_and_killed():
    orphaning = (
        "import os, time\nif pid := os.fork(): print(pid)\nelse: os.close(1); time.sleep(60)"
    )
    with pytest.raises(AssertionError, match="process") as caught, leaks.no_leaks(0):
        pid = int(subprocess.check_output([sys.executable, "-c", orphaning]))
    assert f"process {pid}:" in str(caught.value)
    wait_until(lambda: has_exited(pid), 30)


def test_a_descriptor_is_found():
    with pytest.raises(AssertionError, match=r"descriptor \d+: /dev/null"), leaks.no_leaks(0):
        fd = os.open(os.devnull, os.O_RDONLY)
    os.close(fd)


def test_a_thread_is_found():
    done = threading.Event()
    with pytest.raises(AssertionError, match=r"thread \d+: straggler"), leaks.no_leaks(0):
        threading.Thread(target=done.wait, name="straggler").start()
    done.set()


@pytest.mark.parametrize(
    ("count", "make"),
    [
        ("objects", lambda: ray.put(1)),
        ("blobs", lambda: ray.put(bytes(2**20))),
        ("pinned_bytes", lambda: ray.get(ray.put(pytest.importorskip("numpy").ones(2**17)))),
        ("disk_bytes", lambda: ray.put(bytes(2**25))),
        ("actors", lambda: Idle.remote()),
        ("tasks", lambda: Idle.options(resources={"absent": 1}).remote().ping.remote()),
    ],
)
def test_what_the_daemon_holds_is_found(start, count, make):
    start(object_store_memory=2**24)
    _held = make()
    with pytest.raises(AssertionError, match=count):
        leaks.check_daemon_is_empty(0)
    ray.shutdown()


def test_remote_functions_and_classes_that_outlive_a_test_are_no_leak(start):
    start()
    ray.get(Idle.remote().ping.remote())
    leaks.check_daemon_is_empty()
    ray.get(Idle.remote().ping.remote())
