"""How much memory is used and allowed: on this machine, in our cgroups and by each process.

File cache is left out of every figure, since the kernel drops it before it kills anything.
Shared memory cannot be dropped, so it counts against the machine and the cgroups.
"""

import os
from typing import NamedTuple

from raylite._base.cgroups import Cgroup, ancestry, process_ids, read_fields, read_int, read_text

STORE_SHARE = 0.3  # Of a node's memory, for an object store whose size is not given.

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_COMMAND_CHARACTERS = 80

# By cgroup version. Past memory.high the kernel stalls a group instead of killing in it, which
# is no better. Shared memory is on the anonymous lists, so the *_file counters leave it out.
_LIMIT_FILES = {1: ["memory.limit_in_bytes"], 2: ["memory.max", "memory.high"]}
_USAGE_FILE = {1: "memory.usage_in_bytes", 2: "memory.current"}
_EVENTS_FILE = {1: "memory.oom_control", 2: "memory.events"}
_RECLAIMABLE = {
    1: ["total_active_file", "total_inactive_file"],
    2: ["active_file", "inactive_file", "slab_reclaimable"],
}


class Usage(NamedTuple):
    used_bytes: int
    limit_bytes: int
    source: str
    folder: str = ""  # The cgroup's folder, or empty if the limit is the machine's.


class MemoryGauge:
    """Reads every limit on this process afresh at each call, since limits can change."""

    def __init__(self, root: str = "", groups: list[Cgroup] | None = None) -> None:
        """Given the `groups` of another process's gauge, read that process's limits."""
        self._root = root
        groups = ancestry("memory", root) if groups is None else groups
        self.groups = groups[:1] + [
            group for group in groups[1:] if read_int(f"{group.folder}/memory.use_hierarchy") != 0
        ]

    def usage(self, share: float = 1.0) -> Usage:
        """Of the machine and each limited cgroup, the one nearest to using `share` of its limit."""
        return min(self._usages(), key=lambda usage: usage.limit_bytes * share - usage.used_bytes)

    def limit_bytes(self) -> int:
        return min(usage.limit_bytes for usage in self._usages())

    def available_bytes(self) -> int:
        return max(0, min(usage.limit_bytes - usage.used_bytes for usage in self._usages()))

    def oom_kills(self) -> int:
        """A running count of the kernel's OOM kills in our cgroup, or else on the machine."""
        return self.oom_counter()[1]

    def oom_counter(self) -> tuple[str, int]:
        """Return the file that counts OOM kills, and the count."""
        paths = [f"{group.folder}/{_EVENTS_FILE[group.version]}" for group in self.groups]
        for path in [*paths, f"{self._root}/proc/vmstat"]:
            if (count := read_fields(path).get("oom_kill")) is not None:
                return path, count
        return "", 0

    def _usages(self) -> list[Usage]:
        machine = self._machine_usage()
        limited = (self._group_usage(group, machine.limit_bytes) for group in self.groups)
        return [*filter(None, limited), machine]

    def _machine_usage(self) -> Usage:
        info = read_fields(f"{self._root}/proc/meminfo")
        total = info.get("MemTotal") or os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
        cache = info.get("Active(file)", 0) + info.get("Inactive(file)", 0)
        available = info.get("MemAvailable", info.get("MemFree", total) + cache)
        return Usage(max(0, total - available), total, "this machine")

    def _group_usage(self, group: Cgroup, machine_bytes: int) -> Usage | None:
        limits = {file: read_int(f"{group.folder}/{file}") for file in _LIMIT_FILES[group.version]}
        if group.version == 1 and group is self.groups[-1]:
            # v1 also reveals a limit on the ancestors that a container cannot see.
            inherited = "hierarchical_memory_limit"
            limits[inherited] = read_fields(f"{group.folder}/memory.stat").get(inherited)
        # v1 spells "no limit" as a huge number that depends on the word and page size.
        binding = {key: n for key, n in limits.items() if n is not None and n <= machine_bytes}
        if not binding:
            return None
        setting = min(binding, key=binding.__getitem__)
        stat = read_fields(f"{group.folder}/memory.stat")
        used = read_int(f"{group.folder}/{_USAGE_FILE[group.version]}") or 0
        used -= sum(stat.get(key, 0) for key in _RECLAIMABLE[group.version])
        return Usage(
            max(0, used), binding[setting], f"cgroup {group.name} ({setting})", group.folder
        )


def private_bytes(pid: int, root: str = "") -> int:
    """Resident memory that is neither a file nor shared memory; 0 if the process is gone."""
    pages = read_text(f"{root}/proc/{pid}/statm").split()
    return max(0, int(pages[1]) - int(pages[2])) * _PAGE_BYTES if pages else 0


def largest_processes(count: int, root: str = "", cgroup: str = "") -> list[tuple[int, int, str]]:
    """The pid, private bytes and short command line of the largest processes, largest first.

    With the folder of a `cgroup`, only those in it and below it.
    """
    lists = (read_text(f"{folder}/cgroup.procs") for folder, _, _ in os.walk(cgroup))
    pids = {int(pid) for text in lists for pid in text.split()} or process_ids(root)
    sizes = sorted(((private_bytes(pid, root), pid) for pid in pids), reverse=True)
    return [(pid, size, _command(pid, root)) for size, pid in sizes[:count] if size]


def _command(pid: int, root: str) -> str:
    raw = read_text(f"{root}/proc/{pid}/cmdline") or read_text(f"{root}/proc/{pid}/comm")
    # The result goes into messages, so it must be one line that any encoder of UTF-8 accepts.
    text = " ".join(raw.encode(errors="replace").decode().replace("\0", " ").split())
    program, space, arguments = text.partition(" ")
    text = os.path.basename(program) + space + arguments
    return text if len(text) <= _COMMAND_CHARACTERS else text[: _COMMAND_CHARACTERS - 3] + "..."


def cpu_seconds(pid: int, root: str = "") -> float:
    """User and system time of all the process's threads; 0.0 if it is gone."""
    # The name before these fields may itself hold spaces and brackets.
    fields = read_text(f"{root}/proc/{pid}/stat").rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") if fields else 0.0


def mebibytes_in(variable: str, default_mib: int) -> int:
    """Return in bytes the size that an environment variable gives in MiB."""
    text = os.environ.get(variable) or str(default_mib)
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of MiB, not {text!r}")
    return int(text) << 20


def format_bytes(n: float) -> str:
    if abs(n) < 1024:
        return f"{n:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        n /= 1024
        if abs(round(n, 1)) < 1024:
            return f"{n:.1f} {unit}"
    return f"{n / 1024:.1f} PiB"
