"""A stopped worker or daemon is reported, and obeys stall_timeout."""

import os
from contextlib import contextmanager, suppress

import psutil
import pytest

import raylite as ray
from api.support import Counter, call, echo
from raylite import exceptions
from raylite._client import runtime
from support import PATIENCE_S, has_exited, wait_until


@contextmanager
def stopped(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def test_a_stopped_worker_is_reported_and_its_call_goes_on_later(start, printed):
    start()
    actor = Counter.remote()
    pid = ray.get(actor.call.remote(os.getpid))
    with stopped(pid):
        ref = actor.add.remote()
        wait_until(lambda: f"kill -CONT {pid}" in printed.err)
        assert "Counter.add()" in printed.err
        assert "stopped" in ray.explain(ref)
    assert ray.get(ref) == 1


def test_stall_timeout_moves_a_task_from_a_stopped_worker(start):
    start(num_cpus=1, stall_timeout=0.5)
    pid = ray.get(call.remote(os.getpid))
    with stopped(pid):
        assert ray.get(call.remote(os.getpid), timeout=PATIENCE_S) != pid
        wait_until(lambda: has_exited(pid))


def test_stall_timeout_ends_a_stopped_actor(start):
    start(stall_timeout=0.5)
    actor = Counter.remote()
    with (
        stopped(ray.get(actor.call.remote(os.getpid))),
        pytest.raises(exceptions.ActorDiedError, match=r"stopped.*stall_timeout"),
    ):
        ray.get(actor.add.remote(), timeout=PATIENCE_S)


@pytest.mark.parametrize(
    "wait",
    [
        lambda: ray.get(echo.remote(1)),
        lambda: ray.wait([echo.remote(1)]),
        lambda: echo.remote(1).future().result(PATIENCE_S),
        lambda: ray.put(bytes(1 << 20)),
        ray.nodes,
    ],
    ids=["get", "wait", "future", "put", "request"],
)
def test_stall_timeout_ends_a_wait_for_a_stopped_daemon(start, printed, wait):
    start(stall_timeout=0.5)
    assert ray.get(echo.remote(0)) == 0
    remedy = f"kill -CONT {runtime.current.daemon_pid}"
    with (
        stopped(runtime.current.daemon_pid),
        pytest.raises(exceptions.RaySystemError, match=remedy),
    ):
        wait()
    assert printed.err.count(remedy) == 1
    assert ray.get(echo.remote(2)) == 2
