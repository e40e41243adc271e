"""Waiting for results, with and without a timeout."""

import concurrent.futures

import numpy as np
import pytest

from api.engine import ray
from api.support import (
    call,
    echo,
    fail,
    is_pending,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")


def test_wait_separates_ready_from_pending(gate):
    pending, finished = call.remote(gate.hold), echo.remote(1)
    assert ray.wait([pending, finished]) == ([finished], [pending])


def test_wait_returns_no_more_than_num_returns():
    refs = [ray.put(number) for number in range(5)]
    ready, rest = ray.wait(refs, num_returns=2)
    assert len(ready) == 2
    assert rest == [ref for ref in refs if ref not in ready]


def test_wait_keeps_the_input_order(gate):
    late, early = call.remote(gate.hold), echo.remote(1)
    ray.get(early)
    gate.open()
    refs = [late, early]
    assert ray.wait(refs, num_returns=2) == ([late, early], [])
    assert refs == [late, early]


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_wait_returns_what_is_ready_at_the_timeout(gate, timeout):
    pending, stored = call.remote(gate.hold), ray.put(1)
    assert ray.wait([pending, stored], num_returns=2, timeout=timeout) == ([stored], [pending])


def test_polling_with_a_zero_timeout_makes_progress():
    ref = echo.remote(1)
    wait_until(lambda: ray.wait([ref], timeout=0) == ([ref], []))


def test_wait_on_nothing_returns_at_once():
    assert ray.wait([]) == ([], [])


def test_failed_task_counts_as_ready():
    ref = call.remote(fail, KeyError())
    assert ray.wait([ref]) == ([ref], [])


def test_wait_without_fetching():
    ref = call.remote(np.ones, 2**18)
    assert ray.wait([ref], fetch_local=False) == ([ref], [])


def test_draining_yields_every_result_once():
    pending = [echo.remote(number) for number in range(100)]
    results = []
    while pending:
        [ready], pending = ray.wait(pending)
        results.append(ray.get(ready))
    assert sorted(results) == list(range(100))


def test_task_waits_on_borrowed_refs(gate):
    pending, finished = call.remote(gate.hold), echo.remote(1)
    assert ray.get(call.remote(ray.wait, [pending, finished])) == ([finished], [pending])


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_get_times_out_and_the_task_carries_on(gate, timeout):
    ref = call.remote(gate.hold, "late")
    with pytest.raises(ray.exceptions.GetTimeoutError):
        ray.get(ref, timeout=timeout)
    with pytest.raises(TimeoutError):
        ray.get([ray.put(1), ref], timeout=timeout)
    gate.open()
    assert ray.get(ref) == "late"


def test_get_with_a_zero_timeout_returns_a_ready_value():
    assert ray.get(ray.put(1), timeout=0) == 1


def test_several_threads_wait_for_one_ref(gate):
    ref = call.remote(gate.hold, "shared")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        gets = [pool.submit(ray.get, ref) for _ in range(2)]
        waits = [pool.submit(ray.wait, [ref]) for _ in range(2)]
        assert is_pending(ref)
        gate.open()
    assert [future.result() for future in gets] == ["shared"] * 2
    assert [future.result() for future in waits] == [([ref], [])] * 2
