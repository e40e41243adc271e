"""The options `timeout` and `priority`, and that no queue starves."""

import os
import re
import time

import pytest

import raylite as ray
from api.support import Counter, call, echo
from raylite.exceptions import TaskTimeoutError
from support import has_exited, wait_until


def test_a_task_past_its_timeout_is_interrupted_and_says_where(start, gate, attempts):
    start(num_cpus=1)

    def slow():
        try:
            gate.hold()
        finally:
            attempts.add()

    pid = ray.get(call.remote(os.getpid))
    with pytest.raises(TaskTimeoutError, match=r"(?s)gate\.hold\(\).*timeout of 0\.5 s"):
        ray.get(call.options(timeout=0.5, retry_exceptions=True).remote(slow))
    assert attempts.count == 1 and ray.get(call.remote(os.getpid)) == pid


def test_a_task_that_cannot_be_interrupted_is_killed_and_not_retried(start):
    start(num_cpus=1)
    pid = ray.get(call.remote(os.getpid))
    stuck = call.options(timeout=0.1, max_retries=-1).remote(sum, range(1 << 60))
    behind = [echo.remote(index) for index in range(20)]
    with pytest.raises(TimeoutError, match=re.escape("timeout of 0.1 s")):
        ray.get(stuck)
    assert has_exited(pid) and ray.get(behind) == list(range(20))


def test_a_timeout_counts_only_its_own_tasks_run(start):
    start(num_cpus=1)
    timed = echo.options(timeout=1)
    refs = [timed.remote(1), call.remote(time.sleep, 1.3), timed.remote(2)]
    assert ray.get(refs) == [1, None, 2]


def test_a_timeout_cancels_the_tasks_children(start, gate):
    start(num_cpus=1)
    with pytest.raises(TaskTimeoutError):
        ray.get(call.options(timeout=0.5).remote(lambda: ray.get(call.remote(gate.hold))))
    assert ray.get(echo.remote(1)) == 1


def test_higher_priorities_start_first_and_children_inherit(start, gate, attempts):
    start(num_cpus=1)
    blocker = call.remote(gate.hold)
    gate.wait_for_arrivals()
    refs = [call.options(priority=level).remote(attempts.add) for level in (0, -1, 5, 0, 5, 7)]
    refs.append(call.options(priority=9).remote(lambda: ray.get(call.remote(attempts.add))))
    ray.explain(refs[-1])  # The daemon has them all.
    gate.open()
    assert ray.get([blocker, *refs]) == [None, 5, 7, 3, 6, 4, 2, 1]


def test_a_task_is_not_starved_by_anothers_endless_children(start, gate):
    start(num_cpus=1)

    def keep_busy():
        pending = [call.remote(time.sleep, 0.01) for _ in range(20)]
        gate.arrivals.add()
        while not gate.opened.exists():
            pending = [*ray.wait(pending)[1], call.remote(time.sleep, 0.01)]
        ray.get(pending)

    busy = call.options(num_cpus=0).remote(keep_busy)
    gate.wait_for_arrivals()
    assert ray.get(echo.remote(1)) == 1
    gate.open()
    ray.get(busy)


def test_an_actor_with_a_priority_gets_the_next_cpu(start):
    start(num_cpus=1)
    holder = Counter.options(num_cpus=1).remote()
    ray.get(holder.add.remote())
    early, urgent = (Counter.options(num_cpus=1, priority=level).remote() for level in (0, 1))
    refs = [early.add.remote(), urgent.add.remote()]
    del holder
    assert wait_until(lambda: ray.wait(refs, timeout=0)[0]) == [refs[1]]


def test_cpus_pile_up_for_a_wide_task_of_higher_priority(start, attempts):
    start(num_cpus=3)

    def narrow(index):
        attempts.add()
        time.sleep(0.01 * (1 + index % 7))

    refs = [call.remote(narrow, index) for index in range(3000)]
    wait_until(lambda: attempts.count > 5)
    assert ray.get(call.options(num_cpus=3, priority=1).remote(attempts.add)) < 2000
    for ref in refs:
        ray.cancel(ref)
    ray.wait(refs, num_returns=len(refs))
