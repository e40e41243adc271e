"""Wake-ups, work that is sent ahead, the order of calls, and threads."""

import asyncio
import ctypes
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raylite as ray
from api.support import Counter, call, echo, is_pending
from support import PATIENCE_S, wait_until


def test_no_wake_up_is_lost_whenever_the_other_side_falls_asleep(start):
    """An idle worker sleeps without a time limit, so one lost wake-up would hang this."""
    start()
    rng = random.Random(0)
    actor = Counter.remote()
    for index in range(1, 5001):
        until = time.perf_counter() + rng.uniform(0, 150e-6)  # Around the end of a spin.
        while time.perf_counter() < until:
            pass
        assert ray.get(actor.add.remote(), timeout=PATIENCE_S) == index


@pytest.mark.parametrize("size", [10, 90_000, 500_000])
def test_a_task_starts_while_its_submitter_keeps_the_gil(start, tmp_path, size):
    start()
    mark = tmp_path / "started"
    holding_gil = ctypes.PyDLL(None)
    command = f"timeout 60 sh -c 'until test -e {mark}; do sleep 0.01; done'".encode()
    ref = call.remote(lambda _: mark.touch(), bytes(size))
    assert holding_gil.system(command) == 0
    ray.get(ref)


def test_a_result_arrives_while_the_next_task_keeps_the_gil(start, gate):
    start()
    actor = Counter.remote()
    command = f"timeout 60 sh -c 'until test -e {gate.opened}; do sleep 0.01; done'".encode()
    first = [actor.add.remote() for _ in range(20)]
    holding = actor.call.remote(lambda: ctypes.PyDLL(None).system(command))
    rest = [actor.add.remote() for _ in range(20)]
    assert ray.get(first)[-1] == 20
    gate.open()
    assert ray.get([holding, rest[-1]]) == [0, 40]


def test_work_behind_a_blocked_task_is_taken_back(start, gate):
    start(num_cpus=1)
    mailbox = Counter.remote([])

    def await_the_next_task():
        (ref,) = wait_until(lambda: ray.get(mailbox.add.remote([])))
        return ray.get(ref)

    first = call.remote(await_the_next_task)
    mailbox.add.remote([echo.remote(7)])
    assert ray.get(first, timeout=PATIENCE_S) == 7


def test_work_behind_a_slow_task_goes_to_the_worker_that_idles(start, gate):
    start()
    ray.get([call.remote(time.sleep, 0.01) for _ in range(10)])
    slow = call.remote(gate.hold)
    quick = [call.remote(int, index) for index in range(200)]
    assert ray.get(quick, timeout=PATIENCE_S / 2) == list(range(200))
    assert is_pending(slow)
    gate.open()


def test_work_sent_ahead_spreads_when_resources_come_free(start, gate):
    start(num_cpus=3)
    hog = Counter.options(num_cpus=2).remote()
    ray.get(hog.add.remote())
    refs = [call.remote(gate.hold) for _ in range(3)]
    gate.wait_for_arrivals(1)
    del hog
    gate.wait_for_arrivals(3)
    gate.open()
    ray.get(refs)


def test_work_that_is_taken_back_runs_exactly_once(start, tmp_path):
    start(num_cpus=3)

    @ray.remote
    def work(index):
        with open(tmp_path / "runs", "a") as runs:
            runs.write(f"{index}\n")
        if index % 50 == 0:
            ray.get(echo.remote(index))
        if index % 700 == 0:
            time.sleep(0.12)

    ray.get([work.remote(index) for index in range(3000)])
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(3000))


def test_a_missing_argument_delays_only_its_own_caller(start, gate):
    start()
    journal = Counter.remote([])
    journal.add.remote(call.remote(gate.hold, ["first"]))
    cancelled = journal.add.remote(["cancelled"])
    last = journal.add.remote(["last"])
    assert ray.get(call.remote(lambda: ray.get(journal.add.remote(["other"])))) == ["other"]
    ray.cancel(cancelled)
    assert is_pending(last)
    gate.open()
    assert ray.get(last) == ["other", "first", "last"]


def test_a_cancelled_call_gives_up_its_place(start, gate):
    start()
    actor = Counter.remote()
    stuck, behind = actor.add.remote(call.remote(gate.hold, 5)), actor.add.remote()
    ray.cancel(stuck)
    assert ray.get(behind, timeout=PATIENCE_S / 2) == 1
    gate.open()


@pytest.mark.parametrize("place", ["driver", "task", "actor"])
def test_any_thread_may_call_anything(start, place):
    start()

    def use_everything(seed):
        async def awaited(ref):
            return await ref

        own = Counter.remote()
        for index in range(1, 26):
            array = np.full(20_000, seed * 100 + index)
            assert (ray.get(echo.remote(ray.put(array))) == array).all()
            refs = [echo.remote(index), own.add.remote()]
            assert ray.wait(refs, num_returns=2) == (refs, [])
            assert refs[1].future().result() == asyncio.run(awaited(refs[0])) == index
            assert ray.get(ray.remote(lambda: seed).remote()) == seed
            ray.cancel(echo.remote(index))
            ray.get(ray.get_actor("shared").add.remote())
            assert ray.cluster_resources()["CPU"] == 2
        ray.kill(own)

    def run_threads():
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(use_everything, range(6)))

    shared = Counter.options(name="shared").remote()
    if place == "driver":
        run_threads()
    else:
        runner = call if place == "task" else Counter.remote().call
        ray.get(runner.remote(run_threads), timeout=PATIENCE_S)
    assert ray.get(shared.add.remote(0)) == 6 * 25


def test_threads_that_race_to_an_implicit_init_share_one_session(run_script):
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        from api.support import echo

        with ThreadPoolExecutor(8) as pool:
            refs = list(pool.map(echo.remote, range(8)))
        assert ray.get(refs) == list(range(8))  # The thread that started the daemon has ended.
    """)


def test_a_thread_may_outlive_the_task_that_began_it(start, gate):
    start(num_cpus=1)
    actor = Counter.remote()

    def leave_a_thread():
        pool = ThreadPoolExecutor(1)
        pool.submit(lambda: actor.add.remote(ray.get(actor.call.remote(gate.hold, 5))))
        gate.wait_for_arrivals()
        pool.shutdown(wait=False)
        return os.getpid()

    ray.get(call.remote(leave_a_thread))
    assert ray.get([echo.remote(index) for index in range(10)]) == list(range(10))
    gate.open()
    wait_until(lambda: ray.get(actor.add.remote(0)) == 5)
    assert ray.available_resources()["CPU"] == 1
