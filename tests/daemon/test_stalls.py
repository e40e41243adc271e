"""Work that cannot go on is reported, explained, and on request failed."""

import asyncio
import os
import threading
import time
from concurrent import futures
from contextlib import suppress

import psutil
import pytest

import raylite as ray
from api.support import UNSATISFIABLE, Counter, call, echo, is_pending
from raylite import exceptions
from support import PATIENCE_S, wait_until


@ray.remote
class Peer:
    def ask(self, *others):
        return ray.get(others[0].ask.remote(*others[1:])) if others else "answer"


@ray.remote
class AsyncPeer:
    async def ask(self, *others):
        return ray.get(others[0].ask.remote(*others[1:])) if others else "answer"


def test_work_behind_actors_is_reported_once_and_stays_pending(start, printed):
    start()
    actors = [Counter.options(num_cpus=1).remote() for _ in range(2)]
    pids = ray.get([actor.call.remote(os.getpid) for actor in actors])
    refs = [echo.remote(index) for index in range(50)]
    report = wait_until(lambda: printed.err)
    for fact in ("50 tasks (echo)", "needs 1 CPU", "2 CPU (0 CPU free)", "actor Counter", *pids):
        assert str(fact) in report
    assert "end an actor" in report

    # A report of another stall shows that the daemon has looked at the first one again.
    absent = Counter.options(resources=UNSATISFIABLE).remote()
    wait_until(lambda: "1 actor (Counter)" in printed.err)
    assert "1 absent, and no node has that much" in printed.err
    assert printed.err.count("echo") == 1

    ray.kill(absent)
    ray.kill(actors[0])
    assert ray.get(refs) == list(range(50))


def test_an_actor_that_lends_its_idle_cpus_is_no_obstacle(start, printed, gate):
    start(num_cpus=1)
    actor = Counter.options(num_cpus=1, lends_idle_cpus=True).remote()
    assert ray.get(echo.remote(actor.add.remote())) == 1
    held = actor.call.remote(gate.hold)
    gate.wait_for_arrivals()
    behind = echo.remote(2)
    absent = Counter.options(resources=UNSATISFIABLE).remote()
    wait_until(lambda: "1 actor (Counter)" in printed.err)
    assert is_pending(behind) and "echo" not in printed.err
    ray.kill(absent)
    gate.open()
    assert ray.get([held, behind]) == [None, 2]


def test_a_queue_that_moves_is_not_reported_and_does_not_time_out(start, printed):
    start(num_cpus=1, stall_timeout=1)
    ray.get([call.remote(time.sleep, 0.1) for _ in range(45)])
    assert not printed.err


def test_a_group_that_waits_for_tasks_does_not_time_out_and_one_that_cannot_fit_does(start):
    start(stall_timeout=0.5)
    refs = [call.remote(time.sleep, 0.5) for _ in range(12)]
    groups = [ray.util.placement_group([{"CPU": cpus}]) for cpus in (2, 3)]
    ray.get([groups[0].ready(), *refs])
    with pytest.raises(exceptions.TaskUnschedulableError, match="no place yet"):
        ray.get(groups[1].ready(), timeout=PATIENCE_S)
    for group in groups:
        ray.util.remove_placement_group(group)


def test_a_parent_that_holds_what_its_child_needs_is_named(start):
    start(resources={"widget": 1}, stall_timeout=0.5)

    @ray.remote(resources={"widget": 1})
    def parent():
        return ray.get(echo.options(resources={"widget": 1}).remote(1))

    holder = r"blocked task parent\(\) holds 1 widget"
    with pytest.raises(exceptions.TaskUnschedulableError, match=holder):
        ray.get(parent.remote(), timeout=PATIENCE_S)


def test_stall_timeout_fails_tasks_and_actors_and_the_session_goes_on(start):
    start(stall_timeout=0.5)
    task = echo.options(num_cpus=3).remote(1)
    method = Counter.options(num_gpus=1).remote().add.remote()
    with pytest.raises(exceptions.TaskUnschedulableError, match=r"stall_timeout.*needs 3 CPU"):
        ray.get(task, timeout=PATIENCE_S)
    with pytest.raises(exceptions.ActorUnschedulableError, match=r"stall_timeout.*1 GPU"):
        ray.get(method, timeout=PATIENCE_S)
    assert ray.get(echo.remote(1)) == 1


def test_an_actor_that_reports_no_stall_outlasts_stall_timeout(start):
    start(num_cpus=1, stall_timeout=0.5)
    holder = Counter.options(num_cpus=1).remote()
    ray.get(holder.add.remote())
    patient = Counter.options(num_cpus=1, reports_stall=False).remote()
    with pytest.raises(exceptions.ActorUnschedulableError):
        ray.get(Counter.options(num_cpus=1).remote().add.remote(), timeout=PATIENCE_S)
    ray.kill(holder)
    assert ray.get(patient.add.remote(), timeout=PATIENCE_S) == 1


def test_a_cycle_of_actors_is_reported_with_its_members(start, printed):
    start()
    a, b, c = peers = [Peer.options(name=name).remote() for name in ("ann", "bob", "cat")]
    ref = a.ask.remote(b, c, a)
    report = wait_until(lambda: printed.err)
    assert "Deadlock" in report
    assert report.count("blocked on the result of Peer.ask()") == 3
    assert all(f"'{name}'" in report for name in ("ann", "bob", "cat"))
    assert "cycle" in ray.explain(ref)
    for peer in peers:
        ray.kill(peer)


@pytest.mark.parametrize("shape", ["self", "pair", "async", "threads", "through_a_task"])
def test_stall_timeout_breaks_a_cycle(start, shape):
    start(stall_timeout=0.5)
    if shape == "through_a_task":
        a = Counter.remote()
        ref = a.call.remote(lambda: ray.get(call.remote(lambda: ray.get(a.add.remote()))))
    else:
        cls = AsyncPeer if shape == "async" else Peer
        a, b = (cls.options(max_concurrency=2 if shape == "threads" else None) for _ in range(2))
        a, b = a.remote(), b.remote()
        ref = a.ask.remote(*{"self": [a], "threads": [b, a, b, a]}.get(shape, [b, a]))
    with pytest.raises(exceptions.TaskUnschedulableError, match="Deadlock"):
        ray.get(ref, timeout=20)


WAITS = {
    "wait": lambda me: ray.wait([me.add.remote()]),
    "wait_for_any": lambda me: ray.wait([me.add.remote(), me.add.remote()]),
    "generator": lambda me: next(me.items.remote()),
    "future": lambda me: me.add.remote().future().result(),
    "await": lambda me: asyncio.run(awaiting(me.add.remote())),
}


async def awaiting(ref):
    return await ref


@pytest.mark.parametrize("name", WAITS)
def test_a_cycle_through_any_way_of_waiting_is_broken(start, name):
    @ray.remote
    class Narcissus:
        def add(self):
            return 1

        def items(self):
            yield 1

        def wait(self, wait):
            found = wait(ray.get_runtime_context().current_actor)
            return ray.get(found[0] if isinstance(found, tuple) else found)

    start(stall_timeout=0.5)
    actor = Narcissus.remote()
    with pytest.raises(exceptions.TaskUnschedulableError, match="Deadlock"):
        ray.get(actor.wait.remote(WAITS[name]), timeout=PATIENCE_S)
    assert ray.get(actor.add.remote()) == 1


@pytest.mark.parametrize("wait", [lambda ref: ref, lambda ref: asyncio.gather(awaiting(ref))])
def test_a_cycle_through_an_async_actor_is_broken(start, wait):
    @ray.remote
    class Helper:
        async def help(self, asker):
            return await wait(asker.add.remote())

    start(stall_timeout=0.5)
    asker, helper = Counter.remote(), Helper.remote()
    with pytest.raises(exceptions.TaskUnschedulableError, match="Deadlock"):
        ray.get(asker.call.remote(lambda: ray.get(helper.help.remote(asker))), timeout=PATIENCE_S)


async def report_in_the_background(ref):
    report = asyncio.ensure_future(awaiting(ref))
    await asyncio.to_thread(time.sleep, 4)
    report.cancel()


async def await_for_a_while(ref):
    asyncio.get_running_loop().call_later(4, asyncio.current_task().cancel)
    with suppress(asyncio.CancelledError):
        await ref


def test_waits_that_are_timed_or_in_the_background_are_no_deadlock(start, printed):
    def call_itself(wait):
        ref = ray.get_runtime_context().current_actor.add.remote()
        with suppress(futures.TimeoutError):
            wait(ref)
        return [ref]

    start(stall_timeout=0.1)
    waits = [
        lambda ref: ref.future().result(4),
        lambda ref: futures.wait([ref.future()], 4),
        lambda ref: (threading.Thread(target=ref.future().result).start(), time.sleep(4)),
        lambda ref: asyncio.run(report_in_the_background(ref)),
        lambda ref: asyncio.run(await_for_a_while(ref)),
    ]
    boxes = ray.get([Counter.remote().call.remote(call_itself, wait) for wait in waits])
    assert (ray.get([ref for (ref,) in boxes]), printed.err) == ([1] * len(waits), "")


def test_stall_timeout_fails_many_kinds_of_tasks_that_fit_nowhere(start):
    start(stall_timeout=0.5)
    refs = [echo.options(resources={"absent": 1 + number}).remote(0) for number in range(300)]
    assert not ray.wait(refs, num_returns=len(refs), timeout=PATIENCE_S)[1]
    for ref in refs:
        with pytest.raises(exceptions.TaskUnschedulableError):
            ray.get(ref)


def test_a_wait_for_any_of_which_one_can_end_is_no_deadlock(start, printed):
    start(stall_timeout=0.1)
    actor = Counter.remote()

    def wait():
        stuck = actor.add.remote()
        return [stuck], len(ray.wait([stuck, call.remote(time.sleep, 3)])[0])

    (stuck,), ready_count = ray.get(actor.call.remote(wait))
    assert (ray.get(stuck), ready_count, printed.err) == (1, 1, "")


def test_a_wait_that_will_time_out_is_no_deadlock(start, printed):
    start(stall_timeout=0.1)
    actor = Counter.remote()
    with pytest.raises(exceptions.GetTimeoutError, match="cycle"):
        ray.get(actor.call.remote(lambda: ray.get(actor.add.remote(), timeout=1.5)))
    assert not printed.err


def test_explain_follows_the_chain_to_its_root(start):
    start()
    root = echo.options(name="root", resources=UNSATISFIABLE).remote(1)
    actor = Counter.remote()
    actor.add.remote(echo.options(name="middle").remote(root))
    ref = call.options(name="top").remote(lambda refs: ray.get(refs), [actor.call.remote(int)])
    wait_until(lambda: "root()" in ray.explain(ref))

    lines = ray.explain(ref).splitlines()
    names = ["top", "Counter.call", "Counter.add", "middle", "root"]
    assert [line.partition("(")[0] for line in lines] == names
    assert "1 absent" in lines[-1]
    with pytest.raises(exceptions.GetTimeoutError) as caught:
        ray.get(ref, timeout=0.01)
    assert ray.explain(ref) in str(caught.value)
    ray.cancel(root)


def test_explain_shortens_a_long_chain_and_keeps_its_root(start):
    start()
    ref = root = echo.options(name="root", resources=UNSATISFIABLE).remote(1)
    for _ in range(200):
        ref = echo.remote(ref)
    lines = ray.explain(ref).splitlines()
    assert len(lines) < 20
    assert lines[-1].startswith("root() needs")
    ray.cancel(root)
    ray.wait([ref])


def test_explain_names_the_running_task_that_is_in_the_way(start, gate):
    start(num_cpus=1)
    running = call.options(name="first").remote(gate.hold)
    gate.wait_for_arrivals()
    queued = echo.remote(1)
    assert is_pending(queued)
    assert "first() is running in pid" in ray.explain(running)
    assert "first()" in ray.explain(queued)
    gate.open()
    ray.get(queued)
    assert "is ready" in ray.explain(queued)


def test_a_timeout_holds_when_the_daemon_does_not_answer(start, gate):
    start()
    ref = call.remote(gate.hold)
    unwatched = ray.get(call.remote(lambda: [ray.put(1)]))[0]
    daemon = psutil.Process(ray._client.runtime.current.daemon_pid)
    daemon.suspend()
    try:
        with pytest.raises(exceptions.GetTimeoutError, match=f"{daemon.pid}.*does not answer"):
            ray.get(ref, timeout=0.01)
    finally:
        daemon.resume()
    gate.open()
    assert ray.get([ref, unwatched]) == [None, 1]
