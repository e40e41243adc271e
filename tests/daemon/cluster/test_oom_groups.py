"""Nodes in a cgroup with memory.oom.group, which Kubernetes sets on each container."""

import os
import signal
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import raylite as ray
from raylite._base.cgroups import OTHERS_CGROUP, WORKERS_CGROUP, read_fields, read_int
from raylite._base.memory import Usage
from raylite._daemon.workers.memory_monitor import growth_margin
from raylite.exceptions import LocalRayletDiedError
from support import has_exited, wait_until
from support.cgroups import child_cgroup
from support.commands import SMALL, Started
from support.hogs import PRELUDE
from support.mounts import start_with_mounts

MIB = 1 << 20
LIMIT_BYTES = 500 * MIB
READ_ONLY = "mount -o remount,bind,ro /sys/fs/cgroup"
HEAD = "start", "--head", "--port=0", *SMALL


@pytest.fixture
def container(request):
    with child_cgroup("memory", LIMIT_BYTES, suffix=getattr(request, "param", "")) as group:
        group.set("memory.oom.group", 1)
        yield group


@pytest.fixture
def here(container, machine):
    return machine()


@pytest.fixture
def begin(container, start_script):
    return lambda source: start_script(
        PRELUDE + textwrap.dedent(source), preexec_fn=container.enter
    )


def children(group):
    return sorted(path.name for path in group.folder.iterdir() if path.is_dir())


def settings(group):
    names = "cgroup.subtree_control", "memory.max", "memory.high", "memory.oom.group"
    return children(group), [(group.folder / name).read_text() for name in names]


def cgroup_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().strip().rpartition("/")[2]


def start_node(here, container, *arguments):
    return Started.by(here.begin(*arguments or HEAD, preexec_fn=container.enter).finish())


def fill(container, start_python, mib):
    """Take memory in the container, with a program that is not raylite's."""
    code = f"held = b'x' * {mib * MIB}; print('full', flush=True); input()"
    return start_python("-c", code, preexec_fn=container.enter)


def overflow(container, start_python):
    fill(container, start_python, 700).finish(-signal.SIGKILL)
    wait_until(lambda: read_fields(f"{container.folder}/cgroup.events")["populated"] == 0)


@pytest.mark.parametrize("driver_mib", [0, 200])
def test_one_large_allocation_ends_only_its_task(container, begin, monkeypatch, driver_mib):
    monkeypatch.setenv("RAYLITE_MEMORY_USAGE_THRESHOLD", "1")  # The kernel comes first.
    before = settings(container)
    script = begin(f"""
        ray.init(num_cpus=1)
        keeper = Keeper.remote()
        pid = ray.get(keeper.keep.remote(20))
        held = take({driver_mib})
        limit = Path("{container.folder / WORKERS_CGROUP}/memory.max")
        wait_until(lambda: int(limit.read_text()) < {LIMIT_BYTES - 16 * MIB} - len(held))
        report(hog.options(max_retries=1).remote(700))
        del held
        wait_until(lambda: int(limit.read_text()) > 380 << 20)
        gate.open()
        report(hog.remote(300))
        assert ray.get(keeper.pid.remote()) == pid and attempts.count == 3
    """)
    text = script.finish().stdout
    assert text.startswith("OutOfMemoryError") and text.endswith("returned 300\n")
    assert f"OOM killer: cgroup /{container.folder.name} (memory.max) ran out of its 500.0" in text
    assert settings(container) == before


def test_a_driver_that_takes_the_reserve_does_not_get_idle_workers_killed(begin, monkeypatch):
    monkeypatch.setenv("RAYLITE_MEMORY_USAGE_THRESHOLD", "1")
    script = begin("""
        import time
        from raylite._base.memory import MemoryGauge
        from support.waiting import GLANCE_S
        ray.init(num_cpus=1)
        keeper = Keeper.remote()
        pid = ray.get(keeper.keep.remote(100))
        held = take((MemoryGauge().available_bytes() >> 20) - 15)
        time.sleep(GLANCE_S)
        del held
        print(ray.get(keeper.pid.remote()) == pid)
    """)
    assert script.finish().stdout == "True\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_last_node_to_end_puts_the_cgroup_back(container, here, start_python, number):
    before = settings(container)
    neighbour = fill(container, start_python, 0)
    first, second = (start_node(here, container) for _ in range(2))
    keepers = [keeper_of(node) for node in (first, second)]
    assert children(container) == [OTHERS_CGROUP, WORKERS_CGROUP]
    os.kill(first.pid, number)
    wait_until(lambda: has_exited(keepers[0]))
    ray.init(second.address)
    try:
        assert cgroup_of(ray.get(ray.remote(lambda: os.getpid()).remote())) == WORKERS_CGROUP
    finally:
        ray.shutdown()
    assert cgroup_of(second.pid) == cgroup_of(neighbour.pid) == OTHERS_CGROUP
    os.kill(second.pid, number)
    wait_until(lambda: has_exited(keepers[1]))
    assert settings(container) == before and cgroup_of(neighbour.pid) == container.folder.name


def keeper_of(node):
    def find():
        below = psutil.Process(node.pid).children()
        return next((each.pid for each in below if "cgroup-keeper" in str(each.cmdline())), None)

    return wait_until(find)


def test_the_next_node_takes_over_what_a_killed_container_left(container, here, start_python):
    before = settings(container)
    start_node(here, container)
    container.set("cgroup.kill", 1)
    wait_until(lambda: read_fields(f"{container.folder}/cgroup.events")["populated"] == 0)
    script = here.python("-c", "import raylite; raylite.init('local')", preexec_fn=container.enter)
    script.finish()
    assert settings(container) == before
    assert "OOM" not in script.stderr  # Memory was not the cause.


def test_a_cgroup_that_another_program_has_begun_to_divide_is_left_to_it(container, here):
    node = start_node(here, container)
    keeper = keeper_of(node)
    (container.folder / "theirs").mkdir()
    (container.folder / "theirs/memory.max").write_text(str(50 * MIB))
    os.kill(node.pid, signal.SIGTERM)
    wait_until(lambda: has_exited(keeper))
    assert read_int(f"{container.folder}/theirs/memory.max") == 50 * MIB
    assert read_int(f"{container.folder}/{WORKERS_CGROUP}/memory.max") is None


@pytest.mark.parametrize(
    ("container", "change", "is_divided"),
    [
        ("", lambda group: group.write("memory.oom.group", 0), False),
        ("", lambda group: (group.folder / "theirs").mkdir(), False),
        (".service", lambda group: None, False),
        (".service", lambda group: os.setxattr(group.folder, "user.delegate", b"1"), True),
    ],
    ids=["no oom.group", "another's children", "systemd's", "delegated"],
    indirect=["container"],
)
def test_a_cgroup_is_divided_only_where_needed_and_allowed(container, here, change, is_divided):
    change(container)
    start_node(here, container)
    assert (WORKERS_CGROUP in children(container)) == is_divided


@pytest.mark.parametrize(("mib_per_s", "margin_mib"), [(-500, 0), (0, 0), (2000, 100), (9000, 250)])
def test_the_margin_follows_growth_up_to_a_quarter_of_the_limit(mib_per_s, margin_mib):
    margin = growth_margin(Usage(0, 1000 * MIB, ""), mib_per_s * MIB)
    assert margin == pytest.approx(margin_mib * MIB)


def test_with_read_only_cgroups_the_monitor_kills_and_names_the_flag(
    container, start_python, monkeypatch
):
    monkeypatch.setenv("RAYLITE_MEMORY_USAGE_THRESHOLD", "0.5")
    source = PRELUDE + "ray.init(num_cpus=1); report(hog.options(max_retries=0).remote(300))"
    script = start_with_mounts(
        start_python, READ_ONLY, [sys.executable], source, preexec_fn=container.enter
    )
    text = script.finish().stdout
    assert "killed by raylite's memory monitor" in text and "memory.oom.group" in text


@pytest.fixture
def undivided(container):
    (container.folder / "theirs").mkdir()
    return container


def test_a_kill_of_the_whole_cgroup_is_named_to_programs_and_once_at_the_next_start(
    undivided, here, start_python
):
    ray.init(start_node(here, undivided).address)
    try:
        overflow(undivided, start_python)
        with pytest.raises(LocalRayletDiedError) as caught:
            wait_until(lambda: not ray.nodes())
    finally:
        ray.shutdown()
    said, said_again = (start_node(here, undivided).output for _ in range(2))
    for text in (str(caught.value).partition("Its log is")[0], said):
        assert "was killed by the kernel's OOM killer" in text and "memory.oom.group" in text
    assert "OOM" not in said_again


def test_the_head_and_a_new_container_name_a_kill_whose_cgroup_is_gone(
    undivided, here, start_python
):
    head = here.start_head()
    node = start_node(here, undivided, "start", "--address", head.address, *SMALL)
    fill(undivided, start_python, 370).wait_for("full")
    record = node.session / "oom_kills"
    wait_until(lambda: record.exists() and b"was using" in record.read_bytes())
    overflow(undivided, start_python)
    for folder in (undivided.folder / "theirs", undivided.folder):
        folder.rmdir()
    ray.init(head.address)
    try:
        (dead,) = wait_until(lambda: [row for row in ray.nodes() if not row["Alive"]])
    finally:
        ray.shutdown()
    said = here.start_head().output
    assert "It may have run out of memory" in dead["DeathReasonMessage"]
    assert "The last raylite daemon here was killed, probably by the kernel's OOM killer" in said
    for text in (dead["DeathReasonMessage"], said):
        assert "of its 500.0 MiB of memory, and memory.oom.group" in text
