"""Running a task again after its worker died or it raised."""

import os
import signal
import sys

import numpy as np
import pytest

from api.engine import ray
from api.support import (
    Counter,
    call,
    crash,
    echo,
    fail,
)

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 4), ({"max_retries": 0}, 1), ({"max_retries": 1}, 2)]
)
def test_crashing_task_uses_up_its_retries(attempts, options, expected):
    @ray.remote
    def always_crash():
        attempts.add()
        crash()

    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(always_crash.options(**options).remote())
    assert attempts.count == expected


def test_retry_after_a_crash_gets_the_same_arguments(attempts):
    @ray.remote
    def crash_once(array, nested):
        if attempts.add() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return array.sum() + ray.get(nested[0])

    assert ray.get(echo.remote(crash_once.remote(np.ones(2**18), [ray.put(1)]))) == 2**18 + 1
    assert attempts.count == 2


@pytest.mark.parametrize("status", [0, 1])
def test_sys_exit_in_a_task_is_a_crash(status):
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(call.options(max_retries=0).remote(sys.exit, status))


def test_crash_reaches_dependants_and_spares_other_tasks(gate):
    bystander = call.options(max_retries=0).remote(gate.hold, "spared")
    gate.wait_for_arrivals()
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(echo.remote(call.options(max_retries=0).remote(crash)))
    gate.open()
    assert ray.get(bystander) == "spared"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        ({"max_retries": 2}, 1),
        ({"retry_exceptions": True}, 4),
        ({"retry_exceptions": True, "max_retries": 1}, 2),
        ({"retry_exceptions": [KeyError]}, 4),
        ({"retry_exceptions": [OSError, LookupError]}, 4),
        ({"retry_exceptions": [OSError]}, 1),
    ],
    ids=str,
)
def test_retry_exceptions_selects_what_is_retried(attempts, options, expected):
    @ray.remote
    def always_raise():
        raise KeyError(attempts.add())

    with pytest.raises(KeyError) as caught:
        ray.get(always_raise.options(**options).remote())
    assert caught.value.cause.args == (expected,)
    assert attempts.count == expected


def test_unlimited_retries(attempts):
    @ray.remote(max_retries=-1, retry_exceptions=True)
    def flaky():
        if attempts.add() < 6:
            raise ConnectionError
        return "done"

    assert ray.get(flaky.remote()) == "done"
    assert attempts.count == 6


def test_crashes_and_exceptions_share_one_budget(attempts):
    @ray.remote(max_retries=2, retry_exceptions=True)
    def unlucky():
        if attempts.add() == 1:
            crash()
        raise KeyError

    with pytest.raises(KeyError):
        ray.get(unlucky.remote())
    assert attempts.count == 3


def test_actor_method_retries_exceptions():
    @ray.remote
    class Flaky:
        calls = 0

        @ray.method(retry_exceptions=True, max_task_retries=2)
        def third_time_lucky(self):
            self.calls += 1
            if self.calls < 3:
                raise ConnectionError
            return self.calls

    flaky = Flaky.remote()
    assert ray.get(flaky.third_time_lucky.remote()) == 3


def test_actor_call_options_ask_for_retries(attempts):
    counter = Counter.remote()
    retried = counter.call.options(retry_exceptions=[KeyError], max_task_retries=1)
    with pytest.raises(KeyError):
        ray.get(retried.remote(lambda: fail(KeyError(attempts.add()))))
    assert attempts.count == 2
