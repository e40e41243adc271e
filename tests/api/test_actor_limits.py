"""Concurrency groups, `max_pending_calls` and `__ray_shutdown__`."""

import pytest

from api.engine import ray
from api.support import Counter, is_pending
from support import wait_until

pytestmark = pytest.mark.usefixtures("cluster")


@ray.remote(concurrency_groups={"io": 2, "control": 1})
class Threaded:
    @ray.method(concurrency_group="io")
    def hold(self, gate):
        return gate.hold(1)

    def ping(self):
        return "pong"


@ray.remote(concurrency_groups={"io": 2, "control": 1})
class Async:
    @ray.method(concurrency_group="io")
    async def hold(self, gate):
        return await gate.hold_async(1)

    async def ping(self):
        return "pong"


@pytest.mark.parametrize("cls", [Threaded, Async])
def test_a_full_group_holds_up_no_other(gate, cls):
    actor = cls.remote()
    held = [actor.hold.remote(gate) for _ in range(300)]
    gate.wait_for_arrivals(2)
    assert ray.get(actor.ping.remote()) == "pong"
    assert ray.get(actor.ping.options(concurrency_group="control").remote()) == "pong"
    behind = actor.ping.options(concurrency_group="io").remote()
    assert is_pending(behind) and gate.arrivals.count == 2
    gate.open()
    assert ray.get([*held, behind]) == [1] * 300 + ["pong"]


def test_calls_beyond_the_pending_limit_are_refused(gate):
    actor = Counter.options(max_pending_calls=2).remote()
    for _ in range(5):
        ray.get(actor.add.remote(0))
    refs = [actor.call.remote(gate.hold), actor.add.remote()]
    with pytest.raises(ray.exceptions.PendingCallsLimitExceeded, match="max_pending_calls"):
        actor.add.remote()
    gate.open()
    ray.get(refs)
    assert ray.get(actor.add.remote()) == 2


@pytest.mark.parametrize("how", ["dropped", "exit_actor"])
def test_the_shutdown_method_runs_at_a_graceful_end(attempts, how):
    @ray.remote
    class Tidy:
        def leave(self, now):
            if now:
                ray.actor.exit_actor()

        def __ray_shutdown__(self):
            attempts.add()

    actor = Tidy.remote()
    ray.get(actor.leave.remote(False))
    assert attempts.count == 0
    if how == "dropped":
        del actor
    else:
        actor.leave.remote(True)
    wait_until(lambda: attempts.count == 1)
