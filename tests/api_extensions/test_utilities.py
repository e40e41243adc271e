"""Where `raylite.util` does more than Ray's: deaths, interruptions and many waiters."""

import asyncio
import os
import pickle
import sys
import threading

import cloudpickle
import joblib
import numpy as np
import pytest

import raylite as ray
from raylite.util.joblib import register_ray
from raylite.util.multiprocessing import Pool
from raylite.util.queue import Queue
from support import PATIENCE_S, leaks, wait_until

MANY = 5000  # More refs than `as_completed` passes to `wait` at once.


@pytest.fixture(scope="module", autouse=True)
def session():
    register_ray()
    with ray.init("local", num_cpus=2):
        yield
        leaks.check_daemon_is_empty()


@ray.remote
class Runner:
    def run(self, function, *args):
        return function(*args)


def run(actor, work):
    return actor.run.remote(*work)


def test_actor_pool_with_no_actor_left_fails_each_submission():
    pool = ray.util.ActorPool([Runner.remote()])
    pool.submit(run, (os._exit, 1))
    pool.submit(run, (abs, 1))
    with pytest.raises(ray.exceptions.ActorDiedError):
        pool.get_next()
    assert pool.has_next()
    with pytest.raises(ray.exceptions.RayActorError, match="no living actor"):
        pool.get_next_unordered()
    assert not pool.has_next()


def test_actor_pool_blames_a_bad_submission_in_its_turn():
    pool = ray.util.ActorPool([Runner.remote()])
    with pytest.raises(TypeError, match="must return a ref"):
        pool.submit(lambda actor, value: value, 1)
    for work in [(abs, -1), (id, threading.Lock()), (abs, -3)]:
        pool.submit(run, work)
    assert pool.get_next_unordered() == 1
    with pytest.raises(TypeError, match="Cannot serialize"):
        pool.get_next()
    assert pool.get_next() == 3


def test_actor_pool_drops_the_earliest_call_on_a_timeout(gate):
    pool = ray.util.ActorPool([Runner.remote()])
    pool.submit(run, (gate.hold,))
    with pytest.raises(TimeoutError, match="ignored"):
        pool.get_next_unordered(timeout=0, ignore_if_timedout=True)
    assert pool.has_free() and not pool.has_next()


def test_queue_serves_thousands_of_waiters():
    async def main():
        queue = Queue()
        getters = [asyncio.ensure_future(queue.get_async()) for _ in range(1500)]
        await asyncio.sleep(0)
        queue.put_nowait_batch(range(1500))
        return await asyncio.gather(*getters)

    assert asyncio.run(main()) == list(range(1500))


@pytest.mark.parametrize("is_under_way", [False, True])
def test_cancelled_get_swallows_no_item(is_under_way):
    async def main():
        queue = Queue()
        getter = asyncio.ensure_future(queue.get_async())
        await asyncio.sleep(0)
        if is_under_way:
            queue.put("item")
        getter.cancel()
        await asyncio.wait([getter])
        if not is_under_way:
            queue.put("item")
        return getter.cancelled(), queue.get(timeout=PATIENCE_S), queue.qsize()

    assert asyncio.run(main()) == (True, "item", 0)


def test_queue_shutdown_releases_a_waiter():
    queue = Queue(maxsize=1)
    producer = ray.remote(lambda: [queue.put(n) for n in range(2)]).remote()
    wait_until(queue.full)
    queue.shutdown(grace_period_s=0.5)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(producer)
    with pytest.raises(ray.exceptions.RayActorError, match="shut down"):
        queue.put(1)


def test_pool_replaces_a_dead_process():
    with Pool(1, lambda: os.environ.update(MARK="set")) as pool:
        with pytest.raises(ray.exceptions.ActorDiedError, match="exit"):
            pool.apply(os._exit, (3,))
        assert pool.apply(os.getenv, kwds={"key": "MARK"}) == "set"


def test_pool_reports_a_failed_initializer():
    with pytest.raises(ray.exceptions.ActorDiedError, match="ZeroDivisionError"):
        Pool(2, divmod, (1, 0))


def test_slow_call_does_not_hold_up_the_pool(gate):
    with Pool(2) as pool:
        pool.apply_async(gate.hold)
        assert pool.map_async(abs, range(8), 1).get(PATIENCE_S) == list(range(8))


def test_imap_raises_in_turn_and_goes_on():
    with Pool(2) as pool:
        results = pool.imap(int, "1x3")
        assert next(results) == 1
        with pytest.raises(ValueError, match="invalid literal"):
            next(results)
        assert list(results) == [3]


def test_join_covers_imap_and_callbacks(attempts, printed):
    pool, heard = Pool(2), []
    results = pool.imap(lambda n: attempts.add() and n, range(20))
    for n in range(10):
        pool.apply_async(abs, (n,), callback=heard.append)
    spoiled = pool.apply_async(abs, (1,), callback=lambda _: 1 / 0)
    pool.close()
    pool.join()
    assert (attempts.count, sorted(heard)) == (20, list(range(10)))
    assert leaks.daemon_counts()["actors"] == 0 and list(results) == list(range(20))
    assert spoiled.get() == 1 and "ZeroDivisionError" in printed.err


def test_joblib_stores_a_large_argument_once_for_each_call():
    def look(array):
        return array[0], leaks.daemon_counts()["blobs"]

    array = np.zeros(50_000)
    with joblib.Parallel(2, backend="raylite", batch_size=1) as parallel:
        for value in (1, 2):
            wait_until(lambda: not leaks.daemon_counts()["blobs"])
            array[0] = value
            assert parallel(joblib.delayed(look)(array) for _ in range(6)) == [(value, 1)] * 6


def test_joblib_stops_the_rest_after_an_error_and_can_go_on(gate):
    def fail():
        gate.wait_for_arrivals()
        raise KeyError

    with joblib.Parallel(2, backend="ray") as parallel:
        with pytest.raises(KeyError):
            parallel(joblib.delayed(function)() for function in (fail, gate.hold))
        wait_until(lambda: not leaks.daemon_counts()["tasks"])
        assert parallel(joblib.delayed(abs)(-n) for n in range(3)) == [0, 1, 2]


def test_joblib_runs_n_jobs_at_once_beside_actors_that_hold_every_cpu(gate):
    holder = Runner.options(num_cpus=2).remote()
    ray.get(holder.run.remote(int))
    with joblib.parallel_config("ray", inner_max_num_threads=3):
        results = joblib.Parallel(3, return_as="generator")(
            joblib.delayed(lambda: gate.hold(os.environ["OMP_NUM_THREADS"]))() for _ in range(4)
        )
    gate.wait_for_arrivals(3)
    assert leaks.daemon_counts()["tasks"] == 3
    gate.open()
    assert list(results) == ["3"] * 4


def test_serializer_leaves_other_pickling_alone():
    ray.util.register_serializer(range, serializer=len, deserializer=str)
    try:
        assert ray.get(ray.put(range(3))) == "3"
        assert pickle.loads(cloudpickle.dumps(range(3))) == range(3)
    finally:
        ray.util.deregister_serializer(range)
    with pytest.raises(ValueError, match="subclass"):
        ray.util.register_serializer(np.ndarray, serializer=list, deserializer=np.array)


def test_inspection_lists_every_culprit_despite_a_cycle(printed):
    config = {"lock": threading.Lock(), "rows": [1, (n for n in "a")]}
    config["itself"] = config
    _, failures = ray.util.inspect_serializability(config, "config")
    assert {each.path for each in failures} == {("config", "lock"), ("config", "rows", "1")}
    assert "config['rows'][1] is a generator" in printed.out


@ray.remote
def echo(value):
    return value


@pytest.mark.parametrize(
    "results",
    [
        lambda count: ray.util.as_completed(map(echo.remote, range(count)), chunk_size=1),
        lambda count: ray.util.map_unordered(echo, range(count), backpressure_size=None),
        lambda count: ray.util.map_unordered(echo, range(count), backpressure_size=MANY // 2),
    ],
    ids=["as_completed", "unbounded", "wide_window"],
)
def test_many_unordered_results_cost_no_pass_over_the_rest(results, monkeypatch):
    lengths = []

    def counting(refs, **options):
        lengths.append(len(refs))
        return ray.wait(refs, **options)

    monkeypatch.setattr(ray.util.helpers, "wait", counting)
    assert sorted(results(MANY)) == list(range(MANY))
    assert sum(lengths) <= 2 * MANY


def test_as_completed_of_many_yields_what_is_ready_and_obeys_a_timeout(gate):
    slow = ray.remote(gate.hold).remote("slow")
    results = ray.util.as_completed([slow, *map(ray.put, range(MANY))], chunk_size=7, timeout=0.01)
    assert [next(results) for _ in range(MANY)] == list(range(MANY))  # The last chunk is short.
    gate.open()
    assert list(results) == ["slow"]


def test_as_completed_of_many_refuses_what_wait_refuses():
    refs = [*map(ray.put, range(MANY))]
    with pytest.raises(ValueError, match="twice"):
        next(ray.util.as_completed([*refs, refs[0]]))
    with pytest.raises(TypeError, match="holds int"):
        next(ray.util.as_completed([*refs, 1]))
    with pytest.raises(ValueError, match="timeout"):
        next(ray.util.as_completed(refs, timeout=-2))


def test_an_abandoned_as_completed_drops_its_refs(gate):
    slow = ray.remote(gate.hold).remote()
    count_before = sys.getrefcount(slow)
    next(ray.util.as_completed([slow, *map(ray.put, range(MANY))]))
    assert sys.getrefcount(slow) == count_before
    gate.open()
    ray.get(slow)
