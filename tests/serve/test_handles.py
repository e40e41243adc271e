"""Where handles, batches and multiplexed models promise more than Ray's."""

import asyncio
import threading
import weakref

import numpy as np
import pytest

import raylite
from raylite import serve
from raylite.serve.exceptions import RayServeException, RequestCancelledError
from support import wait_until
from support.deployments import Labelled, light


@light
class Counting:
    """Records the most requests that it has run at once."""

    def __init__(self):
        self.ongoing = self.most = 0

    async def __call__(self, value=None):
        self.ongoing += 1
        self.most = max(self.most, self.ongoing)
        await asyncio.sleep(0.001)
        self.ongoing -= 1
        return self.most

    async def echo(self, value, gate=None):
        return await gate.hold_async(value) if gate else value


def test_many_callers_share_a_replica_within_its_limit_and_none_starves(http):
    @raylite.remote(num_cpus=0)
    def hammer(handle):
        return max(each.result() for each in [handle.remote() for _ in range(100)])

    handle = serve.run(Counting.options(max_ongoing_requests=3).bind())
    with http.traffic(clients=6) as counts:
        assert max(raylite.get([hammer.remote(handle) for _ in range(3)])) == 3
    assert {*counts} <= {"1", "2", "3"}


def test_a_waiting_call_keeps_its_arguments_as_they_were_and_can_be_cancelled(http, gate):
    handle = serve.run(Counting.options(max_ongoing_requests=1).bind())
    first, array, responses = handle.echo.remote("first", gate), np.zeros(2), []
    for number in range(3):
        array[:] = number
        responses.append(handle.echo.remote(array))
    follower = handle.echo.remote(responses[1])
    responses[1].cancel()
    gate.open()
    assert [first.result(), responses[0].result()[0], responses[2].result()[0]] == ["first", 0, 2]
    for cancelled in (responses[1], follower):
        with pytest.raises(RequestCancelledError):
            cancelled.result()


def test_misuse_is_explained_at_once(http):
    handle = serve.run(Counting.bind())
    with pytest.raises(TypeError, match="lock"):
        handle.remote(threading.Lock())
    with pytest.raises((TypeError, RayServeException), match="inside another value"):
        handle.remote([handle.remote()])
    with pytest.raises(AttributeError, match="Did you mean 'echo'"):
        handle.ecco.remote().result()
    with pytest.raises(TypeError, match=r"Call Counting\.bind\(\)"):
        serve.run(Counting)
    with pytest.raises(TypeError, match=r"arguments of 'Labelled' cannot be pickled.*__init__"):
        serve.run(Labelled.bind(threading.Lock()))
    with pytest.raises(ValueError, match="no method reconfigure"):
        serve.run(Counting.options(user_config={}).bind())
    with pytest.raises(ValueError, match="Did you mean 'num_replicas'"):
        Counting.options(num_replica=2)
    assert handle.remote().result() == 1


def test_a_caller_that_leaves_a_batch_harms_no_other():
    batches = []

    @serve.batch(max_batch_size=3, batch_wait_timeout_s=60)
    async def double(values):
        batches.append(values)
        await released.wait()
        return np.array(values) * 2

    async def main():
        early = asyncio.create_task(double(9))
        await asyncio.sleep(0)
        early.cancel()
        calls = [asyncio.create_task(double(each)) for each in range(3)]
        while not batches:
            await asyncio.sleep(0)
        calls[0].cancel()
        released.set()
        assert await asyncio.gather(*calls[1:]) == [2, 4]
        double.set_max_batch_size(1)
        assert await double(5) == 10

    released = asyncio.Event()
    asyncio.run(main())
    assert batches == [[0, 1, 2], [5]]


def test_a_model_is_loaded_once_never_mixed_in_a_batch_and_kept_while_in_use(http, gate):
    @light
    class Models:
        def __init__(self):
            self.events = []

        @serve.multiplexed(max_num_models_per_replica=1)
        async def get(self, model_id):
            self.events.append(f"load {model_id}")
            model = set()
            weakref.finalize(model, self.events.append, f"drop {model_id}")
            return model

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=60, max_concurrent_batches=2)
        async def __call__(self, values):
            await self.get(model_id := serve.get_multiplexed_model_id())
            await gate.hold_async()
            return [model_id + "".join(values)] * 2

        async def history(self):
            return self.events

    handle = serve.run(Models.bind())
    responses = [handle.options(multiplexed_model_id=each).remote(each) for each in "abab"]
    gate.wait_for_arrivals(2)
    assert sorted(handle.history.remote().result()) == ["load a", "load b"]
    gate.open()
    assert [each.result() for each in responses] == ["aaa", "bbb"] * 2
    wait_until(lambda: len(handle.history.remote().result()) == 3)


def test_a_stalled_reader_of_a_batched_stream_fails_alone():
    @serve.batch(max_batch_size=2)
    async def count(items):
        for number in range(5000):
            yield [number] * len(items)

    async def read():
        slow, fast = count("slow"), count("fast")
        await asyncio.gather(anext(slow), anext(fast))
        assert len([number async for number in fast]) == 4999
        with pytest.raises(RayServeException, match="fell 4096 items behind"):
            [number async for number in slow]

    asyncio.run(read())
