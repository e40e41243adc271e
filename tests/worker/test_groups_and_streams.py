"""Concurrency groups, generators and shutdown methods, where raylite promises more than Ray."""

import asyncio
import os
import random
import signal
import time
from contextlib import suppress

import pytest

import raylite as ray
from api.support import Counter
from raylite import exceptions
from support import wait_until


def test_a_call_that_waits_for_its_group_has_not_begun(start, gate):
    start()
    actor = Counter.options(concurrency_groups={"io": 1}, max_restarts=1).remote()
    crash = actor.call.remote(lambda: os._exit(gate.hold(1)))
    cancelled, *queued = (actor.add.remote() for _ in range(3))
    gate.wait_for_arrivals()
    assert "is busy with" in ray.explain(cancelled)
    ray.cancel(cancelled)
    with pytest.raises(exceptions.TaskCancelledError):
        ray.get(cancelled)
    gate.open()
    assert ray.get(queued) == [1, 2]
    with pytest.raises(exceptions.ActorUnavailableError):
        ray.get(crash)


def test_an_unknown_group_is_refused_at_the_call(start):
    start()
    actor = Counter.options(concurrency_groups={"io": 1}).remote()
    with pytest.raises(ValueError, match=r"'oi'.*\['io'\]"):
        actor.add.options(concurrency_group="oi")


def test_a_call_behind_a_paused_generator_is_reported(start, printed):
    start(stall_timeout=4)

    @ray.remote
    class Source:
        @ray.method(_generator_backpressure_num_objects=1)
        def items(self):
            yield from range(3)

        def ping(self):
            pass

    source = Source.remote()
    stream = source.items.remote()
    with pytest.raises(exceptions.TaskUnschedulableError, match=r"holds up Source\.ping"):
        ray.get(source.ping.remote())
    assert printed.err.count("Source.items() has been paused") == 1
    assert ray.get(list(stream)) == [0, 1, 2]


def test_interrupts_of_a_reader_spoil_no_item(start):
    start()
    options = {"_generator_backpressure_num_objects": 1}
    stream = ray.remote(**options)(lambda: (yield from range(3000))).remote()
    refs, is_armed = [], False

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    old = signal.signal(signal.SIGUSR1, interrupt)
    striker = ray.remote(num_cpus=0)(strike).remote(os.getpid())
    try:
        while not stream.is_finished():
            with suppress(KeyboardInterrupt):
                is_armed = True
                refs.extend(stream)
                is_armed = False
    finally:
        is_armed = False
        ray.cancel(striker, force=True)
        ray.wait([striker])
        signal.signal(signal.SIGUSR1, old)
    values = ray.get(refs)
    assert values == sorted(set(values)) and len(values) > 1000


def strike(pid):
    while True:
        time.sleep(random.uniform(0.0005, 0.002))
        os.kill(pid, signal.SIGUSR1)


def test_an_async_shutdown_method_runs_on_the_actors_loop(start, attempts):
    start()

    @ray.remote
    class Server:
        async def begin(self):
            self.stop = asyncio.Event()
            self.task = asyncio.create_task(self.stop.wait())

        async def __ray_shutdown__(self):
            self.stop.set()
            await self.task
            attempts.add()

    server = Server.remote()
    ray.get(server.begin.remote())
    del server
    wait_until(lambda: attempts.count == 1)
