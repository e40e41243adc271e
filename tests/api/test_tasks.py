"""Submitting tasks, passing them arguments and collecting their results."""

import concurrent.futures
import os

import numpy as np
import pytest

from api.engine import ray
from api.support import (
    RESOURCES,
    call,
    echo,
    has_exited,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")


def test_task_runs_in_another_process():
    ref = call.remote(os.getpid)
    assert isinstance(ref, ray.ObjectRef)
    assert ray.get(ref) != os.getpid()


def test_every_kind_of_parameter_is_bound():
    @ray.remote
    def bind(first, /, second=2, *rest, flag=False, **extra):
        return first, second, rest, flag, extra

    assert ray.get(bind.remote(1)) == (1, 2, (), False, {})
    assert ray.get(bind.remote(1, second=5, flag=True)) == (1, 5, (), True, {})
    assert ray.get(bind.remote(1, 2, 3, 4, name="n")) == (1, 2, (3, 4), False, {"name": "n"})


def test_results_follow_the_order_of_the_refs():
    refs = [echo.remote(number) for number in range(1000)]
    assert ray.get(refs[::-1]) == list(range(1000))[::-1]


def test_tasks_run_in_parallel(gate):
    refs = [call.remote(gate.hold, number) for number in range(RESOURCES["CPU"])]
    gate.wait_for_arrivals(len(refs))
    gate.open()
    assert ray.get(refs) == list(range(len(refs)))


def test_task_runs_although_its_ref_is_dropped(attempts):
    call.remote(attempts.add)
    wait_until(lambda: attempts.count == 1)


def test_lambdas_and_closures_are_tasks():
    def scale_by(factor):
        return ray.remote(lambda number: number * factor)

    assert ray.get([scale_by(factor).remote(10) for factor in (2, 3)]) == [20, 30]


def test_redefined_function_never_runs_its_old_code():
    for version in range(3):
        namespace = {"__name__": "notebook"}
        exec(f"def version(): return {version}", namespace)
        task = ray.remote(namespace["version"])
        assert ray.get([task.remote() for _ in range(8)]) == [version] * 8


def test_arguments_are_copied_at_the_call(gate):
    @ray.remote
    def extend(items, _):
        items.append("task")
        return items

    items = ["before"]
    ref = extend.remote(items, call.remote(gate.hold))
    items.append("after")
    gate.open()
    assert ray.get(ref) == ["before", "task"]
    assert items == ["before", "after"]


def test_ref_arguments_arrive_as_values():
    @ray.remote
    def collect(*args, **kwargs):
        return args, kwargs

    stored, computed = ray.put(1), echo.remote(2)
    ref = collect.remote(stored, computed, stored, key=computed)
    assert ray.get(ref) == ((1, 2, 1), {"key": 2})


def test_nested_refs_arrive_as_refs_and_are_not_waited_for(gate):
    pending = call.remote(gate.hold, "late")
    assert ray.get(echo.remote({"refs": [pending]})) == {"refs": [pending]}
    gate.open()
    assert ray.get(call.remote(ray.get, [pending])) == ["late"]


def test_task_waiting_for_an_argument_holds_no_cpu(gate):
    pending = call.remote(gate.hold, 1)
    dependants = [echo.remote(pending) for _ in range(3 * RESOURCES["CPU"])]
    assert ray.get(echo.remote("free")) == "free"
    gate.open()
    assert ray.get(dependants) == [1] * len(dependants)


def test_long_chain_of_dependencies():
    ref = ray.put(0)
    for _ in range(200):
        ref = call.remote(lambda number: number + 1, ref)
    assert ray.get(ref) == 200


def test_task_with_hundreds_of_dependencies():
    refs = [echo.remote(number) for number in range(300)]
    assert ray.get(call.remote(lambda *numbers: list(numbers), *refs)) == list(range(300))


def test_task_blocked_in_get_lends_its_cpus():
    @ray.remote(num_cpus=RESOURCES["CPU"])
    def factorial(number):
        return number * ray.get(factorial.remote(number - 1)) if number else 1

    assert ray.get(factorial.remote(4)) == 24


def test_task_blocked_in_wait_lends_its_cpus():
    @ray.remote(num_cpus=RESOURCES["CPU"])
    def parent():
        ready, _ = ray.wait([echo.remote("child")])
        return ray.get(ready)

    assert ray.get(parent.remote()) == ["child"]


def test_returned_ref_stays_a_ref():
    inner = ray.get(call.remote(lambda: echo.remote("inner")))
    assert isinstance(inner, ray.ObjectRef)
    assert ray.get(inner) == "inner"


def test_remote_function_is_an_argument():
    assert ray.get(call.remote(lambda task: ray.get(task.remote(7)), echo)) == 7


@pytest.mark.parametrize("container", [tuple, list, np.array])
def test_num_returns_splits_the_result(container):
    refs = echo.options(num_returns=3).remote(container([1, 2, 3]))
    assert isinstance(refs, list)
    assert ray.get(refs) == [1, 2, 3]


def test_num_returns_zero_runs_the_task_and_gives_no_ref(attempts):
    assert call.options(num_returns=0).remote(attempts.add) is None
    wait_until(lambda: attempts.count == 1)


@pytest.mark.parametrize(
    ("result", "error"), [((1,), ValueError), ((1, 2, 3), ValueError), (1, TypeError)]
)
def test_result_that_does_not_fit_num_returns_fails_every_ref(result, error):
    for ref in echo.options(num_returns=2).remote(result):
        with pytest.raises(error):
            ray.get(ref)


def test_options_override_the_decorator_without_changing_it():
    @ray.remote(num_returns=2)
    def pair():
        return 1, 2

    assert ray.get(pair.options(num_returns=1).remote()) == (1, 2)
    assert ray.get(pair.options(num_cpus=0).remote()) == [1, 2]
    assert ray.get(pair.remote()) == [1, 2]


def test_max_calls_replaces_the_worker():
    @ray.remote(max_calls=1)
    def worker_pid():
        return os.getpid()

    pids = ray.get([worker_pid.remote() for _ in range(3)])
    assert len(set(pids)) == 3
    wait_until(lambda: all(map(has_exited, pids)))


def test_workers_are_reused():
    pids = {ray.get(call.remote(os.getpid)) for _ in range(50)}
    assert len(pids) < 25


def test_driver_threads_submit_and_get_at_once():
    def round_trips(thread):
        return [ray.get(echo.remote(ray.put((thread, step)))) for step in range(25)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(round_trips, range(8)))
    assert results == [[(thread, step) for step in range(25)] for thread in range(8)]


def test_threads_of_a_task_submit_and_get_at_once():
    @ray.remote
    def fan_out():
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda number: ray.get(echo.remote(number)), range(20)))

    assert ray.get(fan_out.remote()) == list(range(20))


def test_thread_blocked_in_get_does_not_block_the_others(gate):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(lambda: ray.get(call.remote(gate.hold, "late")))
        gate.wait_for_arrivals()
        assert ray.get(echo.remote("early")) == "early"
        gate.open()
        assert blocked.result() == "late"
