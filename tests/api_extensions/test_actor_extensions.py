"""What actors and generators can do beyond Ray's."""

import asyncio

import pytest

import raylite
from raylite.exceptions import ActorDiedError
from support import wait_until


@raylite.remote
class Holder:
    def hold(self, gate):
        gate.hold()


@pytest.mark.parametrize("resources", [{}, {"far": 1}], ids=["same node", "other node"])
def test_an_actors_death_says_which_calls_may_have_run(cluster, gate, resources):
    cluster.add_node()
    cluster.add_node(resources={"far": 1})
    raylite.init(cluster.address)
    holder = Holder.options(resources=resources).remote()
    calls = [holder.hold.remote(gate), holder.hold.remote(gate)]
    gate.wait_for_arrivals()
    raylite.kill(holder)
    raylite.wait(calls, num_returns=2)
    calls.append(holder.hold.remote(gate))
    errors = [call.future().exception() for call in calls]
    assert all(isinstance(error, ActorDiedError) for error in errors)
    assert [error.may_have_run for error in errors] == [True, False, False]


def test_an_async_actor_can_choose_its_event_loop(start):
    class OwnLoop(asyncio.SelectorEventLoop):
        pass

    @raylite.remote
    class Chooser:
        __loop_factory__ = staticmethod(lambda: OwnLoop())

        async def loop_name(self):
            return type(asyncio.get_running_loop()).__name__

    start()
    assert raylite.get(Chooser.remote().loop_name.remote()) == "OwnLoop"


def test_a_call_on_a_handle_after_shutdown_starts_no_session(start, gate):
    start()
    holder = Holder.remote()
    raylite.shutdown()
    with pytest.raises(ValueError, match="has been shut down"):
        holder.hold.remote(gate)
    assert not raylite.is_initialized()


def test_a_generator_learns_that_its_reader_has_gone(start, attempts):
    @raylite.remote(_generator_backpressure_num_objects=1)
    def endless():
        while not raylite.get_runtime_context().is_stream_dropped():
            yield None
        attempts.add()

    start(num_cpus=1)
    for count in (1, 2):  # The worker's next generator has a reader again.
        stream = endless.remote()
        assert [raylite.get(next(stream)) for _ in range(3)] == [None] * 3
        del stream
        wait_until(lambda count=count: attempts.count == count)
