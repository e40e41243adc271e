"""`python -m raylite.start --head`, and the drivers that come and go on such a node."""

import os
import re
import signal

import numpy as np
import psutil
import pytest

import raylite as ray
from api.support import Counter, call, echo
from raylite import exceptions
from support import PATIENCE_S, has_exited, leaks, wait_until

COMMAND = (
    *("-m", "raylite.start", "--head", "--port=0", "--node-ip-address=127.0.0.1"),
    *("--num-cpus=2", f"--object-store-memory={2**24}"),
)


def daemon_of(command):
    return psutil.Process(int(re.search(r"pid (\d+)", command.wait_for("The head"))[1]))


@pytest.fixture
def daemon(start_python):
    daemon = daemon_of(start_python(*COMMAND).finish())
    yield daemon
    ray.shutdown()
    if not has_exited(daemon.pid):
        daemon.terminate()
    wait_until(lambda: has_exited(daemon.pid))


def test_auto_with_no_node_says_how_to_start_one():
    with pytest.raises(ConnectionError, match="raylite start --head"):
        ray.init("auto")


@pytest.mark.parametrize(
    ("argument", "remedy"),
    [("--num-cpus=-1", "num_cpus"), ("--resources={a:1}", "is not JSON")],
)
def test_a_bad_argument_is_refused(start_python, argument, remedy):
    assert remedy in start_python(*COMMAND, argument).finish(2).stderr


def test_drivers_share_named_actors_and_get_only_their_own_output(daemon, start_script, printed):
    ray.init("auto", namespace="shared")
    counter = Counter.options(name="counter").remote()
    source = """
        import sys
        from api.support import call
        ray.init("auto", namespace="shared")
        ray.get([ray.get_actor("counter").add.remote() for _ in range(100)])
        ray.get(call.remote(print, sys.argv[1]))
    """
    scripts = {name: start_script(source, name) for name in ("ann", "bob", "cat")}
    for name, script in scripts.items():
        assert re.fullmatch(rf"\(call pid=\d+\) {name}\n", script.finish().stdout)
    assert ray.get(counter.add.remote(0)) == 300
    assert printed.out == ""
    del counter
    leaks.check_daemon_is_empty()


@pytest.mark.parametrize("is_killed", [False, True], ids=["exits", "killed"])
def test_a_jobs_end_takes_all_of_it_but_detached_actors(daemon, start_script, is_killed):
    script = start_script("""
        import os, time
        from api.support import UNSATISFIABLE, Counter, call, echo, wait_until

        ray.init("auto", namespace="shared")

        @ray.remote
        class Keeper:
            def __init__(self, things):
                self.things = things

            def get(self):
                return self.things

        mortal = Counter.remote()
        busy = call.remote(time.sleep, 600)
        waiting = echo.options(resources=UNSATISFIABLE).remote(1)
        things = [ray.put(bytes(200_000)), mortal, busy, waiting]
        keeper = Keeper.options(name="keeper", lifetime="detached", max_restarts=1).remote(things)
        ray.get(keeper.get.remote())
        print("pid", ray.get(mortal.call.remote(os.getpid)))
        input()
    """)
    pid = int(script.wait_for("pid"))
    if is_killed:
        script.close()
    else:
        script.resume()
        script.finish()
    wait_until(lambda: has_exited(pid))

    ray.init("auto", namespace="shared")
    wait_until(lambda: ray.available_resources().get("CPU") == 2)
    keeper = ray.get_actor("keeper")
    ray.kill(keeper, no_restart=False)  # Its class and arguments outlive the job too.
    stored, mortal, *tasks = ray.get(keeper.get.remote(), timeout=PATIENCE_S)
    assert ray.get(stored) == bytes(200_000)
    with pytest.raises(exceptions.ActorDiedError, match="its job ended"):
        ray.get(mortal.add.remote())
    while tasks:
        with pytest.raises(exceptions.TaskCancelledError, match="its job ended"):
            ray.get(tasks.pop())
    ray.kill(keeper)
    del keeper, stored, mortal
    leaks.check_daemon_is_empty()
    wait_until(lambda: leaks.daemon_counts()["workers"] == 0)


def test_a_detached_actor_submits_work_after_its_job_has_ended(daemon):
    ray.init("auto", namespace="shared")
    ray.get(Counter.options(name="kept", lifetime="detached").remote().add.remote())
    ray.shutdown()
    ray.init(namespace="shared")  # With no address, too, a standalone node is found.

    def nested():
        return ray.get(
            [call.remote(lambda: ray.get(echo.remote(1))), Counter.remote(1).add.remote()]
        )

    assert ray.get(ray.get_actor("kept").call.remote(nested), timeout=PATIENCE_S) == [1, 2]


def test_views_survive_shutdown_until_they_are_dropped(daemon):
    ray.init("auto")
    view = ray.get(ray.put(np.full(2**18, 7)))
    ray.shutdown()
    ray.init("auto")
    for value in range(8, 50):
        ray.get(echo.remote(ray.put(np.full(2**18, value))))
    assert (view == 7).all()
    del view
    leaks.check_daemon_is_empty()


def test_sigterm_stops_the_node_and_its_drivers_are_told(daemon, gate):
    ray.init("auto")
    ref = call.remote(gate.hold)
    gate.wait_for_arrivals()
    processes = daemon.children(recursive=True)
    daemon.terminate()
    with pytest.raises(exceptions.RayError, match="SIGTERM"):
        ray.get(ref, timeout=PATIENCE_S)
    wait_until(lambda: all(has_exited(each.pid) for each in [daemon, *processes]))
    wait_until(lambda: not ray.is_initialized())
    with pytest.raises(ConnectionError):
        ray.init("auto")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_block_stays_until_a_signal_and_takes_the_node_with_it(start_python, number):
    command = start_python(*COMMAND, "--block")
    daemon = daemon_of(command)
    with ray.init("auto"):
        assert ray.get(echo.remote(1)) == 1
    assert command.process.poll() is None
    os.killpg(command.pid, number)
    assert command.finish().stderr == ""
    assert has_exited(daemon.pid)


def test_block_fails_with_the_cause_when_the_daemon_dies(start_python):
    command = start_python(*COMMAND, "--block")
    daemon_of(command).kill()
    assert "The daemon was killed by SIGKILL" in command.finish(1).stderr
