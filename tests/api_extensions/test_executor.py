"""`raylite.Executor` and `raylite.map`."""

import asyncio
import itertools
import os
import sys
import threading
from concurrent import futures
from functools import partial

import pytest

import raylite as ray
from support import PATIENCE_S, has_exited, leaks, wait_until


@pytest.fixture(scope="module", autouse=True)
def session():
    with ray.init("local", num_cpus=2, resources={"widget": 1}):
        yield
        leaks.check_daemon_is_empty()


def fail(error):
    raise error


def widgets():
    return ray.get_runtime_context().get_assigned_resources().get("widget")


def test_any_callable_runs_in_a_worker():
    with ray.Executor() as executor:
        assert isinstance(executor, futures.Executor)
        assert executor.submit(os.getpid).result() != os.getpid()
        assert executor.submit(lambda fn, self: fn + self, fn=1, self=2).result() == 3
        assert executor.submit(partial(pow, 2), ray.put(5)).result() == 32
        assert executor.submit(ray.remote(resources={"widget": 1})(widgets)).result() == 1
    assert ray.Executor(resources={"widget": 0.5}).submit(widgets).result() == 0.5


def test_state_of_a_callable_is_sent_with_each_call():
    items = []
    with ray.Executor() as executor:
        for count, function in enumerate([lambda: len(items)] * 2):
            assert executor.submit(function).result() == count
            assert executor.submit(items.copy).result() == items
            items.append(None)


def test_errors_reach_the_future_and_spare_the_executor():
    with ray.Executor(1, max_retries=0) as executor:
        error = executor.submit(fail, KeyError("absent")).exception()
        assert type(error) is KeyError and error.args == ("absent",)
        assert "in fail" in str(error.__cause__)
        assert "Cannot serialize" in str(executor.submit(id, threading.Lock()).exception())
        crash = executor.submit(os._exit, 1).exception()
        assert isinstance(crash, ray.exceptions.WorkerCrashedError)
        assert executor.submit(abs, -1).result() == 1


def test_futures_work_with_wait_and_asyncio(gate):
    async def main():
        run = partial(asyncio.get_running_loop().run_in_executor, executor)
        return await asyncio.gather(run(abs, -1), run(abs, -2))

    with ray.Executor() as executor:
        slow, quick = executor.submit(gate.hold), executor.submit(abs, 1)
        assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED) == ({quick}, {slow})
        assert asyncio.run(main()) == [1, 2]
        gate.open()
        assert set(futures.as_completed([slow, quick])) == {slow, quick}


def test_only_a_call_that_has_not_started_is_cancelled(gate, attempts):
    with ray.Executor(1) as executor:
        running, dropped, kept = map(executor.submit, [gate.hold, attempts.add, attempts.add])
        assert running.running() and not running.cancel() and dropped.cancel()
        gate.open()
    assert (running.result(), kept.result(), attempts.count) == (None, 1, 1)
    assert futures.wait([dropped], timeout=0).done == {dropped}


def test_shutdown_cancels_and_waits_for_callbacks(gate):
    executor, heard = ray.Executor(1), []
    running, queued = executor.submit(gate.hold, 1), executor.submit(abs, 1)
    running.add_done_callback(lambda _: heard.append(sum(ray.map(abs, [-2]))))
    executor.shutdown(wait=False, cancel_futures=True)
    assert queued.cancelled() and futures.wait([queued], timeout=0).done
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    gate.open()
    executor.shutdown()
    assert running.result(0) == 1 and heard == [2]


def test_callback_that_would_deadlock_gets_an_error(gate):
    def shut_down(_):
        with pytest.raises(RuntimeError, match="its own executor"):
            executor.shutdown()
        heard.append("refused")

    heard = []
    with ray.Executor() as executor:
        executor.submit(gate.hold).add_done_callback(shut_down)
        gate.open()
    assert heard == ["refused"]


def test_kill_workers_ends_running_calls(gate, tmp_path):
    def work():
        (tmp_path / "pid").write_text(str(os.getpid()))
        gate.hold()

    executor = ray.Executor(1)
    running, queued = executor.submit(work), executor.submit(abs, 1)
    gate.wait_for_arrivals()
    pid = int((tmp_path / "pid").read_text())
    executor.kill_workers()
    assert queued.cancelled() and isinstance(running.exception(), ray.exceptions.TaskCancelledError)
    wait_until(lambda: has_exited(pid))


@pytest.mark.parametrize("chunksize", [1, 3])
def test_executor_map(gate, chunksize):
    with ray.Executor(1) as executor:
        assert list(executor.map(pow, range(7), [2] * 8, chunksize=chunksize)) == [
            n * n for n in range(7)
        ]
        with pytest.raises(futures.TimeoutError):
            next(executor.map(gate.hold, range(9), timeout=0.01, chunksize=chunksize))
        gate.open()
    assert gate.arrivals.count == chunksize


def test_threads_share_an_executor():
    with ray.Executor() as executor, futures.ThreadPoolExecutor(4) as threads:
        totals = threads.map(lambda _: sum(executor.map(abs, range(300))), range(4))
        assert list(totals) == [sum(range(300))] * 4


def test_executor_in_a_task_that_holds_every_cpu():
    @ray.remote(num_cpus=2)
    def outer():
        with ray.Executor(1) as executor:
            return list(executor.map(abs, range(-3, 0)))

    assert ray.get(outer.remote(), timeout=PATIENCE_S) == [3, 2, 1]


def test_program_waits_for_calls_and_shutdown_fails_them(run_script, attempts):
    script = run_script(
        """
        import os, sys, time
        ray.init("local", num_cpus=1)
        executor = ray.Executor(1)
        calls = [executor.submit(time.sleep, 600) for _ in range(3)]
        ray.shutdown()
        print([type(call.exception()).__name__ for call in calls], ray.is_initialized())

        executor = ray.Executor(1)
        for size in (1, 2, 3):
            executor.submit(os.truncate, sys.argv[1], size)
        """,
        attempts.path,
    )
    assert script.stdout.endswith("'RaySystemError', 'RaySystemError'] False\n")
    assert attempts.count == 3


@pytest.mark.parametrize("options", [{}, {"chunksize": 4}, {"max_in_flight": 1}], ids=str)
def test_map_keeps_the_order(options):
    assert list(ray.map(pow, range(30), itertools.repeat(2), **options)) == [
        n * n for n in range(30)
    ]
    assert list(ray.map(abs, [], **options)) == []


def test_map_takes_remote_functions_and_options():
    function = ray.remote(resources={"widget": 1})(lambda _: widgets())
    assert list(ray.map(function, "a")) == [1]
    assert list(ray.map(function, "a", resources={"widget": 0.5})) == [0.5]


def test_map_reads_only_what_is_in_flight():
    source = itertools.count()
    results = ray.map(abs, source, max_in_flight=3)
    assert next(source) == 0
    assert [next(results), next(results)] == [1, 2]
    assert next(source) == 5


def test_unordered_map_passes_a_slow_item_and_cancels_it_when_closed(gate, attempts):
    def work(is_slow):
        try:
            return gate.hold() if is_slow else "quick"
        except KeyboardInterrupt:
            attempts.add()

    results = ray.map(work, [True, False], ordered=False)
    assert next(results) == "quick"
    gate.wait_for_arrivals()
    results.close()
    wait_until(lambda: attempts.count)


@pytest.mark.parametrize("side", ["function", "input"])
def test_map_yields_what_precedes_an_error(side):
    arguments = (int, "12x4") if side == "function" else (abs, map(int, "12x4"))
    results = ray.map(*arguments)
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(ValueError, match="invalid literal"):
        next(results)


def test_progress_bar(run_script, monkeypatch):
    script = run_script("print(sum(ray.map(abs, range(5), progress='Sizes')))")
    assert script.stdout == "10\n" and "Sizes" in script.stderr and "5/5" in script.stderr
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"raylite\[progress\]"):
        ray.map(abs, [1], progress=True)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: ray.Executor(0), "max_workers must be at least 1"),
        (lambda: ray.Executor(num_cpu=1), "num_cpus"),
        (lambda: ray.Executor(num_returns=2), "one result"),
        (lambda: ray.Executor().map(abs, [], chunksize=0), "chunksize"),
        (lambda: ray.map([1], abs), "function first"),
        (lambda: ray.map(abs, 1), "not iterable"),
        (lambda: ray.map(abs, [], max_in_flight=1.5), "whole number"),
    ],
)
def test_bad_input_is_refused_at_once(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()
