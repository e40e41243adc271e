"""When the kernel refuses something, the error names the limit, its value and the remedy."""

import os
import resource
import textwrap
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
import pytest

import raylite as ray
from raylite._client import runtime
from raylite.exceptions import ObjectStoreFullError, RayError, RaySystemError
from raylite.util import state
from support import wait_until
from support.cgroups import child_cgroup
from support.leaks import daemon_counts

MIB = 1 << 20
PROMISED_S = 30

PRELUDE = f"""
import os, resource, threading, time
from contextlib import contextmanager

@contextmanager
def refused():
    started = time.monotonic()
    try:
        yield
    except Exception as error:
        print(f"{{type(error).__name__}} after {{time.monotonic() - started:.1f}} s: {{error}}")
    else:
        raise AssertionError("nothing was refused")

@ray.remote
class Idler:
    def ping(self):
        return os.getpid()

def get(refs):
    return ray.get(refs, timeout={PROMISED_S})

def work():
    return get(ray.remote(lambda: 7).remote())
"""
CROWD = """
    with refused():
        ray.init(num_cpus=2)
        assert work() == 7
        actors = []
        while len(actors) < 20:
            actors.append(Idler.remote())
            get(actors[-1].ping.remote())
"""


@pytest.fixture
def run(run_script):
    def run(source, preexec_fn=None):
        text = run_script(PRELUDE + textwrap.dedent(source), preexec_fn=preexec_fn).stdout
        print(text)
        return text

    return run


def rlimit(kind, value):
    return partial(resource.setrlimit, kind, (value, value))


@contextmanager
def without_descriptors(pid, spare=0):
    """Let a process keep the descriptors that it has, and open only `spare` others."""
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = [fd for fd in range(len(used) + spare) if fd not in used]
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[spare - 1] + 1 if spare else 3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


# In turn these refuse the daemon, its log thread, the fork server, the disk threads, the driver's
# thread, a worker, that worker's thread, and an actor.
@pytest.mark.parametrize("limit", [1, 2, 3, 5, 6, 7, 8, 12])
def test_a_pids_limit_is_named_wherever_it_strikes(run, limit):
    with child_cgroup("pids", limit) as group:
        text = run(CROWD, group.enter)
    assert text.startswith(("RaySystemError", "WorkerCrashedError", "ActorDiedError"))
    assert f"may have {limit} processes and threads (pids.max)" in text
    assert f"> {group.limit_path}" in text


def test_work_goes_on_with_fewer_workers_and_recovers_when_the_pids_limit_is_raised(run_script):
    with child_cgroup("pids", 12) as group:
        source = f"""
            ray.init(num_cpus=8)
            assert get([ray.remote(lambda n: n).remote(n) for n in range(50)]) == list(range(50))
            with open({str(group.limit_path)!r}, "w") as file:
                file.write("100")
            actors = [Idler.remote() for _ in range(8)]
            assert len(set(get([actor.ping.remote() for actor in actors]))) == 8
        """
        script = run_script(PRELUDE + textwrap.dedent(source), preexec_fn=group.enter)
    assert script.stderr.count("(raylite)") == 1 and "(pids.max)" in script.stderr


@pytest.mark.parametrize(
    "action",
    [
        "get(ray.remote(exhaust).remote())",
        "actor = Waiter.options(max_concurrency=40).remote(); "
        "get([actor.wait.remote() for _ in range(40)])",
    ],
    ids=["task", "threaded actor"],
)
def test_a_thread_refused_in_a_worker(run, action):
    source = f"""
        def exhaust():
            while True:
                threading.Thread(target=threading.Event().wait, daemon=True).start()

        @ray.remote
        class Waiter:
            def __init__(self):
                self.barrier = threading.Barrier(40)

            def wait(self):
                self.barrier.wait()

        ray.init(num_cpus=1)
        with refused():
            {action}
    """
    with child_cgroup("pids", 20) as group:
        text = run(source, group.enter)
    assert "GetTimeoutError" not in text
    assert "may have 20 processes and threads (pids.max)" in text


def test_a_thread_refused_to_openblas(run, monkeypatch):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("OpenBLAS starts no more threads than there are CPUs")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    source = """
        @ray.remote
        def multiply():
            import numpy as np
            return (np.ones((300, 300)) @ np.ones((300, 300)))[0, 0]

        ray.init(num_cpus=1)
        with refused():
            get(multiply.remote())
        with open({path!r}, "w") as file:
            file.write("100")
        assert get(multiply.remote()) == 300
    """
    with child_cgroup("pids", 9) as group:
        text = run(source.format(path=str(group.limit_path)), group.enter)
    assert "may have 9 processes and threads (pids.max)" in text


@pytest.mark.parametrize(
    ("limit", "who"),
    [(5, "This process"), *((limit, "The raylite daemon") for limit in (10, 14, 18, 40))],
)
def test_a_descriptor_limit_is_named_wherever_it_strikes(run, limit, who):
    text = run(CROWD, rlimit(resource.RLIMIT_NOFILE, limit))
    assert text.startswith(("RaySystemError", "WorkerCrashedError", "ActorDiedError"))
    assert f"{who} has used all of its {limit} file descriptors (RLIMIT_NOFILE)" in text
    assert "ulimit -n" in text


def test_a_low_soft_descriptor_limit_does_not_bound_the_node(run):
    source = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 1024))
        actors = [Idler.remote() for _ in range(20)]
        print(len(set(get([actor.ping.remote() for actor in actors]))))
    """
    assert run(source) == "20\n"


def test_a_fork_server_without_descriptors(start):
    start()
    ray.get(ray.remote(max_calls=1)(lambda: None).remote())
    (fork_server,) = psutil.Process(runtime.current.daemon_pid).children()
    wait_until(lambda: not fork_server.children())
    with without_descriptors(fork_server.pid), pytest.raises(RayError) as caught:
        ray.get(ray.remote(lambda: 7).remote(), timeout=PROMISED_S)
    assert "its 3 file descriptors (RLIMIT_NOFILE)" in str(caught.value)
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_a_worker_without_descriptors(start):
    @ray.remote
    class Reader:
        def pid(self):
            return os.getpid()

        def size(self, data):
            return len(data)

        def open(self):
            os.pipe()

    start(object_store_memory=MIB)
    reader, in_a_file = Reader.remote(), ray.put(bytes(2 * MIB))
    with without_descriptors(ray.get(reader.pid.remote())):
        for ref in (reader.open.remote(), reader.size.remote(in_a_file)):
            with pytest.raises(RayError, match=r"its 3 file descriptors \(RLIMIT_NOFILE\)"):
                ray.get(ref, timeout=PROMISED_S)
    assert ray.get(reader.size.remote(in_a_file)) == 2 * MIB


def test_a_daemon_without_descriptors_loses_no_object(start):
    start(object_store_memory=5 * MIB)
    spilled, resident = (ray.put(np.full(4 * MIB, n, np.uint8)) for n in (1, 2))
    with without_descriptors(runtime.current.daemon_pid):
        with pytest.raises(ObjectStoreFullError, match="RLIMIT_NOFILE"):
            ray.put(bytes(4 * MIB))
        with pytest.raises(RaySystemError, match=r"RLIMIT_NOFILE.* not lost"):
            ray.get(spilled)
    assert (ray.get(spilled) == 1).all() and (ray.get(resident) == 2).all()


def use_a_runtime_env():
    task = ray.remote(runtime_env={"config": {"eager_install": True}}, max_retries=0)(lambda: 7)
    return ray.get(task.remote(), timeout=PROMISED_S)


@pytest.mark.parametrize("first_use", [use_a_runtime_env, state.list_objects])
def test_a_daemon_survives_running_out_of_descriptors_at_any_step(start, first_use):
    """The daemon imports these parts on first use, and an import opens files."""
    start()
    for spare in range(12):
        with without_descriptors(runtime.current.daemon_pid, spare):
            try:
                first_use()
            except (RayError, state.exception.RayStateApiException) as error:
                assert "Too many open files" in str(error)
            assert daemon_counts()["actors"] == 0
    first_use()


def test_the_daemon_sets_its_title_once_it_has_a_descriptor(run):
    source = """
        from raylite._daemon.main import _set_title

        class Loop:
            def later(self, delay_s, callback):
                self.callback = callback

        loop, limits = Loop(), resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        _set_title(loop)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        loop.callback()
        print(open("/proc/self/cmdline").read())
    """
    assert run(source).startswith("raylite::daemon")


def test_an_address_space_too_small_for_the_daemons_threads(run):
    def limit():
        rlimit(resource.RLIMIT_STACK, 256 * MIB)()
        rlimit(resource.RLIMIT_AS, 200 * MIB)()

    text = run("with refused(): ray.init()", limit)
    assert "address space is limited to 200.0 MiB (RLIMIT_AS)" in text and "ulimit -v" in text


def test_a_store_larger_than_the_address_space(run):
    source = """
        ray.init(num_cpus=1, object_store_memory=2 << 30)
        make = ray.remote(lambda n: bytes([n]) * (20 << 20))
        for n, ref in enumerate([make.remote(n) for n in range(25)]):
            assert get(ref) == bytes([n]) * (20 << 20)
    """
    run(source, rlimit(resource.RLIMIT_AS, 400 * MIB))


@pytest.mark.parametrize(
    "action",
    [
        "ray.get(big)",
        "ray.put(value)",
        "get(ray.remote(lambda x: (squeeze(), ray.get(x))).remote([big]))",
        "get(ray.remote(lambda: (bytes(200 << 20), squeeze())[0]).remote())",
        "get(ray.remote(lambda: (squeeze(), bytes(200 << 20))).remote())",
    ],
    ids=["get", "put", "get in a task", "result", "task's own"],
)
def test_a_refused_mapping(run, action):
    source = f"""
        import psutil

        def squeeze():
            room = psutil.Process().memory_info().vms + (100 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))

        ray.init(num_cpus=1)
        value = bytes(200 << 20)
        big = ray.remote(max_calls=1)(lambda: bytes(200 << 20)).remote()
        ray.wait([big])
        squeeze()
        with refused():
            {action}
        assert get(ray.remote(lambda: bytes(1 << 20)).remote()) == bytes(1 << 20)
    """
    text = run(source)
    assert "address space is limited to" in text and "(RLIMIT_AS)" in text and "ulimit -v" in text


@pytest.mark.parametrize(("limit", "options"), [(4096, ""), (MIB, "object_store_memory=1 << 30")])
def test_a_file_size_limit_below_the_store(run, limit, options):
    text = run(f"with refused(): ray.init({options})", rlimit(resource.RLIMIT_FSIZE, limit))
    assert text.startswith("RaySystemError") and "(RLIMIT_FSIZE)" in text and "ulimit -f" in text


def test_the_default_store_fits_under_a_file_size_limit(run):
    source = """
        refs = [ray.put(bytes([n]) * (8 << 20)) for n in range(6)]
        with refused():
            ray.put(bytes(30 << 20))
        assert get(refs) == [bytes([n]) * (8 << 20) for n in range(6)]
    """
    text = run(source, rlimit(resource.RLIMIT_FSIZE, 20 * MIB))
    assert text.startswith("ObjectStoreFullError") and "20.0 MiB (RLIMIT_FSIZE)" in text
