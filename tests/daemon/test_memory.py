"""The memory monitor and the kernel's OOM killer, in real cgroups."""

import os
import re
import signal
import textwrap

import pytest

import raylite as ray
from raylite._base.cgroups import read_fields, read_int
from support import wait_until
from support.cgroups import child_cgroup
from support.hogs import PRELUDE

MIB = 1 << 20
LIMIT_BYTES = 600 * MIB


@pytest.fixture
def limited():
    with child_cgroup("memory", LIMIT_BYTES) as group:
        yield group


@pytest.fixture
def run(limited, run_script, monkeypatch):
    """With the threshold at a half, a worker can sit above it for as long as the monitor needs."""

    def run(source, threshold=0.5, group=limited):
        monkeypatch.setenv("RAYLITE_MEMORY_USAGE_THRESHOLD", str(threshold))
        return run_script(PRELUDE + textwrap.dedent(source), preexec_fn=group.enter)

    return run


def test_the_store_is_sized_from_the_cgroup(run):
    text = run("ray.init(); print(ray.cluster_resources()['object_store_memory'])").stdout
    assert 0.2 * LIMIT_BYTES < float(text) <= 0.3 * LIMIT_BYTES


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_error_names_the_limit_and_the_largest_users(run, limited, is_nested):
    source = """
        ray.init(num_cpus=2)
        keeper = Keeper.remote()
        pid = ray.get(keeper.keep.remote(60))
        report(hog.options(max_retries=1).remote(300))
        assert ray.get(keeper.pid.remote()) == pid
        assert attempts.count == 2
    """
    with child_cgroup("memory", parent=limited) as inner:
        script = run(source, group=inner if is_nested else limited)
    text = script.stdout
    assert text.startswith("OutOfMemoryError: The worker running hog() died")
    assert re.search(rf"memory monitor: cgroup \S*/{limited.folder.name} \(memory\.", text)
    assert "of its 600.0 MiB of memory, over the threshold of 50%" in text
    assert re.search(r"users of memory:\n +\d+\.\d MiB .*hog.*\n +\d+\.\d MiB .*Keeper", text)
    assert "raise the limit" in text
    assert script.stderr.count("killed by raylite's memory monitor") == 1


def test_retriable_work_is_killed_first_and_run_again(run):
    text = run("""
        @ray.remote
        def retriable():
            held = take(100 if attempts.add() == 1 else 0)
            return gate.hold(len(held))

        ray.init(num_cpus=2)
        older = retriable.remote()
        gate.wait_for_arrivals()
        keeper = Keeper.remote()
        pid = ray.get(keeper.keep.remote(60))
        newer = ray.remote(max_retries=0)(lambda: len(gate.hold(take(130))) >> 20).remote()
        wait_until(lambda: attempts.count == 2)
        gate.open()
        print(ray.get([older, newer]), ray.get(keeper.pid.remote()) == pid)
    """).stdout
    assert text == "[0, 130] True\n"


def test_tasks_that_fit_only_one_at_a_time_all_finish(run):
    text = run("""
        ray.init(num_cpus=2)
        refs = [hog.options(max_retries=1).remote(170) for _ in range(2)]
        wait_until(lambda: attempts.count > 3)
        gate.open()
        print(ray.get(refs))
    """).stdout
    assert text == "[170, 170]\n"


def test_a_task_that_can_never_fit_fails_though_another_task_runs(run):
    text = run("""
        ray.init(num_cpus=2)
        small = hog.remote(0)
        gate.wait_for_arrivals()
        report(hog.options(max_retries=1).remote(320))
        gate.open()
        assert (ray.get(small), attempts.count) == (0, 3)
    """).stdout
    assert text.startswith("OutOfMemoryError")


def test_a_driver_waits_to_submit_while_memory_is_short_and_is_told(run):
    script = run(
        """
        import threading

        ray.init(num_cpus=1)
        ballast, refs = take(220), [hog.remote(0)]
        echo = ray.remote(lambda number: number)
        submit = lambda: [refs.append(echo.remote(number)) for number in range(200_000)]
        (thread := threading.Thread(target=submit)).start()
        wait_until(lambda: "waiting in .remote()" in Path("stderr").read_text())
        assert len(refs) < 100_000
        gate.open()
        thread.join()
        assert ray.get(refs) == [0, *range(200_000)]
        """,
        threshold=0.95,
    )
    assert "Submit fewer at a time" in script.stderr


def test_an_actor_killed_for_memory_says_so(run):
    text = run("ray.init(); report(Keeper.remote().hog.remote(350))").stdout
    assert text.startswith("OutOfMemoryError")
    assert "killed by raylite's memory monitor" in text and "Keeper" in text


def test_a_driver_that_is_the_cause_is_told_and_no_worker_dies(run):
    script = run("""
        ray.init(num_cpus=1)
        keeper = Keeper.remote()
        pid = ray.get(keeper.pid.remote())
        held = take(400)
        wait_until(lambda: "would not help" in Path("stderr").read_text())
        assert ray.get(keeper.pid.remote()) == pid
    """)
    assert re.search(r"users of memory:\n +\d+\.\d MiB .*driver", script.stderr)


def test_a_large_process_outside_the_cgroup_is_neither_blamed_nor_an_excuse(run, start_script):
    outsider = start_script("held = b'x' * (1 << 30); print('ready'); input()")
    outsider.wait_for("ready")
    source = """
        ray.init(num_cpus=4)
        refs = [hog.options(max_retries=0).remote(75) for _ in range(4)]
        report(ray.wait(refs, timeout=30)[0][0])
    """
    text = run(source).stdout
    assert "killed by raylite's memory monitor" in text
    assert f"pid {outsider.pid} " not in text


def test_spilling_twice_the_limit_kills_nothing(run):
    script = run(
        """
        ray.init(num_cpus=2)
        make = ray.remote(max_retries=0)(lambda n: bytes([n]) * (20 << 20))
        for n, ref in enumerate([make.remote(n) for n in range(60)]):
            assert ray.get(ref) == bytes([n]) * (20 << 20)
        """,
        threshold=0.95,
    )
    assert script.stderr == ""


def test_freed_store_pages_are_given_back_before_anything_is_killed(run):
    script = run("""
        import numpy as np
        ray.init(num_cpus=1, object_store_memory=200 << 20)
        ray.put(np.zeros(170 << 20, np.uint8))
        ref = hog.options(max_retries=0).remote(150)
        links = Path("/proc/self/fd").iterdir()
        store = next(x for x in links if "raylite-store" in str(x.resolve()))
        wait_until(lambda: store.stat().st_blocks < 1000)
        gate.open()
        report(ref)
    """)
    assert script.stdout == "returned 150\n"


def test_the_kernels_oom_killer_is_recognised_and_a_plain_sigkill_is_not(run, limited):
    source = """
        @ray.remote(max_retries=0)
        def killed():
            os.kill(os.getpid(), signal.SIGKILL)

        ray.init(num_cpus=1)
        for _ in range(2):
            report(killed.remote())
            print("----")
            report(hog.options(max_retries=0).remote(700))
            print("----")
    """
    reports = run(source, threshold=1).stdout.split("----\n")
    for text in reports[0:4:2]:
        assert text.startswith("WorkerCrashedError") and "SIGKILL" in text
        assert "another process did" in text and "of memory" not in text
    for text in reports[1:4:2]:
        assert text.startswith("OutOfMemoryError") and "killed by the kernel's OOM killer" in text
        assert limited.folder.name in text and "600.0 MiB" in text and "raise the limit" in text


# Each leaves its pid in a file, takes 350 MiB and waits.
SUBPROCESSES = {
    "child": "subprocess.run(command)",
    "grandchild": "subprocess.run(['sh', '-c', '\"$@\"; true', 'sh', *command])",
    "new session": "subprocess.run(command, start_new_session=True)",
    "orphan": "subprocess.run(['sh', '-c', '\"$@\" &', 'sh', *command]); gate.hold()",
}


@pytest.mark.parametrize("kind", SUBPROCESSES)
def test_a_tasks_subprocesses_count_as_the_task_and_die_with_it(run, kind):
    text = run(f"""
        from support import has_exited
        code = "import os, signal; print(os.getpid(), file=open('pid', 'w'), flush=True); "
        command = [sys.executable, "-c", code + "held = b'x' * (350 << 20); signal.pause()"]

        @ray.remote(max_retries=0)
        def convert():
            {SUBPROCESSES[kind]}

        ray.init(num_cpus=1)
        keeper = Keeper.remote()
        pid = ray.get(keeper.keep.remote(40))
        report(convert.remote())
        wait_until(lambda: has_exited(int(Path("pid").read_text())))
        assert ray.get(keeper.pid.remote()) == pid
    """).stdout
    assert text.startswith("OutOfMemoryError") and "killed by raylite's memory monitor" in text
    assert re.search(r"of memory:\n +\d{3}\.\d MiB .*convert\(\), with \d subprocess", text)


def test_a_submitted_jobs_program_is_a_driver_and_not_its_supervisors_subprocess(run):
    script = run("""
        from raylite.job_submission import JobSubmissionClient
        Path("job.py").write_text(
            "import pathlib, support; held = b'x' * (350 << 20); "
            "support.Gate(pathlib.Path(__file__).parent).hold()"
        )
        ray.init(num_cpus=1)
        client = JobSubmissionClient()
        job = client.submit_job(entrypoint=f"{sys.executable} {os.getcwd()}/job.py")
        wait_until(lambda: "would not help" in Path("stderr").read_text())
        gate.open()
        wait_until(lambda: client.get_job_status(job).is_terminal())
        print(client.get_job_status(job))
    """)
    assert script.stdout == "SUCCEEDED\n"


def test_the_kernels_cache_of_names_does_not_count_as_used(run, limited):
    limited.set_limit(300 * MIB)
    usage = "memory.current" if limited.limit_path.name == "memory.max" else "memory.usage_in_bytes"
    script = run(f"""
        from support.waiting import GLANCE_S
        import time

        @ray.remote(max_retries=0)
        def look_for_files():
            for n in range(500_000):  # The kernel remembers each name that it has not found.
                os.path.exists(f"{{n:0250}}")
                if n % 1000 == 0 and int(Path("{limited.folder / usage}").read_text()) > 200 << 20:
                    time.sleep(GLANCE_S)
                    return "cached"

        ray.init(num_cpus=1)
        report(look_for_files.remote())
    """)
    if script.stdout == "returned None\n":
        pytest.skip("the kernel caches no missing names in this folder, or charges none")
    assert (script.stdout, script.stderr) == ("returned cached\n", "")


def test_nothing_more_is_killed_while_a_killed_process_holds_its_memory(
    limited, start_script, monkeypatch
):
    source = """
        import time
        from support.waiting import GLANCE_S
        ray.init(num_cpus=1)
        greedy, keeper = Keeper.remote(), Keeper.options(max_restarts=1).remote()
        print("greedy", ray.get(greedy.keep.remote(180)))
        input()
        pid = ray.get(keeper.keep.remote(130))  # Together, they are over the threshold.
        time.sleep(GLANCE_S)
        print("over")
        input()
        print("survived", ray.get(keeper.pid.remote()) == pid)
    """
    monkeypatch.setenv("RAYLITE_MEMORY_USAGE_THRESHOLD", "0.5")
    with child_cgroup("freezer") as freezer:
        freezer.set("freezer.state", "THAWED")  # Only v1's freezer holds a killed process back.
        script = start_script(PRELUDE + textwrap.dedent(source), preexec_fn=limited.enter)
        pid = int(script.wait_for("greedy"))
        freezer.write("cgroup.procs", pid)
        try:
            freezer.set_limit("FROZEN")
            wait_until(lambda: freezer.limit_path.read_text() == "FROZEN\n")
            os.kill(pid, signal.SIGKILL)
            script.resume()
            script.wait_for("over")
        finally:
            freezer.set_limit("THAWED")
        script.resume()
        assert script.finish().stdout.endswith("survived True\n")


def test_a_bystander_survives_tasks_that_outrun_the_monitor(run):
    source = """
        ray.init(num_cpus=1)
        keeper, value = Keeper.remote(), ray.put(take(20))
        pid = ray.get(keeper.keep.remote(20))
        for _ in range(10):
            report(hog.options(max_retries=0).remote(700))
            assert ray.get(keeper.pid.remote()) == pid and len(ray.get(value)) == 20 << 20
    """
    assert run(source, threshold=0.99).stdout.count("OutOfMemoryError: The worker") == 10


def test_memory_high_is_reported_and_kills_nothing(run, limited):
    limited.set_limit(2000 * MIB)
    limited.set("memory.high", LIMIT_BYTES)
    script = run("""
        ray.init(num_cpus=1)
        ref = hog.options(max_retries=0).remote(350)
        wait_until(lambda: "the kernel slows" in Path("stderr").read_text())
        gate.open()
        report(ref)
    """)
    assert script.stdout == "returned 350\n"
    assert "(memory.high) was using" in script.stderr and "killed" not in script.stderr


def test_swap_is_used_up_before_anything_is_killed(run, limited):
    if read_fields("/proc/meminfo")["SwapFree"] < LIMIT_BYTES:
        pytest.skip("the machine has too little swap")
    limited.set_limit(200 * MIB)
    if limited.limit_path.name == "memory.max":
        if not read_int("/proc/sys/vm/swappiness"):
            pytest.skip("vm.swappiness is 0")
        limited.set("memory.swap.max", 400 * MIB)
    else:
        limited.set("memory.memsw.limit_in_bytes", 600 * MIB)
        limited.set("memory.swappiness", 60)
    source = """
        ray.init(num_cpus=1)
        keeper = Keeper.remote()
        ray.get(keeper.keep.remote(220))
        print("swapped")
        report(keeper.hog.remote(200))
    """
    text = run(source, threshold=0.7).stdout
    assert text.startswith("swapped\nOutOfMemoryError") and "raylite's memory monitor" in text
    assert "of its 600.0 MiB of memory and swap, over the threshold of 70%" in text
    assert re.search(r"users of memory:\n +[34]\d\d\.\d MiB .*Keeper", text)


@pytest.mark.parametrize("value", ["0", "95", "nan", "lots"])
def test_a_bad_threshold_fails_init(start, monkeypatch, value):
    monkeypatch.setenv("RAYLITE_MEMORY_USAGE_THRESHOLD", value)
    with pytest.raises(ValueError, match=f"RAYLITE_MEMORY_USAGE_THRESHOLD='{value}'"):
        start()
    assert not ray.is_initialized()
