"""Nothing outlives its session, signals stay the program's own, and logs are in order."""

import os
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest

import raylite as ray
from api.support import Counter, call, echo
from support import has_exited, wait_until

PROMPTLY_S = 15  # Far less than any of the work below would take by itself.

BUSY_DRIVER = """
    import itertools, os, subprocess, sys, time
    from api.support import Counter, call, wait_until
    from pathlib import Path

    mark = Path(sys.argv[1])

    def spin():
        subprocess.Popen(["sleep", "600"])
        mark.touch()
        sum(itertools.repeat(0))  # Never lets go of the GIL.

    print("session", ray.init(num_cpus=2, object_store_memory=2**24)["session_dir"])
    spilled = ray.put(bytes(2**25))
    actors = [Counter.remote(), Counter.options(lifetime="detached", name="kept").remote()]
    ray.get([actor.add.remote() for actor in actors])
    ref = call.remote(spin)
    wait_until(mark.exists)
    print("daemon", ray._client.runtime.current.daemon_pid)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_nothing_is_left_of_a_killed_drivers_session(start_script, tmp_path, number):
    script = start_script(BUSY_DRIVER + "    ray.get(ref)", tmp_path / "spinning")
    script.wait_for("daemon")
    spill = Path(script.wait_for("session"), "spill")
    processes = psutil.Process(script.pid).children(recursive=True)
    assert len(processes) >= 6 and any(spill.iterdir())
    os.kill(script.pid, number)
    wait_until(lambda: all(has_exited(each.pid) for each in processes), PROMPTLY_S)
    assert not spill.exists()


def test_the_session_ends_although_a_child_of_the_driver_keeps_its_socket(start_script):
    script = start_script("""
        import ctypes, os
        ray.init(num_cpus=1)
        if ctypes.PyDLL(None).fork():
            print("daemon", ray._client.runtime.current.daemon_pid)
        os.read(0, 1)
        os._exit(0)
    """)
    daemon = int(script.wait_for("daemon"))
    os.kill(script.pid, signal.SIGKILL)
    wait_until(lambda: has_exited(daemon), PROMPTLY_S)


def test_a_killed_daemon_fails_every_wait_ends_its_workers_and_lets_init_work(
    start_script, tmp_path
):
    script = start_script(
        BUSY_DRIVER
        + """
    future = ref.future()
    for wait in (lambda: ray.get(ref), future.result, lambda: ray.wait([ref]), ray.nodes):
        try:
            wait()
        except ray.exceptions.LocalRayletDiedError as error:
            print("raised", error)
    assert not ray.is_initialized()
    ray.init(num_cpus=1)
    print("again", ray.get(call.remote(int, "7")))
    """,
        tmp_path / "spinning",
    )
    daemon = psutil.Process(int(script.wait_for("daemon")))
    processes = daemon.children(recursive=True)
    daemon.kill()
    wait_until(lambda: all(has_exited(each.pid) for each in processes), PROMPTLY_S)
    message = script.finish().wait_for("raised")
    assert f"(pid {daemon.pid}) was killed by SIGKILL" in message and "Call init()" in message
    assert script.stdout.count("raised") == 4
    assert script.wait_for("again") == "7"
    assert not Path(script.wait_for("session"), "spill").exists()


def test_a_writer_that_waits_for_room_notices_the_daemons_death(start_script):
    script = start_script("""
        import os, signal, threading
        ray.init(num_cpus=1)
        daemon = ray._client.runtime.current.daemon_pid
        os.kill(daemon, signal.SIGSTOP)
        threading.Timer(0.3, os.kill, (daemon, signal.SIGKILL)).start()
        while True:
            ray.put(bytes(50_000))
    """)
    assert "LocalRayletDiedError" in script.finish(1).stderr


def test_ctrl_c_reaches_the_driver_alone(start_script, gate):
    script = start_script(
        """
        import sys, pathlib
        from api.support import Counter, call
        from support import Gate

        ray.init(num_cpus=1)
        gate = Gate(pathlib.Path(sys.argv[1]))
        actor = Counter.remote(1)
        refs = [call.remote(gate.hold, "task"), actor.call.remote(gate.hold, "method")]
        try:
            print("waiting")
            ray.get(refs)
        except KeyboardInterrupt:
            gate.open()
        print("results", ray.get([*refs, actor.add.remote()]))
        """,
        gate.opened.parent,
    )
    script.wait_for("waiting")
    gate.wait_for_arrivals(2)
    os.killpg(script.pid, signal.SIGINT)
    assert script.finish().wait_for("results") == "['task', 'method', 2]"
    assert gate.arrivals.count == 2
    assert not script.stderr


def test_ctrl_c_at_random_moments_leaves_refs_and_actors_usable(run_script):
    run_script("""
        import random, signal, sys
        import numpy as np
        from api.support import Counter, call, echo
        from support import leaks

        def work(kept, actor):
            ray.get([echo.remote(index) for index in range(5)])
            ray.get(echo.remote(ray.put(np.ones(50_000))))
            ray.wait([actor.add.remote(), echo.remote([kept])], num_returns=2)
            ray.get(echo.options(name=str(random.random())).remote(bytes(90_000)))
            ray.get(ray.get_actor("named").add.remote())
            Counter.options(name="named", get_if_exists=True).remote()
            assert [echo.remote(0).future().result() for _ in range(3)] == [0, 0, 0]
            ray.available_resources()

        def main():
            kept, actor = ray.put(np.arange(50_000)), Counter.options(name="named").remote()
            work(kept, actor)
            for index in range(600):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 0.005))
                    while True:
                        work(kept, actor)
                except KeyboardInterrupt:
                    pass
                except RuntimeError as error:  # What Python's Condition.wait can make of it.
                    assert isinstance(error.__context__, KeyboardInterrupt)
                assert ray.get(actor.call.remote(int, index), timeout=30) == index
            assert echo.remote(1).future().result(30) == 1
            assert (ray.get(echo.remote(kept)) == np.arange(50_000)).all()

        def swallowed(unraisable):  # In a finalizer or a weak reference's callback.
            signal.setitimer(signal.ITIMER_REAL, 0.001)

        sys.unraisablehook = swallowed
        random.seed(0)
        ray.init(num_cpus=2)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        main()
        leaks.check_daemon_is_empty()
    """)


def test_ctrl_c_during_init_leaves_nothing_and_init_works_again(run_script):
    run_script("""
        import signal, psutil
        from api.support import echo, has_exited, wait_until

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        ray.init(num_cpus=1)
        ray.shutdown()
        for delay_s in (0.005, 0.01, 0.02):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay_s)
                ray.init(num_cpus=1)
                signal.pause()
            except KeyboardInterrupt:
                ray.shutdown()
            wait_until(lambda: all(has_exited(each.pid) for each in psutil.Process().children()))
        assert ray.get(echo.remote(1)) == 1
    """)


def test_import_and_init_leave_signal_handling_alone(start_python):
    source = """if True:
        import faulthandler, signal, threading

        def state():
            with open("/proc/thread-self/status") as status:
                masks = [line for line in status if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return masks, handlers, signal.set_wakeup_fd(-1), faulthandler.is_enabled()

        threading.Thread().start()  # glibc sets handlers of its own at the first thread.
        before = state()
        import raylite
        raylite.init(num_cpus=1)
        raylite.get(raylite.remote(lambda: 1).remote())
        assert state() == before
        raylite.shutdown()
        assert state() == before
    """
    start_python("-c", source).finish()


def test_a_driver_that_ignores_signals_still_learns_how_workers_die(run_script):
    script = run_script("""
        import os, signal, time
        from api.support import call

        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        ray.init(num_cpus=1)
        for die in (lambda: os._exit(4), lambda: os.kill(os.getpid(), signal.SIGTERM)):
            try:
                ray.get(call.options(max_retries=0).remote(die), timeout=30)
            except ray.exceptions.WorkerCrashedError as error:
                print(error)
    """)
    assert "exited with code 4" in script.stdout
    assert "killed by SIGTERM" in script.stdout


def test_titles_say_what_each_process_runs(start, gate):
    start(num_cpus=1)

    def has_title(pid, title):
        return lambda: psutil.Process(pid).cmdline()[0].strip() == f"raylite::{title}"

    actor = Counter.remote()
    worker, fork_server = ray.get(call.remote(lambda: (os.getpid(), os.getppid())))
    actor_pid = ray.get(actor.call.remote(os.getpid))
    wait_until(has_title(ray._client.runtime.current.daemon_pid, "daemon"))
    wait_until(has_title(fork_server, "fork-server"))
    refs = [call.options(name="crunch").remote(gate.hold), actor.call.remote(gate.hold)]
    wait_until(has_title(worker, "crunch"))
    wait_until(has_title(actor_pid, "Counter.call"))
    gate.open()
    ray.get(refs)
    wait_until(has_title(worker, "IDLE"))
    wait_until(has_title(actor_pid, "Counter"))


def test_an_idle_session_uses_next_to_no_cpu(start):
    start()
    actor = Counter.remote()
    ray.get([actor.add.remote(), *(echo.remote(index) for index in range(100))])
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def is_quiet():
        def used():
            return sum(sum(each.cpu_times()[:2]) for each in processes)

        before = used()
        time.sleep(0.5)
        return used() - before < 0.025

    wait_until(is_quiet, PROMPTLY_S)


def test_logs_are_private_and_rotated(start, tmp_path):
    start(_temp_dir=str(tmp_path), log_to_driver=False)
    ray.get(call.remote(lambda: [print("x" * 2**20) for _ in range(17)] and print("the end")))
    ray.shutdown()
    logs = tmp_path / "session_latest" / "logs"
    (rotated,) = logs.glob("worker-*.out.1")
    assert rotated.stat().st_size <= 16 * 2**20
    assert rotated.with_suffix("").read_text().endswith("the end\n")
    for path in (logs.parent, logs, *logs.iterdir()):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_old_sessions_are_pruned(start, tmp_path):
    oldest = Path(start(_temp_dir=str(tmp_path))["session_dir"])
    for _ in range(11):
        ray.shutdown()
        newest = Path(start(_temp_dir=str(tmp_path))["session_dir"])
    wait_until(lambda: not oldest.exists())
    assert len(list(tmp_path.glob("session_2*"))) == 11
    assert (tmp_path / "session_latest").resolve() == newest
