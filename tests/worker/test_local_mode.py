"""`init(local_mode=True)`: the same behaviour, on threads of the driver."""

import asyncio
import os
import sys
import threading

import numpy as np
import psutil
import pytest

import raylite as ray
from raylite.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import PATIENCE_S, leaks, wait_until

pytestmark = pytest.mark.timeout(PATIENCE_S)

stash = []  # This module is imported, so every task sees this very list.


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Keeper:
    def __init__(self):
        self.items = []

    def add(self, item):
        self.items.append(item)
        return self.items

    def call(self, function, *args):
        return function(*args)

    def __ray_shutdown__(self):
        keep(self.items)


@ray.remote
class Waiter:
    async def call(self, function, *args):
        return await function(*args)


def keep(item):
    stash.append(item)


def context():
    here = ray.get_runtime_context()
    return here.get_task_name(), here.get_actor_name(), here.get_assigned_resources()


async def context_later():
    await asyncio.sleep(0)
    return await asyncio.to_thread(context)


@pytest.fixture(scope="class")
def session():
    with ray.init(local_mode=True, num_cpus=2, runtime_env={"env_vars": {"MODE": "local"}}):
        yield
        leaks.check_daemon_is_empty()
    assert "MODE" not in os.environ


@pytest.fixture(autouse=True)
def empty_stash():
    yield
    stash.clear()


@pytest.mark.usefixtures("session")
class TestInOneSession:
    def test_everything_runs_here(self):
        refs = [call.remote(os.getpid), Keeper.remote().call.remote(os.getpid)]
        assert ray.get(refs) == [os.getpid()] * 2
        assert ray.get(call.remote(os.getenv, "MODE")) == "local"
        assert len(psutil.Process().children(recursive=True)) == 1  # The daemon.

    def test_values_are_copied(self):
        items, array = [1], np.arange(100_000)
        ray.get(call.remote(list.append, items, 2))
        assert items == [1]
        assert ray.get(call.remote(lambda a: (a.sum(), a.flags.writeable), array)) == (
            array.sum(),
            False,
        )

    def test_calls_are_asynchronous(self, gate):
        slow, quick = call.remote(gate.hold, "slow"), call.remote(str, 1)
        assert ray.wait([slow, quick]) == ([quick], [slow])
        with pytest.raises(ray.exceptions.GetTimeoutError, match="running"):
            ray.get(slow, timeout=0.01)
        future = slow.future()
        gate.open()
        assert future.result() == "slow"

    def test_errors_and_retries(self, attempts):
        with pytest.raises(ZeroDivisionError) as caught:
            ray.get(call.remote(str, call.remote(divmod, 1, 0)))
        assert isinstance(caught.value, ray.exceptions.RayTaskError)
        with pytest.raises(ray.exceptions.WorkerCrashedError, match="exit"):
            ray.get(call.options(max_retries=1).remote(lambda: sys.exit(attempts.add())))
        assert attempts.count == 2

    def test_waiting_task_lends_its_cpus(self):
        @ray.remote(num_cpus=2)
        def count(n):
            return n and 1 + ray.get(count.remote(n - 1))

        @ray.remote(num_cpus=2)
        def through_executor():
            return list(ray.Executor(1).map(abs, range(3)))

        assert ray.get([count.remote(4), through_executor.remote()]) == [4, [0, 1, 2]]

    def test_call_that_awaits_a_task_lets_that_task_call(self):
        keeper = Keeper.remote()
        argument = call.remote(lambda: len(ray.get(keeper.add.remote("first"))))
        assert ray.get(keeper.add.remote(argument)) == ["first", 1]

    def test_refs_survive_being_passed_about(self):
        def wrap(box):
            return [ray.put(ray.get(box[0]) + 1)]

        ref = ray.put([ray.put(0)])
        for _ in range(200):
            ref = call.remote(wrap, ref)
        assert ray.get(ray.get(ref)[0]) == 200

    def test_refs_and_views_in_a_global_outlive_their_worker(self):
        keeper, array = Keeper.remote(), np.arange(100_000)
        ray.get(keeper.call.remote(lambda view: keep((view, ray.put("mine"))), array))
        ray.kill(keeper)
        wait_until(lambda: not leaks.daemon_counts()["actors"])
        assert ray.get(ray.put(np.zeros(100_000))).sum() == 0
        assert (stash[0][0] == array).all() and ray.get(stash[0][1]) == "mine"

    def test_each_thread_has_its_own_context(self):
        threaded = Keeper.options(name="threads", max_concurrency=2).remote()
        waiter = Waiter.options(name="loop", num_cpus=1).remote()
        assert ray.get(call.remote(context)) == ("call", None, {"CPU": 1})
        assert ray.get(threaded.call.remote(context)) == ("Keeper.call", "threads", {})
        expected = "Waiter.call", "loop", {"CPU": 1}
        assert ray.get(ray.get_actor("loop").call.remote(context_later)) == expected
        assert ray.get_runtime_context().get_task_id() is None
        del waiter

    def test_placement_group(self):
        group = ray.util.placement_group([{"CPU": 1}])
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)

        def outer():
            return ray.get(call.remote(ray.util.get_current_placement_group))

        assert ray.get(call.options(scheduling_strategy=strategy).remote(outer)) == group
        assert ray.util.get_current_placement_group() is None
        ray.util.remove_placement_group(group)

    @pytest.mark.parametrize("force", [False, True])
    def test_cancel_stops_a_running_task(self, gate, attempts, force):
        def work():
            try:
                gate.hold()
            finally:
                attempts.add()

        ref = call.remote(work)
        gate.wait_for_arrivals()
        ray.cancel(ref, force=force)
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(ref)
        wait_until(lambda: attempts.count)

    def test_cancel_reaches_a_task_that_waits(self, gate):
        parent = call.remote(lambda: ray.get(call.remote(gate.hold)))
        gate.wait_for_arrivals()
        ray.cancel(parent, recursive=False)
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(parent)

    def test_cancel_never_hits_another_task(self):
        for _ in range(50):
            doomed, spared = call.remote(sum, range(2000)), call.remote(lambda: sum([1] * 999))
            ray.cancel(doomed)
            assert ray.get(spared) == 999

    def test_timeout(self, gate):
        with pytest.raises(ray.exceptions.TaskTimeoutError):
            ray.get(call.options(timeout=0.05, max_retries=0).remote(gate.hold))

    @pytest.mark.parametrize("kind", ["plain", "threaded", "async", "groups", "async groups"])
    def test_kill_ends_calls_and_threads(self, gate, kind):
        before = set(threading.enumerate())
        cls, hold = (Waiter, gate.hold_async) if "async" in kind else (Keeper, gate.hold)
        options = {"max_concurrency": 4} if kind == "threaded" else {}
        if "groups" in kind:
            cls = ray.remote(concurrency_groups={"io": 2})(cls.__getstate__()[0])
        actor = cls.options(**options).remote()
        method = actor.call.options(**{"concurrency_group": "io"} if "groups" in kind else {})
        refs = [method.remote(hold) for _ in range(3)]
        gate.wait_for_arrivals()
        ray.kill(actor)
        for ref in refs:
            with pytest.raises(ray.exceptions.ActorDiedError, match="kill"):
                ray.get(ref)
        wait_until(lambda: set(threading.enumerate()) <= before)

    def test_actor_killed_as_it_starts_leaves_no_thread(self):
        before = set(threading.enumerate())
        for turn in range(40):
            waiter = Waiter.remote()
            ray.wait([waiter.call.remote(asyncio.sleep, 0)], timeout=turn / 10_000)
            ray.kill(waiter)
        wait_until(lambda: set(threading.enumerate()) <= before)

    def test_actor_restarts_and_exits(self):
        keeper = Keeper.options(max_restarts=1, max_task_retries=1).remote()
        ray.get(keeper.add.remote("old"))
        ray.kill(keeper, no_restart=False)
        assert ray.get(keeper.add.remote("new")) == ["new"]
        with pytest.raises(ray.exceptions.ActorDiedError, match="exit_actor"):
            ray.get(keeper.call.remote(ray.actor.exit_actor))
        wait_until(lambda: ["new"] in stash)

    def test_generators(self):
        @ray.remote
        def count(n):
            yield from ([ray.put(each)] for each in range(n))

        stream = count.options(_generator_backpressure_num_objects=1).remote(5)
        dynamic = ray.get(count.options(num_returns="dynamic").remote(5))
        for refs in (stream, dynamic):
            assert [ray.get(ray.get(ref)[0]) for ref in refs] == list(range(5))

    def test_killed_generator_that_runs_on_harms_nothing(self, gate, attempts):
        @ray.remote(_generator_backpressure_num_objects=1)
        def stubborn():
            try:
                gate.hold()
            except SystemExit:
                ray.get(call.remote(attempts.add))
            yield 1

        stream = stubborn.remote()
        gate.wait_for_arrivals()
        ray.cancel(stream, force=True)
        wait_until(lambda: attempts.count)
        assert ray.get(call.remote(abs, -1)) == 1

    def test_environment_of_a_task_is_ignored_with_a_warning(self):
        with pytest.warns(UserWarning, match="runtime_env of tasks and actors in local mode"):
            task = call.options(runtime_env={"env_vars": {"MODE": "other"}})
            assert ray.get(task.remote(os.getenv, "MODE")) == "local"


def test_shutdown_ends_actors_and_another_session_can_follow(start, gate):
    start(local_mode=True)
    idle, busy = Keeper.remote(), Keeper.remote()
    ray.get(idle.add.remote("idle"))
    busy.call.remote(gate.hold)
    gate.wait_for_arrivals()
    ray.shutdown()
    assert stash == [["idle"]] and sys.breakpointhook is sys.__breakpointhook__
    start()
    assert ray.get(call.remote(os.getpid)) != os.getpid()


def test_address_is_refused():
    with pytest.raises(ValueError, match="address='auto'"):
        ray.init("auto", local_mode=True)


def test_program_survives_forks_and_the_daemons_death(run_script):
    script = run_script(
        """
        import multiprocessing
        import psutil
        session = ray.init(local_mode=True, num_cpus=2)

        @ray.remote
        def fork():
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()
            return child.exitcode

        print(ray.get(fork.remote()))
        kept = [ray.put(list(range(10_000)))]
        # The child's own session makes the daemon look at every ring that has been written to.
        forget = lambda: (kept.clear(), ray.init(session["session_dir"]))
        child = multiprocessing.get_context("fork").Process(target=forget)
        child.start()
        child.join()
        print(child.exitcode, len(ray.get(kept[0], timeout=60)))

        @ray.remote
        def end_daemon():
            psutil.Process().children()[0].kill()
            ray.get(fork.options(resources={"absent": 1}).remote())

        try:
            ray.get(end_daemon.remote())
        except ray.exceptions.LocalRayletDiedError:
            print("told")
        """
    )
    assert script.stdout == "0\n0 10000\ntold\n"


def debug(start_script, source, commands, *arguments):
    script = start_script(source, *arguments)
    script.process.stdin.write("".join(f"{command}\n" for command in commands).encode())
    script.process.stdin.flush()
    return script.finish().stdout


def test_pdb_in_a_task_and_in_actors(start_script):
    source = """
        ray.init(local_mode=True)

        @ray.remote
        def task(box):
            x = 1
            breakpoint()
            return x

        @ray.remote
        class Plain:
            def method(self, x):
                breakpoint()
                x += 1
                return x

        @ray.remote
        class Async:
            async def method(self, x):
                breakpoint(header="In a coroutine")
                return x

        first = task.remote([ray.put("stored")])
        print("result", ray.get(Async.remote().method.remote(Plain.remote().method.remote(first))))
    """
    commands = ["import raylite", "raylite.get(box[0])", "x = 20", "c", "n", "c", "p x * 2", "c"]
    output = debug(start_script, source, commands)
    for text in ("task()\n", "'stored'", "x += 1", "In a coroutine", "(Pdb) 42", "result 21"):
        assert text in output


def test_breakpoints_take_turns(start_script):
    source = """
        ray.init(local_mode=True, num_cpus=3)

        @ray.remote
        def task(n):
            breakpoint()
            return n

        ray.get([task.remote(n) for n in range(3)])
    """
    pause = "!import time; time.sleep(0.1); print('at', n)"
    output = debug(start_script, source, [pause, pause, "c"] * 3)
    seen = [line.split()[-1] for line in output.splitlines() if " at " in line]
    assert seen[::2] == seen[1::2] and sorted(seen) == list("001122")


def test_end_of_the_program_waits_for_an_open_prompt(start_script, gate):
    source = """
        import atexit, pathlib, sys
        from support import Gate
        ray.init(local_mode=True)
        gate = Gate(pathlib.Path(sys.argv[1]))
        atexit.register(gate.open)

        @ray.remote
        def task(gate):
            breakpoint()
            return ray

        task.remote(gate)
        gate.wait_for_arrivals()
    """
    commands = ["gate.hold()", "import time; time.sleep(0.3)", "ray.get(ray.put('alive'))", "c"]
    assert "'alive'" in debug(start_script, source, commands, gate.opened.parent)


def test_a_debugger_can_trace_the_program_after_an_actor_has_been_killed(run_script):
    script = run_script("""
        import pathlib, sys, time
        from support import Gate

        class Sleeper:
            def nap(self, gate):
                gate.arrivals.add()
                time.sleep(600)

        ray.init(local_mode=True)
        gate, actor = Gate(pathlib.Path.cwd()), ray.remote(Sleeper).remote()
        ref = actor.nap.remote(gate)
        gate.wait_for_arrivals()
        ray.kill(actor)
        ray.wait([ref])
        ray.get(ray.remote(lambda: 1).remote())
        names = []
        sys.settrace(lambda frame, *_: names.append(frame.f_code.co_name))
        (lambda: None)()
        sys.settrace(None)
        print(names)
    """)
    assert script.stdout == "['<lambda>']\n"
