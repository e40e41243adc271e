"""What `raylite doctor` finds on one machine, as this process sees it.

The command runs this for itself, and each daemon for its node, whose limits and variables may
differ from a shell's. `root` is put before every path, as in `cgroups`.
"""

from __future__ import annotations

import mmap
import os
import resource
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from raylite._base import cgroups, limits
from raylite._base.machine import THREAD_VARIABLES
from raylite._base.memory import STORE_SHARE, MemoryGauge, format_bytes
from raylite._base.syscalls import memfd_create

_MIB = 1 << 20
_DESCRIPTORS_PER_WORKER = 4
_THREADS_PER_WORKER = 2
_SMALL_SHM_BYTES = 64 * _MIB
_LOW_DISK_BYTES = 1024 * _MIB
_FULL_SHARE = 0.9


class Finding(NamedTuple):
    check: str
    level: str  # "ok"; "note" for what seldom matters; "warning"; or "error" for what cannot work.
    message: str
    remedy: str | None = None  # Every level but "ok" has a remedy.


class Machine(NamedTuple):
    folder: str  # Where logs and spilled objects go.
    cpu_count: float | None = None  # What a running node offers, and the size of its store.
    store_bytes: int | None = None
    root: str = ""


def examine(machine: Machine) -> list[Finding]:
    findings = []
    for name, (check, summarize) in _CHECKS.items():
        try:
            found = [Finding(name, *each) for each in check(machine)]
            findings += found or [Finding(name, "ok", summarize(machine))]
        except (OSError, ValueError, MemoryError) as error:
            remedy = limits.explain_refusal(error) or "See whether a sandbox forbids that."
            findings.append(Finding(name, "error", f"The check failed: {error}.", remedy))
    return findings


Found = Iterator[tuple[str, str, str]]


def word_bits() -> int:
    return 64 if sys.maxsize > 1 << 32 else 32


def _cpus(machine: Machine) -> float:
    given = machine.cpu_count
    return cgroups.default_cpu_count(machine.root) if given is None else given


def _wanted_workers(machine: Machine) -> int:
    """Blocked tasks and actors need workers besides the one for each CPU."""
    return int(max(4 * _cpus(machine), 64))


def _word_size(_: Machine) -> Found:
    if word_bits() == 32:
        kind = os.uname().machine
        better = f"Python: this kernel ({kind}) can run one" if "64" in kind else "system"
        yield (
            "note",
            "Python is 32-bit, so a process can hold or map about 3 GiB, and one object 2 GiB.",
            f"Keep objects to a few hundred MiB each, or install a 64-bit {better}.",
        )


def _limits(machine: Machine) -> Found:
    workers = _wanted_workers(machine)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The daemon raises to this limit.
    if 0 <= (room := hard // _DESCRIPTORS_PER_WORKER) < workers + 16:
        yield (
            "warning",
            f"A process may open {hard} files (RLIMIT_NOFILE), enough for under {room} workers.",
            "Raise it as root with `ulimit -n 65536`, in /etc/security/limits.conf or with "
            "systemd's LimitNOFILE=.",
        )
    for limit in limits.process_limits(machine.root):
        if (room := max(limit.room(), 0) // _THREADS_PER_WORKER) < workers:
            level = "warning" if room else "error"
            yield level, f"{limit.fact} That leaves {room} workers.", limit.remedy
    total_bytes = MemoryGauge(machine.root).limit_bytes()
    for limit in limits.memory_limits(machine.root):
        if limit.is_chosen and limit.value < total_bytes:
            yield "warning", f"{limit.fact} Large objects may fail to be mapped.", limit.remedy
    if (files := limits.file_size_limit()) and files.value < total_bytes:
        yield "warning", f"{files.fact} No store or object can be larger.", files.remedy


def _describe_limits(machine: Machine) -> str:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    room = min((limit.room() for limit in limits.process_limits(machine.root)), default=None)
    threads = "any number of" if room is None else f"{room:,} more"
    return f"Room for {files:,} open files, and {threads} processes and threads."


def _cgroups(machine: Machine) -> Found:
    cores, quota = len(os.sched_getaffinity(0)), cgroups.cpu_quota(machine.root)
    allowed = cgroups.default_cpu_count(machine.root)
    if _cpus(machine) > allowed:
        source = "its cgroup's quota" if allowed < cores else "its machine or affinity mask"
        yield (
            "warning",
            f"The node offers {_cpus(machine):g} CPUs, but {source} allows {allowed}.",
            f"Unless its tasks mostly wait, start it with --num-cpus {allowed}, or give init() "
            f"num_cpus={allowed}.",
        )
    elif quota is not None and quota < cores:
        yield (
            "note",
            f"A cgroup's quota allows {quota:g} of the {cores} CPUs. raylite keeps to that, but "
            "os.cpu_count() and some libraries do not.",
            "To use more, raise it with `docker run --cpus` or systemd's CPUQuota=.",
        )
    gauge = MemoryGauge(machine.root)
    usage, limit_bytes = gauge.usage(_FULL_SHARE), gauge.limit_bytes()
    more = ", or raise the limit with `docker run --memory` or systemd's MemoryMax="
    more = more if usage.folder else ""
    if usage.used_bytes > usage.limit_bytes * _FULL_SHARE:
        yield (
            "warning",
            f"Memory is nearly full: {usage.source} uses {format_bytes(usage.used_bytes)} of "
            f"{format_bytes(usage.limit_bytes)}. Workers may be killed.",
            f"End something large (`raylite memory` shows raylite's share){more}.",
        )
    elif usage.folder:
        yield (
            "note",
            f"The {usage.source} limits memory to {format_bytes(usage.limit_bytes)}. raylite keeps "
            "to that, but `free` and some libraries do not.",
            f"Size your tasks by it{more}.",
        )
    if machine.store_bytes is not None and machine.store_bytes > limit_bytes * 0.8:
        yield (
            "warning",
            f"The object store may grow to {format_bytes(machine.store_bytes)}, and memory is "
            f"limited to {format_bytes(limit_bytes)}. Workers would be killed before it spills.",
            f"Start the node with --object-store-memory {int(limit_bytes * STORE_SHARE)}{more}.",
        )


def _describe_cgroups(machine: Machine) -> str:
    usage, count = MemoryGauge(machine.root).usage(), cgroups.default_cpu_count(machine.root)
    return (
        f"{count} CPU{'s' * (count > 1)}, and {format_bytes(usage.limit_bytes - usage.used_bytes)} "
        f"free of the {format_bytes(usage.limit_bytes)} that {usage.source} has."
    )


def _shared_memory(machine: Machine) -> Found:
    size = limits.fit_file_size(_MIB)
    try:
        with open(memfd_create("raylite-doctor"), "r+b", buffering=0) as file:
            file.truncate(size)
            with mmap.mmap(file.fileno(), size) as mapping:
                mapping[:] = bytes(size)
    except OSError as error:
        remedy = "raylite needs memfd_create: Linux 3.17 or later, and a sandbox that allows it."
        message = f"Shared memory cannot be made or mapped: {error.strerror}."
        yield "error", message, limits.explain_refusal(error) or remedy
    folder = f"{machine.root}/dev/shm"
    disk = os.statvfs(folder) if os.access(folder, os.W_OK) else None
    if disk is None or 0 < disk.f_blocks * disk.f_frsize <= _SMALL_SHM_BYTES:
        state = (
            f"has {format_bytes(disk.f_blocks * disk.f_frsize)}" if disk else "cannot be written"
        )
        yield (
            "note",
            f"/dev/shm {state}. raylite does not use it, but multiprocessing and PyTorch's "
            "DataLoader do.",
            "If your tasks use those, give it more: `docker run --shm-size 1g`.",
        )


def _disk(machine: Machine) -> Found:
    folder = os.path.realpath(machine.folder)
    elsewhere = "set RAYLITE_TMPDIR or object_spilling_directory to a folder on"
    if not os.access(folder, os.W_OK):
        yield "error", f"{folder} cannot be written.", "Set RAYLITE_TMPDIR to a folder of your own."
    elif (free_bytes := _free_bytes(folder)) < _LOW_DISK_BYTES:
        yield (
            "warning" if free_bytes else "error",
            f"{folder} has {format_bytes(free_bytes)} free for logs and spilled objects.",
            f"Free some space, or {elsewhere} a larger disk.",
        )
    if _file_system(folder, machine.root) in ("tmpfs", "ramfs"):
        message = f"{folder} is in memory (tmpfs), so spilling objects there frees none."
        yield "note", message, f"If your objects outgrow the store, {elsewhere} a disk."


def _free_bytes(folder: str) -> int:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize if disk.f_favail or not disk.f_files else 0


def _file_system(folder: str, root: str) -> str:
    device = os.stat(folder).st_dev
    for line in cgroups.read_text(f"{root}/proc/self/mountinfo").splitlines():
        if line.split(" ")[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].partition(" ")[0]
    return ""


def _thread_variables(machine: Machine) -> Found:
    given = {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ}
    counts = {name: value.partition(",")[0].strip() for name, value in given.items()}
    for name, count in counts.items():
        if not count.isdecimal() or not int(count):
            message = f"{name}={given[name]!r} is no count, so that library may use every CPU."
            yield "warning", message, f"`unset {name}`, and start the node again."
    many = {name: int(n) for name, n in counts.items() if n.isdecimal() and int(n) > 1}
    threads = int(max(many.values(), default=0) * _cpus(machine))
    if threads > (allowed := cgroups.default_cpu_count(machine.root)):
        settings = " and ".join(f"{name}={given[name]}" for name in many)
        yield (
            "warning",
            f"With {settings}, a task on each CPU makes {threads} busy threads for {allowed}.",
            f"`unset {' '.join(many)}`, and start the node again. raylite then gives each task "
            "as many threads as its num_cpus.",
        )


def _describe_thread_variables(_: Machine) -> str:
    given = [f"{name}={os.environ[name]}" for name in THREAD_VARIABLES if name in os.environ]
    return f"{', '.join(given)}." if given else "None is set: a task gets a thread for each CPU."


_CHECKS: dict[str, tuple[Callable[[Machine], Found], Callable[[Machine], str]]] = {
    "word size": (_word_size, lambda _: f"64-bit Python on {os.uname().machine}."),
    "limits": (_limits, _describe_limits),
    "cgroups": (_cgroups, _describe_cgroups),
    "shared memory": (_shared_memory, lambda _: "A file in memory was made, mapped and written."),
    "disk": (_disk, lambda m: f"{format_bytes(_free_bytes(m.folder))} free in {m.folder}."),
    "thread variables": (_thread_variables, _describe_thread_variables),
}
