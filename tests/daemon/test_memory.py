"""The memory monitor and the kernel's OOM killer, in real cgroups."""

import re
import textwrap

import pytest

import raylite as ray
from support.cgroups import child_cgroup

MIB = 1 << 20
LIMIT_BYTES = 600 * MIB

# With the threshold at a half, a worker can sit above it for as long as the monitor needs.
PRELUDE = """
import os, signal
from pathlib import Path
from support import Gate, Tally, wait_until

gate, attempts = Gate(Path.cwd()), Tally(Path.cwd() / "attempts")

def take(mib):
    return b"x" * (mib << 20)

@ray.remote
def hog(mib):
    attempts.add()
    held = take(mib)
    return gate.hold(len(held) >> 20)

@ray.remote
class Keeper:
    def keep(self, mib):
        self.held = take(mib)
        return os.getpid()

    def pid(self):
        return os.getpid()

    def hog(self, mib):
        gate.hold(take(mib))

def report(ref):
    try:
        print("returned", ray.get(ref))
    except ray.exceptions.RayError as error:
        print(f"{type(error).__name__}: {error}")
"""


@pytest.fixture
def limited():
    with child_cgroup("memory", LIMIT_BYTES) as group:
        yield group


@pytest.fixture
def run(limited, run_script, monkeypatch):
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


def test_an_actor_killed_for_memory_says_so(run):
    text = run("ray.init(); report(Keeper.remote().hog.remote(350))").stdout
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


@pytest.mark.parametrize("value", ["0", "95", "nan", "lots"])
def test_a_bad_threshold_fails_init(start, monkeypatch, value):
    monkeypatch.setenv("RAYLITE_MEMORY_USAGE_THRESHOLD", value)
    with pytest.raises(ValueError, match=f"RAYLITE_MEMORY_USAGE_THRESHOLD='{value}'"):
        start()
    assert not ray.is_initialized()
