"""Threaded and async actors."""

import asyncio
import os
import threading

import pytest

from api.engine import ray
from api.support import (
    Counter,
    call,
    echo,
    has_exited,
    is_pending,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")


@ray.remote
class AsyncActor:
    async def run(self, function, *args):
        return await function(*args)

    def call(self, function, *args):
        return function(*args)


def test_threaded_actor_runs_max_concurrency_calls_at_once(gate):
    counter = Counter.options(max_concurrency=3).remote()
    refs = [counter.call.remote(lambda: gate.hold(threading.get_ident())) for _ in range(4)]
    gate.wait_for_arrivals(3)
    assert is_pending(refs[-1])
    assert gate.arrivals.count == 3
    gate.open()
    assert len(set(ray.get(refs))) >= 3


def test_threaded_call_overtakes_a_blocked_one(gate):
    counter = Counter.options(max_concurrency=2).remote()
    blocked = counter.call.remote(lambda: ray.get(call.remote(gate.hold, "late")))
    gate.wait_for_arrivals()
    assert ray.get(counter.call.remote(lambda: ray.get(echo.remote("early")))) == "early"
    gate.open()
    assert ray.get(blocked) == "late"


def test_threaded_calls_have_their_own_task_ids(gate):
    def task_id():
        gate.hold()
        return ray.get_runtime_context().get_task_id()

    counter = Counter.options(max_concurrency=2).remote()
    refs = [counter.call.remote(task_id) for _ in range(2)]
    gate.wait_for_arrivals(2)
    gate.open()
    assert len(set(ray.get(refs))) == 2


def test_async_actor_overlaps_many_calls_by_default(gate):
    actor = AsyncActor.remote()
    refs = [actor.run.remote(gate.hold_async, number) for number in range(100)]
    gate.wait_for_arrivals(100)
    gate.open()
    assert ray.get(refs) == list(range(100))


def test_max_concurrency_limits_an_async_actor(gate):
    actor = AsyncActor.options(max_concurrency=2).remote()
    refs = [actor.run.remote(gate.hold_async, number) for number in range(3)]
    gate.wait_for_arrivals(2)
    assert is_pending(refs[-1])
    assert gate.arrivals.count == 2
    gate.open()
    assert ray.get(refs) == [0, 1, 2]


def test_plain_and_async_methods_share_one_event_loop():
    def where():
        return threading.get_ident(), id(asyncio.get_running_loop())

    async def where_async():
        return where()

    actor = AsyncActor.remote()
    assert ray.get(actor.call.remote(where)) == ray.get(actor.run.remote(where_async))


def test_async_calls_coordinate_through_asyncio():
    @ray.remote
    class Mailbox:
        def __init__(self):
            self.queue = asyncio.Queue()

        async def take(self):
            return await self.queue.get()

        async def give(self, item):
            await self.queue.put(item)

    mailbox = Mailbox.remote()
    taken = mailbox.take.remote()
    mailbox.give.remote("letter")
    assert ray.get(taken) == "letter"


def test_background_task_runs_between_calls(gate, attempts):
    async def background():
        await gate.hold_async()
        attempts.add()

    @ray.remote
    class Service:
        async def start(self):
            self.task = asyncio.create_task(background())

    service = Service.remote()
    ray.get(service.start.remote())
    gate.open()
    wait_until(lambda: attempts.count == 1)


def test_async_actor_awaits_tasks_and_its_own_methods():
    async def gather():
        myself = ray.get_runtime_context().current_actor
        return await asyncio.gather(echo.remote(1), myself.call.remote(int, "2"), ray.put(3))

    actor = AsyncActor.remote()
    assert ray.get(actor.run.remote(gather)) == [1, 2, 3]


def test_async_exception_keeps_its_class_and_spares_the_actor():
    async def lookup():
        await asyncio.sleep(0)
        raise KeyError

    actor = AsyncActor.remote()
    with pytest.raises(KeyError):
        ray.get(actor.run.remote(lookup))
    assert ray.get(actor.call.remote(int, "1")) == 1


def test_exit_actor_in_an_async_method():
    async def leave():
        ray.actor.exit_actor()

    actor = AsyncActor.remote()
    pid = ray.get(actor.call.remote(os.getpid))
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(actor.run.remote(leave))
    wait_until(lambda: has_exited(pid))


def test_exit_actor_in_a_threaded_method():
    counter = Counter.options(max_concurrency=2).remote()
    pid = ray.get(counter.call.remote(os.getpid))
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(counter.call.remote(lambda: ray.actor.exit_actor()))
    wait_until(lambda: has_exited(pid))


def test_kill_fails_every_overlapping_call(gate):
    actor = AsyncActor.remote()
    refs = [actor.run.remote(gate.hold_async) for _ in range(3)]
    gate.wait_for_arrivals(3)
    ray.kill(actor)
    for ref in refs:
        with pytest.raises(ray.exceptions.ActorDiedError):
            ray.get(ref)
