"""CPU and memory figures under each cgroup layout, made up and real."""

import os
import subprocess
import sys

import pytest

from raylite._base import cgroups, limits, memory
from raylite._base.memory import MemoryGauge, Usage, nearest_to_kill
from support.cgroups import child_cgroup

MIB = 1 << 20
V1_UNLIMITED = 9223372036854771712
MACHINE = Usage(1024 * MIB, 4096 * MIB, "this machine")


def v1(controllers, point, top="/"):
    return f"37 36 0:33 {top} {point} rw shared:9 - cgroup cgroup rw,{controllers}\n"


def v2(point="/cg", top="/"):
    return f"46 36 0:42 {top} {point} rw - cgroup2 cgroup2 rw,nsdelegate\n"


@pytest.fixture
def machine(tmp_path):
    def build(membership, mounts, files):
        proc = {
            "proc/self/cgroup": membership,
            "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts,
            "proc/meminfo": "MemTotal: 4194304 kB\nMemFree: 4 kB\nMemAvailable: 3145728 kB",
        }
        for name, content in (proc | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return str(tmp_path)

    return build


def v1_quota(folder, quota_us):
    return {f"{folder}/cpu.cfs_quota_us": quota_us, f"{folder}/cpu.cfs_period_us": 100}


LAYOUTS = {
    "v2 nested": ("0::/a/b", v2(), {"cg/a/cpu.max": "150 100", "cg/a/b/cpu.max": "400 100"}),
    "v2 namespace": ("0::/", v2(), {"cg/cpu.max": "150 100"}),
    "v2 mounted above the namespace": ("0::/", v2(top="/.."), {"cg/cpu.max": "150 100"}),
    "v2 odd names": ("0::/a:b", v2("/c\\040g"), {"c g/a:b/cpu.max": "150 100"}),
    "v2 hidden leaf": ("0::/docker/1", v2(), {"cg/cpu.max": "150 100"}),
    "v1 nested": (
        "3:cpuset:/x\n2:cpu,cpuacct:/a/b",
        v1("cpuset", "/set") + v1("cpu,cpuacct", "/cg"),
        v1_quota("cg/a", 150) | v1_quota("cg/a/b", -1) | v1_quota("set/a/b", 10),
    ),
    "v1 container": ("2:cpu:/docker/1/a", v1("cpu", "/cg", "/docker/1"), v1_quota("cg/a", 150)),
    "v1 neighbour": (
        "2:cpu:/ab",
        v1("cpu", "/cg", "/ab") + v1("cpu", "/other", "/a"),
        v1_quota("cg", 150) | v1_quota("other/b", 10),
    ),
    "hybrid": (
        "0::/x\n2:cpu:/a",
        v2("/unified") + v1("cpu", "/cg"),
        v1_quota("cg/a", 150) | {"unified/x/cgroup.procs": 1},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_quota_is_found(machine, layout):
    root = machine(*LAYOUTS[layout])
    assert cgroups.cpu_quota(root) == 1.5
    assert cgroups.default_cpu_count(root) == 1


@pytest.mark.parametrize(("quota", "count"), [("max", None), ("10", 1), ("900000", None)])
def test_cpu_count_is_between_one_and_the_affinity(machine, quota, count):
    root = machine("0::/", v2(), {"cg/cpu.max": f"{quota} 100"})
    assert cgroups.default_cpu_count(root) == (count or len(os.sched_getaffinity(0)))


def test_nothing_readable_means_no_limits(tmp_path):
    gauge = MemoryGauge(str(tmp_path))
    assert cgroups.cpu_quota(str(tmp_path)) is None
    assert gauge.available_bytes() == gauge.limit_bytes() > 0
    assert gauge.oom_kills() == 0


def test_v2_memory_is_judged_over_all_ancestors(machine):
    files = {
        "cg/a/memory.max": 1000 * MIB,
        "cg/a/memory.current": 1000 * MIB,
        "cg/a/memory.stat": f"shmem {500 * MIB}\nactive_file {40 * MIB}\ninactive_file {60 * MIB}",
        "cg/a/b/memory.max": 200 * MIB,
        "cg/a/b/memory.current": 150 * MIB,
        "cg/a/b/memory.events": "oom 5\noom_kill 2",
        "cg/a/b/c/memory.max": "max",
        "proc/vmstat": "oom_kill 9",
    }
    gauge = MemoryGauge(machine("0::/a/b/c", v2(), files))
    assert gauge.usage(0.8)[:3] == (900 * MIB, 1000 * MIB, "cgroup /a (memory.max)")
    assert gauge.usage().source == "cgroup /a/b (memory.max)"
    assert (gauge.limit_bytes(), gauge.available_bytes()) == (200 * MIB, 50 * MIB)
    assert gauge.oom_kills() == 2

    machine("0::/a/b/c", v2(), {"cg/a/b/memory.high": 100 * MIB})
    assert gauge.usage()[:3] == (150 * MIB, 100 * MIB, "cgroup /a/b (memory.high)")
    assert gauge.available_bytes() == 0
    assert nearest_to_kill(gauge.usages()).source == "cgroup /a/b (memory.max)"


SWAP = {
    "proc/meminfo": "MemTotal: 4194304 kB\nMemAvailable: 3145728 kB\nSReclaimable: 20480 kB\n"
    "SwapTotal: 1048576 kB\nSwapFree: 512000 kB\nSwapCached: 24576 kB",
    "proc/sys/vm/swappiness": 60,
}
V2_SWAPPING = {
    "cg/a/b/memory.max": 100 * MIB,
    "cg/a/b/memory.current": 90 * MIB,
    "cg/a/b/memory.swap.current": 30 * MIB,
}
V1_SWAPPING = {
    "cg/a/b/memory.limit_in_bytes": 100 * MIB,
    "cg/a/b/memory.usage_in_bytes": 90 * MIB,
    "cg/a/b/memory.stat": f"total_swap {30 * MIB}",
}
MEMSW = f"total_swap {30 * MIB}\nhierarchical_memsw_limit {150 * MIB}"


@pytest.mark.parametrize(
    ("files", "used_mib", "limit_mib"),
    [
        ({}, 1024 + 500, 4096 + 1024),
        (V2_SWAPPING, 120, 630),
        (V2_SWAPPING | {"cg/a/b/memory.swap.max": 50 * MIB}, 120, 150),
        (V2_SWAPPING | {"cg/a/b/memory.swap.max": 0}, 120, 130),
        (
            V2_SWAPPING | {"cg/a/memory.swap.max": 50 * MIB, "cg/a/memory.swap.current": 45 * MIB},
            120,
            135,
        ),
        (V2_SWAPPING | {"cg/a/b/memory.stat": f"swapcached {10 * MIB}"}, 110, 630),
        (V2_SWAPPING | {"proc/sys/vm/swappiness": 0}, 120, 130),
        (V1_SWAPPING, 120, 630),
        (V1_SWAPPING | {"cg/a/b/memory.stat": MEMSW}, 120, 150),
        (V1_SWAPPING | {"cg/a/b/memory.swappiness": 0}, 120, 130),
    ],
)
def test_swap_puts_off_a_kill_but_does_not_enlarge_the_store(machine, files, used_mib, limit_mib):
    is_v1 = "cg/a/b/memory.limit_in_bytes" in files
    layout = ("4:memory:/a/b", v1("memory", "/cg")) if is_v1 else ("0::/a/b", v2())
    gauge = MemoryGauge(machine(*layout, SWAP | files))
    assert nearest_to_kill(gauge.usages())[:2] == (used_mib * MIB, limit_mib * MIB)
    assert gauge.available_bytes() == (10 if files else 3072) * MIB


@pytest.mark.parametrize(("kernel_mib", "used_mib"), [(15, 75), (60, 70)])
def test_v1_kernel_memory_is_cache_as_far_as_the_machine_has_any(machine, kernel_mib, used_mib):
    files = SWAP | V1_SWAPPING | {"cg/a/b/memory.kmem.usage_in_bytes": kernel_mib * MIB}
    gauge = MemoryGauge(machine("4:memory:/a/b", v1("memory", "/cg"), files))
    assert gauge.usage().used_bytes == used_mib * MIB


def test_oom_group_applies_to_the_limits_at_and_above_it(machine):
    files = {f"cg/{name}/memory.max": 100 * MIB for name in ("a", "a/b", "a/b/c")}
    gauge = MemoryGauge(machine("0::/a/b/c", v2(), files | {"cg/a/b/memory.oom.group": 1}))
    assert list(map(gauge.kills_all_at, gauge.usages())) == [False, True, True, True]


@pytest.mark.parametrize("parent", ["", "/a"])
@pytest.mark.parametrize("own", [cgroups.WORKERS_CGROUP, cgroups.OTHERS_CGROUP])
def test_raylites_own_cgroups_are_not_taken_for_limits(machine, parent, own):
    files = {f"cg{parent}/memory.max": 100 * MIB, f"cg{parent}/{own}/memory.max": MIB}
    gauge = MemoryGauge(machine(f"0::{parent}/{own}", v2(), files))
    assert (gauge.groups[0].name, gauge.limit_bytes()) == (parent or "/", 100 * MIB)


def test_the_machine_can_be_fuller_than_the_cgroup(machine):
    files = {"cg/memory.max": 100 * MIB, "cg/memory.current": MIB, "proc/vmstat": "oom_kill 9"}
    gauge = MemoryGauge(machine("0::/", v2(), files))
    assert (gauge.usage(0.25), gauge.limit_bytes(), gauge.oom_kills()) == (MACHINE, 100 * MIB, 9)


def test_v1_reveals_the_limit_of_a_hidden_ancestor(machine):
    files = {
        "cg/memory.limit_in_bytes": V1_UNLIMITED,
        "cg/memory.usage_in_bytes": 90 * MIB,
        "cg/memory.stat": f"hierarchical_memory_limit {100 * MIB}\ntotal_active_file {10 * MIB}",
        "cg/memory.oom_control": "oom_kill_disable 0\noom_kill 3",
    }
    gauge = MemoryGauge(machine("4:memory:/task/1", v1("memory", "/cg", "/task/1"), files))
    assert gauge.usage()[:3] == (80 * MIB, 100 * MIB, "cgroup /task/1 (hierarchical_memory_limit)")
    assert gauge.oom_kills() == 3


def test_a_v1_ancestor_without_hierarchy_does_not_bind(machine):
    files = {
        "cg/a/memory.limit_in_bytes": MIB,
        "cg/a/memory.use_hierarchy": 0,
        "cg/a/b/memory.limit_in_bytes": V1_UNLIMITED,
    }
    gauge = MemoryGauge(machine("4:memory:/a/b", v1("memory", "/cg"), files))
    assert gauge.limit_bytes() == MACHINE.limit_bytes


@pytest.mark.parametrize(("membership", "mount"), [("0::/a/b", v2()), ("8:pids:/a/b", None)])
def test_eagain_is_blamed_only_on_a_limit_that_is_reached(machine, membership, mount):
    mount = mount or v1("pids", "/cg")
    files = {"cg/a/pids.max": 100, "cg/a/b/pids.max": 50, "cg/a/b/pids.current": 10}
    root = machine(membership, mount, files | {"cg/a/pids.current": 60})
    error = BlockingIOError(11, "Resource temporarily unavailable")
    assert limits.explain_refusal(error, root) is None

    machine(membership, mount, {"cg/a/pids.current": 99})
    text = limits.explain_refusal(error, root)
    assert text == limits.process_limit_reached(root)
    for part in ("100 processes", "99 are", f"{root}/cg/a/pids.max", "TasksMax", "--pids-limit"):
        assert part in text


def run_in_cgroup(controller, limit, code):
    with child_cgroup(controller, limit) as group:
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, text=True, preexec_fn=group.enter)


def test_a_real_cpu_quota():
    code = "from raylite._base.cgroups import *; print(cpu_quota(), default_cpu_count())"
    assert run_in_cgroup("cpu", 50000, code) == "0.5 1\n"


def test_a_real_pids_limit():
    code = """if True:
        import os, threading
        from raylite._base.limits import describe_failure
        for start in (os.fork, threading.Thread().start):
            try:
                start()
            except Exception as error:
                print(describe_failure("start", error))
    """
    fork, thread = run_in_cgroup("pids", 1, code).splitlines()
    assert fork.startswith("Could not start: EAGAIN") and "(pids.max), and 1 are" in fork
    assert "can't start new thread" in thread and "(pids.max), and 1 are" in thread


def test_a_real_memory_limit_counts_shared_memory():
    code = """if True:
        import os
        from raylite._base.syscalls import memfd_create
        from raylite._base.memory import MemoryGauge
        gauge = MemoryGauge()
        before = gauge.available_bytes()
        os.posix_fallocate(memfd_create("store"), 0, 32 << 20)
        print(gauge.limit_bytes(), before - gauge.available_bytes())
    """
    limit, taken = map(int, run_in_cgroup("memory", 96 * MIB, code).split())
    assert memory.format_bytes(limit) == "96.0 MiB"
    assert 28 * MIB < taken < 40 * MIB
