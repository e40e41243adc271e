"""Refs as awaitables and as futures."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

from api.engine import ray
from api.support import (
    Counter,
    call,
    crash,
    echo,
    fail,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")


def test_await_gives_the_value_every_time():
    ref = echo.remote("value")

    async def twice():
        return await ref, await ref

    assert asyncio.run(twice()) == ("value", "value")
    assert asyncio.run(twice()) == ("value", "value")


def test_await_leaves_the_event_loop_free(gate):
    async def main():
        late = asyncio.ensure_future(call.remote(gate.hold, "late"))
        early = await echo.remote("early")
        assert not late.done()
        gate.open()
        return early, await late

    assert asyncio.run(main()) == ("early", "late")


def test_gather_mixes_values_and_errors():
    async def main():
        refs = [echo.remote(1), call.remote(fail, KeyError()), ray.put(3)]
        return await asyncio.gather(*refs, return_exceptions=True)

    first, error, third = asyncio.run(main())
    assert (first, third) == (1, 3)
    assert isinstance(error, KeyError)
    assert isinstance(error, ray.exceptions.RayTaskError)


def test_asyncio_timeout_does_not_cancel_the_task(gate):
    ref = call.remote(gate.hold, "late")
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(ref, 0.05))
    gate.open()
    assert ray.get(ref) == "late"


def test_future_completes_without_anyone_calling_get(gate):
    future = call.remote(gate.hold, "late").future()
    assert isinstance(future, concurrent.futures.Future)
    assert not future.done()
    results = []
    future.add_done_callback(lambda done: results.append(done.result()))
    gate.open()
    wait_until(lambda: results == ["late"])


def test_future_carries_the_exception():
    assert isinstance(call.remote(fail, KeyError()).future().exception(), KeyError)


def test_future_reports_a_dead_actor():
    counter = Counter.remote()
    assert isinstance(
        counter.call.remote(crash).future().exception(), ray.exceptions.ActorDiedError
    )


def test_futures_work_with_as_completed():
    futures = [echo.remote(number).future() for number in range(50)]
    results = [future.result() for future in concurrent.futures.as_completed(futures)]
    assert sorted(results) == list(range(50))


def test_future_of_a_large_array():
    assert call.remote(np.ones, 2**18).future().result().sum() == 2**18


def test_future_inside_a_task():
    assert ray.get(call.remote(lambda: echo.remote(1).future().result())) == 1
