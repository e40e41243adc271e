"""`util.multiprocessing.Pool`, and the joblib back end."""

import importlib
import itertools
import multiprocessing
import operator
import os

import joblib
import numpy as np
import pytest

from api.engine import ENGINE, ray
from api.support import RESOURCES, fail, has_exited, wait_until

Pool = importlib.import_module(f"{ENGINE}.util.multiprocessing").Pool
register_ray = importlib.import_module(f"{ENGINE}.util.joblib").register_ray

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def pool(cluster):
    with Pool(2) as pool:
        yield pool


def test_maps(pool):
    assert pool.map(operator.neg, range(11)) == [-n for n in range(11)]
    assert pool.map(lambda x: x + 1, iter([1, 2, 3]), chunksize=2) == [2, 3, 4]
    assert pool.map(abs, []) == []
    assert pool.starmap(pow, [(2, 3), (3, 2)]) == [8, 9]
    assert list(pool.imap(str, range(7), 3)) == list("0123456")
    assert sorted(pool.imap_unordered(str, range(7))) == list("0123456")
    assert pool.apply(int, ("ff",), {"base": 16}) == 255


def test_result_that_is_not_ready(pool, gate):
    result = pool.apply_async(gate.hold, ("done",))
    result.wait(0.01)
    assert not result.ready()
    with pytest.raises(multiprocessing.TimeoutError):
        result.get(0.01)
    with pytest.raises(ValueError, match="not ready"):
        result.successful()
    gate.open()
    assert result.get() == "done" and result.successful()


def test_callbacks_get_the_whole_result_or_the_original_error(pool):
    heard = []
    pool.map_async(abs, [-1, -2], callback=heard.append, error_callback=heard.append).wait()
    result = pool.apply_async(fail, (KeyError("absent"),), None, heard.append, heard.append)
    with pytest.raises(KeyError) as caught:
        result.get()
    assert caught.value.args == ("absent",) and not result.successful()
    values, error = heard
    assert sorted(values) == [1, 2]
    assert type(getattr(error, "underlying", error)) is KeyError  # Ray wraps it.


def test_imap_is_lazy(pool, gate):
    source = itertools.count()
    assert next(pool.imap(str, source)) == "0" and next(source) < 10
    results = pool.imap(gate.hold, "a")
    with pytest.raises(multiprocessing.TimeoutError):
        results.next(timeout=0.01)
    gate.open()
    assert list(results) == ["a"]


def test_each_new_process_is_initialized():
    with Pool(1, lambda x: os.environ.update(MARK=x), ["set"], maxtasksperchild=2) as pool:
        seen = [pool.apply(lambda: (os.getpid(), os.environ["MARK"])) for _ in range(3)]
    assert seen[0] == seen[1] != seen[2] and seen[2][1] == "set"


def test_close_lets_work_finish(gate):
    pool = Pool(1, ray_remote_args={"resources": {"widget": 1}})
    assert pool.apply(lambda: ray.get_runtime_context().get_assigned_resources()["widget"]) == 1
    pid, result = pool.apply(os.getpid), pool.apply_async(gate.hold, (1,))
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.map(abs, [1])
    gate.open()
    pool.join()
    assert result.get() == 1
    wait_until(lambda: has_exited(pid))


def test_terminate_stops_work(gate):
    with Pool(1) as pool:
        results = [pool.apply_async(gate.hold) for _ in range(2)]
        gate.wait_for_arrivals()
    pool.join()
    for result in results:
        with pytest.raises(ray.exceptions.RayActorError):
            result.get()


@pytest.mark.parametrize("count", [0, RESOURCES["CPU"] + 1])
def test_impossible_size_is_refused(count):
    with pytest.raises(ValueError):
        Pool(count)


def test_joblib_runs_in_workers():
    def work(table, row):
        return table[row].sum(), ray.get_runtime_context().get_assigned_resources()["widget"]

    register_ray()
    table = np.arange(6 * 20_000).reshape(6, -1)
    with joblib.parallel_backend("ray", ray_remote_args={"resources": {"widget": 1}}):
        assert joblib.effective_n_jobs(-1) == RESOURCES["CPU"]
        results = joblib.Parallel(n_jobs=2)(joblib.delayed(work)(table, row=n) for n in range(6))
    assert results == [(total, 1) for total in table.sum(axis=1)]


def test_joblib_raises_what_the_function_raised():
    register_ray()
    with joblib.parallel_backend("ray"), pytest.raises(ZeroDivisionError):
        joblib.Parallel(n_jobs=2)(joblib.delayed(divmod)(1, n) for n in (1, 0, 2))
