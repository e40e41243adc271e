"""A dead worker, actor or fork server makes `get` raise, and the error says why."""

import ctypes
import os
import random
import re
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import raylite as ray
from api.support import Counter, call, crash, echo
from raylite.exceptions import ActorDiedError, ActorUnavailableError, WorkerCrashedError
from support import PATIENCE_S, Tally, has_exited, wait_until

DEATHS = {
    "segfault": (lambda: ctypes.string_at(8), "SIGSEGV", True),
    "abort": (lambda: os.abort(), "SIGABRT", True),
    "terminate": (lambda: os.kill(os.getpid(), signal.SIGTERM), "SIGTERM", True),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL", False),
    "os_exit": (lambda: os._exit(7), "exited with code 7", False),
    "sys_exit": (lambda: sys.exit(7), "exited with code 7", True),
}


@pytest.mark.parametrize("how", DEATHS)
@pytest.mark.parametrize("in_actor", [False, True], ids=["task", "actor"])
def test_the_error_carries_all_that_is_known_of_the_death(start, tmp_path, how, in_actor):
    context = start()
    die, cause, has_stack = DEATHS[how]

    def doomed(*_):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        (tmp_path / "pid").write_text(str(os.getpid()))
        print("last words", file=sys.stderr)
        die()

    with pytest.raises(ActorDiedError if in_actor else WorkerCrashedError) as caught:
        if in_actor:
            ray.get(ray.remote(type("Victim", (), {"doomed": doomed})).remote().doomed.remote())
        else:
            ray.get(ray.remote(max_retries=0)(doomed).remote())

    message = str(caught.value)
    assert ("Victim.doomed()" if in_actor else "doomed()") in message
    assert f"pid {(tmp_path / 'pid').read_text()}," in message
    assert context["node_id"][:8] in message
    assert cause in message
    assert "last words" in message
    assert bool(re.search(r'test_deaths.py", line \d+,? in doomed', message)) == has_stack
    log = Path(re.search(r"Its log is (\S+)\.$", message)[1])
    wait_until(lambda: log.exists() and "last words" in log.read_text())


def test_the_stack_is_that_of_the_thread_that_crashed(start):
    start()

    @ray.remote(max_concurrency=2)
    class Threaded:
        def culprit(self):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(8)

        def bystander(self):
            time.sleep(600)

    actor = Threaded.remote()
    with pytest.raises(ActorDiedError, match="in culprit") as caught:
        ray.get([actor.bystander.remote(), actor.culprit.remote()])
    assert "in bystander" not in str(caught.value)


def test_a_death_is_noticed_although_a_child_keeps_the_socket_open(start):
    start()

    def die_leaving_a_child():
        if ctypes.PyDLL(None).fork() == 0:  # No hook of Python's closes anything.
            time.sleep(600)
        os._exit(3)

    with pytest.raises(WorkerCrashedError, match="code 3"):
        ray.get(call.options(max_retries=0).remote(die_leaving_a_child), timeout=PATIENCE_S)


def test_an_actor_killed_while_idle_gives_the_cause_to_later_calls(start):
    start()
    actor = Counter.remote()
    pid = ray.get(actor.call.remote(os.getpid))
    os.kill(pid, signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(ActorDiedError, match=rf"(?s)Counter.*pid {pid}.*SIGKILL"):
            ray.get(actor.add.remote())


def test_an_actor_that_dies_in_every_constructor_uses_up_its_restarts(start, attempts):
    start()

    @ray.remote(max_restarts=2)
    class Stillborn:
        def __init__(self):
            attempts.add()
            os._exit(5)

        def ping(self):
            pass

    with pytest.raises(ActorDiedError, match=r"(?s)max_restarts=2.*code 5"):
        ray.get(Stillborn.remote().ping.remote())
    assert attempts.count == 3


def test_a_call_lost_to_a_restart_says_how_to_have_it_retried(start):
    start()
    actor = Counter.options(max_restarts=1).remote()
    with pytest.raises(ActorUnavailableError, match=r"(?s)max_task_retries.*code 1"):
        ray.get(actor.call.remote(crash))
    assert ray.get(actor.add.remote()) == 1


def test_an_actor_that_dies_with_its_creator_says_so(start):
    start()
    creator = Counter.remote()
    child = ray.get(creator.call.remote(lambda: Counter.remote()))
    pid = ray.get(child.call.remote(os.getpid))
    ray.kill(creator)
    wait_until(lambda: has_exited(pid))
    with pytest.raises(ActorDiedError, match=r"created it .* died.*lifetime='detached'"):
        ray.get(child.add.remote())


def test_results_that_a_dead_worker_left_in_its_ring_count(start, gate, attempts):
    start(num_cpus=1)
    daemon = psutil.Process(ray._client.runtime.current.daemon_pid)
    actor = Counter.remote()
    pid = ray.get(actor.call.remote(os.getpid))
    refs = [actor.call.remote(gate.hold, 0), *(actor.call.remote(attempts.add) for _ in range(9))]
    last = actor.call.remote(crash)
    gate.wait_for_arrivals()
    ray.nodes()  # By its answer, the daemon has sent every call ahead.
    ray.nodes()
    daemon.suspend()
    try:
        gate.open()
        wait_until(lambda: has_exited(pid))
    finally:
        daemon.resume()
    assert ray.get(refs) == list(range(10))
    with pytest.raises(ActorDiedError):
        ray.get(last)


def test_tasks_sent_ahead_to_a_dead_worker_use_no_retry(start):
    start(num_cpus=1)
    once = call.options(max_retries=0)
    ray.get(once.remote(int))
    refs = [once.remote(crash) if i == 20 else once.remote(int, i) for i in range(40)]
    with pytest.raises(WorkerCrashedError):
        ray.get(refs.pop(20))
    assert ray.get(refs) == [i for i in range(40) if i != 20]


@pytest.mark.parametrize("max_retries", [0, -1])
def test_workers_killed_at_random_give_right_results_and_no_extra_runs(
    start, tmp_path, max_retries
):
    start(num_cpus=3)
    daemon = psutil.Process(ray._client.runtime.current.daemon_pid)
    rng = random.Random(max_retries)

    @ray.remote(max_retries=max_retries)
    def work(index):
        with open(tmp_path / "runs", "a") as runs:
            runs.write(f"{index}\n")
        time.sleep(0.001)
        if index % 30 >= 28:  # Otherwise a slow driver would find only idle workers to kill.
            wait_until((tmp_path / f"killed-{index // 30}").exists)
        return bytes([index % 256]) * (200_000 if index % 5 == 0 else 10)

    def has_hit_a_task():
        try:
            ray.get(refs)
        except WorkerCrashedError:
            return True
        return len((tmp_path / "runs").read_text().split()) > len(refs)

    refs = []
    kill_count = 0
    while kill_count < 25 or not has_hit_a_task():  # A kill may fall between two tasks.
        refs += [work.remote(index) for index in range(len(refs), len(refs) + 30)]
        ray.wait([refs[-rng.randint(10, 30)]])
        with suppress(psutil.NoSuchProcess, IndexError):
            rng.choice([each for child in daemon.children() for each in child.children()]).kill()
        (tmp_path / f"killed-{kill_count}").touch()
        kill_count += 1

    crash_count = 0
    for index, ref in enumerate(refs):
        try:
            assert ray.get(ref) == bytes([index % 256]) * (200_000 if index % 5 == 0 else 10)
        except WorkerCrashedError:
            crash_count += 1
    runs = (tmp_path / "runs").read_text().split()
    if max_retries == 0:
        assert len(runs) == len(set(runs))
        assert 0 < crash_count <= kill_count
    else:
        assert len(runs) > len(refs)
        assert crash_count == 0


def test_actor_calls_keep_their_order_across_restarts(start, tmp_path):
    start()
    journal = tmp_path / "journal"
    deaths = {index: Tally(tmp_path / str(index)) for index in (0, 100, 101, 400)}

    @ray.remote(max_restarts=-1, max_task_retries=-1)
    class Writer:
        def write(self, index):
            if index in deaths and deaths[index].add() == 1:
                os._exit(1)
            with journal.open("a") as file:
                file.write(f"{index} ")

    writer = Writer.remote()
    ray.get([writer.write.remote(index) for index in range(600)])
    assert journal.read_text().split() == [str(index) for index in range(600)]


def test_a_killed_fork_server_is_replaced_and_its_workers_live_on(start):
    start()
    actor = Counter.remote()
    fork_server = ray.get(actor.call.remote(os.getppid))
    os.kill(fork_server, signal.SIGKILL)
    assert ray.get(Counter.remote().call.remote(os.getppid)) != fork_server
    assert ray.get(actor.add.remote()) == 1
    with pytest.raises(ActorDiedError, match="code 1"):
        ray.get(actor.call.remote(crash))


def test_fork_servers_killed_while_they_fork_lose_no_work(start):
    start()
    daemon = psutil.Process(ray._client.runtime.current.daemon_pid)
    for _ in range(3):
        actors = [Counter.remote(index) for index in range(8)]
        fork_server = ray.get(actors[0].call.remote(os.getppid))
        if fork_server != daemon.pid:
            os.kill(fork_server, signal.SIGKILL)
        assert ray.get([actor.add.remote(0) for actor in actors]) == list(range(8))


def test_workers_that_cannot_start_fail_their_tasks_with_the_reason(start, tmp_path):
    start()
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nos.write(2, b'broken site\\n')\nos._exit(9)"
    )
    broken = {"env_vars": {"PYTHONPATH": str(tmp_path)}}
    with pytest.raises(WorkerCrashedError, match=r"(?s)echo\(\).*code 9.*broken site"):
        ray.get(echo.options(runtime_env=broken).remote(1), timeout=PATIENCE_S)
    assert ray.get(echo.remote(1)) == 1


@pytest.mark.parametrize("method", ["fork", "exec"])
def test_workers_are_forked_unless_exec_is_asked_for(start, monkeypatch, method):
    monkeypatch.setenv("RAYLITE_WORKER_START", method)
    start()
    is_forked = ray.get(call.remote(lambda: "raylite._worker.fork_server" in sys.modules))
    assert is_forked == (method == "fork")
    assert ray.get(Counter.remote(1).call.remote(lambda: ray.get(echo.remote(2)))) == 2
    with pytest.raises(WorkerCrashedError, match="code 1"):
        ray.get(call.options(max_retries=0).remote(crash))


def test_an_actor_that_exits_on_purpose_is_not_logged_as_a_death(start):
    log = Path(start(num_cpus=1)["session_dir"], "logs/daemon.log")
    pids = []
    for end in (ray.actor.exit_actor, lambda: os._exit(0)):
        actor = Counter.remote()
        pids.append(ray.get(actor.call.remote(os.getpid)))
        with pytest.raises(ActorDiedError):
            ray.get(actor.call.remote(end))
        wait_until(lambda: has_exited(pids[-1]))
    wait_until(lambda: f"pid {pids[1]}," in log.read_text())
    assert f"pid {pids[0]}," not in log.read_text()
